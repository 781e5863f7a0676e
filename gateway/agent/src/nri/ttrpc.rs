//! NRI's transport: ttrpc, in two channels on one socket. The plugin only registers and answers.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
};

use prost::Message;

const PLUGIN_CHANNEL: u32 = 1;
const RUNTIME_CHANNEL: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
/// A length, a stream, a type and flags.
const HEADER_LEN: usize = 10;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = 1)]
    pub service: String,
    #[prost(string, tag = 2)]
    pub method: String,
    #[prost(bytes, tag = 3)]
    pub payload: Vec<u8>,
}

#[derive(Message)]
struct Response {
    #[prost(message, tag = 1)]
    status: Option<Status>,
    #[prost(bytes, tag = 2)]
    payload: Vec<u8>,
}

/// With gRPC's codes.
#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = 1)]
    pub code: i32,
    #[prost(string, tag = 2)]
    pub message: String,
}

pub struct Connection {
    socket: UnixStream,
    /// Of the plugin's channel, in which one message may take several frames.
    unread: Vec<u8>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        let unread = Vec::new();
        Self { socket, unread }
    }

    /// Its answer is not awaited: a runtime that refuses closes the socket.
    pub fn call(&mut self, request: &Request) -> io::Result<()> {
        self.send(RUNTIME_CHANNEL, 1, REQUEST, &request.encode_to_vec())
    }

    /// Returns when the runtime closes the socket.
    pub fn serve(
        &mut self,
        mut answer: impl FnMut(&Request) -> Result<Vec<u8>, Status>,
    ) -> io::Result<()> {
        loop {
            let (stream, message) = self.receive()?;
            let response = match answer(&Request::decode(&message[..])?) {
                Ok(payload) => Response {
                    status: None,
                    payload,
                },
                Err(status) => Response {
                    status: Some(status),
                    payload: Vec::new(),
                },
            };
            self.send(PLUGIN_CHANNEL, stream, RESPONSE, &response.encode_to_vec())?;
        }
    }

    fn receive(&mut self) -> io::Result<(u32, Vec<u8>)> {
        loop {
            if let Some(header) = self.unread.first_chunk() {
                let [len, stream] = two_numbers(header);
                if let Some(message) = self.unread.get(HEADER_LEN..HEADER_LEN + len as usize) {
                    let message = message.to_vec();
                    self.unread = self.unread.split_off(HEADER_LEN + message.len());
                    return Ok((stream, message));
                }
            }
            let (mut header, mut frame) = ([0; 8], Vec::new());
            self.socket.read_exact(&mut header)?;
            let [channel, len] = two_numbers(&header);
            (&self.socket).take(len.into()).read_to_end(&mut frame)?;
            if channel == PLUGIN_CHANNEL {
                self.unread.extend(frame);
            }
        }
    }

    fn send(&mut self, channel: u32, stream: u32, kind: u8, message: &[u8]) -> io::Result<()> {
        let len = message.len() as u32;
        let numbers = [channel, HEADER_LEN as u32 + len, len, stream].map(u32::to_be_bytes);
        self.socket
            .write_all(&[numbers.as_flattened(), &[kind, 0], message].concat())
    }
}

fn two_numbers(bytes: &[u8; 8]) -> [u32; 2] {
    let both = u64::from_be_bytes(*bytes);
    [(both >> 32) as u32, both as u32]
}

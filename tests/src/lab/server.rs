//! A server that tells each client where it arrived, and echoes the rest.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
};

use serde::{Deserialize, Serialize};
use socket2::{SockRef, Type};

use super::{Dual, Family, Host, Listener, Worker, bind};

/// The one datagram that is answered with a [`Seen`] instead of its echo.
pub(super) const WHO: &[u8] = b"who?";

/// A connection as the server saw it. It is the first line of every TCP connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// The name of the server's host.
    pub host: String,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

/// Serves TCP and UDP in both families until dropped.
pub struct Server {
    _workers: Vec<Worker>,
}

impl Server {
    pub fn start(host: &Host, address: Dual, port: u16) -> Self {
        let workers = Family::BOTH.into_iter().flat_map(|family| {
            let address = address.at(family, port);
            [serve_tcp(host, address), serve_udp(host, address)]
        });
        Self {
            _workers: workers.collect(),
        }
    }
}

fn serve_tcp(host: &Host, to: SocketAddr) -> Worker {
    let name = host.name().to_owned();
    Worker::on_readable(Listener::new(host, to), move |listener| {
        if let Ok((stream, from)) = listener.accept() {
            let greeting = greeting(&name, from, to);
            thread::spawn(move || greet_and_echo(&stream, &greeting));
        }
    })
}

fn greet_and_echo(mut stream: &TcpStream, greeting: &[u8]) -> io::Result<u64> {
    stream.set_nodelay(true)?;
    stream.write_all(greeting)?;
    io::copy(&mut { stream }, &mut stream)
}

fn serve_udp(host: &Host, to: SocketAddr) -> Worker {
    let socket = UdpSocket::from(bind(host, Type::DGRAM, to));
    // A datagram with a bad checksum makes the socket readable, and then is not there.
    SockRef::from(&socket)
        .set_nonblocking(true)
        .expect("a mode");
    let name = host.name().to_owned();
    let mut buffer = vec![0; 1 << 16];
    Worker::on_readable(socket, move |socket| {
        if let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let _ = match &buffer[..length] {
                WHO => socket.send_to(&greeting(&name, from, to), from),
                datagram => socket.send_to(datagram, from),
            };
        }
    })
}

fn greeting(host: &str, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let host = host.to_owned();
    let mut line = serde_json::to_vec(&Seen { host, from, to }).expect("plain data");
    line.push(b'\n');
    line
}

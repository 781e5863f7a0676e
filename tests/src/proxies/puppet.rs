//! A listener at which a test plays the proxy or the server itself, byte by byte.

use std::{
    io::{self, Read},
    net::{SocketAddr, TcpStream},
};

use crate::lab::{Host, Listener, Worker};

pub struct Puppet(Listener);

impl Puppet {
    pub fn listen(host: &Host, at: SocketAddr) -> Self {
        Self(Listener::new(host, at))
    }

    /// As a load balancer does that has no live proxy.
    pub fn hang_up_on_all(self) -> Worker {
        Worker::on_readable(self.0, |it| drop(it.accept()))
    }

    #[track_caller]
    pub fn accept(&self) -> TcpStream {
        self.0.accept().expect("a connection").0
    }

    /// The next connection that brings an HTTP head, and that head. byway's checks bring none.
    #[track_caller]
    pub fn next_request(&self) -> (TcpStream, String) {
        loop {
            let stream = self.accept();
            if let Ok(head) = read_head(&stream) {
                return (stream, head);
            }
        }
    }
}

/// Reads not a byte beyond the empty line.
pub fn read_head(mut stream: &TcpStream) -> io::Result<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

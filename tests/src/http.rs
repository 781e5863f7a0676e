//! One plain HTTP request from a host of the lab.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use socket2::Type;

use crate::lab::{Family, Host};

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

pub fn connect(host: &Host, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = host.socket(Family::of(to.ip()), Type::STREAM, None);
    socket.connect(&to.into())?;
    Ok(socket.into())
}

/// `request` is a method and a path. The body of a `PATCH` is a merge patch; any other is JSON.
pub fn send(stream: TcpStream, request: &str, body: &str) -> io::Result<Answer> {
    let content_type = if request.starts_with("PATCH ") {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    send_as(stream, request, content_type, body)
}

pub fn send_as(
    mut stream: TcpStream,
    request: &str,
    content_type: &str,
    body: &str,
) -> io::Result<Answer> {
    let text = format!(
        "{request} HTTP/1.0\r\nHost: localhost\r\nContent-Type: {content_type}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(text.as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    let parsed = answer.split_once("\r\n\r\n").and_then(|(head, body)| {
        Some(Answer {
            status: head.split(' ').nth(1)?.parse().ok()?,
            body: body.to_owned(),
        })
    });
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP answer: {answer:?}")))
}

//! The client's side of a SOCKS5 handshake, on a socket that is set up like every other path's.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};

use socket2::Socket;

pub const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1080);

const OFFER_NO_AUTHENTICATION: [u8; 3] = [5, 1, 0];
const CONNECT_TO_IPV4: [u8; 4] = [5, 1, 0, 1];
const GRANTED: [u8; 2] = [5, 0];

pub fn connect(socket: Socket, target: SocketAddr) -> io::Result<TcpStream> {
    let SocketAddr::V4(target) = target else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    socket.connect(&PROXY.into())?;
    let stream = TcpStream::from(socket);
    ask::<2>(&stream, &OFFER_NO_AUTHENTICATION)?;
    let request = [
        &CONNECT_TO_IPV4[..],
        &target.ip().octets(),
        &target.port().to_be_bytes(),
    ];
    ask::<10>(&stream, &request.concat())?;
    Ok(stream)
}

fn ask<const REPLY_LENGTH: usize>(mut stream: &TcpStream, request: &[u8]) -> io::Result<()> {
    let mut reply = [0; REPLY_LENGTH];
    stream.write_all(request)?;
    stream.read_exact(&mut reply)?;
    if reply.starts_with(&GRANTED) {
        Ok(())
    } else {
        Err(io::Error::other(format!("the proxy answered {reply:?}")))
    }
}

//! Clients: ordinary sockets inside a host.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    thread,
};

use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::{Family, Host, Seen, server::WHO, wait::patience, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn socket_type(self) -> Type {
        match self {
            Self::Tcp => Type::STREAM,
            Self::Udp => Type::DGRAM,
        }
    }
}

/// A socket in `host`, bound to `address`.
#[track_caller]
pub fn bind(host: &Host, kind: Type, address: SocketAddr) -> Socket {
    let socket = host.socket(Family::of(address.ip()), kind, None);
    bind_when_free(&socket, address);
    socket
}

/// While another test starts a program, the child holds a copy of every socket, also of one that
/// has just been dropped.
#[track_caller]
fn bind_when_free(socket: &Socket, address: SocketAddr) {
    let bound = wait_for(&format!("{address} is free"), || {
        let bound = socket.bind(&address.into());
        let is_taken = bound
            .as_ref()
            .is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse);
        (!is_taken).then_some(bound)
    });
    bound.unwrap_or_else(|error| panic!("binding {address}: {error}"));
}

/// A TCP listener that refuses connections from the moment it is dropped, whoever holds a copy.
pub struct Listener(TcpListener);

impl Listener {
    #[track_caller]
    pub fn new(host: &Host, address: SocketAddr) -> Self {
        let socket = host.socket(Family::of(address.ip()), Type::STREAM, None);
        // An earlier server may have left connections on the port.
        socket.set_reuse_address(true).expect("a socket option");
        // It takes effect only in a test that shortens the host's two hours.
        socket.set_keepalive(true).expect("a socket option");
        bind_when_free(&socket, address);
        socket.listen(i32::MAX).expect("listening");
        Self(socket.into())
    }

    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.0.accept()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Read);
    }
}

impl Host {
    /// A socket whose calls give up after [`PATIENCE`](super::PATIENCE).
    pub fn socket(&self, family: Family, kind: Type, protocol: Option<Protocol>) -> Socket {
        let domain = match family {
            Family::V4 => Domain::IPV4,
            Family::V6 => Domain::IPV6,
        };
        let make = || {
            let socket = Socket::new(domain, kind, protocol)?;
            socket.set_read_timeout(Some(patience()))?;
            socket.set_write_timeout(Some(patience()))?;
            io::Result::Ok(socket)
        };
        self.enter(make).expect("a socket")
    }

    /// Opens a connection to a [`Server`](super::Server). UDP gets one try, so a loss shows.
    pub fn connect(&self, transport: Transport, to: SocketAddr) -> io::Result<Connection> {
        let socket = self.socket(Family::of(to.ip()), transport.socket_type(), None);
        Connection::open(socket, to)
    }

    /// One ping, and its answer.
    pub fn ping(&self, to: IpAddr) -> io::Result<()> {
        Ping::new(self, to).exchange(56)
    }
}

/// A connection that a [`Server`](super::Server) has answered.
#[derive(Debug)]
pub struct Connection {
    pub socket: Socket,
    pub seen: Seen,
}

impl Connection {
    /// Connects a socket from [`Host::socket`] or [`bind`].
    pub fn open(socket: Socket, to: SocketAddr) -> io::Result<Self> {
        socket.connect(&to.into())?;
        if socket.r#type()? == Type::DGRAM {
            socket.send(WHO)?;
        }
        let mut greeting = String::new();
        BufReader::new(&socket).read_line(&mut greeting)?;
        let seen = serde_json::from_str(&greeting)?;
        Ok(Self { socket, seen })
    }

    pub fn local(&self) -> SocketAddr {
        let address = self.socket.local_addr().expect("a bound socket");
        address.as_socket().expect("an IP socket")
    }

    /// See [`echo`].
    pub fn echo(&self, length: usize) -> io::Result<()> {
        echo(&self.socket, length)
    }
}

/// Sends `length` bytes, as one datagram in UDP, and checks that the same come back.
pub fn echo(socket: &Socket, length: usize) -> io::Result<()> {
    let sent = pattern(length);
    let mut received = vec![0; length];
    if socket.r#type()? == Type::DGRAM {
        socket.send(&sent)?;
        let length = { socket }.read(&mut received)?;
        received.truncate(length);
    } else {
        let stream = &TcpStream::from(socket.try_clone()?);
        // Neither side reads on while its writes are blocked, so the two must overlap.
        thread::scope(|scope| {
            let writer = scope.spawn(|| { stream }.write_all(&sent));
            let read = { stream }.read_exact(&mut received);
            writer.join().expect("the writer").and(read)
        })?;
    }
    assert!(sent == received, "the echo of {length} bytes is corrupt");
    Ok(())
}

/// A ping session: one identifier, so one flow.
pub struct Ping {
    pub socket: UdpSocket,
    to: IpAddr,
}

impl Ping {
    pub fn new(host: &Host, to: IpAddr) -> Self {
        let family = Family::of(to);
        let protocol = match family {
            Family::V4 => Protocol::ICMPV4,
            Family::V6 => Protocol::ICMPV6,
        };
        let socket = host.socket(family, Type::DGRAM, Some(protocol)).into();
        Self { socket, to }
    }

    /// Sends a request with `length` bytes of data. The kernel adds identifier and checksum.
    pub fn send(&self, length: usize) -> io::Result<()> {
        let echo_request = if self.to.is_ipv4() { 8 } else { 128 };
        let request = [&[echo_request, 0, 0, 0, 0, 0, 0, 1], &pattern(length)[..]].concat();
        self.socket.connect((self.to, 0))?;
        self.socket.send(&request).map(drop)
    }

    pub fn exchange(&self, length: usize) -> io::Result<()> {
        self.send(length)?;
        let mut reply = vec![0; 1 << 16];
        let (received, from) = self.socket.recv_from(&mut reply)?;
        assert_eq!(from.ip(), self.to, "the reply's source");
        assert!(reply[8..received] == pattern(length), "a corrupt reply");
        Ok(())
    }
}

/// Its period is prime, so that a misplaced segment or fragment shows.
fn pattern(length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(length / period.len() + 1);
    bytes.truncate(length);
    bytes
}

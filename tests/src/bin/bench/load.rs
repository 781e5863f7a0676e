//! The load generator. Every rate counts what arrived, not what was sent.

use std::ffi::CString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use byway_tests::lab::addresses::ANY;
use byway_tests::lab::bind;
use nix::sys::prctl;
use socket2::{SockRef, Type};

use crate::paths::Path;

pub const DATAGRAM: [u8; 64] = [0; 64];
/// Few enough for the receiver's buffer to hold.
const DATAGRAMS_PER_BURST: usize = 32;
const LOST_AFTER: Duration = Duration::from_millis(100);
const CHUNK: usize = 128 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    RoundTrips,
    Connections,
    /// Each to an address and port that no connection has gone to.
    ConnectionsAfar,
    Datagrams,
    Throughput,
}

impl Measure {
    pub const ALL: [Self; 5] = [
        Self::RoundTrips,
        Self::Connections,
        Self::ConnectionsAfar,
        Self::Datagrams,
        Self::Throughput,
    ];
    pub const TO_ONE_SERVER: [Self; 4] = [
        Self::RoundTrips,
        Self::Connections,
        Self::Datagrams,
        Self::Throughput,
    ];

    pub fn heading(self) -> &'static str {
        match self {
            Self::RoundTrips => "Round trips/s",
            Self::Connections => "New connections/s",
            Self::ConnectionsAfar => "The same, to ever-new servers",
            Self::Datagrams => "UDP packets/s",
            Self::Throughput => "TCP Gb/s",
        }
    }

    /// Loads `path` for `span`, and gives the rate in the heading's unit.
    pub fn rate(self, path: &Path, port: u16, span: Duration) -> f64 {
        // Its threads inherit this, so `perf report --comm` can tell each path and measure apart.
        let name = format!("{}{}", self as u8, path.name.replace(' ', "-"));
        prctl::set_name(&CString::new(name).expect("a name")).expect("naming the thread");
        let rate = self.run(path, port, span);
        rate.unwrap_or_else(|error| panic!("{}, {}: {error}", path.name, self.heading()))
    }

    fn run(self, path: &Path, port: u16, span: Duration) -> io::Result<f64> {
        match self {
            Self::RoundTrips => {
                with_server(path, port, echo, || round_trips(path.connect(port)?, span))
            }
            Self::Connections => with_server(path, port, answer_once, || {
                connections(span, || path.connect(port))
            }),
            Self::ConnectionsAfar => {
                let mut servers = path.many_targets();
                let connect = || path.connect_to((servers.next().expect("a server"), port).into());
                with_server(path, port, answer_once, || connections(span, connect))
            }
            Self::Datagrams => datagrams(path, port, span),
            Self::Throughput => with_server(path, port, discard, || {
                throughput(path.connect(port)?, span)
            }),
        }
    }
}

/// Runs `client` in the client's host, while a thread hands one connection after another to `serve`.
fn with_server(
    path: &Path,
    port: u16,
    serve: fn(TcpStream) -> io::Result<()>,
    client: impl FnOnce() -> io::Result<f64> + Send,
) -> io::Result<f64> {
    let socket = bind(&path.server, Type::STREAM, ANY.at(path.family(), port));
    socket.set_tcp_nodelay(true)?;
    socket.listen(128)?;
    let listener = TcpListener::from(socket);
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            listener
                .incoming()
                .map_while(Result::ok)
                .try_for_each(serve)
        });
        let rate = path.client.enter(client);
        // Makes `accept` fail, which ends the server.
        SockRef::from(&listener).shutdown(Shutdown::Read)?;
        server.join().expect("the server's thread").and(rate)
    })
}

/// Repeats `step` for `span`, and gives the sum of its results per second.
pub fn per_second(span: Duration, mut step: impl FnMut() -> io::Result<usize>) -> io::Result<f64> {
    let (start, mut total) = (Instant::now(), 0);
    loop {
        total += step()?;
        let elapsed = start.elapsed();
        if elapsed >= span {
            return Ok(total as f64 / elapsed.as_secs_f64());
        }
    }
}

fn round_trips(stream: TcpStream, span: Duration) -> io::Result<f64> {
    per_second(span, || exchange_byte(&stream).map(|()| 1))
}

fn exchange_byte(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(&[1])?;
    stream.read_exact(&mut [0])
}

fn echo(mut stream: TcpStream) -> io::Result<()> {
    let mut byte = [0];
    while stream.read(&mut byte)? == 1 {
        stream.write_all(&byte)?;
    }
    Ok(())
}

fn connections(
    span: Duration,
    mut connect: impl FnMut() -> io::Result<TcpStream>,
) -> io::Result<f64> {
    per_second(span, || {
        let mut stream = connect()?;
        exchange_byte(&stream)?;
        // The server closes first, so that the client's ports are not held in TIME_WAIT.
        stream.read_to_end(&mut Vec::new()).map(|_| 1)
    })
}

fn answer_once(mut stream: TcpStream) -> io::Result<()> {
    let mut byte = [0];
    stream.read_exact(&mut byte)?;
    stream.write_all(&byte)
}

fn datagrams(path: &Path, port: u16, span: Duration) -> io::Result<f64> {
    let [sender, receiver] = datagram_flow(path, port)?;
    per_second(span, || burst(&sender, &receiver))
}

/// The client's socket and the server's, each connected to the other.
pub fn datagram_flow(path: &Path, port: u16) -> io::Result<[UdpSocket; 2]> {
    let server = UdpSocket::from(bind(
        &path.server,
        Type::DGRAM,
        SocketAddr::new(path.server_address, port),
    ));
    let client = UdpSocket::from(path.client.socket(path.family(), Type::DGRAM, None));
    client.connect((path.target, port))?;
    // One answer makes the flow an established one to conntrack.
    client.send(&DATAGRAM)?;
    server.connect(server.recv_from(&mut [0])?.1)?;
    server.send(&DATAGRAM)?;
    client.recv(&mut [0])?;
    for socket in [&client, &server] {
        socket.set_read_timeout(Some(LOST_AFTER))?;
    }
    Ok([client, server])
}

/// One thread sends and receives by turns, so that the scheduler does not decide what is lost.
pub fn burst(sender: &UdpSocket, receiver: &UdpSocket) -> io::Result<usize> {
    for _ in 0..DATAGRAMS_PER_BURST {
        sender.send(&DATAGRAM)?;
    }
    let mut buffer = DATAGRAM;
    for arrived in 0..DATAGRAMS_PER_BURST {
        match receiver.recv(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(arrived),
            received => drop(received?),
        }
    }
    Ok(DATAGRAMS_PER_BURST)
}

/// Of each round trip, in microseconds.
pub fn latencies(path: &Path, port: u16, span: Duration) -> io::Result<Vec<f64>> {
    let mut times = Vec::new();
    with_server(path, port, echo, || {
        let stream = path.connect(port)?;
        per_second(span, || {
            let start = Instant::now();
            exchange_byte(&stream)?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
            Ok(1)
        })
    })?;
    Ok(times)
}

fn throughput(mut stream: TcpStream, span: Duration) -> io::Result<f64> {
    let (chunk, start, mut bytes) = (vec![0; CHUNK], Instant::now(), 0);
    while bytes == 0 || start.elapsed() < span {
        stream.write_all(&chunk)?;
        bytes += CHUNK;
    }
    // The clock runs until the server has read it all.
    exchange_byte(&stream)?;
    Ok(bytes as f64 * 8.0 / 1e9 / start.elapsed().as_secs_f64())
}

/// Reads zeros, and answers the byte that ends them.
fn discard(mut stream: TcpStream) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK];
    loop {
        let length = stream.read(&mut chunk)?;
        match chunk[..length].last() {
            Some(0) => {}
            Some(end) => return stream.write_all(&[*end]),
            None => return Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

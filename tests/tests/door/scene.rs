//! A node with the explicit proxy on, and small clients and servers for it.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use byway_tests::{http, proxies::read_head};

pub use crate::support::*;

/// Not the Service's port, so that the two are not taken for each other.
pub const DOOR_PORT: u16 = 1080;
pub const NAME: &str = "git.example.com";

pub fn door(family: Family) -> SocketAddr {
    NODE.at(family, DOOR_PORT)
}

/// With no agent yet. [`NAME`] is the private server's.
pub fn scene(network: PodNetwork, kind: ExitKind) -> Scene {
    let scene = Scene::new(network, kind).flags(&["--proxy-listen", &format!(":{DOOR_PORT}")]);
    scene.lab.dns.set(NAME, &PRIVATE.both());
    scene
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refused {
    /// SOCKS5's reply.
    Code(u8),
    Reset,
}

pub const NOT_ALLOWED: Refused = Refused::Code(2);

impl From<io::Error> for Refused {
    fn from(error: io::Error) -> Self {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        Self::Reset
    }
}

pub fn socks_request(host: &str, port: u16) -> Vec<u8> {
    let head = [5, 1, 0, 5, 1, 0, 3, host.len() as u8];
    [&head, host.as_bytes(), &port.to_be_bytes()].concat()
}

/// Reaches a [`Server`] by SOCKS5.
pub fn socks_on(mut stream: TcpStream, host: &str, port: u16) -> Result<Connection, Refused> {
    stream.write_all(&socks_request(host, port))?;
    let mut replies = [0; 12];
    stream.read_exact(&mut replies)?;
    if replies[3] != 0 {
        return Err(Refused::Code(replies[3]));
    }
    let mut greeting = String::new();
    io::BufRead::read_line(&mut io::BufReader::new(&stream), &mut greeting)?;
    Ok(Connection {
        socket: stream.into(),
        seen: serde_json::from_str(&greeting).expect("a greeting"),
    })
}

pub fn socks(client: &Host, host: &str, port: u16) -> Result<Connection, Refused> {
    socks_on(http::connect(client, door(V4))?, host, port)
}

/// Sends `request` to the explicit proxy, and reads until it closes.
pub fn say(client: &Host, request: &[u8]) -> String {
    let mut stream = http::connect(client, door(V4)).unwrap();
    stream.write_all(request).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}

/// Answers each request with its host's name and the client's address.
pub struct Web {
    heads: Arc<Mutex<Vec<String>>>,
    _worker: Worker,
}

impl Web {
    pub fn start(host: &Host, at: SocketAddr) -> Self {
        let socket = bind(host, Type::STREAM, at);
        socket.listen(64).unwrap();
        let (heads, name) = (Arc::<Mutex<Vec<String>>>::default(), host.name().to_owned());
        let seen = heads.clone();
        let worker = Worker::on_readable(TcpListener::from(socket), move |listener| {
            let (mut stream, from) = listener.accept().unwrap();
            let (seen, body) = (seen.clone(), format!("{name} saw {}\n", from.ip()));
            thread::spawn(move || {
                while let Ok(head) = read_head(&stream) {
                    seen.lock().unwrap().push(head);
                    let length = body.len();
                    let _ = write!(
                        stream,
                        "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{body}"
                    );
                }
            });
        });
        Self {
            heads,
            _worker: worker,
        }
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}

/// What curl prints, or its exit code.
pub fn curl(client: &Host, arguments: &str) -> Result<String, i32> {
    let mut command = client.command("curl");
    command.env_clear().env("PATH", "/usr/bin:/bin");
    command
        .args(["-q", "-sg", "--max-time", "60"])
        .args(arguments.split(' '));
    let output = command.output().expect("running curl");
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        code => Err(code.unwrap_or(-1)),
    }
}

//! A pod, a proxy's site, and an agent that sends `example.net` and the private ranges there.

use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use byway_tests::{
    http,
    lab::{
        Byway, Connection, Counter, Family, Host, Lab, Pod, PodNetwork, Process, Transport,
        addresses::{PRIVATE, PRIVATE_NET},
        usage::private_kib,
        wait_for, wait_until,
    },
    proxies::{API, HTTP_PORT, Puppet, SOCKS_PORT, Site, SquidRules},
};
use serde_json::Value;
use socket2::SockRef;

pub const ESTABLISHED: &str = "HTTP/1.1 200 Connection established\r\n\r\n";
pub const USER: &str = "CORP\\j doe@ü";
pub const PASSWORD: &str = "p:a@s/s \"w%20ö#rd'";
const HEALTH: &str = "127.0.0.1:9000";

pub struct Scene {
    pub byway: Byway,
    pub site: Site,
    pub pod: Pod,
    pub lab: Lab,
}

#[derive(Clone, Copy, Debug)]
pub enum Real {
    Squid,
    Dante,
}

pub fn config(exits: &str, via: &str) -> String {
    let (v4, v6) = (PRIVATE_NET.v4, PRIVATE_NET.v6);
    format!(
        "exits: {{{exits}}}\nroutes: [{{name: out, match: ['*.example.net', {v4}, '{v6}'], via: [{via}]}}]\n"
    )
}

impl Scene {
    /// With no proxy and no agent yet.
    pub fn new() -> Self {
        Self::on(PodNetwork::Routed)
    }

    pub fn on(network: PodNetwork) -> Self {
        let lab = Lab::new(network);
        Self {
            byway: lab.byway(&["--health-listen", HEALTH]),
            site: Site::new(&lab, 1),
            pod: lab.pod(),
            lab,
        }
    }

    pub fn with_puppet() -> (Self, Puppet) {
        let mut scene = Self::new();
        let puppet = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT));
        scene.start_with(&scene.site.http_url(), "");
        (scene, puppet)
    }

    /// With the proxy's process, and a server behind it on port 443.
    pub fn with_real(proxy: Real) -> (Self, Process, Puppet) {
        let mut scene = Self::new();
        let site = &scene.site;
        let server = Puppet::listen(&site.host, PRIVATE.at(Family::V4, 443));
        let (process, url) = match proxy {
            Real::Squid => (site.squid(SquidRules::default()).process, site.http_url()),
            Real::Dante => (site.dante(), site.socks_url()),
        };
        scene.start_with(&url, "");
        (scene, process, server)
    }

    /// The one exit is `corp`, and `more` are its other fields.
    pub fn start_with(&mut self, url: &str, more: &str) {
        self.start(&config(
            &format!("corp: {{proxy: '{url}', {more}}}"),
            "corp",
        ));
    }

    pub fn start(&mut self, config: &str) {
        self.byway.write_config(config);
        self.byway.start();
        self.byway.wait_for_pod(&self.pod);
    }

    /// Writes a file in one step, and gives its path.
    pub fn file(&self, name: &str, text: &str) -> PathBuf {
        let (draft, path) = (
            self.lab.dir().join("secret-draft"),
            self.lab.dir().join(name),
        );
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, text).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    pub fn credentials(&self, text: &str) -> String {
        format!(
            "credentials: {{file: {}}}",
            self.file("login", text).display()
        )
    }

    /// The IPv4 address that the pod is told.
    pub fn address(&self, name: &str, port: u16) -> SocketAddr {
        resolve(&self.pod, name, port)
            .into_iter()
            .find(SocketAddr::is_ipv4)
            .unwrap()
    }

    pub fn dial(&self, name: &str, port: u16) -> TcpStream {
        http::connect(&self.pod, self.address(name, port)).unwrap()
    }

    /// To the lab's own kind of server.
    pub fn connect(&self, name: &str, port: u16) -> io::Result<Connection> {
        self.pod.connect(Transport::Tcp, self.address(name, port))
    }

    /// The pod's end, and the proxy's.
    pub fn tunnel(&self, puppet: &Puppet) -> (TcpStream, TcpStream) {
        let client = self.dial(API, 443);
        let (proxy, _) = puppet.next_request();
        send(&proxy, ESTABLISHED);
        send(&proxy, "!");
        expect(&client, "!");
        (client, proxy)
    }

    /// The pod's end and the server's, through a real proxy.
    pub fn reach(&self, server: &Puppet) -> (TcpStream, TcpStream) {
        let (client, server) = (self.dial(API, 443), server.accept());
        send(&server, "!");
        expect(&client, "!");
        (client, server)
    }

    /// Counts the segments with this flag that the node sends to the proxy.
    pub fn count_at_proxy(&self, flag: &str) -> Counter {
        let filter = format!("tcp dport {{ {HTTP_PORT}, {SOCKS_PORT} }} tcp flags & {flag} != 0");
        Counter::new(&self.site.host, &filter)
    }

    #[track_caller]
    pub fn assert_reset(&self, name: &str, port: u16) {
        let error = self.connect(name, port).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
    }

    pub fn text(&self, subcommand: &str) -> String {
        let output = self.byway.command(subcommand).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn json(&self, subcommand: &str) -> Value {
        let output = self.byway.command(subcommand).args(["-o", "json"]).output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    }

    pub fn get(&self, path: &str) -> io::Result<http::Answer> {
        let stream = http::connect(&self.lab.node, HEALTH.parse().unwrap())?;
        http::send(stream, &format!("GET {path}"), "")
    }

    pub fn failures(&self, cause: &str) -> u64 {
        self.json("status")["relay_failures"]["corp"][cause]["count"]
            .as_u64()
            .unwrap_or(0)
    }

    #[track_caller]
    pub fn wait_for_failures(&self, cause: &str, count: u64) {
        wait_until(&format!("{count} of {cause}"), || {
            self.failures(cause) == count
        });
    }

    #[track_caller]
    pub fn wait_for_relayed(&self, count: usize) {
        wait_until(&format!("{count} are relayed"), || {
            self.json("status")["relayed"] == count
        });
    }

    #[track_caller]
    pub fn wait_for_status(&self, words: &str) {
        wait_until(&format!("status says {words:?}"), || {
            self.text("status").contains(words)
        });
    }

    #[track_caller]
    pub fn wait_for_no_problem(&self) {
        wait_until("no problem is left", || {
            self.byway.status().problems.is_empty()
        });
    }

    #[track_caller]
    pub fn wait_for_connection(&self, port: u16) -> Connection {
        wait_for("a connection gets through", || self.connect(API, port).ok())
    }

    /// All that byway has printed, serves or stores.
    pub fn all_output(&self) -> String {
        let views = ["status", "exits", "routes", "flows", "names"];
        let mut all: String = views
            .map(|it| self.text(it) + &self.json(it).to_string())
            .concat();
        for file in fs::read_dir(&self.byway.state_dir).unwrap() {
            all += &fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        }
        all + &self.byway.log() + &self.get("/metrics").unwrap().body
    }
}

pub fn resolve(host: &Host, name: &str, port: u16) -> Vec<SocketAddr> {
    host.enter(|| (name, port).to_socket_addrs())
        .unwrap()
        .collect()
}

#[track_caller]
pub fn send(mut stream: &TcpStream, text: &str) {
    stream.write_all(text.as_bytes()).unwrap();
}

#[track_caller]
pub fn expect(mut stream: &TcpStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), text);
}

/// What is left to read, and whether a FIN or an error ends it.
pub fn rest(mut stream: &TcpStream) -> (String, Result<(), ErrorKind>) {
    let mut bytes = Vec::new();
    let ending = stream
        .read_to_end(&mut bytes)
        .map(drop)
        .map_err(|it| it.kind());
    (String::from_utf8_lossy(&bytes).into_owned(), ending)
}

pub fn finished(text: &str) -> (String, Result<(), ErrorKind>) {
    (text.to_owned(), Ok(()))
}

pub fn reset_after(text: &str) -> (String, Result<(), ErrorKind>) {
    (text.to_owned(), Err(ErrorKind::ConnectionReset))
}

pub fn reset(stream: TcpStream) {
    SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}

/// The agent's resident memory that no file backs, in KiB.
pub fn memory(byway: &mut Byway) -> u64 {
    private_kib(byway.process().id())
}

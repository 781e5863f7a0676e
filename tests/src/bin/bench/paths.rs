//! The ways from a client to a server that are compared. Each has a lab of its own, with a veth
//! as an ideal tunnel:
//!
//! ```text
//! bare wire            client ═══ server
//! byway, masquerade    pod ── node ═══ server
//! proxy pod            pod ── node ── proxy pod ═══ server
//! SOCKS5 sidecar       pod (client ── microsocks) ═══ server
//! ```

use std::fmt::Write;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};

use byway_tests::lab::addresses::{PRIVATE, PRIVATE_NET};
use byway_tests::lab::{Byway, Dual, Host, Lab, PATIENCE, Process, run, wait_until};
use socket2::{Domain, Socket, Type};

use crate::socks;

pub const BYWAY: &str = "byway";
pub const SERVER: IpAddr = IpAddr::V4(PRIVATE.v4);
/// The near end of the tunnel. The server has no route to anything else.
pub const TUNNEL: Dual = PRIVATE.sibling(2);

const SERVICES: u8 = 200;
const MASQUERADE: &str = "iptables -t nat -A POSTROUTING -o tunnel -j MASQUERADE";

pub struct Path {
    pub name: &'static str,
    pub client: Host,
    pub server: Host,
    /// The address that the client dials.
    pub target: IpAddr,
    carrier: Carrier,
    _lab: Lab,
}

/// What carries the traffic, where that is more than the kernel's own rules.
enum Carrier {
    Kernel,
    Byway(Box<Byway>),
    ProxyPod { _pod: Host },
    Socks { _proxy: Process },
}

pub fn all() -> [Path; 5] {
    [bare_wire(), byway(), masquerade(), proxy_pod(), sidecar()]
}

impl Path {
    pub fn carries_udp(&self) -> bool {
        !matches!(self.carrier, Carrier::Socks { .. })
    }

    /// Connects to the server. The calling thread must be inside the client's host.
    pub fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let target = SocketAddr::new(self.target, port);
        if let Carrier::Socks { .. } = self.carrier {
            return socks::connect(socket, target);
        }
        socket.connect(&target.into())?;
        Ok(socket.into())
    }

    /// Fails if byway's figures are not those of its fast path.
    pub fn check_use(&self) {
        if let Carrier::Byway(byway) = &self.carrier {
            let flows = byway.flows();
            assert!(!flows.is_empty(), "byway carried no flow");
            let slow = flows.iter().find(|flow| flow.path != "fast");
            assert!(slow.is_none(), "not on the fast path: {slow:?}");
        }
    }

    /// A path whose tunnel begins in `entrance`.
    fn new(name: &'static str, lab: Lab, client: &Host, entrance: &Host) -> Self {
        let server = lab.host("server");
        entrance.wire("tunnel", &server, "eth0");
        entrance.bring_up("tunnel", TUNNEL);
        server.bring_up("eth0", PRIVATE);
        entrance.wait_for_link("tunnel");
        server.wait_for_link("eth0");
        Self::between(name, lab, client, server)
    }

    /// A path that the caller has laid.
    pub fn between(name: &'static str, lab: Lab, client: &Host, server: Host) -> Self {
        Self {
            name,
            client: client.clone(),
            server,
            target: SERVER,
            carrier: Carrier::Kernel,
            _lab: lab,
        }
    }
}

fn bare_wire() -> Path {
    let lab = Lab::default();
    let client = lab.host("client");
    Path::new("bare wire", lab, &client, &client)
}

fn byway() -> Path {
    let lab = kubernetes_node();
    let (pod, node) = (lab.pod(), lab.node.clone());
    let mut byway = lab.byway(&[]);
    let path = Path::new(BYWAY, lab, &pod, &node);
    byway.write_config(&format!(
        "exits: {{tunnel: {{interface: tunnel}}}}\nroutes: [{{match: {}, via: tunnel}}]\n",
        PRIVATE_NET.v4
    ));
    byway.start();
    byway.wait_for_pod(&pod);
    Path {
        carrier: Carrier::Byway(Box::new(byway)),
        ..path
    }
}

fn masquerade() -> Path {
    let lab = kubernetes_node();
    let (pod, node) = (lab.pod(), lab.node.clone());
    node.run(MASQUERADE);
    Path::new("iptables masquerade", lab, &pod, &node)
}

/// The client dials the proxy's own address, as it would through a headless Service.
fn proxy_pod() -> Path {
    let lab = kubernetes_node();
    let (pod, proxy) = (lab.pod(), lab.pod());
    proxy.forward();
    proxy.run(&format!(
        "iptables -t nat -A PREROUTING -i eth0 -j DNAT --to-destination {SERVER}"
    ));
    proxy.run(MASQUERADE);
    let path = Path::new("proxy pod with DNAT", lab, &pod, &proxy);
    Path {
        target: proxy.address.v4.into(),
        carrier: Carrier::ProxyPod {
            _pod: Host::clone(&proxy),
        },
        ..path
    }
}

/// The sidecar holds the tunnel itself, so its traffic is spared the node.
fn sidecar() -> Path {
    let lab = Lab::default();
    let pod = lab.pod();
    let mut command = pod.command("microsocks");
    command.args([
        "-i",
        &socks::PROXY.ip().to_string(),
        "-p",
        &socks::PROXY.port().to_string(),
    ]);
    // It logs each connection, which should cost it as little as can be.
    let mut proxy = Process::start(command, "/dev/null".as_ref());
    wait_until("microsocks listens", || {
        assert_eq!(proxy.exit_status(), None, "microsocks ended");
        pod.run("ss -Hltn").contains(&socks::PROXY.to_string())
    });
    let path = Path::new("SOCKS5 sidecar", lab, &pod, &pod);
    Path {
        carrier: Carrier::Socks { _proxy: proxy },
        ..path
    }
}

/// A node with the rules that kube-proxy's iptables mode puts in every forwarded packet's way.
pub fn kubernetes_node() -> Lab {
    let mut rules = String::from("*nat\n:KUBE-SERVICES - [0:0]\n-A PREROUTING -j KUBE-SERVICES\n");
    for service in 1..=SERVICES {
        let dialled = format!("-d 10.96.1.{service}/32 -p tcp --dport 80");
        writeln!(
            rules,
            "-A KUBE-SERVICES {dialled} -j DNAT --to-destination 10.244.2.{service}"
        )
        .expect("writing to a string");
    }
    rules += "COMMIT\n*filter\n\
              -A FORWARD -m conntrack --ctstate INVALID -j DROP\n\
              -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
              COMMIT\n";
    let lab = Lab::default();
    run(&mut lab.node.command("iptables-restore"), &rules);
    lab
}

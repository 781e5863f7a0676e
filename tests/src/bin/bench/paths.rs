//! The ways from a client to a server that are compared. Each has a lab of its own, with a veth
//! as an ideal tunnel:
//!
//! ```text
//! bare wire                   client ═══ server
//! floor, byway, masquerade    pod ── node ═══ server
//! proxy pod                   pod ── node ── proxy pod ═══ server
//! SOCKS5 sidecar              pod (client ── microsocks) ═══ server
//! ```

use std::any::Any;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::{env, io, process::Command};

use byway_tests::lab::addresses::{PRIVATE, PRIVATE_NET};
use byway_tests::lab::{Byway, Dual, Host, Lab, PATIENCE, PodNetwork, Process, run, wait_until};
use byway_tests::vm::{self, Kernel};
use socket2::{Domain, Socket, Type};

use crate::load::Measure;
use crate::turns::{self, Pace};
use crate::{chart, floor, socks, table};

pub const SERVER: IpAddr = IpAddr::V4(PRIVATE.v4);
/// The near end of the tunnel. The server has no route to anything else.
pub const TUNNEL: Dual = PRIVATE.sibling(2);

/// The server answers for these 32,768 addresses too.
const MANY: Ipv4Addr = Ipv4Addr::new(100, 64, 128, 0);
pub const EXITS: &str = "exits: {tunnel: {interface: tunnel}}\n";
const SERVICES: u8 = 200;
const MASQUERADE: &str = "iptables -t nat -A POSTROUTING -o tunnel -j MASQUERADE";

pub struct Path {
    pub name: &'static str,
    pub client: Host,
    pub server: Host,
    pub server_address: IpAddr,
    /// The address that the client dials.
    pub target: IpAddr,
    is_socks: bool,
    /// What must last as long as the path.
    _parts: Vec<Box<dyn Any + Send + Sync>>,
}

pub fn measure(pace: Pace, chart: Option<&std::path::Path>) -> String {
    let (ours, byway) = byway(kubernetes_node(), &[]);
    let mut paths = [
        bare_wire(),
        ours,
        floor(),
        masquerade(kubernetes_node()),
        proxy_pod(),
        sidecar(),
    ];
    let rows = turns::take(&paths.each_ref(), &Measure::ALL, pace);
    if let Some(file) = chart {
        chart::draw(file, &Measure::ALL, &rows).expect("drawing the chart");
    }
    let others = rows.iter().filter(|row| row.name != rows[1].name);
    let mut ratios: String = others
        .map(|row| table::ratios(row.name, &rows[1], row))
        .collect();

    for path in &mut paths {
        (path.target, path.server_address) = (PRIVATE.v6.into(), PRIVATE.v6.into());
    }
    let [_, ours, floor, masquerade, ..] = &paths;
    let over_ipv6 = turns::take(&[ours, floor, masquerade], &Measure::ALL, pace);
    for row in &over_ipv6[1..] {
        ratios += &table::ratios(&format!("{}, IPv6", row.name), &over_ipv6[0], row);
    }
    check_use(&byway);
    let head = table::head("byway against", &Measure::ALL);
    format!("{}\n{head}{ratios}", table::medians(&Measure::ALL, &rows))
}

/// This kernel may have no netkit, so the program runs again in a guest.
pub fn measure_on_netkit(pace: Pace) -> String {
    if !vm::is_guest() {
        let mut again = Command::new(env::current_exe().expect("this program's path"));
        let (rounds, span) = (pace.rounds.to_string(), pace.span.as_millis().to_string());
        again.args(["--netkit", "--rounds", &rounds, "--milliseconds", &span]);
        let outcome = vm::run(Kernel::Linux6_12, &again, |_| {}).expect("a guest");
        assert_eq!(outcome.exit_code, 0, "{}", outcome.console);
        let table = outcome.console.lines().filter(|line| line.starts_with('|'));
        return table.map(|line| line.to_owned() + "\n").collect();
    }
    let node = || {
        let lab = Lab::new(PodNetwork::RoutedNetkit);
        add_kube_proxy_rules(&lab.node);
        lab
    };
    let (ours, byway) = byway(node(), &[]);
    let rows = turns::take(&[&ours, &masquerade(node())], &Measure::TO_ONE_SERVER, pace);
    check_use(&byway);
    table::head("byway against", &Measure::TO_ONE_SERVER)
        + &table::ratios("iptables masquerade, netkit", &rows[0], &rows[1])
}

pub fn byway(lab: Lab, flags: &[&str]) -> (Path, Byway) {
    let pod = lab.pod();
    let path = Path::new("byway", &lab, &pod, &lab.node);
    let byway = lab.agent_with(&one_route(), flags);
    byway.wait_for_pod(&pod);
    (path.keeping(lab), byway)
}

pub fn floor() -> Path {
    let lab = kubernetes_node();
    let pod = lab.pod();
    let path = Path::new("the floor", &lab, &pod, &lab.node);
    path.keeping((floor::attach(&lab.node, &pod, TUNNEL, PRIVATE), lab))
}

pub fn one_route() -> String {
    format!(
        "{EXITS}routes: [{{match: [{}, '{}'], via: tunnel}}]\n",
        PRIVATE_NET.v4, PRIVATE_NET.v6
    )
}

/// Fails if byway's figures are not those of its fast path.
pub fn check_use(byway: &Byway) {
    let flows = byway.flows();
    assert!(!flows.is_empty(), "byway carried no flow");
    let slow = flows.iter().find(|flow| flow.path != "fast");
    assert!(slow.is_none(), "not on the fast path: {slow:?}");
}

impl Path {
    /// microsocks has no UDP, and a buffer so small that its throughput says nothing about sidecars.
    pub fn allows(&self, measure: Measure) -> bool {
        match measure {
            Measure::Datagrams | Measure::Throughput => !self.is_socks,
            Measure::ConnectionsAfar => self.target.is_ipv4(),
            _ => true,
        }
    }

    pub fn family(&self) -> byway_tests::lab::Family {
        byway_tests::lab::Family::of(self.target)
    }

    /// Connects to the server. The calling thread must be inside the client's host.
    pub fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_to(SocketAddr::new(self.target, port))
    }

    pub fn connect_to(&self, target: SocketAddr) -> io::Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        if self.is_socks {
            return socks::connect(socket, target);
        }
        socket.connect(&target.into())?;
        Ok(socket.into())
    }

    /// A proxy pod stands for one server, so its address stands in for those of many such pods.
    pub fn many_targets(&self) -> impl Iterator<Item = IpAddr> {
        let target = |index| match self.target == self.server_address {
            true => Ipv4Addr::from_bits(MANY.to_bits() + index).into(),
            false => self.target,
        };
        (1..(1 << 15) - 1).map(target).cycle()
    }

    /// A path whose tunnel begins in `entrance`.
    pub fn new(name: &'static str, lab: &Lab, client: &Host, entrance: &Host) -> Self {
        let server = lab.host("server");
        entrance.wire("tunnel", &server, "eth0");
        entrance.bring_up("tunnel", TUNNEL);
        server.bring_up("eth0", PRIVATE);
        entrance.wait_for_link("tunnel");
        server.wait_for_link("eth0");
        server.ip(&format!("route add local {MANY}/17 dev lo"));
        entrance.ip(&format!("route add {MANY}/17 via {SERVER}"));
        Self::between(name, client, &server, SERVER)
    }

    /// A path that the caller has laid.
    pub fn between(name: &'static str, client: &Host, server: &Host, address: IpAddr) -> Self {
        Self {
            name,
            client: client.clone(),
            server: server.clone(),
            server_address: address,
            target: address,
            is_socks: false,
            _parts: Vec::new(),
        }
    }

    pub fn keeping(mut self, part: impl Any + Send + Sync) -> Self {
        self._parts.push(Box::new(part));
        self
    }
}

fn bare_wire() -> Path {
    let lab = Lab::default();
    let client = lab.host("client");
    Path::new("bare wire", &lab, &client, &client).keeping(lab)
}

pub fn masquerade(lab: Lab) -> Path {
    lab.node.run(MASQUERADE);
    lab.node.run(&MASQUERADE.replace("iptables", "ip6tables"));
    // Many flows wait long for their turns.
    lab.node.sysctl("netfilter/nf_conntrack_udp_timeout", "120");
    Path::new("iptables masquerade", &lab, &lab.pod(), &lab.node).keeping(lab)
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
    let mut path = Path::new("proxy pod with DNAT", &lab, &pod, &proxy);
    path.target = proxy.address.v4.into();
    path.keeping((proxy, lab))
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
        pod.is_listening(socks::PROXY.port())
    });
    let mut path = Path::new("SOCKS5 sidecar", &lab, &pod, &pod);
    path.is_socks = true;
    path.keeping((proxy, lab))
}

pub fn kubernetes_node() -> Lab {
    let lab = Lab::default();
    add_kube_proxy_rules(&lab.node);
    lab
}

/// Those that its iptables mode puts in every forwarded packet's way.
pub fn add_kube_proxy_rules(node: &Host) {
    for (program, services, pods) in [
        ("iptables-restore", "10.96.1.", "10.244.2."),
        ("ip6tables-restore", "fd00:96::1:", "fd00:244:2::"),
    ] {
        let mut rules =
            String::from("*nat\n:KUBE-SERVICES - [0:0]\n-A PREROUTING -j KUBE-SERVICES\n");
        for service in 1..=SERVICES {
            let dialled = format!("-d {services}{service} -p tcp --dport 80");
            writeln!(
                rules,
                "-A KUBE-SERVICES {dialled} -j DNAT --to-destination {pods}{service}"
            )
            .expect("writing to a string");
        }
        rules += "COMMIT\n*filter\n\
                  -A FORWARD -m conntrack --ctstate INVALID -j DROP\n\
                  -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
                  COMMIT\n";
        run(&mut node.command(program), &rules);
    }
}

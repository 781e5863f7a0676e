//! Lookups from a pod, on a node with byway and on one without.

use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use byway_tests::dns::{ClusterDns, Question, Stub, Tap, addresses_in};
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Byway, Exit, ExitKind, Family, Lab, PATIENCE, Pod};
use hickory_proto::rr::RecordType;

use crate::paths::kubernetes_node;
use crate::table::{quartiles, with_commas};

const NAMES: usize = 100;
const IN_FLIGHT: usize = 32;
const CONFIG: &str = "exits: {tunnel: {interface: tunnel}}
routes: [{match: [git.example.com, '*.corp.example.com'], via: tunnel}]
";

#[derive(Clone, Copy)]
enum Load {
    /// As dnsperf asks.
    Pipelined,
    /// As libc asks.
    SocketEach,
}

struct Case {
    heading: &'static str,
    is_routed: bool,
    load: Load,
}

const CASES: [Case; 4] = [
    Case::new("routed, 32 at a time", true, Load::Pipelined),
    Case::new("routed, a socket each", true, Load::SocketEach),
    Case::new("unrouted, 32 at a time", false, Load::Pipelined),
    Case::new("unrouted, a socket each", false, Load::SocketEach),
];

impl Case {
    const fn new(heading: &'static str, is_routed: bool, load: Load) -> Self {
        Self {
            heading,
            is_routed,
            load,
        }
    }

    fn queries(&self) -> Vec<Vec<u8>> {
        let domain = match self.is_routed {
            true => "corp.example.com",
            false => "many.svc.cluster.local",
        };
        let query = |number| Question::new(&format!("app-{number}.{domain}"), RecordType::A);
        (0..NAMES).map(|number| query(number).encode()).collect()
    }
}

struct Node {
    byway: Option<Byway>,
    pod: Pod,
    dns: ClusterDns,
    _exit: Exit,
    _lab: Lab,
}

impl Node {
    fn new(with_byway: bool) -> Self {
        let lab = kubernetes_node();
        lab.dns.set_ttl(300);
        lab.dns.set("git.example.com", &PRIVATE.both());
        lab.dns.set("*.corp.example.com", &PRIVATE.both());
        let resolver = ClusterDns::address(Family::V4).to_string();
        Self {
            pod: lab.pod(),
            dns: ClusterDns::start(&lab),
            _exit: lab.exit(ExitKind::Ethernet, "tunnel"),
            byway: with_byway.then(|| lab.agent_with(CONFIG, &["--resolver", &resolver])),
            _lab: lab,
        }
    }

    /// Fills the caches, and checks that the one who answers is the one to be measured.
    fn prime(&self, case: &Case, queries: &[Vec<u8>]) {
        let stub = Stub::new(&self.pod, ClusterDns::address(Family::V4));
        let tap = Tap::new(&self.dns.pod);
        for query in queries {
            assert_eq!(addresses_in(&stub.exchange(query)).len(), 1);
            let by_byway = tap.take(self.pod.address).is_empty();
            assert_eq!(by_byway, case.is_routed && self.byway.is_some());
        }
    }

    fn rate(&self, case: &Case, span: Duration) -> f64 {
        let queries = case.queries();
        self.prime(case, &queries);
        let rate = self.pod.enter(|| lookups(case.load, &queries, span));
        rate.unwrap_or_else(|error| panic!("{}: {error}", case.heading))
    }
}

/// A Markdown table. The caller has pinned this process to one core.
pub fn measure(rounds: u16, span: Duration) -> String {
    eprintln!("==> Looking up names");
    let nodes = [true, false].map(Node::new);
    let mut samples = CASES.map(|_| Vec::new());
    for round in 0..=usize::from(rounds) {
        for (case, samples) in CASES.iter().zip(&mut samples) {
            let mut rates = [0.0; 2];
            // Each node takes its turn at going first.
            for index in [round % 2, (round + 1) % 2] {
                rates[index] = nodes[index].rate(case, span);
            }
            samples.extend((round > 0).then_some(rates));
        }
    }

    let mut table = String::from(
        "| Lookups/s | With byway | CoreDNS alone | Ratio: median (quartiles) |\n|---|--:|--:|--:|\n",
    );
    for (case, samples) in CASES.iter().zip(samples) {
        let spread = |of: fn(&[f64; 2]) -> f64| {
            quartiles(samples.iter().map(of).collect()).expect("a round")
        };
        let median = |of| with_commas(spread(of)[1].round() as u64);
        let [low, middle, high] = spread(|[with, without]| with / without);
        table += &format!(
            "| {} | {} | {} | {middle:.2} ({low:.2}–{high:.2}) |\n",
            case.heading,
            median(|rates| rates[0]),
            median(|rates| rates[1]),
        );
    }
    table
}

fn lookups(load: Load, queries: &[Vec<u8>], span: Duration) -> io::Result<f64> {
    let (mut queries, mut socket) = (queries.iter().cycle(), connect()?);
    let (start, mut answered) = (Instant::now(), 0);
    while answered == 0 || start.elapsed() < span {
        let batch = match load {
            Load::Pipelined => IN_FLIGHT,
            Load::SocketEach => {
                socket = connect()?;
                1
            }
        };
        for query in queries.by_ref().take(batch) {
            socket.send(query)?;
        }
        for _ in 0..batch {
            let mut reply = [0; 512];
            socket.recv(&mut reply)?;
            // NOERROR, and one record.
            if reply[3] & 0xf != 0 || reply[6..8] != [0, 1] {
                return Err(io::Error::other("a reply without the address"));
            }
        }
        answered += batch;
    }
    Ok(answered as f64 / start.elapsed().as_secs_f64())
}

fn connect() -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(("0.0.0.0", 0))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(ClusterDns::address(Family::V4))?;
    Ok(socket)
}

//! Lookups from a pod, on a node with byway and on one without.

use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use byway_tests::dns::{ClusterDns, Question, Stub, Tap, addresses_in};
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Byway, Exit, ExitKind, Family, Lab, PATIENCE, Pod, wait_until};
use hickory_proto::rr::RecordType;

use crate::paths::kubernetes_node;
use crate::table::{crossed, head_of, line, median, with_commas};
use crate::turns::{Pace, TURNS};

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    RoutedNames,
    ServiceNames,
    /// Service names with byway on neither node, which shows the method's own error.
    Nothing,
}

struct Case {
    heading: &'static str,
    subject: Subject,
    load: Load,
}

const CASES: [Case; 6] = {
    use {Load::*, Subject::*};
    [
        Case::new("routed, 32 at a time", RoutedNames, Pipelined),
        Case::new("routed, a socket each", RoutedNames, SocketEach),
        Case::new("unrouted, 32 at a time", ServiceNames, Pipelined),
        Case::new("unrouted, a socket each", ServiceNames, SocketEach),
        Case::new("control, 32 at a time", Nothing, Pipelined),
        Case::new("control, a socket each", Nothing, SocketEach),
    ]
};

impl Case {
    const fn new(heading: &'static str, subject: Subject, load: Load) -> Self {
        Self {
            heading,
            subject,
            load,
        }
    }

    fn is_routed(&self) -> bool {
        self.subject == Subject::RoutedNames
    }

    fn queries(&self) -> Vec<Vec<u8>> {
        let domain = match self.is_routed() {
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
    lab: Lab,
}

impl Node {
    fn new() -> Self {
        let lab = kubernetes_node();
        lab.dns.set_ttl(300);
        lab.dns.set("git.example.com", &PRIVATE.both());
        lab.dns.set("*.corp.example.com", &PRIVATE.both());
        Self {
            byway: None,
            pod: lab.pod(),
            dns: ClusterDns::start(&lab),
            _exit: lab.exit(ExitKind::Ethernet, "tunnel"),
            lab,
        }
    }

    fn install(&mut self) {
        let resolver = ClusterDns::address(Family::V4).to_string();
        let byway = self.lab.agent_with(CONFIG, &["--resolver", &resolver]);
        byway.wait_for_pod(&self.pod);
        byway.wait_for_pod(&self.dns.pod);
        self.byway = Some(byway);
    }

    fn uninstall(&mut self) {
        let mut byway = self.byway.take().expect("an agent");
        byway.stop();
        byway.cleanup();
    }

    /// Fills the caches, and checks that the one who answers is the one to be measured.
    fn prime(&self, case: &Case, queries: &[Vec<u8>]) {
        // A port that conntrack remembers skips the Service rules, which would favour the node
        // that has passed more queries.
        self.lab.node.run("conntrack --flush");
        let stub = Stub::new(&self.pod, ClusterDns::address(Family::V4));
        let tap = Tap::new(&self.dns.pod);
        for query in queries {
            // A pod's first queries for a routed name go to its server, for policies by name to see.
            wait_until("the one to be measured answers", || {
                assert_eq!(addresses_in(&stub.exchange(query)).len(), 1);
                tap.take(self.pod.address).is_empty() == (case.is_routed() && self.byway.is_some())
            });
        }
    }

    fn rate(&self, case: &Case, queries: &[Vec<u8>], span: Duration) -> f64 {
        let rate = self.pod.enter(|| lookups(case.load, queries, span));
        rate.unwrap_or_else(|error| panic!("{}: {error}", case.heading))
    }
}

/// The rates of the node under test and of the other, a moment apart.
type Pair = [f64; 2];

fn pairs(nodes: [&Node; 2], case: &Case, rounds: u16, span: Duration) -> Vec<Pair> {
    let (queries, mut pairs) = (case.queries(), Vec::new());
    // A gap of several times needs fewer samples than one of a hundredth.
    let rounds = if case.is_routed() {
        rounds.div_ceil(5)
    } else {
        rounds
    };
    for _ in 0..rounds {
        nodes.iter().for_each(|node| node.prime(case, &queries));
        for turn in 0..TURNS as usize {
            let mut pair = Pair::default();
            // Each node takes its turn at going first.
            for index in [turn % 2, (turn + 1) % 2] {
                pair[index] = nodes[index].rate(case, &queries, span / TURNS);
            }
            pairs.push(pair);
        }
    }
    pairs
}

/// A Markdown table. The caller has pinned this process to one core.
pub fn measure(Pace { rounds, span }: Pace) -> String {
    let mut nodes = [Node::new(), Node::new()];
    // No two CoreDNS processes are quite as fast, so each node has byway for half of the run.
    let halves = [0, 1].map(|tested| {
        let samples = CASES.map(|case| {
            match (
                case.subject == Subject::Nothing,
                nodes[tested].byway.is_some(),
            ) {
                (false, false) => nodes[tested].install(),
                (true, true) => nodes[tested].uninstall(),
                _ => {}
            }
            pairs([&nodes[tested], &nodes[1 - tested]], &case, rounds, span)
        });
        assert!(nodes[tested].byway.is_none(), "the controls come last");
        samples
    });

    let mut table = head_of("Lookups/s", &["With byway", "CoreDNS alone", "Ratio"]);
    for (index, case) in CASES.iter().enumerate() {
        let [first, second] = halves.each_ref().map(|half| &half[index]);
        let rate = |node: usize| {
            let rates: Vec<f64> = first.iter().chain(second).map(|pair| pair[node]).collect();
            with_commas(median(&rates).round() as u64)
        };
        let ratios = |half: &[Pair]| Vec::from_iter(half.iter().map(|pair| pair[0] / pair[1]));
        let ratio = crossed(&ratios(first), &ratios(second));
        table += &line(case.heading, [rate(0), rate(1), ratio]);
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

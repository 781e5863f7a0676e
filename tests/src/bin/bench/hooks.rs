//! Each hook's time for one packet, by `BPF_PROG_TEST_RUN` on the programs of a running agent.

use std::net::{IpAddr, SocketAddr};

use byway_tests::lab::addresses::{NODE, PRIVATE, PUBLIC};
use byway_tests::lab::tcx::{Direction, Hook, Verdict};
use byway_tests::lab::{ExitKind, Family, Lab, Server, Transport};
use etherparse::PacketBuilder;

use crate::paths::one_route;
use crate::table::{head_of, line, median};

const RUNS: usize = 2000;
const TURNS: usize = 21;
const PORT: u16 = 80;
const NEXT: i32 = -1;
const REDIRECT: i32 = 7;

pub fn measure() -> String {
    let lab = Lab::default();
    let (pod, exit) = (lab.pod(), lab.exit(ExitKind::Ethernet, "tunnel"));
    let _server = Server::start(&exit.servers, PRIVATE, PORT);
    let byway = lab.agent(&one_route());
    byway.wait_for_pod(&pod);
    let empty = Hook::new(&lab.node, "lo", Direction::Ingress);
    empty.attach_first(Verdict::Pass);
    let (private, public) = (PRIVATE.at(Family::V4, PORT), PUBLIC.at(Family::V4, PORT));
    let connections = Transport::BOTH.map(|it| pod.connect(it, private).expect("a flow"));
    let (pods, nodes) = (pod.address.at(Family::V4, 5000), NODE.at(Family::V4, 5000));
    let (veth, from_pod) = (pod.interface.as_str(), lab.node.index_of(&pod.interface));

    let row =
        |label: &str, device: &str, direction, verdict, ends: &dyn Fn(usize) -> [SocketAddr; 2]| {
            let hook = Hook::new(&lab.node, device, direction);
            let cell = |it: usize| {
                let frame = frame(Transport::BOTH[it], ends(it));
                format!(
                    "{:.0}",
                    nanoseconds([&hook, &empty], &frame, from_pod, verdict)
                )
            };
            line(label, [0, 1].map(cell))
        };
    let (out, back) = (
        |it: usize| [connections[it].local(), private],
        |it: usize| [private, connections[it].seen.from],
    );
    [
        head_of("Hook, ns for a packet", &["TCP", "UDP"]),
        row(
            "`from_pod`, carried",
            veth,
            Direction::Ingress,
            REDIRECT,
            &out,
        ),
        row(
            "`from_net`, carried",
            "tunnel",
            Direction::Ingress,
            REDIRECT,
            &back,
        ),
        row(
            "`from_pod`, unrouted",
            veth,
            Direction::Ingress,
            NEXT,
            &|_| [pods, public],
        ),
        row(
            "`to_net`, unrouted",
            "eth0",
            Direction::Egress,
            NEXT,
            &|_| [nodes, public],
        ),
        row(
            "`from_net`, unrouted",
            "eth0",
            Direction::Ingress,
            NEXT,
            &|_| [public, nodes],
        ),
        row("`to_pod`, unrouted", veth, Direction::Egress, NEXT, &|_| {
            [public, pods]
        }),
    ]
    .concat()
}

/// Less the time for an `empty` program, which is nearly all the kernel's own timing.
fn nanoseconds([hook, empty]: [&Hook; 2], frame: &[u8], arrived_by: u32, verdict: i32) -> f64 {
    let time = |hook: &Hook, verdict: i32| {
        let runs = hook.try_frame(frame, arrived_by, RUNS);
        assert!(
            runs.iter().all(|run| run.0 == verdict),
            "not {verdict}: {:?}",
            runs[0]
        );
        median(&Vec::from_iter(runs.iter().map(|run| run.1.into())))
    };
    let differences = (0..TURNS).map(|_| time(hook, verdict) - time(empty, Verdict::Pass as i32));
    median(&Vec::from_iter(differences))
}

fn frame(transport: Transport, [from, to]: [SocketAddr; 2]) -> Vec<u8> {
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(_) => panic!("{end} is not IPv4"),
    };
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(octets(from), octets(to), 64);
    let (mut frame, data) = (Vec::new(), [0; 64]);
    match transport {
        Transport::Tcp => ip
            .tcp(from.port(), to.port(), 1, 1000)
            .ack(1)
            .write(&mut frame, &data),
        Transport::Udp => ip.udp(from.port(), to.port()).write(&mut frame, &data),
    }
    .expect("a frame");
    frame
}

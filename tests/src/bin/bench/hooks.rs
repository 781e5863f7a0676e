//! Each hook's time for one packet, by `BPF_PROG_TEST_RUN` on the programs of a running agent.

use std::net::SocketAddr;

use byway_tests::lab::addresses::{NODE, PRIVATE, PUBLIC};
use byway_tests::lab::tcx::{Direction, Hook, Program, Verdict};
use byway_tests::lab::{Connection, ExitKind, Family, Lab, Server, Transport, frame};

use crate::floor;
use crate::paths::one_route;
use crate::table::{head_of, line, median, quotients};

const RUNS: usize = 500;
const TURNS: usize = 21;
const PORT: u16 = 80;
const NEXT: i32 = -1;
const REDIRECT: i32 = 7;
const CASES: [(Family, Transport); 4] = [
    (Family::V4, Transport::Tcp),
    (Family::V4, Transport::Udp),
    (Family::V6, Transport::Tcp),
    (Family::V6, Transport::Udp),
];

pub fn measure() -> String {
    let lab = Lab::default();
    let (pod, exit) = (lab.pod(), lab.exit(ExitKind::Ethernet, "tunnel"));
    let _server = Server::start(&exit.servers, PRIVATE, PORT);
    let (veth, arrived_by) = (pod.interface.as_str(), lab.node.index_of(&pod.interface));
    let program = |device: &str, direction| Hook::new(&lab.node, device, direction).first_program();
    let floors = {
        let _attached = floor::attach(&lab.node, &pod, exit.address, exit.router_address);
        [veth, "tunnel"].map(|device| program(device, Direction::Ingress))
    };
    let byway = lab.agent(&one_route());
    byway.wait_for_pod(&pod);
    Hook::new(&lab.node, "lo", Direction::Ingress).attach_first(Verdict::Pass);
    let empty = program("lo", Direction::Ingress);
    let connections =
        CASES.map(|(family, it)| pod.connect(it, PRIVATE.at(family, PORT)).expect("a flow"));

    // For each turn and each of `programs`, less the time of an empty one, which is nearly all the kernel's own timing.
    let times = |programs: &[&Program], verdict: i32, frame: &[u8]| {
        let time = |program: &Program, verdict| {
            let trial = |_| {
                let trial = program.try_frame(frame, arrived_by, 0);
                assert_eq!(trial.verdict, verdict);
                f64::from(trial.nanoseconds)
            };
            median(&Vec::from_iter((0..RUNS).map(trial)))
        };
        let mut times = vec![Vec::new(); programs.len()];
        lab.node.enter(|| {
            for _ in 0..TURNS {
                for (times, program) in times.iter_mut().zip(programs) {
                    times.push(time(program, verdict) - time(&empty, Verdict::Pass as i32));
                }
            }
        });
        times
    };
    let mut text = head_of(
        "Hook, ns for a packet",
        &["TCP", "UDP", "TCP, IPv6", "UDP, IPv6"],
    );
    let nanoseconds = |times: &[f64]| format!("{:.0}", median(times));
    type Ends = fn(&Connection, SocketAddr) -> [SocketAddr; 2];
    let routed: [(&str, &str, Ends); 2] = [
        ("from_pod", veth, |it, server| [it.local(), server]),
        ("from_net", "tunnel", |it, server| [server, it.seen.from]),
    ];
    for ((name, device, ends), floor) in routed.into_iter().zip(&floors) {
        let ours = program(device, Direction::Ingress);
        let case = |it: usize| {
            let (family, transport) = CASES[it];
            times(
                &[&ours, floor],
                REDIRECT,
                &packet(transport, ends(&connections[it], PRIVATE.at(family, PORT))),
            )
        };
        let cases = [0, 1, 2, 3].map(case);
        text += &line(
            &format!("`{name}`, routed"),
            cases.iter().map(|it| nanoseconds(&it[0])),
        );
        let floors = |it: &Vec<Vec<f64>>| {
            format!(
                "{} ({:.2} times)",
                nanoseconds(&it[1]),
                median(&quotients(&it[0], &it[1]))
            )
        };
        text += &line("the floor there", cases.iter().map(floors));
    }
    for (name, device, direction, ends) in [
        ("from_pod", veth, Direction::Ingress, [pod.address, PUBLIC]),
        ("to_net", "eth0", Direction::Egress, [NODE, PUBLIC]),
        ("from_net", "eth0", Direction::Ingress, [PUBLIC, NODE]),
        ("to_pod", veth, Direction::Egress, [PUBLIC, pod.address]),
    ] {
        let ours = program(device, direction);
        let case = |(family, transport)| {
            nanoseconds(
                &times(
                    &[&ours],
                    NEXT,
                    &packet(transport, ends.map(|it| it.at(family, 5000))),
                )[0],
            )
        };
        text += &line(&format!("`{name}`, unrouted"), CASES.map(case));
    }
    text
}

fn packet(transport: Transport, ends @ [from, to]: [SocketAddr; 2]) -> Vec<u8> {
    let (ip, mut frame, data) = (frame::headers(ends, 64), Vec::new(), [0; 64]);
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

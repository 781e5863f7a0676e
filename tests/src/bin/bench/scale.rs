//! A node with many destinations, pods and flows, beside one with ten of each.

use std::fmt::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::thread;
use std::time::Duration;

use byway_tests::lab::{Byway, Lab, Pod, bind};
use socket2::Type;

use crate::load::Measure;
use crate::paths::{Path, SERVER, check_use, kubernetes_node, one_route};
use crate::table::{self, with_commas};
use crate::turns::{self, Pace};

struct Size {
    destinations: u32,
    pods: u32,
    flows: u32,
}

/// `--udp-idle` applies only to a flow that has a datagram this long after its first.
const UNTIL_A_STREAM: Duration = Duration::from_millis(2100);

struct Node {
    byway: Byway,
    path: Path,
    flows: u32,
    _pods: Vec<Pod>,
    _lab: Lab,
}

pub fn measure(pace: Pace, shrink: u32) -> String {
    let many = Size {
        destinations: 100_000 / shrink,
        pods: 250 / shrink,
        flows: 250_000 / shrink,
    };
    let few = Size {
        destinations: 10,
        pods: 10,
        flows: 10,
    };
    let nodes = [Node::new(&many), Node::new(&few)];
    let rows = turns::take(&nodes.each_ref().map(|it| &it.path), &Measure::ALL, pace);
    for node in &nodes {
        check_use(&node.byway);
        assert!(
            node.byway.status().flows >= node.flows.into(),
            "flows have ended"
        );
    }
    let [destinations, pods, flows] =
        [many.destinations, many.pods, many.flows].map(|it| with_commas(it.into()));
    let label = format!("{destinations} destinations, {pods} pods, {flows} flows");
    table::head("Against ten of each", &Measure::ALL) + &table::ratios(&label, &rows[0], &rows[1])
}

/// The items of `routes` for these of the destinations, which are addresses in no order, all over 100.64.0.0/10.
pub fn routes(destinations: Range<u32>, per_route: usize) -> String {
    let address =
        |index: u32| Ipv4Addr::from_bits(0x6440_0100 + index * 7919 % 100_000 * 41).to_string();
    let (addresses, mut text) = (Vec::from_iter(destinations.map(address)), String::new());
    for listed in addresses.chunks(per_route) {
        writeln!(text, "  - {{match: [{}], via: tunnel}}", listed.join(", "))
            .expect("writing to a string");
    }
    text
}

impl Node {
    fn new(size: &Size) -> Self {
        let lab = kubernetes_node();
        let pods: Vec<Pod> = (0..size.pods).map(|_| lab.pod()).collect();
        let path = Path::new("byway", &lab, &pods[0], &lab.node);
        let config = format!(
            "{}---\nroutes:\n{}",
            one_route(),
            routes(1..size.destinations, 100)
        );
        // The default size, on top of the flows that stay open.
        let room = format!("--max-flows={}", size.flows + 100_000);
        let byway = lab.agent_with(&config, &[&room, "--udp-idle=3600"]);
        let exchange_on_all = || -> u32 {
            let exchange = |(port, pod)| open_flows(pod, &path, port, size.flows / size.pods);
            (2000..).zip(&pods).map(exchange).sum()
        };
        exchange_on_all();
        thread::sleep(UNTIL_A_STREAM);
        let flows = exchange_on_all();
        assert_eq!(byway.status().flows, u64::from(flows));
        Self {
            byway,
            path,
            flows,
            _pods: pods,
            _lab: lab,
        }
    }
}

/// UDP flows that have had an answer. A second call uses the same ones.
fn open_flows(pod: &Pod, path: &Path, port: u16, count: u32) -> u32 {
    let server = UdpSocket::from(bind(&path.server, Type::DGRAM, (SERVER, port).into()));
    let exchange = |own_port: u16| {
        let client = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, own_port))?;
        client.send_to(&[0], (SERVER, port))?;
        server
            .send_to(&[0], server.recv_from(&mut [0])?.1)
            .map(drop)
    };
    let opened = pod.enter(|| (2000..).take(count as usize).try_for_each(exchange));
    opened.expect("opening flows");
    count
}

//! How long an edit of a ConfigMap takes to reach the kernel.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use byway_tests::in_cluster;
use byway_tests::lab::{ExitKind, Family, Lab, PATIENCE, bind};
use socket2::Type;

use crate::cluster::{self, Api, EXIT};

const ROUTE_COUNTS: [u16; 2] = [1, 1000];
const PORT: u16 = 7;
const PROBE_INTERVAL: Duration = Duration::from_micros(500);

/// Each edit routes a new address, which a pod keeps sending to until a packet arrives.
pub fn measure(rounds: u16) -> String {
    let lab = Lab::default();
    let (pod, tunnel) = (lab.pod(), lab.exit(ExitKind::Ethernet, EXIT));
    let api = Api::start(&lab, Vec::new());
    let mut byway = in_cluster::byway(&lab);
    byway.start();
    byway.wait_for_pod(&pod);

    let mut text = "| ConfigMap edit, ms: median (worst) | From the API server's answer \
                    | From the request |\n|---|--:|--:|\n"
        .to_owned();
    let mut addresses = (0x6440_0100..).map(Ipv4Addr::from);
    for count in ROUTE_COUNTS {
        let (mut from_answer, mut from_request) = (Vec::new(), Vec::new());
        for round in 0..=rounds {
            let target = addresses.next().expect("an address");
            let (routes, target) = (
                cluster::routes(count, target),
                SocketAddr::from((target, PORT)),
            );
            let sender = UdpSocket::from(pod.socket(Family::V4, Type::DGRAM, None));
            let receiver = UdpSocket::from(bind(&tunnel.servers, Type::DGRAM, target));
            let (asked, answered, arrived) = thread::scope(|scope| {
                let probe = scope.spawn(|| first_arrival(&sender, &receiver, target));
                let asked = Instant::now();
                api.set_routes(&routes);
                (asked, Instant::now(), probe.join().expect("the probe"))
            });
            if round > 0 {
                from_answer.push(arrived.saturating_duration_since(answered));
                from_request.push(arrived - asked);
            }
        }
        let noun = if count == 1 { "route" } else { "routes" };
        text += &format!(
            "| {count} {noun} | {} | {} |\n",
            cell(from_answer),
            cell(from_request)
        );
    }
    text
}

pub fn first_arrival(sender: &UdpSocket, receiver: &UdpSocket, target: SocketAddr) -> Instant {
    receiver.set_nonblocking(true).expect("a mode");
    let start = Instant::now();
    loop {
        sender.send_to(&[0], target).expect("sending a probe");
        if receiver.recv(&mut [0]).is_ok() {
            return Instant::now();
        }
        assert!(start.elapsed() < PATIENCE, "{target} was never routed");
        thread::sleep(PROBE_INTERVAL);
    }
}

pub fn cell(mut times: Vec<Duration>) -> String {
    times.sort();
    let [median, worst] =
        [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64() * 1e3);
    format!("{median:.1} ({worst:.1})")
}

//! What the agent takes as its input grows.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use byway_tests::lab::addresses::{PRIVATE, PUBLIC};
use byway_tests::lab::usage::{private_kib, processor_time, resident_kib};
use byway_tests::lab::{
    Byway, Exit, ExitKind, Family, Lab, PATIENCE, Pod, Server, Transport, bind, bpf,
};
use byway_tests::{in_cluster, kube::NODE_NAME};
use socket2::Type;

use crate::cluster::{self, Api};
use crate::edits::{cell, first_arrival};
use crate::paths::EXITS;
use crate::scale::routes;
use crate::table::{head_of, line, with_commas};

const STARTS: usize = 3;
/// Several of the agent's rounds of chores.
const IDLE: Duration = Duration::from_secs(20);
const OF_CHANGES: [&str; 3] = ["Start, ms", "Edit, ms", "Edit, ms of CPU"];
const AT_REST: [&str; 5] = [
    "Resident, MiB",
    "Of that private",
    "Maps, MiB",
    "Idle, % of a core",
    "Pods",
];

struct Size {
    routes: u32,
    per_route: u32,
    per_file: u32,
    pods: u32,
}

const SIZES: [Size; 6] = {
    const fn size(routes: u32, per_route: u32, per_file: u32, pods: u32) -> Size {
        Size {
            routes,
            per_route,
            per_file,
            pods,
        }
    }
    [
        size(10, 100, 10_000, 3),
        size(1000, 1, 10_000, 25),
        size(100, 100, 10_000, 25),
        size(10, 100, 10_000, 250),
        size(1000, 100, 10_000, 250),
        size(1000, 100, 100_000, 250),
    ]
};

pub fn measure(rounds: u16, shrink: u32) -> String {
    let lab = Lab::default();
    let exit = lab.exit(ExitKind::Ethernet, "tunnel");
    let (mut pods, mut table) = (
        Vec::new(),
        head_of(
            "Routes × destinations, files",
            &[&OF_CHANGES[..], &AT_REST].concat(),
        ),
    );
    for size in SIZES {
        pods.resize_with(size.pods.div_ceil(shrink) as usize, || lab.pod());
        let count = size.routes.div_ceil(shrink);
        let (total, per_file) = (count * size.per_route, size.per_file / shrink);
        let file = |first: u32| routes(first..total.min(first + per_file), size.per_route as usize);
        let files: Vec<String> = (0..total).step_by(per_file as usize).map(file).collect();
        let label = format!(
            "{} × {}, {}",
            with_commas(count.into()),
            size.per_route,
            files.len()
        );
        let cells = measure_size(&lab, (&pods[0], &exit), &files, rounds, IDLE / shrink);
        table += &line(&label, cells.chain([pods.len().to_string()]));
    }
    table + "\n" + &measure_in_a_cluster(&lab, &pods, IDLE / shrink)
}

/// As the chart runs it: it knows its pods from the API server, and has routes by name and by label.
fn measure_in_a_cluster(lab: &Lab, pods: &[Pod], idle: Duration) -> String {
    let exit = lab.exit(ExitKind::Ethernet, cluster::EXIT);
    let _server = Server::start(&exit.servers, PRIVATE, 80);
    let api = Api::start(lab, Vec::new());
    for (number, pod) in (0..).zip(pods) {
        api.start_pod(NODE_NAME, number, pod.address.v4);
    }
    lab.dns.set_ttl(30);
    lab.dns.set("git.example.com", &PUBLIC.both());
    api.set_routes(&format!(
        "{}  - {{match: git.example.com, address: virtual, via: tunnel}}
  - {{match: 100.65.0.0/24, from: {{labels: app=other}}, via: tunnel}}\n",
        cluster::routes(998, PRIVATE.v4)
    ));
    let mut byway = in_cluster::byway(lab);
    byway.start();
    byway.wait_for_pod(&pods[0]);
    let to = PRIVATE.at(Family::V4, 80);
    let _open = pods[0].connect(Transport::Tcp, to).expect("a flow");
    let problems = byway.status().problems;
    assert!(problems.is_empty(), "{problems:?}");
    let cells = at_rest(&mut byway, idle).into_iter();
    head_of("In a cluster", &AT_REST) + &line("1,000 routes", cells.chain([pods.len().to_string()]))
}

fn measure_size(
    lab: &Lab,
    (pod, exit): (&Pod, &Exit),
    files: &[String],
    rounds: u16,
    idle: Duration,
) -> impl Iterator<Item = String> + use<> {
    let mut byway = lab.byway(&[]);
    let folder = tempfile::tempdir_in(lab.dir()).expect("a folder");
    byway.config_file = folder.path().to_owned();
    let save = |name: &str, text: &str| {
        let draft = lab.dir().join("draft");
        fs::write(&draft, text).expect("a file");
        let saved = Instant::now();
        fs::rename(draft, folder.path().join(format!("{name}.yaml"))).expect("a file");
        saved
    };
    save("exits", EXITS);
    for (number, routes) in files.iter().enumerate() {
        save(&number.to_string(), &format!("routes:\n{routes}"));
    }
    let mut starts = vec![start(&mut byway)];
    for _ in 1..STARTS.min(rounds.into()) {
        byway.stop();
        byway.cleanup();
        starts.push(start(&mut byway));
    }

    let agent = byway.process().id();
    let (mut edits, mut costs) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        // Below the addresses of the other routes, and never the last round's.
        let target = SocketAddr::from((Ipv4Addr::new(100, 64, 0, 1 + (round % 250) as u8), 7));
        let text = format!(
            "routes:\n{}  - {{match: {}, via: tunnel}}\n",
            files[0],
            target.ip()
        );
        let sender = UdpSocket::from(pod.socket(Family::V4, Type::DGRAM, None));
        let receiver = UdpSocket::from(bind(&exit.servers, Type::DGRAM, target));
        let (used, seen) = (processor_time(agent), byway.log().len());
        let saved = save("0", &text);
        edits.push(first_arrival(&sender, &receiver, target) - saved);
        wait_for_line(&byway, seen, "of the configuration is in the kernel");
        costs.push(processor_time(agent).saturating_sub(used));
    }

    [starts, edits, costs]
        .map(cell)
        .into_iter()
        .chain(at_rest(&mut byway, idle))
}

/// It then stops the agent.
fn at_rest(byway: &mut Byway, idle: Duration) -> [String; 4] {
    let agent = byway.process().id();
    // An edit's last chores come some seconds after it.
    thread::sleep(idle / 3);
    let used = processor_time(agent);
    thread::sleep(idle);
    let share = processor_time(agent)
        .saturating_sub(used)
        .div_duration_f64(idle);
    let kib = [
        resident_kib(agent),
        private_kib(agent),
        bpf::map_bytes(agent) / 1024,
    ];
    let [resident, private, maps] = kib.map(|it| format!("{:.1}", it as f64 / 1024.0));
    byway.stop();
    byway.cleanup();
    [resident, private, maps, format!("{:.3}", share * 100.0)]
}

fn start(byway: &mut Byway) -> Duration {
    let (seen, started) = (byway.log().len(), Instant::now());
    let agent = byway.spawn_agent();
    wait_for_line(byway, seen, " INFO ready");
    let took = started.elapsed();
    byway.adopt(agent);
    took
}

/// Looks more often than the lab's own waits do.
fn wait_for_line(byway: &Byway, seen: usize, words: &str) {
    let deadline = Instant::now() + PATIENCE;
    while !byway.log()[seen..].contains(words) {
        assert!(Instant::now() < deadline, "the agent never said {words:?}");
        thread::sleep(Duration::from_millis(2));
    }
}

//! What the agent takes as its input grows.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use byway_tests::lab::usage::{processor_time, resident_kib};
use byway_tests::lab::{Byway, Exit, ExitKind, Family, Lab, PATIENCE, Pod, bind, bpf};
use socket2::Type;

use crate::edits::{cell, first_arrival};
use crate::paths::EXITS;
use crate::scale::routes;
use crate::table::{head_of, line, with_commas};

const STARTS: usize = 3;
/// Several of the agent's rounds of chores.
const IDLE: Duration = Duration::from_secs(20);
const HEADINGS: [&str; 7] = [
    "Start, ms",
    "Edit, ms",
    "Edit, ms of CPU",
    "Resident, MiB",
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
        head_of("Routes × destinations, files", &HEADINGS),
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
        table += &line(&label, cells.into_iter().chain([pods.len().to_string()]));
    }
    table
}

fn measure_size(
    lab: &Lab,
    (pod, exit): (&Pod, &Exit),
    files: &[String],
    rounds: u16,
    idle: Duration,
) -> [String; 6] {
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

    // An edit's last chores come some seconds after it.
    thread::sleep(idle / 3);
    let used = processor_time(agent);
    thread::sleep(idle);
    let share = processor_time(agent)
        .saturating_sub(used)
        .div_duration_f64(idle);
    let (resident, maps) = (resident_kib(agent), bpf::map_bytes(agent));
    byway.stop();
    byway.cleanup();
    [
        cell(starts),
        cell(edits),
        cell(costs),
        format!("{:.1}", resident as f64 / 1024.0),
        format!("{:.1}", maps as f64 / f64::from(1 << 20)),
        format!("{:.3}", share * 100.0),
    ]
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

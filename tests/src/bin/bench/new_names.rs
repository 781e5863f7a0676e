//! What a new name costs beside the resolver's own time, and what many exact names cost at rest.

use std::{
    fs,
    net::IpAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use byway_tests::{
    dns::{Stub, addresses_in},
    lab::{
        Byway, ExitKind, Lab, PATIENCE, Pod,
        tcx::{Direction, Hook},
        usage,
    },
};
use hickory_proto::rr::RecordType;
use serde_json::{Map, json};

use crate::{
    paths::kubernetes_node,
    table::{head_of, line, median, with_commas},
};

const KNOWN: [u32; 2] = [500, 49_500];
const NEW: u32 = 400;
const NEW_PODS: usize = 9;
const EXACT: u32 = 4000;
const IDLE: Duration = Duration::from_secs(120);

/// Each has an address of its own in both families, which is the most work for the agent.
fn addresses(number: u32) -> [IpAddr; 2] {
    let [_, _, high, low] = number.to_be_bytes();
    [
        [100, 65, high, low].into(),
        [0xfd00, 0x65, 0, 0, 0, 0, 0, number as u16].into(),
    ]
}

fn start(lab: &Lab, routes: &str, known: u32) -> Byway {
    let mut byway = lab.byway(&["--resolver", &lab.dns.address.to_string()]);
    let entry = |number: u32| {
        let learned = json!({"asker": 1000 + number % 13});
        let entry =
            json!({"current": addresses(number), "learned": learned, "exists": true, "ttl": 30});
        (format!("h{number}.corp.example.com"), entry)
    };
    fs::create_dir_all(&byway.state_dir).expect("a state directory");
    let names = json!(Map::from_iter((0..known).map(entry)));
    fs::write(byway.state_dir.join("names.json"), names.to_string()).expect("the known names");
    byway.write_config(&format!(
        "exits: {{tunnel: {{interface: tunnel}}}}\nroutes: [{routes}]\n"
    ));
    byway.start();
    byway
}

fn first_lookup(lab: &Lab, pod: &Pod, name: &str, number: u32) -> f64 {
    lab.dns.set(name, &addresses(number));
    let (stub, start) = (Stub::new(pod, lab.dns.address), Instant::now());
    let reply = stub.ask(name, RecordType::A);
    let elapsed = start.elapsed();
    assert_eq!(addresses_in(&reply).len(), 1);
    elapsed.as_secs_f64() * 1e3
}

/// In milliseconds: what a first lookup adds, its CPU time in the agent, and a new pod's wait for its hooks.
fn with_known(known: u32, address: &str) -> [f64; 3] {
    let lab = kubernetes_node();
    let (pod, _exit) = (lab.pod(), lab.exit(ExitKind::Ethernet, "tunnel"));
    lab.dns.set_ttl(30);
    let mut byway = start(
        &lab,
        &format!("{{match: '*.corp.example.com', address: {address}, via: tunnel}}"),
        known,
    );
    byway.wait_for_pod(&pod);
    let agent = byway.process().id();
    let (mut added, before) = (Vec::new(), usage::processor_time(agent));
    for number in 60_000..60_000 + NEW {
        let routed = first_lookup(&lab, &pod, &format!("h{number}.corp.example.com"), number);
        added.push(routed - first_lookup(&lab, &pod, &format!("h{number}.example.org"), number));
    }
    let cpu = (usage::processor_time(agent) - before).as_secs_f64() * 1e3 / f64::from(NEW);
    let hooking = [(); NEW_PODS].map(|()| {
        let pod = lab.unplugged_pod();
        pod.plug();
        let start = Instant::now();
        let hook = Hook::new(&lab.node, &pod.interface, Direction::Ingress);
        while hook.programs().expect("the pod's interface").is_empty() {
            assert!(start.elapsed() < PATIENCE, "the pod gets no hook");
        }
        start.elapsed().as_secs_f64() * 1e3
    });
    [median(&added), cpu, median(&hooking)]
}

/// In percent of a core.
fn idle(count: u32, span: Duration) -> f64 {
    let lab = kubernetes_node();
    let _exit = lab.exit(ExitKind::Ethernet, "tunnel");
    lab.dns.set_ttl(5);
    let names = Vec::from_iter((0..count).map(|number| format!("e{number}.example.com")));
    for (number, name) in (0..).zip(&names) {
        lab.dns.set(name, &addresses(number));
    }
    let mut byway = start(&lab, &format!("{{match: {names:?}, via: tunnel}}"), 0);
    // The first refreshes come no sooner than this.
    sleep(span / 2);
    let agent = byway.process().id();
    let before = usage::processor_time(agent);
    sleep(span);
    100.0 * (usage::processor_time(agent) - before).as_secs_f64() / span.as_secs_f64()
}

/// A Markdown table, and a line.
pub fn measure(shrink: u32) -> String {
    let mut table = head_of(
        "Names known",
        &["A first lookup adds", "Its CPU time", "A new pod's hooks"],
    );
    for address in ["real", "virtual"] {
        for known in KNOWN.map(|it| it / shrink) {
            let heading = format!("{}, {address} addresses", with_commas(known.into()));
            table += &line(
                &heading,
                with_known(known, address).map(|it| format!("{it:.2} ms")),
            );
        }
    }
    let (count, span) = (EXACT / shrink, IDLE / shrink);
    let share = idle(count, span);
    format!(
        "{table}\nWith {} exact names, the idle agent takes {share:.2}% of a core.\n",
        with_commas(count.into())
    )
}

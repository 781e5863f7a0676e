//! What one agent asks of the API server. docs/scale.md gives the method.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::thread;
use std::time::Duration;

use byway_tests::in_cluster::{self, API_SERVICE};
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::{Byway, Counter, ExitKind, Lab, wait_until};
use serde_json::json;

use crate::cluster::{self, Api, EXIT};

const PODS: u16 = 30;
const ROUTES: u16 = 20;
const NODES: u16 = 5000;
/// Long enough for what a step sets off to end.
const SETTLE: Duration = Duration::from_secs(1);

struct Meter<'a> {
    audit_log: &'a Path,
    to_server: Counter,
    to_agent: Counter,
    table: String,
}

pub fn measure(idle: Duration) -> String {
    let lab = Lab::default();
    let _tunnel = lab.exit(ExitKind::Ethernet, EXIT);
    let audit_log = lab.dir().join("audit.log");
    let api = Api::start(&lab, in_cluster::audit_flags(&audit_log));
    let routes = |last: u8| cluster::routes(ROUTES, Ipv4Addr::new(100, 64, 0, last));
    api.set_routes(&routes(1));
    (0..PODS).for_each(|number| start_pod(&api, NODE_NAME, number));
    let counter = |end| {
        Counter::new(
            &lab.node,
            &format!("ip saddr {API_SERVICE} ip daddr {API_SERVICE} tcp {end} 6443"),
        )
    };
    let mut meter = Meter {
        audit_log: &audit_log,
        to_server: counter("dport"),
        to_agent: counter("sport"),
        table: "| Step | Requests | Bytes sent | Bytes received |\n|---|---|--:|--:|\n".to_owned(),
    };
    let mut byway = in_cluster::byway(&lab);

    // The short steps come first, so that they end before the first watch does.
    meter.step(
        &format!("Start, with {PODS} pods and {ROUTES} routes"),
        || {
            byway.start();
            wait_for_event(&byway, "");
        },
    );
    meter.step("A pod starts on this node", || {
        start_pod(&api, NODE_NAME, PODS)
    });
    meter.step(&format!("{PODS} pods start on another node"), || {
        (1..=PODS).for_each(|number| start_pod(&api, "node2", PODS + number));
    });
    meter.step("The ConfigMap is edited", || {
        let before = announced(&byway);
        api.set_routes(&routes(2));
        wait_for_event(&byway, &before);
    });
    meter.step("A node joins", || join(&api, &byway, 0));
    let idle_for = format!("Idle for {} s", idle.as_secs());
    meter.step(&idle_for, || thread::sleep(idle));

    byway.stop();
    (1..NODES).for_each(|number| add_node(&api, number));
    let (mut leader, _node) = in_cluster::other_node(&lab, 2);
    leader.start();
    wait_for_node(&leader, NODES - 1);
    meter.step(&format!("{NODES} nodes, not the leader: start"), || {
        byway.start()
    });
    meter.step("The same: a node joins", || join(&api, &byway, NODES));
    meter.step(&format!("The same: {}", idle_for.to_lowercase()), || {
        thread::sleep(idle)
    });
    meter.table
}

impl Meter<'_> {
    fn step(&mut self, name: &str, act: impl FnOnce()) {
        let earlier = in_cluster::requests(self.audit_log).len();
        let before = (self.to_server.bytes(), self.to_agent.bytes());
        act();
        thread::sleep(SETTLE);
        let mut by_verb = BTreeMap::<String, usize>::new();
        for request in in_cluster::requests(self.audit_log)
            .iter()
            .skip(earlier)
            .filter(|it| it.source == API_SERVICE)
        {
            let verb = request.action.split(' ').next().unwrap_or_default();
            *by_verb.entry(verb.to_owned()).or_default() += 1;
        }
        let counts: Vec<_> = by_verb
            .iter()
            .map(|(verb, n)| format!("{n} {verb}"))
            .collect();
        self.table += &format!(
            "| {name} | {} | {} | {} |\n",
            if counts.is_empty() {
                "none".to_owned()
            } else {
                counts.join(", ")
            },
            self.to_server.bytes() - before.0,
            self.to_agent.bytes() - before.1
        );
    }
}

fn announced(byway: &Byway) -> String {
    fs::read_to_string(byway.state_dir.join("events.json")).unwrap_or_default()
}

fn wait_for_event(byway: &Byway, before: &str) {
    wait_until("the Event is sent", || announced(byway) != before);
}

/// Makes a pod, and changes its status three times, as a kubelet would.
fn start_pod(api: &Api, node: &str, number: u16) {
    api.start_pod(node, number, Ipv4Addr::new(10, 244, 1, number as u8 + 2));
}

/// Addresses that do not aggregate, and pod ranges that do so only in the whole list.
fn add_node(api: &Api, number: u16) {
    let [high, low] = number.to_be_bytes();
    let pods = format!("10.{}.{low}.0/24", 128 + high);
    let node = json!({
        "metadata": {"name": format!("other{number}")},
        "spec": {"podCIDR": pods, "podCIDRs": [pods]},
        "status": {"addresses": [{"type": "InternalIP", "address": address_of(number)}]},
    });
    api.send("POST /api/v1/nodes", &node);
}

fn address_of(node: u16) -> Ipv4Addr {
    Ipv4Addr::from(0xac10_0000 + u32::from(node) * 4)
}

fn wait_for_node(byway: &Byway, number: u16) {
    let range = format!("\"{}/32\"", address_of(number));
    wait_until("the agent knows the node", || {
        let view = fs::read_to_string(byway.state_dir.join("cluster.json"));
        view.is_ok_and(|view| view.contains(&range))
    });
}

fn join(api: &Api, byway: &Byway, number: u16) {
    add_node(api, number);
    wait_for_node(byway, number);
}

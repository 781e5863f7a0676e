//! A gateway exit beside the usual shape, and how long its connections pause when the address moves.
//!
//! ```text
//! pod ── node ── switch ── gateway ── switch ── server
//! ```

use std::thread;
use std::time::{Duration, Instant};

use byway_tests::gateways::{FLOATING, Fleet, config, source};
use byway_tests::lab::addresses::{NODE, POD_NET, PUBLIC};
use byway_tests::lab::{Connection, Family, Lab, PodNetwork, Server, Transport, wait_until};

use crate::edits::cell;
use crate::load::Measure;
use crate::paths::{Path, add_kube_proxy_rules, check_use};
use crate::table;
use crate::turns::{self, Pace};

const PORT: u16 = 80;
const BETWEEN_DATAGRAMS: Duration = Duration::from_millis(1);

fn fleet() -> Fleet {
    let fleet = Fleet::new(Lab::switched(PodNetwork::Routed));
    for node in &fleet.nodes {
        add_kube_proxy_rules(&node.host);
    }
    fleet.start(&config(&source(FLOATING), ""))
}

pub fn measure(pace: Pace) -> String {
    let mut fleet = fleet();
    // It would take its share of the core from both paths.
    fleet.cluster.kill_api_server();
    let ours = Path::between("byway", &fleet.pod, &fleet.lab.internet, PUBLIC.v4.into());
    let (theirs, measures) = (vxlan(), &Measure::TO_ONE_SERVER);
    let rows = turns::take(&[&ours, &theirs], measures, pace);
    check_use(&fleet.nodes[0].byway);
    format!(
        "{}\n{}{}",
        table::medians(measures, &rows),
        table::head("byway against", measures),
        table::ratios(theirs.name, &rows[0], &rows[1])
    )
}

/// Policy routing into VXLAN on the pod's node, and SNAT on the gateway.
fn vxlan() -> Path {
    let lab = Lab::switched(PodNetwork::Routed);
    let (pod, gateway) = (lab.pod(), lab.node("gateway", 3));
    let (server, pods, floating) = (PUBLIC.v4, POD_NET.v4, FLOATING.v4);
    for (host, own, other) in [(&lab.node, 2, 3), (&gateway, 3, 2)] {
        add_kube_proxy_rules(host);
        let [local, remote] = [own, other].map(|it| NODE.sibling(it).v4);
        host.ip(&format!(
            "link add egress up type vxlan id 7 local {local} remote {remote} dstport 4789 dev eth0
             address add 172.31.0.{own}/24 dev egress"
        ));
    }
    lab.node.ip(&format!(
        "rule add from {pods} to {server} table 100
         route add default via 172.31.0.3 table 100"
    ));
    gateway.ip(&format!(
        "address add {floating}/32 dev eth0\nroute add {pods} via 172.31.0.2"
    ));
    gateway.nft("delete table inet masquerading");
    gateway.run(&format!(
        "iptables -t nat -A POSTROUTING -s {pods} -o eth0 -j SNAT --to-source {floating}"
    ));
    Path::between("VXLAN and SNAT", &pod, &lab.internet, server.into()).keeping((pod, gateway, lab))
}

type Step = fn(&mut Fleet, usize);

fn kubectl(fleet: &Fleet, verb: &str, index: usize, more: &str) {
    let name = &fleet.nodes[index].name;
    fleet.cluster.kubectl(&format!("{verb} {name} {more}"));
}

pub fn measure_pauses(rounds: u16) -> String {
    let mut fleet = fleet();
    let _server = Server::start(&fleet.lab.internet, PUBLIC, PORT);
    let events: [(&str, Step, Step); 4] = [
        ("The holder loses power", Fleet::cut_power, Fleet::power_on),
        (
            "It is drained",
            |fleet, index| kubectl(fleet, "cordon", index, ""),
            |fleet, index| kubectl(fleet, "uncordon", index, ""),
        ),
        (
            "Its label is removed",
            |fleet, index| kubectl(fleet, "label node", index, "role-"),
            |fleet, index| kubectl(fleet, "label node", index, "role=egress"),
        ),
        ("Its agent is rolled out", roll_out, |_, _| ()),
    ];
    let connect = |transport| fleet.pod.connect(transport, PUBLIC.at(Family::V4, PORT));
    let [stream, datagrams] = Transport::BOTH.map(|it| connect(it).expect("a connection"));
    let mut text = "| Longest pause, ms | Median (worst) |\n|---|--:|\n".to_owned();
    for (kind, (label, act, undo)) in events.into_iter().enumerate() {
        let mut pauses = Vec::new();
        for _ in 0..rounds {
            let holder = fleet.holder();
            pauses.push(longest_pause(&datagrams, || {
                act(&mut fleet, holder);
                wait_until("the address has moved", || {
                    kind == events.len() - 1 || fleet.holder() != holder
                });
                stream.echo(1000).expect("an open TCP connection");
            }));
            undo(&mut fleet, holder);
            fleet.wait_until_sound();
        }
        text += &format!("| {label} | {} |\n", cell(pauses));
    }
    text
}

fn roll_out(fleet: &mut Fleet, index: usize) {
    let byway = &mut fleet.nodes[index].byway;
    let older = byway.flags.pop_if(|it| it.starts_with("--generation="));
    let older = older.and_then(|it| it.split_once('=')?.1.parse::<u32>().ok());
    (byway.flags).push(format!("--generation={}", older.unwrap_or(1) + 1));
    drop(byway.roll_out());
}

/// Between two answers to a steady stream of datagrams.
fn longest_pause(connection: &Connection, during: impl FnOnce() + Send) -> Duration {
    let (mut socket, mut answer) = (&connection.socket, [0; 200]);
    socket.set_nonblocking(true).expect("a mode");
    thread::scope(|scope| {
        let event = scope.spawn(during);
        let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
        while !event.is_finished() {
            socket.send(b"?").expect("a datagram");
            while std::io::Read::read(&mut socket, &mut answer).is_ok() {
                (last, longest) = (Instant::now(), longest.max(last.elapsed()));
            }
            thread::sleep(BETWEEN_DATAGRAMS);
        }
        longest.max(last.elapsed())
    })
}

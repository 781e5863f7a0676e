//! A pod's traffic to the internet, on a node with byway and on one whose hooks have empty programs.

use byway_tests::lab::addresses::{PUBLIC, PUBLIC_NET};
use byway_tests::lab::tcx::{Direction, Hook, Verdict};
use byway_tests::lab::{ExitKind, Family, Lab, Pod};

use crate::load::Measure;
use crate::paths::{EXITS, Path, kubernetes_node, one_route};
use crate::table::{crossed, head, line, quotients};
use crate::turns::{self, Pace};

const MEASURES: [Measure; 4] = Measure::TO_ONE_SERVER;

/// Puts something on a node, and gives what takes it off again.
type Install<'a> = &'a dyn Fn(&Lab, &Pod) -> Box<dyn FnOnce()>;

pub fn measure(pace: Pace) -> String {
    let labs = [(); 2].map(|()| kubernetes_node());
    let pods = labs.each_ref().map(Lab::pod);
    let _exits = labs
        .each_ref()
        .map(|lab| lab.exit(ExitKind::Ethernet, "tunnel"));
    let path = |name, node: usize| {
        Path::between(name, &pods[node], &labs[node].internet, PUBLIC.v4.into())
    };
    let row = |label: &'static str, install: Install| {
        // Two nodes are never quite as fast, so each is the tested one for half of the run.
        let [first, second] = [0, 1].map(|tested| {
            for lab in &labs {
                lab.node.run("conntrack --flush");
            }
            let removals = [
                install(&labs[tested], &pods[tested]),
                empty_programs(&labs[1 - tested], &pods[1 - tested]),
            ];
            let rows = turns::take(
                &[&path(label, tested), &path("none", 1 - tested)],
                &MEASURES,
                pace,
            );
            removals.into_iter().for_each(|remove| remove());
            let columns = rows[0].samples.iter().zip(&rows[1].samples);
            Vec::from_iter(columns.map(|(with, without)| quotients(with, without)))
        });
        line(label, first.iter().zip(&second).map(|(a, b)| crossed(a, b)))
    };
    let with = |route: String| {
        move |lab: &Lab, pod: &Pod| {
            byway(
                lab,
                pod,
                &format!("{EXITS}routes: [{{{route}, via: tunnel}}]"),
            )
        }
    };
    let others = PUBLIC.sibling(99).v4;
    head("Unrouted traffic, against empty programs", &MEASURES)
        + &row("one route", &|lab, pod| byway(lab, pod, &one_route()))
        + &row(
            "a virtual IP for the server's neighbour",
            &with("match: git.example.com, address: virtual".into()),
        )
        + &row("a proxy route", &|lab, pod| {
            let address = PUBLIC.sibling(8).at(Family::V4, 3128);
            let exits = format!("exits: {{corp: {{proxy: 'http://{address}'}}}}");
            let routes = "routes: [{match: git.example.com, via: corp}]";
            byway(lab, pod, &format!("{exits}\n{routes}"))
        })
        + &row(
            "other pods' route to the server",
            &with(format!(
                "match: {}, from: {{cidrs: {others}}}",
                PUBLIC_NET.v4
            )),
        )
        + &row("an exit on the uplink", &|lab, pod| {
            byway(
                lab,
                pod,
                &one_route().replace("interface: tunnel", "interface: eth0"),
            )
        })
        + &row("no programs", &|_, _| Box::new(|| {}))
}

fn byway(lab: &Lab, pod: &Pod, config: &str) -> Box<dyn FnOnce()> {
    lab.dns.set("git.example.com", &PUBLIC.sibling(9).both());
    let mut byway = lab.agent(config);
    byway.wait_for_pod(pod);
    Box::new(move || {
        assert!(byway.flows().is_empty(), "the traffic was routed");
        byway.stop();
        byway.cleanup();
    })
}

/// What the kernel takes for calling any program on byway's hooks.
fn empty_programs(lab: &Lab, pod: &Pod) -> Box<dyn FnOnce()> {
    let both =
        |device| [Direction::Ingress, Direction::Egress].map(|it| Hook::new(&lab.node, device, it));
    let hooks = [&pod.interface, "eth0"].into_iter().flat_map(both);
    let attached = Vec::from_iter(hooks.map(|hook| (hook.attach_first(Verdict::Pass), hook)));
    Box::new(move || {
        attached
            .iter()
            .for_each(|(program, hook)| hook.detach(program))
    })
}

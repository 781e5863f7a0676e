//! A pod's traffic to the internet, on a node with byway and on one without.

use byway_tests::lab::addresses::{PUBLIC, PUBLIC_NET};
use byway_tests::lab::tcx::{Direction, Hook, Verdict};
use byway_tests::lab::{ExitKind, Lab, Pod};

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
            let remove = install(&labs[tested], &pods[tested]);
            let rows = turns::take(
                &[&path(label, tested), &path("none", 1 - tested)],
                &MEASURES,
                pace,
            );
            remove();
            let columns = rows[0].samples.iter().zip(&rows[1].samples);
            Vec::from_iter(columns.map(|(with, without)| quotients(with, without)))
        });
        line(label, first.iter().zip(&second).map(|(a, b)| crossed(a, b)))
    };
    // A route to a neighbour of the server, and a stand-in address, each defeat the hooks' first glance.
    let worst = format!(
        "{EXITS}routes: [{{match: [{}, git.example.com], except: {}, address: virtual, via: tunnel}}]",
        PUBLIC_NET.v4, PUBLIC.v4
    );
    head("Unrouted traffic, against no hooks", &MEASURES)
        + &row("usual", &|lab, pod| byway(lab, pod, &one_route()))
        + &row("worst case", &|lab, pod| byway(lab, pod, &worst))
        + &row("empty programs", &empty_programs)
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

//! A pod's traffic to the internet, on a node with byway and on one without.

use byway_tests::lab::addresses::PUBLIC;
use byway_tests::lab::{ExitKind, Lab};

use crate::load::Measure;
use crate::paths::{Path, kubernetes_node, one_route};
use crate::table::{crossed, head, line, quotients};
use crate::turns::{self, Pace};

const MEASURES: [Measure; 4] = Measure::TO_ONE_SERVER;

pub fn measure(pace: Pace) -> String {
    let labs = [(); 2].map(|()| kubernetes_node());
    let pods = labs.each_ref().map(Lab::pod);
    let _exits = labs
        .each_ref()
        .map(|lab| lab.exit(ExitKind::Ethernet, "tunnel"));
    let paths =
        [0, 1].map(|it| Path::between("unrouted", &pods[it], &labs[it].internet, PUBLIC.v4.into()));
    // Two nodes are never quite as fast, so each has byway for half of the run.
    let [first, second] = [0, 1].map(|tested| {
        for lab in &labs {
            lab.node.run("conntrack --flush");
        }
        let mut byway = labs[tested].agent(&one_route());
        byway.wait_for_pod(&pods[tested]);
        let rows = turns::take(&[&paths[tested], &paths[1 - tested]], &MEASURES, pace);
        assert!(byway.flows().is_empty(), "the traffic was routed");
        byway.stop();
        byway.cleanup();
        let columns = rows[0].samples.iter().zip(&rows[1].samples);
        Vec::from_iter(columns.map(|(with, without)| quotients(with, without)))
    });
    let cells = first.iter().zip(&second).map(|(a, b)| crossed(a, b));
    head("Unrouted traffic", &MEASURES) + &line("with byway against without", cells)
}

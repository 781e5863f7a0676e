//! A pod, by way of byway, beside the node itself in the same real tunnel.

use std::net::IpAddr;

use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{ExitKind, Host, Lab, wait_until};
use byway_tests::tailscale::{self, Tailnet, Tailscaled};

use crate::load::Measure;
use crate::paths::{Path, check_use, kubernetes_node};
use crate::table;
use crate::turns::{self, Pace};

const MEASURES: [Measure; 4] = Measure::TO_ONE_SERVER;

pub fn measure(pace: Pace) -> String {
    table::head("A pod against the node", &MEASURES) + &wireguard(pace) + &tailscale(pace)
}

fn wireguard(pace: Pace) -> String {
    let lab = kubernetes_node();
    let exit = lab.exit(ExitKind::WireGuard, "wg0");
    lab.node.ip(&format!("route add {} dev wg0", PRIVATE.v4));
    compare(
        "wireguard-go",
        &lab,
        "wg0",
        (&exit.servers, PRIVATE.v4.into()),
        pace,
    )
}

fn tailscale(pace: Pace) -> String {
    let lab = kubernetes_node();
    let tailnet = Tailnet::start(&lab);
    let daemon = Tailscaled::start(&lab, &lab.node, "/run/node.sock");
    daemon.up("--netfilter-mode=off");
    let peer = tailnet.peer_address.v4;
    wait_until("the path to the peer is direct", || {
        // Traffic makes it look for one.
        let _ = lab
            .node
            .command("ping")
            .args(["-c1", "-W1", &peer.to_string()])
            .output();
        daemon.cli("status").contains("direct ")
    });
    compare(
        "Tailscale",
        &lab,
        tailscale::DEVICE,
        (&tailnet.peer, peer.into()),
        pace,
    )
}

fn compare(
    label: &str,
    lab: &Lab,
    device: &str,
    (server, address): (&Host, IpAddr),
    pace: Pace,
) -> String {
    let pod = lab.pod();
    let byway = lab.agent(&format!(
        "exits: {{tunnel: {{interface: {device}}}}}\nroutes: [{{match: {address}, via: tunnel}}]\n"
    ));
    byway.wait_for_pod(&pod);
    let paths = [("pod", &*pod), ("node", &lab.node)]
        .map(|(name, client)| Path::between(name, client, server, address));
    let rows = turns::take(&paths.each_ref(), &MEASURES, pace);
    check_use(&byway);
    table::ratios(label, &rows[0], &rows[1])
}

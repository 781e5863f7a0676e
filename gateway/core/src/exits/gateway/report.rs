//! What a gateway exit tells the loop and its users.

use std::net::IpAddr;

use byway_config::problem::Problem;
use byway_ebpf::gateway::{MAX_GATEWAYS, PORT};
use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::{Group, Input, Member, Outcome, Peer};
use crate::{
    codes::{self, warning},
    exits::CheckResult,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub gateways: Vec<GatewayRow>,
    /// What servers see of new connections.
    pub addresses: Vec<IpAddr>,
    /// Those, and the ones that open connections may keep.
    pub kept: Vec<IpAddr>,
    /// Those from which this node forwards, or has just ceased to.
    pub served: Vec<IpAddr>,
    /// The device by which it does.
    pub device: Option<String>,
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayRow {
    #[serde(flatten)]
    pub member: Member,
    pub state: State,
    /// Those for which this node's packets go to it.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum State {
    Active,
    /// It could take the addresses over.
    Standby,
    /// It forwards what is open, and gets new connections only if no other can.
    Draining,
    Unready,
    #[default]
    Silent,
}

impl Facts {
    /// The gateways that get new connections, in words.
    pub fn way(&self) -> String {
        let used = self
            .gateways
            .iter()
            .filter(|it| it.addresses.iter().any(|it| self.addresses.contains(it)));
        match &Vec::from_iter(used.map(|it| &*it.member.node))[..] {
            [] => "no gateway".to_owned(),
            nodes => format!("gateway {}", nodes.join(",")),
        }
    }

    /// The one to which packets with this egress address go.
    pub fn gateway_of(&self, address: IpAddr) -> Option<&str> {
        let found = self
            .gateways
            .iter()
            .find(|it| it.addresses.contains(&address));
        found.map(|it| &*it.member.node)
    }
}

fn state_of(peer: &Peer) -> State {
    match peer.offer {
        _ if !peer.is_live() => State::Silent,
        _ if peer.is_draining() => State::Draining,
        _ if peer.serves().next().is_some() => State::Active,
        Some(offer) if offer.is_holder == 0 && (offer.is_eligible | offer.is_ready) != 0 => {
            State::Standby
        }
        _ => State::Unready,
    }
}

fn problem_of(peer: &Peer) -> Option<Problem> {
    let node = &peer.member.node;
    if peer.is_silent() && peer.left_at.is_none() {
        let Some((path, _)) = peer.path else {
            let problem = warning(
                codes::GATEWAY_SILENT,
                format!("this node has no route to any address of the gateway {node}"),
            );
            return Some(problem.with_fix("check the addresses in that Node's status"));
        };
        let address = path.gateway.to_ip(path.family as u8);
        let problem = warning(
            codes::GATEWAY_SILENT,
            format!("the gateway {node} does not answer at {address}"),
        );
        return Some(problem.with_fix(format!(
            "check that it and its agent are up, and allow UDP port {PORT} between nodes, both ways"
        )));
    }
    let problem = warning(
        codes::GATEWAY_UNREADY,
        format!("the gateway {node} is not ready"),
    );
    (state_of(peer) == State::Unready).then(|| problem.with_fix("see `byway status` on that node"))
}

impl Group {
    pub(super) fn report(&self, input: &Input<'_>, outcome: &Outcome) -> CheckResult {
        // It has the tunnel's warnings, hosts and facts.
        let mut result = input.tunnel.cloned().unwrap_or_default();
        let mut problems = Vec::from_iter(
            input
                .obstacle
                .clone()
                .into_iter()
                .chain(result.trouble.take()),
        );
        problems.extend(self.duty.problems.iter().cloned());
        if input.obstacle.is_none() {
            problems.extend(self.peers.values().filter_map(problem_of));
        }
        if outcome.choices.is_empty() {
            let first = (!problems.is_empty()).then(|| problems.remove(0));
            result.trouble = first.or_else(|| Some(self.why_none()));
        }
        if self.left_out > 0 {
            let message = format!(
                "it uses {MAX_GATEWAYS} gateways, and leaves out {} more",
                self.left_out
            );
            problems
                .push(warning(codes::TOO_MANY_GATEWAYS, message).with_fix("narrow its `gateway`"));
        }
        result.warnings.extend(problems);
        let row = |peer: &Peer| GatewayRow {
            member: peer.member.clone(),
            state: state_of(peer),
            addresses: self
                .ways
                .iter()
                .filter(|it| it.1.gateway == peer.member.node)
                .map(|it| *it.0)
                .collect(),
        };
        result.facts.gateway = Some(Facts {
            gateways: self.peers.values().map(row).collect(),
            addresses: outcome.choices.clone(),
            kept: self.ways.keys().copied().collect(),
            served: self.duty.served.keys().copied().collect(),
            device: self.duty.device.clone(),
            mtu: self.mtu,
        });
        result
    }

    fn why_none(&self) -> Problem {
        match self.exit.gateway() {
            Some(gateway) if self.peers.is_empty() => {
                let problem = warning(
                    codes::NO_GATEWAY,
                    format!("no Node has the labels {}", gateway.nodes),
                );
                problem.with_fix("label the gateways, or correct `gateway`")
            }
            _ => warning(codes::GATEWAY_UNREADY, "no gateway has taken its address")
                .with_fix("see `byway status` on the gateways"),
        }
    }
}

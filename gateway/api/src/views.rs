//! The JSON of `status`, `routes`, `exits`, `names` and `flows`.
//!
//! The plugin reads it from agents of other versions: add fields with defaults, and rename or remove none.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use byway_config::{
    Addressing, LabelSelector, Mode, OnFailure, Protocol, Route, Selector, Server, Standing, Via,
    problem::{Place, Problem},
};
use byway_core::{
    endpoints::devices::Role,
    exits::{Facts, gateway},
};
use byway_ebpf::flow::Traffic;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    relay::{Cause, Failure, FailureCount},
    report::Report,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub running: bool,
    pub ready: bool,
    pub degraded: bool,
    /// Whether the kernel holds a datapath, with or without an agent.
    pub in_force: bool,
    #[serde(flatten)]
    pub report: Report,
    pub last_sync_age_seconds: Option<u64>,
    pub drops: BTreeMap<String, u64>,
    pub flows: u64,
    pub max_flows: u32,
    /// Proxied connections that are open now, and their limit.
    pub relayed: u64,
    pub max_relayed: u64,
    /// By exit.
    pub relay_failures: BTreeMap<String, BTreeMap<Cause, FailureCount>>,
    /// By reason.
    pub door_refusals: BTreeMap<String, u64>,
}

impl Status {
    pub fn state(&self) -> &'static str {
        match (self.ready, self.degraded) {
            (false, _) => "not ready",
            (true, true) => "degraded",
            (true, false) => "ready",
        }
    }

    pub fn interfaces(&self, role: Role) -> Vec<&str> {
        let interfaces = self.report.interfaces.iter().filter(|it| it.role == role);
        interfaces.map(|it| &*it.name).collect()
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteRow {
    #[serde(flatten)]
    pub label: RouteLabel,
    /// The prefixes at which the kernel holds the route.
    pub destinations: Vec<IpNet>,
    /// How many of the node's pods it selects.
    pub pods: Option<u64>,
    /// How many it has opened.
    pub flows: u64,
    pub refused: u64,
    #[serde(flatten)]
    pub volume: Volume,
}

impl RouteRow {
    /// Whether its `from` is meant to pick some pods, and picks none.
    pub fn selects_no_pod(&self) -> bool {
        self.label.from.tells_pods_apart() && self.pods == Some(0)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteLabel {
    pub id: String,
    pub name: String,
    #[serde(rename = "match")]
    pub matches: Vec<String>,
    pub except: Vec<String>,
    pub ports: Vec<String>,
    pub from: Selector,
    pub to: Option<String>,
    pub to_server: Option<Server>,
    pub address: Addressing,
    /// The exit whose resolver is asked for its names.
    pub resolver: Option<String>,
    pub via: Vec<String>,
    pub on_failure: OnFailure,
    pub standing: Standing,
    pub mode: Mode,
    pub nodes: LabelSelector,
    pub place: Place,
}

impl From<&Route> for RouteLabel {
    fn from(route: &Route) -> Self {
        Self {
            id: route.id.clone(),
            name: route.name.clone(),
            matches: route.matches.iter().map(ToString::to_string).collect(),
            except: route.except.iter().map(ToString::to_string).collect(),
            ports: route.ports.iter().map(ToString::to_string).collect(),
            from: route.from.clone(),
            to: route.to.as_ref().map(ToString::to_string),
            via: match &route.via {
                Via::Direct => vec!["direct".to_owned()],
                Via::Exits(exits) => exits.clone(),
            },
            to_server: route.to_server().cloned(),
            address: route.address,
            resolver: route.resolver.clone(),
            on_failure: route.on_failure,
            standing: route.standing,
            mode: route.mode,
            nodes: route.nodes.clone(),
            place: route.place.clone(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExitRow {
    pub name: String,
    pub interface: String,
    /// Its URL, if the exit is one.
    pub proxy: Option<String>,
    pub exclusive: bool,
    pub up: bool,
    /// It was down a moment ago, so it serves only routes that have no other exit.
    #[serde(rename = "on_probation")]
    pub held_down: bool,
    pub why_down: Option<String>,
    /// The same, with its code and its fix.
    pub problem: Option<Problem>,
    #[serde(flatten)]
    pub facts: Facts,
    pub index: Option<u32>,
    pub mtu: Option<u32>,
    /// The source addresses of its flows.
    pub addresses: Vec<IpAddr>,
    /// How many are open.
    pub flows: u64,
    /// How many this node forwards as one of its gateways.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarded: Option<u64>,
}

impl ExitRow {
    pub fn state(&self) -> &'static str {
        match (self.up, self.held_down) {
            (false, _) => "down",
            (true, true) => "returning",
            (true, false) => "up",
        }
    }

    /// Its proxy's URL, its gateways in use, or else its interface.
    pub fn way(&self) -> String {
        let gateways = self.facts.gateway.as_ref().map(gateway::Facts::way);
        self.proxy
            .clone()
            .or(gateways)
            .unwrap_or_else(|| self.interface.clone())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NameRow {
    pub name: String,
    /// Empty for a name that is only followed to keep it out of a route.
    pub route: String,
    /// What the kernel tells pods.
    pub addresses: Vec<IpAddr>,
    /// Where those lead.
    pub targets: Vec<IpAddr>,
    /// Addresses that it has lost, and that are still routed.
    pub retired: Vec<IpAddr>,
    /// When it is forgotten unless it is used. A name in the configuration never is.
    pub expires_in_seconds: Option<u64>,
    pub origin: String,
    pub resolver: Option<String>,
    #[serde(rename = "virtual")]
    pub is_virtual: bool,
    /// Its route's.
    pub nodes: LabelSelector,
}

#[derive(Serialize, Deserialize)]
pub struct FlowRow {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// `namespace/name`, or `node`.
    #[serde(default)]
    pub pod: Option<String>,
    /// A routed name that leads to the destination.
    #[serde(default)]
    pub host: Option<String>,
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    /// The node from which it leaves, with a gateway exit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// Empty for a connection of the node's own that only had to change its port.
    pub route: String,
    pub exit: String,
    pub state: String,
    pub path: String,
    pub age_seconds: u64,
    pub expires_in_seconds: u64,
    #[serde(flatten)]
    pub volume: Volume,
    /// Why the relay reset it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// With a failure: what the proxy was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

/// Bytes count from the IP header on.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Volume {
    pub packets_out: u64,
    pub bytes_out: u64,
    pub packets_in: u64,
    pub bytes_in: u64,
}

impl Volume {
    pub fn add(&mut self, out: Traffic, back: Traffic) {
        self.packets_out += out.packets;
        self.bytes_out += out.bytes;
        self.packets_in += back.packets;
        self.bytes_in += back.bytes;
    }
}

//! What the CLI prints with `-o json`, declared apart from the product so that a change shows.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub running: bool,
    pub ready: bool,
    pub blockers: Vec<String>,
    pub blocked_by: Vec<Problem>,
    pub degraded: bool,
    pub problems: Vec<Problem>,
    pub notes: Vec<Problem>,
    pub attach: Option<String>,
    pub interfaces: Vec<Interface>,
    pub drops: BTreeMap<String, u64>,
    pub flows: u64,
    pub max_flows: u64,
    pub revision: u64,
    pub last_sync_age_seconds: Option<u64>,
}

impl Status {
    pub fn has_code(&self, code: &str) -> bool {
        self.problems.iter().any(|it| it.code == code)
    }

    pub fn is_blocked_by(&self, code: &str, words: &str) -> bool {
        self.blocked_by
            .iter()
            .any(|it| it.code == code && it.message.contains(words))
    }
}

#[derive(Debug, Deserialize)]
pub struct Problem {
    pub severity: String,
    #[serde(default)]
    pub code: String,
    pub file: Option<String>,
    pub configmap: Option<String>,
    pub key: Option<String>,
    pub line: Option<u64>,
    pub message: String,
}

#[derive(Debug, Deserialize)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub role: String,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    pub pod: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Route {
    pub id: String,
    pub name: String,
    #[serde(rename = "match")]
    pub matches: Vec<String>,
    pub destinations: Vec<String>,
    pub via: Vec<String>,
    pub standing: String,
    pub pods: Option<u64>,
    pub flows: u64,
    pub refused: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Debug, Deserialize)]
pub struct Exit {
    pub name: String,
    pub interface: String,
    pub proxy: Option<String>,
    pub up: bool,
    pub on_probation: bool,
    pub why_down: Option<String>,
    pub problem: Option<Problem>,
    pub login: Option<String>,
    pub key_expires_at: Option<i64>,
    pub key_file: Option<String>,
    pub last_handshake_at: Option<i64>,
    pub index: Option<u32>,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpAddr>,
    pub gateway: Option<Gateways>,
    pub forwarded: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Gateways {
    pub gateways: Vec<Gateway>,
}

#[derive(Debug, Deserialize)]
pub struct Gateway {
    pub node: String,
    pub state: String,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, Deserialize)]
pub struct Flow {
    pub expires_in_seconds: u64,
    pub protocol: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    pub gateway: Option<String>,
    pub route: String,
    pub exit: String,
    pub state: String,
    pub path: String,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Traffic {
    pub packets_out: u64,
    pub bytes_out: u64,
    pub packets_in: u64,
    pub bytes_in: u64,
}

#[derive(Debug, Deserialize)]
pub struct Name {
    pub name: String,
    pub route: String,
    pub addresses: BTreeSet<IpAddr>,
    pub targets: BTreeSet<IpAddr>,
    pub retired: BTreeSet<IpAddr>,
    pub expires_in_seconds: Option<u64>,
    pub origin: String,
    pub resolver: Option<String>,
    #[serde(rename = "virtual")]
    pub is_virtual: bool,
}

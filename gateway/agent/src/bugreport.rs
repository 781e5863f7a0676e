//! One archive of what a node can tell about byway.
//!
//! Each part is a value of a type that holds no secret: no file is copied.

use std::{collections::BTreeMap, fmt::Write as _, fs, io::Write};

use anyhow::{Result, ensure};
use byway_api::{report::Setup, stored::NodeChanges, text::plain};
use byway_config::LastGood;
use byway_core::{cluster::ClusterView, exits::Health};
use byway_io::clock;
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;
use serde_json::json;

use crate::{
    doctor::{self, Facts},
    views,
    views::Node,
};

const DIRECTORY: &str = "byway-bugreport";
const ADVICE: &str = "\
It holds no Secret, key, password or token, and no text of a ConfigMap or a configuration file.
It does name this node's pods with their labels, the hosts and addresses that they reach by a route,
and the node's interfaces. Read it before you share it.

It lacks the agent's log (`kubectl -n byway logs POD`) and the node's firewall (`nft list ruleset`).";

#[derive(Serialize)]
pub struct Part {
    name: &'static str,
    holds: &'static str,
    /// Why it could not be gathered.
    missing: Option<String>,
    #[serde(skip)]
    content: Vec<u8>,
}

/// What the archive holds and lacks. It is also the archive's README.
pub fn contents(parts: &[Part]) -> String {
    let line = |part: &Part| match &part.missing {
        None => format!("{:<18}{}\n", part.name, part.holds),
        Some(why) => format!("{:<18}MISSING: {}\n", part.name, plain(why)),
    };
    let list: String = parts.iter().map(line).collect();
    let version = env!("CARGO_PKG_VERSION");
    format!("A bug report of byway {version}\n\n{list}\n{ADVICE}")
}

/// As a tar archive, compressed with gzip.
pub fn write(parts: &[Part], sink: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(sink, Compression::fast()));
    let readme = contents(parts) + "\n";
    let gathered = parts.iter().filter(|part| part.missing.is_none());
    let files = gathered.map(|part| (part.name, &part.content[..]));
    for (name, content) in [("README.txt", readme.as_bytes())].into_iter().chain(files) {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(clock::unix_seconds());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), content)?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}

/// Below `/proc/sys/net`.
const SYSCTLS: [&str; 6] = [
    "ipv4/ip_forward",
    "ipv4/ip_local_port_range",
    "ipv4/conf/all/rp_filter",
    "ipv6/conf/all/forwarding",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
];

pub async fn gather(node: &Node) -> Vec<Part> {
    let facts = &doctor::gather(node, None).await;
    let findings = format!("{}\n", doctor::diagnose(facts));
    let state = &node.state;
    let exits = views::exits(node).await;
    #[rustfmt::skip]
    let parts = [
        ("doctor.txt", "what `byway doctor` finds", Ok(findings.into())),
        ("status.json", "readiness, problems and drops", json(views::status(node))),
        ("routes.json", "the routes, with their counters", json(views::routes(node))),
        ("exits.json", "the exits", json(exits)),
        ("names.json", "the names that the kernel answers", json(views::names(node))),
        ("flows.json", "the open flows", json(views::flows(node))),
        ("refusals.json", "the last connections that were refused", json(views::events::recent_refusals(node))),
        ("config.json", "the last good configuration, as parsed", json(state.read::<LastGood>())),
        ("health.json", "what probes and tunnels say of the exits", json(state.read::<Health>())),
        ("cluster.json", "the node's pods, and the cluster's ranges", json(cluster(node))),
        ("agent.json", "the agent's version, and its flags about addresses", json(state.read::<Setup>())),
        ("changes.json", "what the agent changed on the node", json(state.read::<NodeChanges>())),
        ("system.json", "the kernel, capabilities and a few sysctls", json(Ok(system(facts)))),
        ("hooks.json", "the programs on each hook, in order", json(Ok(&facts.hooks))),
        ("network.txt", "interfaces, addresses and routes", network(facts)),
    ];
    let part = |(name, holds, content): (_, _, Result<Vec<u8>>)| Part {
        name,
        holds,
        missing: content.as_ref().err().map(|error| format!("{error:#}")),
        content: content.unwrap_or_default(),
    };
    parts.map(part).into()
}

fn json(value: Result<impl Serialize>) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&value?)?)
}

/// Without the text of ConfigMaps and of Services' annotations, where a secret may have been pasted.
fn cluster(node: &Node) -> Result<impl Serialize> {
    let view: ClusterView = node.state.read()?;
    let configmaps = (view.configmaps.iter().flatten()).chain(&view.team_configmaps);
    let versions: BTreeMap<_, _> = configmaps.map(|(id, it)| (id, &it.version)).collect();
    Ok(json!({
        "configmap_versions": versions,
        "pods": view.pods,
        "node": view.node,
        "node_ranges": view.node_ranges,
        "pod_ranges": view.discovery.pod_ranges,
        "service_ranges": view.discovery.service_ranges,
        "api_server": view.api_server,
        "api_endpoints": view.discovery.api_endpoints,
        "cluster_dns": view.discovery.cluster_dns,
    }))
}

fn system(facts: &Facts) -> impl Serialize {
    let sysctl = |name| {
        let value = fs::read_to_string(format!("/proc/sys/net/{name}"));
        (name, value.ok().map(|value| value.trim().to_owned()))
    };
    json!({"system": facts.system, "sysctls": BTreeMap::from(SYSCTLS.map(sysctl))})
}

fn network(facts: &Facts) -> Result<Vec<u8>> {
    let network = &facts.network;
    ensure!(!network.links.is_empty(), "see doctor.txt");
    let mut text = String::new();
    for link in network.links.values() {
        let role = facts.devices.roles.get(&link.index);
        writeln!(text, "{}", plain(&format!("{link:?}, role: {role:?}")))?;
    }
    for route in &network.routes {
        writeln!(text, "{route:?}")?;
    }
    writeln!(text, "dead ends: {:?}", network.dead_ends)?;
    Ok(text.into())
}

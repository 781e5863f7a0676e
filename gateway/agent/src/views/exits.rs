//! The exits, and which of them the kernel can use.

use std::net::IpAddr;

use anyhow::Result;
use byway_api::basis::Definitions;
use byway_config::ids::id_of;
use byway_core::exits::{Facts, Health};
use byway_datapath::{Inspector, net::Netlink};
use serde::{Deserialize, Serialize};

use super::Node;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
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
    #[serde(flatten)]
    pub facts: Facts,
    pub index: Option<u32>,
    pub mtu: Option<u32>,
    /// The source addresses of its flows.
    pub addresses: Vec<IpAddr>,
    /// How many are open.
    pub flows: u64,
}

impl Row {
    pub fn state(&self) -> &'static str {
        match (self.up, self.held_down) {
            (false, _) => "down",
            (true, true) => "returning",
            (true, false) => "up",
        }
    }

    /// Its proxy's URL, or else its interface.
    pub fn way(&self) -> &str {
        self.proxy.as_deref().unwrap_or(&self.interface)
    }
}

pub async fn gather(node: &Node) -> Result<Vec<Row>> {
    let kernel = Inspector::open(&node.pins)?;
    let network = Netlink::connect()?.network().await?;
    let flow_stats = node.flow_stats()?;
    let mut held = kernel.exits()?;
    held.sort_by_key(|(key, _)| *key);
    let health: Health = node.state.read()?;
    let has_relay = node.state.is_agent_running();
    let mut rows = Vec::new();
    for (name, exit) in node.state.read::<Definitions>()?.exits {
        let id = id_of(&name);
        let families: Vec<_> = held.iter().filter(|(key, _)| key.exit == id).collect();
        let index = families.first().map(|(_, exit)| exit.ifindex);
        // With no agent, the map may name a device that has gone.
        let link = index.and_then(|index| network.links.get(&index));
        let is_proxy = exit.proxy().is_some();
        let why_down = match link {
            _ if is_proxy && !has_relay => Some("no agent is running to relay its connections"),
            Some(link) if link.is_up => None,
            _ => health
                .why_down(&name)
                .or(Some("its interface is down or gone")),
        };
        rows.push(Row {
            up: why_down.is_none(),
            why_down: why_down.map(str::to_owned),
            held_down: families.iter().any(|(_, exit)| exit.is_held_down != 0),
            facts: health.facts(&name),
            name,
            interface: exit.device().unwrap_or_default().to_owned(),
            proxy: exit.proxy().map(ToString::to_string),
            exclusive: exit.exclusive,
            index,
            mtu: link.map(|link| link.mtu).filter(|_| !is_proxy),
            addresses: families
                .iter()
                .filter(|_| !is_proxy)
                .map(|(key, exit)| exit.address.to_ip(key.family as u8))
                .collect(),
            flows: flow_stats.open_by_exit.get(&id).copied().unwrap_or(0),
        });
    }
    Ok(rows)
}

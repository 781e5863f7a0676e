//! `byway exits`.

use std::{net::IpAddr, process::ExitCode};

use anyhow::Result;
use byway_core::ids::id_of;
use serde::Serialize;

use super::{
    Node, block_on,
    output::{Format, print_rows, some_of},
};
use crate::{
    clock,
    datapath::{Inspector, has_expired},
    net::Netlink,
    report::Labels,
};

#[derive(Serialize)]
struct Row {
    name: String,
    interface: String,
    up: bool,
    index: Option<u32>,
    mtu: Option<u32>,
    /// The source addresses of its flows.
    addresses: Vec<IpAddr>,
    /// How many are open.
    flows: u64,
    #[serde(skip)]
    id: u64,
}

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let kernel = Inspector::open(&node.pins)?;
    let network = block_on(async { Netlink::connect()?.network().await })?;
    let mut held = kernel.exits()?;
    held.sort_by_key(|(key, _)| *key);
    let mut rows = Vec::new();
    for label in node.state.read::<Labels>()?.exits {
        let id = id_of(&label.name);
        let families: Vec<_> = held.iter().filter(|(key, _)| key.exit == id).collect();
        let index = families.first().map(|(_, exit)| exit.ifindex);
        // With no agent, the map may name a device that has gone.
        let link = index.and_then(|index| network.links.get(&index));
        rows.push(Row {
            name: label.name,
            interface: label.interface,
            up: link.is_some_and(|link| link.is_up),
            index,
            mtu: link.map(|link| link.mtu),
            addresses: families
                .iter()
                .map(|(key, exit)| exit.address.to_ip(key.family as u8))
                .collect(),
            flows: 0,
            id,
        });
    }
    let now = clock::now();
    kernel.flows()?.for_each(|_, flow| {
        if let Some(row) = rows.iter_mut().find(|row| row.id == flow.exit) {
            row.flows += u64::from(!has_expired(flow, now));
        }
    })?;
    print_rows(
        format,
        &rows,
        ["EXIT", "INTERFACE", "STATE", "ADDRESSES", "MTU", "FLOWS"],
        |row| {
            [
                row.name.clone(),
                row.interface.clone(),
                if row.up { "up" } else { "down" }.to_owned(),
                some_of(&row.addresses),
                some_of(row.mtu.as_slice()),
                row.flows.to_string(),
            ]
        },
    )
}

//! The maps that Cilium pins. byway only reads them.

use std::{collections::BTreeMap, net::IpAddr, os::fd::AsFd, path::PathBuf};

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, Map, MapData};
use byway_ebpf::address::Address;

use crate::{
    pins::{Pins, is_on_bpffs},
    sys,
};

/// From Cilium 1.18 on, and before it. Both have the same key, and a value that starts with the identity.
const IP_CACHES: [&str; 2] = ["cilium_ipcache_v2", "cilium_ipcache"];
const CONNTRACK: [&str; 2] = ["cilium_ct_any4_global", "cilium_ct_any6_global"];

pub struct Cilium {
    /// `None` if the pins are on no BPF filesystem.
    directory: Option<PathBuf>,
    /// For each family: where the programs look for its conntrack table, and the id of the one that is there.
    conntrack: [(ArrayOfMaps<MapData>, u32); 2],
}

impl Cilium {
    pub(crate) fn new(pins: &Pins, [ipv4, ipv6]: [Map; 2]) -> Result<Self> {
        let root = pins
            .root()
            .ancestors()
            .take_while(|it| is_on_bpffs(it))
            .last();
        Ok(Self {
            directory: root.map(|root| root.join("tc/globals")),
            conntrack: [(ipv4.try_into()?, 0), (ipv6.try_into()?, 0)],
        })
    }

    fn open(&self, name: &str) -> Result<Option<MapData>> {
        let path = self.directory.as_ref().map(|it| it.join(name));
        let map = path.filter(|path| path.exists()).map(MapData::from_pin);
        map.transpose()
            .with_context(|| format!("cannot open {name}"))
    }

    /// Shows the programs Cilium's conntrack tables, which it makes anew when their size changes.
    pub fn share_conntrack(&mut self) -> Result<()> {
        for (family, name) in CONNTRACK.into_iter().enumerate() {
            let Some(map) = self.open(name)? else {
                continue;
            };
            let ((slot, shared), id) = (&mut self.conntrack[family], map.info()?.id());
            if *shared != id {
                slot.set(0, &map, 0)
                    .with_context(|| format!("cannot use {name}"))?;
                *shared = id;
            }
        }
        Ok(())
    }

    /// One for each address, zero where Cilium has none. Empty on a node without Cilium.
    pub fn security_identities(&self, addresses: &[IpAddr]) -> Result<BTreeMap<IpAddr, u32>> {
        let Some(map) = IP_CACHES.iter().find_map(|it| self.open(it).transpose()) else {
            return Ok(BTreeMap::new());
        };
        let map = map?;
        let info = map.info()?;
        let identity = |address: &IpAddr| {
            let value = sys::look_up(map.fd().as_fd(), &info, &key_of(*address));
            let value = value.context("cannot read cilium_ipcache")?;
            let first = value.and_then(|value| value.first_chunk().copied());
            Ok((*address, first.map_or(0, u32::from_ne_bytes)))
        };
        addresses.iter().map(identity).collect()
    }
}

/// The prefix length, the cluster's number, a byte of padding, the family and the address.
fn key_of(address: IpAddr) -> Vec<u8> {
    let (bits, family): (u32, u8) = if address.is_ipv4() { (32, 1) } else { (128, 2) };
    let (len, address) = ((32 + bits).to_ne_bytes(), Address::from(address));
    [&len, &[0, 0, 0, family], bytemuck::bytes_of(&address)].concat()
}

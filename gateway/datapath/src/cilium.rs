//! Reading pods' security identities from the map that Cilium pins.

use std::{net::IpAddr, os::fd::AsFd};

use anyhow::{Context, Result};
use aya::maps::MapData;
use byway_ebpf::address::Address;

use crate::{Pins, is_on_bpffs, sys};

/// From Cilium 1.18 on, and before it. Both have the same key, and a value that starts with the identity.
const IP_CACHES: [&str; 2] = ["tc/globals/cilium_ipcache_v2", "tc/globals/cilium_ipcache"];

/// One for each address, zero where Cilium has none. Empty on a node without Cilium.
pub fn security_identities(
    pins: &Pins,
    addresses: impl Iterator<Item = IpAddr>,
) -> Result<Vec<u32>> {
    let directories = pins.root().ancestors().take_while(|it| is_on_bpffs(it));
    let mut paths =
        (directories.last().into_iter()).flat_map(|root| IP_CACHES.map(|it| root.join(it)));
    let Some(path) = paths.find(|path| path.exists()) else {
        return Ok(Vec::new());
    };
    let read = || -> Result<Vec<u32>> {
        let map = MapData::from_pin(&path)?;
        let info = map.info()?;
        let identity = |address| {
            let value = sys::look_up(map.fd().as_fd(), &info, &key_of(address))?;
            let first = value.and_then(|value| value.first_chunk().copied());
            Ok(first.map_or(0, u32::from_ne_bytes))
        };
        addresses.map(identity).collect()
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The prefix length, the cluster's number, a byte of padding, the family and the address.
fn key_of(address: IpAddr) -> Vec<u8> {
    let (bits, family): (u32, u8) = if address.is_ipv4() { (32, 1) } else { (128, 2) };
    let (len, address) = ((32 + bits).to_ne_bytes(), Address::from(address));
    [&len, &[0, 0, 0, family], bytemuck::bytes_of(&address)].concat()
}

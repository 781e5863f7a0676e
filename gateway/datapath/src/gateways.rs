//! The maps of gateway exits. Agents hand them on, and the health checks write them, beside the loop.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use bytemuck::Pod;
use byway_ebpf::gateway::{AddressKey, Exit, MovableAddress, Path, Service};

use crate::{Control, FlowTable, Pins, typed::Hash};

pub struct GatewayTables {
    exits: Hash<u32, Exit>,
    services: Hash<u32, Service>,
    paths: Hash<AddressKey, Path>,
    movable: Hash<AddressKey, MovableAddress>,
    pub control: Arc<Control>,
    pub flows: Arc<FlowTable>,
}

/// All that the maps hold of one exit.
#[derive(Clone, Default, PartialEq)]
pub struct GatewayEntries {
    pub exit: Option<Exit>,
    pub service: Option<Service>,
    pub paths: BTreeMap<AddressKey, Path>,
    pub movable: BTreeMap<AddressKey, MovableAddress>,
}

impl GatewayTables {
    pub(super) fn open(pins: &Pins, control: Control) -> Result<Self> {
        Ok(Self {
            exits: Hash::new(pins.open("GATEWAY_EXITS")?)?,
            services: Hash::new(pins.open("GATEWAY_SERVICES")?)?,
            paths: Hash::new(pins.open("GATEWAY_PATHS")?)?,
            movable: Hash::new(pins.open("MOVABLE_ADDRESSES")?)?,
            control: Arc::new(control),
            flows: Arc::new(FlowTable::open(pins)?),
        })
    }

    /// By exit.
    pub fn read(&self) -> Result<BTreeMap<u32, GatewayEntries>> {
        let mut all = BTreeMap::<u32, GatewayEntries>::new();
        for (id, exit) in self.exits.entries()? {
            all.entry(id).or_default().exit = Some(exit);
        }
        for (id, service) in self.services.entries()? {
            all.entry(id).or_default().service = Some(service);
        }
        for (key, path) in self.paths.entries()? {
            all.entry(key.exit).or_default().paths.insert(key, path);
        }
        for (key, address) in self.movable.entries()? {
            all.entry(address.exit)
                .or_default()
                .movable
                .insert(key, address);
        }
        Ok(all)
    }

    /// Reads those entries again that the programs change.
    pub fn refresh(&self, id: u32, held: &mut GatewayEntries) -> Result<()> {
        if held.service.is_some() {
            held.service = self.services.get(id)?;
        }
        for (key, address) in &mut held.movable {
            *address = self.movable.get(*key)?.unwrap_or(*address);
        }
        Ok(())
    }

    /// Brings `held` to `wanted`. An address has its path before any flow can choose it.
    pub fn write(
        &mut self,
        id: u32,
        held: &mut GatewayEntries,
        wanted: &GatewayEntries,
    ) -> Result<()> {
        write_all(&mut self.paths, &mut held.paths, &wanted.paths)?;
        if held.exit != wanted.exit {
            self.exits.write(id, wanted.exit)?;
            held.exit = wanted.exit;
        }
        if held.service != wanted.service {
            self.services.write(id, wanted.service)?;
            held.service = wanted.service;
        }
        write_all(&mut self.movable, &mut held.movable, &wanted.movable)
    }
}

fn write_all<V: Pod + PartialEq>(
    map: &mut Hash<AddressKey, V>,
    held: &mut BTreeMap<AddressKey, V>,
    wanted: &BTreeMap<AddressKey, V>,
) -> Result<()> {
    for (key, value) in wanted {
        if held.get(key) != Some(value) {
            map.write(*key, Some(*value))?;
            held.insert(*key, *value);
        }
    }
    let mut unwanted = held.extract_if(.., |key, _| !wanted.contains_key(key));
    unwanted.try_for_each(|(key, _)| map.write(key, None))
}

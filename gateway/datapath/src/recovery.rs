//! Pinning anew what an earlier agent left in a BPF filesystem that is now out of reach, as when
//! another was mounted over it.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::{
    maps::{MapData, MapInfo},
    programs::{ProgramInfo, loaded_programs},
};

use crate::{
    Pins,
    pins::STORED_MAPS,
    sys::{self, Link},
    tcx,
};

/// Its flows and hooks can then be taken over or removed as usual. It finds nothing without `CAP_SYS_ADMIN`.
pub fn recover_pins(pins: &Pins) -> Result<()> {
    let is_byways = |it: &ProgramInfo| it.name().starts_with(b"byway_");
    let listed = loaded_programs()
        .take_while(|it| !is_forbidden(it))
        .flatten();
    let programs = BTreeMap::from_iter(listed.filter(is_byways).map(|it| (it.id(), it)));
    if programs.is_empty() {
        return Ok(());
    }
    for link in Link::all() {
        let Ok(Some((point, id))) = link.attachment() else {
            continue;
        };
        // Ids are the machine's, and an interface's index is only this network namespace's.
        let is_here = || sys::tcx_programs(point).is_ok_and(|ids| ids.contains(&id));
        let Some(program) = programs.get(&id).filter(|_| is_here()) else {
            continue;
        };
        let path = tcx::pin_path(pins, point);
        match Link::from_pin(&path).and_then(|it| it.attached_program()) {
            Ok(Some(pinned)) if pinned == id => continue,
            Ok(Some(_)) => link.detach()?,
            _ => Pins::replace(&path, |path| link.pin(path))?,
        }
        if !pins.path("FLOW_TABLE").exists() {
            pin_flows(pins, program)?;
        }
    }
    Ok(())
}

/// The list would otherwise repeat that error for ever.
fn is_forbidden(listed: &Result<ProgramInfo, aya::programs::ProgramError>) -> bool {
    matches!(listed, Err(aya::programs::ProgramError::SyscallError(it)) if it.io_error.raw_os_error() == Some(libc::EPERM))
}

/// Not every program uses the flow table.
fn pin_flows(pins: &Pins, program: &ProgramInfo) -> Result<()> {
    let mut found = BTreeMap::new();
    for id in program.map_ids()?.unwrap_or_default() {
        let info = MapInfo::from_id(id)?;
        let name = STORED_MAPS
            .into_iter()
            .find(|it| it.as_bytes() == info.name());
        found.extend(name.map(|name| (name, id)));
    }
    if found.len() == STORED_MAPS.len() {
        for (name, id) in found {
            let map = MapData::from_id(id)?;
            Pins::replace(&pins.path(name), |path| map.pin(path))?;
        }
    }
    Ok(())
}

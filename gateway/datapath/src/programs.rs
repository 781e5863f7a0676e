//! Loading the programs into the kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::Map,
    programs::{ProgramError, SchedClassifier},
};

use crate::{
    Control,
    pins::{CONTROL_PROGRAM, Pins},
};

pub const FROM_POD: &str = "byway_from_pod";
pub const TO_POD: &str = "byway_to_pod";
/// Loaded only for a node that has netkit devices.
pub const NETKIT_IN: &str = "byway_netkit_in";
pub const FROM_NET: &str = "byway_from_net";
pub const TO_NET: &str = "byway_to_net";
/// Loaded only once there is a gateway exit.
pub const TO_GATEWAY: &str = "byway_to_gateway";

pub struct Loaded {
    pub fd: OwnedFd,
    pub id: u32,
}

pub struct Programs {
    ebpf: Ebpf,
    copies: BTreeMap<&'static str, Vec<Loaded>>,
}

impl Programs {
    pub(super) fn load(ebpf: Ebpf) -> Result<Self> {
        let mut programs = Self {
            ebpf,
            copies: BTreeMap::new(),
        };
        for name in [FROM_POD, TO_POD, FROM_NET, TO_NET] {
            programs.other_than(name, &[])?;
        }
        Ok(programs)
    }

    pub(super) fn map(&self, name: &str) -> Result<&Map> {
        self.ebpf
            .map(name)
            .with_context(|| format!("the programs have no map {name}"))
    }

    pub(super) fn control(&mut self, scratch: &Path) -> Result<Control> {
        share(self.load_copy(CONTROL_PROGRAM)?, scratch)
    }

    pub(super) fn ids(&self) -> BTreeSet<u32> {
        self.copies.values().flatten().map(|copy| copy.id).collect()
    }

    pub(super) fn is_copy_of(&self, name: &str, id: u32) -> bool {
        self.copies
            .get(name)
            .is_some_and(|copies| copies.iter().any(|copy| copy.id == id))
    }

    /// tcx refuses a program that is already on the hook, so moving one to the front with no gap
    /// takes a second copy of it.
    pub(super) fn other_than(&mut self, name: &'static str, attached: &[u32]) -> Result<&Loaded> {
        let mut copies = self.copies.get(name).into_iter().flatten();
        if let Some(free) = copies.position(|copy| !attached.contains(&copy.id)) {
            return Ok(&self.copies[name][free]);
        }
        let program = self.load_copy(name)?;
        let copy = Loaded {
            fd: program.fd()?.as_fd().try_clone_to_owned()?,
            id: program.info()?.id(),
        };
        program.unload()?;
        let copies = self.copies.entry(name).or_default();
        copies.push(copy);
        Ok(&copies[copies.len() - 1])
    }

    fn load_copy(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        let program = self
            .ebpf
            .program_mut(name)
            .with_context(|| format!("there is no program {name}"))?;
        let program: &mut SchedClassifier = program.try_into()?;
        program
            .load()
            .map_err(shorten)
            .with_context(|| format!("the kernel refused {name}; byway needs Linux 6.1 or later, and CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON")).map_err(crate::features::explain)?;
        let instructions = program.info()?.verified_instruction_count();
        tracing::debug!(
            "loaded {name}; the verifier walked {} instructions",
            instructions.unwrap_or(0)
        );
        Ok(program)
    }
}

/// aya lends a program out only by reference, or by way of a pin.
pub(super) fn share(program: &mut SchedClassifier, scratch: &Path) -> Result<Control> {
    Pins::replace(scratch, |path| program.pin(path))?;
    let control = SchedClassifier::from_pin(scratch)?;
    fs::remove_file(scratch)?;
    Ok(Control(control))
}

/// The verifier's log runs to megabytes, and its verdict is at the end.
fn shorten(error: ProgramError) -> anyhow::Error {
    const LINES: usize = 60;
    let ProgramError::LoadError {
        io_error,
        verifier_log,
    } = error
    else {
        return error.into();
    };
    let log = verifier_log.to_string();
    let lines: Vec<&str> = log
        .lines()
        .filter(|line| !line.starts_with("subprog "))
        .collect();
    anyhow::anyhow!(
        "{io_error}\n{}",
        lines[lines.len().saturating_sub(LINES)..].join("\n")
    )
}

//! Hooks as pinned tcx links, on Linux 6.6 and later, and as netkit's links, which work alike.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::Result;
use serde::Serialize;

pub use crate::sys::Point;
use crate::{
    net::{Direction, HookPoint},
    pins::{self, Pins},
    programs::Programs,
    sys::{self, Link},
};

/// Something that runs on a hook.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Occupant {
    Ours,
    /// Another tcx program. Its name can be read only with `CAP_SYS_ADMIN`.
    Program {
        id: u32,
    },
    /// Another classic filter.
    Filter {
        priority: u16,
    },
}

pub fn is_supported() -> bool {
    const LOOPBACK: HookPoint = HookPoint {
        ifindex: 1,
        direction: Direction::Ingress,
    };
    sys::tcx_programs(Point::Tc(LOOPBACK)).is_ok()
}

pub fn pin_path(pins: &Pins, point: Point) -> PathBuf {
    pins.links().join(match point {
        Point::Tc(point) => format!("{}-{}", point.ifindex, point.direction),
        Point::NetkitPeer(ifindex) => format!("{ifindex}-netkit"),
    })
}

pub fn is_first(programs: &Programs, point: Point, name: &str) -> bool {
    sys::first_tcx_program(point).is_ok_and(|id| programs.is_copy_of(name, id))
}

/// The agent holds its links too, so that removing their pins detaches nothing.
pub struct Links {
    pins: Pins,
    held: BTreeMap<PathBuf, Link>,
    changes: pins::Changes,
}

impl Links {
    pub fn new(pins: &Pins) -> Self {
        let (pins, held) = (pins.clone(), BTreeMap::new());
        Self {
            pins,
            held,
            changes: pins::Changes::default(),
        }
    }

    pub fn are_all_pinned(&mut self) -> bool {
        let links = self.pins.links();
        let are_pinned = !self.changes.may_have_touched(std::slice::from_ref(&links))
            || pins::entries(&links).is_ok_and(|pinned| pinned.len() >= self.held.len());
        if !are_pinned {
            self.changes = pins::Changes::default();
        }
        are_pinned
    }

    /// Makes `name` the first program on the hook, with no moment in which none of ours is there.
    pub fn ensure(
        &mut self,
        programs: &mut Programs,
        point: Point,
        name: &'static str,
    ) -> Result<()> {
        let path = pin_path(&self.pins, point);
        if !self.held.contains_key(&path)
            && let Ok(link) = Link::from_pin(&path)
        {
            self.held.insert(path.clone(), link);
        }
        let mut needs_pin = !path.exists();
        if !is_first(programs, point, name) {
            let attached = sys::tcx_programs(point)?;
            let first = attached.first().copied();
            let program = programs.other_than(name, &attached)?.fd.as_fd();
            match self.held.get(&path) {
                Some(old) if first.is_some() && old.attached_program()? == first => {
                    old.swap_program(program)?
                }
                _ => {
                    let new = Link::attach_first(program, point)?;
                    Pins::replace(&path, |path| new.pin(path))?;
                    needs_pin = false;
                    self.held
                        .insert(path.clone(), new)
                        .map_or(Ok(()), |old| old.detach())?;
                }
            }
        }
        if let Some(link) = self.held.get(&path).filter(|_| needs_pin) {
            // The hook works without its pin, and the next tick tries again.
            let _ = link.pin(&path);
        }
        Ok(())
    }

    pub fn remove_except(&mut self, wanted: impl Iterator<Item = Point>) -> Result<()> {
        let wanted: BTreeSet<_> = wanted.map(|point| pin_path(&self.pins, point)).collect();
        self.held.retain(|path, _| wanted.contains(path));
        for path in pins::entries(&self.pins.links())? {
            if !wanted.contains(&path) {
                Link::from_pin(&path)?.detach()?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

pub fn occupants(pins: &Pins, point: HookPoint) -> Result<Vec<Occupant>> {
    let netkit = Point::NetkitPeer(point.ifindex);
    let point = match point.direction {
        Direction::Ingress if pin_path(pins, netkit).exists() => netkit,
        _ => Point::Tc(point),
    };
    let ids = sys::tcx_programs(point)?;
    let link = Link::from_pin(&pin_path(pins, point));
    let ours = link.and_then(|it| it.attached_program()).ok().flatten();
    let occupant = |id| match ours == Some(id) {
        true => Occupant::Ours,
        false => Occupant::Program { id },
    };
    Ok(ids.into_iter().map(occupant).collect())
}

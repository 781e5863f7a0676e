//! Hooks as pinned tcx links, on Linux 6.6 and later, and as netkit's links, which work alike.

use std::{collections::BTreeSet, fs, os::fd::AsFd, path::PathBuf};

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

fn pin_path(pins: &Pins, point: Point) -> PathBuf {
    pins.links().join(match point {
        Point::Tc(point) => format!("{}-{}", point.ifindex, point.direction),
        Point::NetkitPeer(ifindex) => format!("{ifindex}-netkit"),
    })
}

/// Only its pin holds a link, so one that is there is pinned.
pub fn is_first(programs: &Programs, point: Point, name: &str) -> bool {
    let attached = sys::tcx_programs(point);
    attached.is_ok_and(|ids| ids.first().is_some_and(|id| programs.is_copy_of(name, *id)))
}

/// Makes `name` the first program on the hook, with no moment in which none of ours is there.
pub fn ensure(
    pins: &Pins,
    programs: &mut Programs,
    point: Point,
    name: &'static str,
) -> Result<()> {
    if is_first(programs, point, name) {
        return Ok(());
    }
    let attached = sys::tcx_programs(point)?;
    let first = attached.first().copied();
    let path = pin_path(pins, point);
    let program = programs.other_than(name, &attached)?.fd.as_fd();
    let old = Link::from_pin(&path).ok();
    if let Some(old) = &old
        && first.is_some()
        && old.attached_program()? == first
    {
        return Ok(old.swap_program(program)?);
    }
    let new = Link::attach_first(program, point)?;
    Pins::replace(&path, |path| new.pin(path))?;
    Ok(old.map_or(Ok(()), |old| old.detach())?)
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

pub fn remove_except(pins: &Pins, wanted: impl Iterator<Item = Point>) -> Result<()> {
    let wanted: BTreeSet<_> = wanted.map(|point| pin_path(pins, point)).collect();
    for path in pins::entries(&pins.links())? {
        if !wanted.contains(&path) {
            Link::from_pin(&path)?.detach()?;
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

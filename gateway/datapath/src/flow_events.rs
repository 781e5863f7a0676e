//! Reading the kernel's flow events, and asking it to write more.

use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, MapData};
use byway_core::flow_events::Stretch;
use byway_ebpf::flow_events::{Event, Ring, WATCHED_UNTIL};

use crate::{Pins, typed::Plain};

const ALWAYS: u64 = u64::MAX;

pub struct FlowEvents {
    state: Array<MapData, u64>,
    events: Array<MapData, Plain<Event>>,
}

impl FlowEvents {
    pub(super) fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            state: pins.open("FLOW_EVENTS_STATE")?.try_into()?,
            events: pins.open("FLOW_EVENTS")?.try_into()?,
        })
    }

    /// A deadline rather than a switch, since a watcher may be killed.
    pub fn watch_until(&mut self, deadline: Duration) -> Result<()> {
        if self.state.get(&WATCHED_UNTIL, 0)? != ALWAYS {
            self.state
                .set(WATCHED_UNTIL, deadline.as_nanos() as u64, 0)?;
        }
        Ok(())
    }

    /// For the flow log, which must also cover the time when no agent runs.
    pub fn record_always(&mut self, is_on: bool) -> Result<()> {
        if is_on || self.state.get(&WATCHED_UNTIL, 0)? == ALWAYS {
            self.state
                .set(WATCHED_UNTIL, if is_on { ALWAYS } else { 0 }, 0)?;
        }
        Ok(())
    }

    /// The number that the ring's next event will have.
    pub fn end(&self, ring: Ring) -> Result<u64> {
        Ok(self.state.get(&ring.counter, 0)?)
    }

    pub fn read(&self, ring: Ring, from: u64, end: u64) -> Result<Stretch> {
        Stretch::read(ring, from, end, |place| Ok(self.events.get(&place, 0)?.0))
    }
}

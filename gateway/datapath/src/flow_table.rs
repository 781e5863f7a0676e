//! The pinned flow table: its format, its flows, and commands to it.

use std::{fs, mem::replace, net::SocketAddr, os::fd::AsFd, time::Duration};

use anyhow::{Result, bail, ensure};
use aya::{
    maps::{Array, HashMap, MapData},
    programs::{SchedClassifier, TestRun, TestRunOptions},
};
use byway_ebpf::{
    address::{Address, Tuple, family},
    control::{Command, operation},
    dns::{Client, way},
    flow::{self, Flow, side, slot},
};

use byway_io::clock;

use crate::{pins::Pins, sys, typed::Plain};

/// For one run of the control program. It holds its CPU only briefly, and most runs can be left out
/// while there are few flows.
const SLOTS_PER_BLOCK: u32 = 1024;
const IDLE_CALLS_PER_SWEEP: u64 = 4;

pub struct FlowTable {
    header: Array<MapData, Plain<flow::FlowTable>>,
    flows: Array<MapData, Plain<Flow>>,
    raw_flows: MapData,
    index: MapData,
    slots: HashMap<MapData, Plain<Tuple>, u32>,
    taken_at_last_sweep: u64,
    /// How many calls of `sweep` in a row have found that same number of flows.
    idle_calls: u64,
    /// The first slot of each block, with those first that had flows at the last sweep.
    blocks: Vec<u32>,
}

impl FlowTable {
    /// The size of the table that an earlier agent left, if one did.
    pub fn stored_size(pins: &Pins) -> Result<Option<u32>> {
        let format = if pins.path("FLOW_TABLE").exists() {
            stored_format(pins)?
        } else {
            0
        };
        if format == 0 {
            // No hook is attached before the format is written, so these maps were never used.
            super::pins::entries(&pins.stored())?
                .iter()
                .try_for_each(fs::remove_file)?;
            return Ok(None);
        }
        Ok(Some(Self::open(pins)?.header()?.max_flows))
    }

    /// Marks maps that the loader has just made as in use.
    pub fn initialise(pins: &Pins, max_flows: u32) -> Result<()> {
        let mut header: Array<_, Plain<flow::FlowTable>> = pins.open("FLOW_TABLE")?.try_into()?;
        let value = flow::FlowTable {
            format: flow::FORMAT,
            max_flows,
            taken: 0,
        };
        Ok(header.set(0, Plain(value), 0)?)
    }

    pub fn open(pins: &Pins) -> Result<Self> {
        let format = stored_format(pins)?;
        if format != flow::FORMAT {
            bail!(
                "the flows in {} have format {format}, and this byway reads format {}: run the version that wrote them, or `byway cleanup`, which ends them",
                pins.root().display(),
                flow::FORMAT
            );
        }
        let raw_flows = open_sized::<u32, Flow>(pins, "FLOWS")?;
        let flows: Array<_, _> = pins.open("FLOWS")?.try_into()?;
        Ok(Self {
            header: pins.open("FLOW_TABLE")?.try_into()?,
            raw_flows,
            index: open_sized::<Tuple, u32>(pins, "FLOW_INDEX")?,
            blocks: (0..flows.len()).step_by(SLOTS_PER_BLOCK as usize).collect(),
            flows,
            slots: pins.open("FLOW_INDEX")?.try_into()?,
            taken_at_last_sweep: 0,
            idle_calls: 0,
        })
    }

    pub fn header(&self) -> Result<flow::FlowTable> {
        Ok(self.header.get(&0, 0)?.0)
    }

    /// The TCP flow that arrives at `local` from `peer`.
    pub fn arriving(&self, peer: SocketAddr, local: SocketAddr) -> Option<Flow> {
        let reply = Tuple::tcp(local, peer, side::REPLY);
        let slot = self.slots.get(&Plain(reply), 0).ok()?;
        let Plain(flow) = self.flows.get(&slot, 0).ok()?;
        // The slot may have changed hands between the two reads.
        let sender = flow.translated.sender();
        (flow.state == slot::LIVE && sender == reply.receiver()).then_some(flow)
    }

    /// Visits each flow of this node's own senders that holds a slot, also those that have expired.
    pub fn for_each(&self, mut visit: impl FnMut(u32, &Flow)) -> Result<()> {
        self.for_all(|slot, flow| {
            if !flow.is_remote() {
                visit(slot, flow);
            }
        })
    }

    /// Also those that it forwards as a gateway.
    pub fn for_all(&self, mut visit: impl FnMut(u32, &Flow)) -> Result<()> {
        let mut visit_live = |slot: &u32, flow: &Flow| {
            if flow.state == slot::LIVE {
                visit(*slot, flow);
            }
        };
        let Some(slots) = self.slots_if_few()? else {
            // SAFETY: `open` has checked the sizes of the key and the value.
            return Ok(unsafe { sys::for_each_entry(self.raw_flows.fd().as_fd(), visit_live) }?);
        };
        for slot in slots {
            visit_live(&slot, &self.flows.get(&slot, 0)?.0);
        }
        Ok(())
    }

    /// As [`for_all`](Self::for_all). A failure does not keep the other flows from being visited.
    pub fn try_for_each(&self, mut visit: impl FnMut(u32, &Flow) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.for_all(|slot, flow| {
            if let Err(error) = visit(slot, flow) {
                outcome = Err(error);
            }
        })?;
        outcome
    }

    /// The slots in use, if finding them by the index is cheaper than reading all.
    fn slots_if_few(&self) -> Result<Option<Vec<u32>>> {
        let (taken, mut slots) = (self.header()?.taken, Vec::new());
        if taken > u64::from(self.flows.len() / 8) {
            return Ok(None);
        }
        let note =
            |key: &Tuple, slot: &u32| slots.extend(side::is_reply(key.side).then_some(*slot));
        if taken > 0 {
            // SAFETY: `open` has checked the sizes of the key and the value.
            unsafe { sys::for_each_entry(self.index.fd().as_fd(), note) }?;
        }
        Ok(Some(slots))
    }

    /// Frees or resets expired flows. While the number of flows stands still, most calls do nothing.
    pub fn sweep(&mut self, control: &Control) -> Result<()> {
        let taken = self.header()?.taken;
        let is_idle = taken == replace(&mut self.taken_at_last_sweep, taken);
        self.idle_calls = if is_idle { self.idle_calls + 1 } else { 0 };
        let is_due = self.idle_calls <= 1 || self.idle_calls.is_multiple_of(IDLE_CALLS_PER_SWEEP);
        if taken == 0 || !is_due {
            return Ok(());
        }
        let (mut has_resets_due, mut found, mut blocks_in_use) = (false, 0, 0);
        for index in 0..self.blocks.len() {
            let mut command = command(operation::SWEEP, self.blocks[index]);
            command.count = SLOTS_PER_BLOCK.into();
            let result = control.run(command, family::V4)?;
            has_resets_due |= result % 2 != 0;
            if result >= 2 {
                self.blocks.swap(blocks_in_use, index);
                blocks_in_use += 1;
            }
            found += u64::from(result / 2);
            // A flow that opens meanwhile may stand in for another, which then waits for the next sweep.
            if found >= taken {
                break;
            }
        }
        if !has_resets_due {
            return Ok(());
        }
        let now = clock::now().as_nanos();
        self.try_for_each(|slot, flow| match u128::from(flow.expires) <= now {
            true => control.on_flow(command(operation::EXPIRE, slot), flow),
            false => Ok(()),
        })
    }
}

pub fn has_expired(flow: &Flow, now: Duration) -> bool {
    flow.has_ended() || u128::from(flow.expires) <= now.as_nanos()
}

pub(super) fn open_sized<K, V>(pins: &Pins, name: &str) -> Result<MapData> {
    let map = MapData::from_pin(pins.path(name))?;
    let info = map.info()?;
    ensure!(
        (info.key_size() as usize, info.value_size() as usize) == (size_of::<K>(), size_of::<V>()),
        "the flows in {} have a format that this byway does not know: run the version that wrote them, or `byway cleanup`, which ends them",
        pins.root().display()
    );
    Ok(map)
}

fn stored_format(pins: &Pins) -> Result<u32> {
    open_sized::<u32, flow::FlowTable>(pins, "FLOW_TABLE")?;
    let header: Array<_, Plain<flow::FlowTable>> = pins.open("FLOW_TABLE")?.try_into()?;
    Ok(header.get(&0, 0)?.0.format)
}

fn command(operation: u32, slot: u32) -> Command {
    Command {
        operation,
        slot,
        ..Command::default()
    }
}

/// The program that changes the flow table.
pub struct Control(pub(super) SchedClassifier);

impl Control {
    pub fn from_pin(pins: &Pins) -> Result<Self> {
        Ok(Self(SchedClassifier::from_pin(
            pins.path(super::pins::CONTROL_PROGRAM),
        )?))
    }

    pub fn end(&self, slot: u32, flow: &Flow) -> Result<()> {
        self.on_flow(command(operation::END, slot), flow)
    }

    /// Ends a flow whose sender cannot send again, or may go direct.
    pub fn forget(&self, slot: u32, flow: &Flow) -> Result<()> {
        self.on_flow(command(operation::FORGET, slot), flow)
    }

    pub fn repoint(&self, slot: u32, flow: &Flow, ifindex: u32, next_hop: Address) -> Result<()> {
        let mut command = command(operation::REPOINT, slot);
        (command.count, command.next_hop) = (ifindex.into(), next_hop);
        self.on_flow(command, flow)
    }

    /// The program's own result is of no use: it fails when the flow or its pod has already gone.
    fn on_flow(&self, mut command: Command, flow: &Flow) -> Result<()> {
        command.opened = flow.opened;
        self.run(command, flow.original.family).map(drop)
    }

    /// Makes an Ethernet frame arrive at an interface.
    pub fn receive(&self, frame: &[u8], ifindex: u32) -> Result<()> {
        self.run_on(frame, command(operation::RECEIVE, ifindex))
            .map(drop)
    }

    /// Sends an Ethernet frame out of an interface.
    pub fn transmit(&self, frame: &[u8], ifindex: u32) -> Result<()> {
        let mut command = command(operation::RESPOND, ifindex);
        command.count = way::OUTBOUND.into();
        self.run_on(frame, command).map(drop)
    }

    /// Has the flow's gateway make its own. `frame` is an empty packet of the flow, after NAT.
    pub fn bind(&self, frame: &[u8], slot: u32, flow: &Flow) -> Result<()> {
        let mut command = command(operation::BIND, slot);
        (command.count, command.opened) = (flow.exit_ifindex.into(), flow.opened);
        self.run_on(frame, command).map(drop)
    }

    /// Sends a DNS client an Ethernet frame from its server.
    pub fn respond(&self, frame: &[u8], client: &Client) -> Result<()> {
        let mut command = command(operation::RESPOND, client.origin.ifindex);
        command.count = client.way.into();
        self.run_on(frame, command).map(drop)
    }

    /// On an empty packet, which the program may make into a reset.
    fn run(&self, command: Command, family: u8) -> Result<u32> {
        let ethertype: u16 = if family == family::V4 { 0x0800 } else { 0x86dd };
        let mut frame = [0u8; 64];
        frame[12..14].copy_from_slice(&ethertype.to_be_bytes());
        self.run_on(&frame, command)
    }

    /// Returns the program's result.
    fn run_on(&self, frame: &[u8], command: Command) -> Result<u32> {
        let packet = [frame, bytemuck::bytes_of(&command)].concat();
        let run = self.0.test_run(TestRunOptions {
            data_in: Some(&packet),
            ..TestRunOptions::new()
        })?;
        Ok(run.return_value)
    }
}

//! Carrying out the agent's commands to the flow table.

use aya_ebpf::bindings::BPF_F_INGRESS;
use byway_ebpf::{
    control::{Command, operation},
    dns::way,
    flow::{Flow, delivery, side, slot},
    reason::Reason,
};

use crate::{
    common::{
        answer,
        packet::tcp,
        scratch,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb, repeat, tag},
    },
    conntrack::{flows, stamp},
    nat::forward::RELAY_MACS,
};

#[inline(always)]
pub fn obey(skb: Skb) -> Result<(), Reason> {
    let mut command = Command::default();
    let packet_len = skb.len().wrapping_sub(size_of::<Command>() as u32);
    skb.load(packet_len, &mut command)?;
    if matches!(command.operation, operation::RESPOND | operation::RECEIVE) {
        skb.resize(packet_len)?;
        let (tag, direction) = match command.count as u8 {
            _ if command.operation == operation::RECEIVE => (tag::NONE, BPF_F_INGRESS),
            way::INTO_POD => (tag::FOR_POD, BPF_F_INGRESS),
            way::INBOUND => (tag::OWN_DNS, BPF_F_INGRESS),
            _ => (tag::OWN_DNS, 0),
        };
        skb.set_tag(tag);
        return skb.send_copy(command.slot, direction);
    }
    if command.operation == operation::SWEEP {
        repeat(command.count as u32, &mut command.slot, sweep);
        return Ok(());
    }
    let flow = flows::at(command.slot)
        .filter(|flow| flow.state == slot::LIVE && flow.opened == command.opened)
        .ok_or(Reason::FlowGone)?;
    if command.operation == operation::REPOINT {
        flow.next_hop = command.next_hop;
        return Ok(());
    }
    end(skb, flow, command.slot)
}

extern "C" fn sweep(index: u64, first: &mut u32) -> u64 {
    let slot = first.wrapping_add(index as u32);
    let Some(flow) = flows::at(slot) else {
        return 1;
    };
    flows::release_if_expired(flow, slot);
    // The flows may be older than the map of ports.
    if flow.state == slot::LIVE && flow.original.side == side::POD {
        stamp::note_port(flow.original.destination_port, stamp::ROUND_THE_STACK);
    }
    0
}

/// An idle sender would wait for ever, so it is sent a reset, made from the command's packet.
#[inline(always)]
fn end(skb: Skb, flow: &mut Flow, slot: u32) -> Result<(), Reason> {
    let scratch = Scratch::for_control().ok_or(Reason::KernelRefused)?;
    scratch::copy(flow, &mut scratch.draft);
    flows::release(flow, slot);
    if !scratch.draft.sender_may_continue() {
        return Ok(());
    }
    let told = reset_sender(skb, scratch);
    if scratch.draft.delivery == delivery::RELAY {
        provoke_relay(skb, scratch)?;
    }
    told
}

#[inline(never)]
fn reset_sender(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    scratch.target = scratch.draft.original.reversed(side::REPLY);
    answer::write_segment(
        skb,
        scratch,
        ETHERNET_LEN,
        [scratch.draft.last_ack, 0],
        answer::RESET,
    )?;
    let origin = &scratch.draft.origin;
    skb.store(0, &origin.macs)?;
    let direction = if scratch.draft.original.side == side::POD {
        0
    } else {
        BPF_F_INGRESS
    };
    skb.send_copy(origin.ifindex, direction)
}

/// A reset needs the very sequence number that the relay expects. A stray SYN makes it say which
/// that is, and the reply hook then resets it.
#[inline(never)]
fn provoke_relay(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    scratch::copy(&scratch.draft.translated, &mut scratch.target);
    answer::write_segment(skb, scratch, ETHERNET_LEN, [0, 0], tcp::SYN)?;
    skb.set_ethernet_header(ETHERNET_LEN, &RELAY_MACS)?;
    skb.set_tag(tag::JUDGED);
    skb.send_copy(scratch.draft.exit_ifindex, 0)
}

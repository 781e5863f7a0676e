//! Carrying out the agent's commands to the flow table.

use aya_ebpf::bindings::BPF_F_INGRESS;
use byway_ebpf::{
    control::{Command, operation},
    dns::way,
    flow::{Flow, delivery, side, slot},
    gateway::kind,
    reason::Reason,
};

use crate::{
    common::{
        answer,
        maps::now,
        packet::tcp,
        scratch,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb, repeat, tag},
    },
    conntrack::{flows, stamp},
    nat::forward::{self, RELAY_MACS},
};

#[inline(always)]
pub fn obey(skb: Skb) -> Result<u32, Reason> {
    let mut command = Command::default();
    let packet_len = skb.len().wrapping_sub(size_of::<Command>() as u32);
    skb.load(packet_len, &mut command)?;
    if command.operation == operation::SWEEP {
        // In a map, since the verifier would follow each value of a counter on the stack.
        let scratch = Scratch::for_control().ok_or(Reason::KernelRefused)?;
        (scratch.slot, scratch.swept) = (command.slot, 0);
        repeat(command.count as u32, &mut &mut *scratch, sweep);
        return Ok(scratch.swept);
    }
    carry_out(skb, &command, packet_len).map(|()| 0)
}

#[inline(always)]
fn carry_out(skb: Skb, command: &Command, packet_len: u32) -> Result<(), Reason> {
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
    if command.operation == operation::BIND {
        skb.resize(packet_len)?;
        skb.set_notes([kind::BIND.into(), command.slot, command.opened as u32]);
        skb.set_tag(tag::JUDGED);
        return skb.send_copy(command.count as u32, 0);
    }
    let flow = flows::at(command.slot)
        .filter(|flow| flow.state == slot::LIVE && flow.opened == command.opened)
        .ok_or(Reason::FlowGone)?;
    match command.operation {
        operation::REPOINT if flow.has_ended() => Ok(()),
        operation::REPOINT => {
            flow.next_hop = command.next_hop;
            if flow.exit_ifindex != command.count as u32 {
                flow.exit_ifindex = command.count as u32;
                flows::refresh(flow, now());
            }
            Ok(())
        }
        operation::EXPIRE if now() < flow.expires => Ok(()),
        operation => end(skb, flow, command.slot, operation == operation::FORGET),
    }
}

extern "C" fn sweep(index: u64, scratch: &mut &mut Scratch) -> u64 {
    let slot = scratch.slot.wrapping_add(index as u32);
    let Some(flow) = flows::at(slot) else {
        return 1;
    };
    scratch.swept += 2 * u32::from(flow.state != slot::FREE);
    flows::release_if_expired(flow, slot);
    if flow.state == slot::LIVE && now() >= flow.expires {
        scratch.swept |= 1;
    }
    // The flows may be older than the map of ports.
    if flow.state == slot::LIVE && flow.original.side == side::POD {
        stamp::note_port(flow.original.destination_port, stamp::ROUND_THE_STACK);
    }
    0
}

/// Idle ends would wait for ever, so each is sent a reset, made from the command's packet.
#[inline(always)]
fn end(skb: Skb, flow: &mut Flow, slot: u32, is_final: bool) -> Result<(), Reason> {
    let scratch = Scratch::for_control().ok_or(Reason::KernelRefused)?;
    scratch::copy(flow, &mut scratch.draft);
    if is_final {
        flows::release(flow, slot);
    } else {
        flows::end(flow, slot);
    }
    // A remote flow's own node resets its ends.
    if !scratch.draft.sender_may_continue() || scratch.draft.is_remote() {
        return Ok(());
    }
    let is_kept = flow.state == slot::LIVE && flow.has_ended();
    let (expected, ack) = (scratch.draft.last_ack, scratch.draft.server_ack);
    let told = send_to_sender(skb, scratch, expected, 0, answer::RESET);
    if is_kept {
        // A keepalive. A socket that is gone answers it with a reset, which frees the flow.
        let _ = send_to_sender(skb, scratch, expected.wrapping_sub(1), ack, tcp::ACK);
    }
    match scratch.draft.delivery {
        _ if scratch.draft.has_ended() || scratch.draft.is_direct() => {}
        delivery::RELAY => provoke_relay(skb, scratch)?,
        _ => {
            forward::note_flow(skb, kind::OUT, &scratch.draft, slot);
            reset_server(skb, scratch)?
        }
    }
    told
}

#[inline(never)]
fn reset_server(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let sequence = scratch.draft.server_ack;
    scratch::copy(&scratch.draft.translated, &mut scratch.target);
    answer::write_segment(skb, scratch, ETHERNET_LEN, [sequence, 0], tcp::RST)?;
    // With no destination address, the node's stack drops it if the exit has lost its hook.
    skb.store(0, &[0u32; 3])?;
    let (tag, direction) = match scratch.draft.delivery {
        delivery::LAYER3 => (tag::JUDGED, 0),
        _ => (tag::JUDGED - tag::HAIRPIN, BPF_F_INGRESS),
    };
    skb.set_tag(tag);
    skb.send_copy(scratch.draft.exit_ifindex, direction)
}

#[inline(never)]
fn send_to_sender(
    skb: Skb,
    scratch: &mut Scratch,
    sequence: u32,
    ack: u32,
    flags: u8,
) -> Result<(), Reason> {
    scratch.target = scratch.draft.original.reversed(side::REPLY);
    answer::write_segment(skb, scratch, ETHERNET_LEN, [sequence, ack], flags)?;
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

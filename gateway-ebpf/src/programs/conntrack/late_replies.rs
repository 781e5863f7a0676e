//! Keeping answers to late packets off the node's ordinary routes.
//!
//! A packet for a flow that has ended, or for a probe that has given up, reaches the node's stack.
//! So does one for an open flow whose exit has no hook. The stack answers with a reset or an ICMP
//! error, and may have no route back into the exit.

use byway_ebpf::{address::Tuple, flow::side, reason::Reason};

use super::{flows, inbound, inbound::Reply, ports, stamp};
use crate::{
    common::{
        maps::{LATE_REPLIES, OWN_SOCKETS, entry},
        packet::{Kind, tcp},
        scratch,
        scratch::Scratch,
        skb::{Skb, tag},
    },
    policy::{cilium, route},
};

/// `reply` is the tuple of what may still come in by that exit.
#[inline(always)]
pub fn expect(reply: &Tuple, exit_ifindex: &u32) {
    let _ = LATE_REPLIES.insert(reply, exit_ifindex, 0);
}

/// For a packet with which the node opens a connection. The agent's probes can get late replies too.
#[inline(never)]
pub fn expect_if_the_agents(skb: Skb, scratch: &mut Scratch) {
    if scratch.device.has_flows != 0 && OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_some() {
        scratch.key = scratch.packet.tuple.reversed(side::REPLY);
        expect(&scratch.key, &skb.ifindex());
    }
}

/// Refuses a packet of a flow that is known to have ended. The node's own answer would go direct while
/// an uplink has no hook.
#[inline(never)]
pub fn refuse(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let (packet, device) = (&scratch.packet, &scratch.device);
    let draws_an_answer = matches!(packet.kind, Kind::Tcp | Kind::Udp)
        && !packet.is_syn()
        && !packet.has_flag(tcp::RST);
    if device.is_exit == 0 || !draws_an_answer || !ports::is_shared(packet.tuple.destination_port) {
        return Ok(());
    }
    scratch::copy(&scratch.packet.tuple, &mut scratch.key);
    scratch.key.side = side::REPLY;
    if noted_exit(&scratch.key) == 0 || ports::is_the_nodes(skb, scratch) {
        return Ok(());
    }
    // An answer cannot simply be sent back into these.
    let device = &scratch.device;
    scratch.may_answer = u32::from(device.is_xfrm) | device.gateway_exit == 0;
    Err(Reason::FlowGone)
}

/// For a packet that has no flow. The node answers it at once, so this note cannot be evicted first.
#[inline(never)]
pub fn note_arrival(skb: Skb, scratch: &mut Scratch) {
    let device = scratch.device;
    // The node's own traffic on an Ethernet device may rightly come and go by different ones.
    let is_tunnel = device.link_header_len == 0 || device.is_xfrm != 0;
    if device.is_exit == 0 || !(is_tunnel || route::covers(scratch, scratch.packet.tuple.source)) {
        return;
    }
    scratch.never_repeat();
    scratch::copy(&scratch.packet.tuple, &mut scratch.key);
    keep_only_addresses(&mut scratch.key);
    if noted_exit(&scratch.key) != skb.ifindex() {
        expect(&scratch.key, &skb.ifindex());
    }
}

#[inline(always)]
fn keep_only_addresses(key: &mut Tuple) {
    (
        key.source_port,
        key.destination_port,
        key.protocol,
        key.side,
    ) = (0, 0, 0, side::REPLY);
}

#[inline(always)]
fn noted_exit(key: &Tuple) -> u32 {
    entry(LATE_REPLIES.get_ptr_mut(key)).map_or(0, |exit| *exit)
}

/// For every other packet that the node itself sends.
#[inline(never)]
pub fn guard(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let packet = &scratch.packet;
    if packet.kind == Kind::IcmpError {
        scratch.key = scratch.quoted.tuple;
        scratch.key.side = side::REPLY;
    } else if packet.has_flag(tcp::RST) {
        scratch.key = packet.tuple.reversed(side::REPLY);
    } else {
        return Ok(());
    }
    let mut exit = flows::exit_of(&scratch.key);
    if exit == 0 {
        exit = noted_exit(&scratch.key);
    }
    if exit == 0 {
        keep_only_addresses(&mut scratch.key);
        exit = noted_exit(&scratch.key);
    }
    match exit {
        0 => {}
        exit if exit != skb.ifindex() => return Err(Reason::FlowGone),
        // So that a device below the exit does not take it for one that has gone astray.
        _ => skb.set_tag(tag::JUDGED),
    }
    Ok(())
}

/// For a pod's ICMP error that has no flow. A pod gives up on a datagram's fragments only after a
/// minute, and by then the flow that brought them may have ended.
#[inline(never)]
pub fn guard_pods_error(skb: Skb, scratch: &mut Scratch, class: u32) -> Result<(), Reason> {
    if !route::covers(scratch, scratch.packet.tuple.destination)
        || !route::must_not_go_direct(scratch, class)
    {
        return Ok(());
    }
    let side = scratch.packet.tuple.side;
    scratch.target = scratch.quoted.tuple.reversed(side);
    let is_at_pod = side == side::POD;
    let had_flow = match scratch.quoted.kind {
        // A flow that closed in order leaves no record, and only a timeout comes that late.
        Kind::Tcp => {
            flows::has_ended(&scratch.target)
                || (is_at_pod && scratch.packet.is_reassembly_timeout())
        }
        Kind::Udp => match inbound::is_reply(scratch) {
            // Before a masquerade, the error lacks the addresses with which its datagram came.
            Reply::Perhaps => is_at_pod || cilium::masquerade_address(skb, scratch).is_none(),
            reply => reply == Reply::No,
        },
        // A stamp means that the pod's own hook has judged it, which knows the pod.
        kind => kind == Kind::EchoReply && (is_at_pod || !stamp::is_on(skb)),
    };
    if had_flow {
        Err(Reason::FlowGone)
    } else {
        Ok(())
    }
}

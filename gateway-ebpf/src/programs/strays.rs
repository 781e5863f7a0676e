//! Keeping the node's answers to late packets off its ordinary routes.
//!
//! A packet for a flow that has ended, or for a probe that has given up, reaches the node's stack.
//! So does one for an open flow whose exit has no hook. The stack answers with a reset or an ICMP
//! error, and may have no route back into the exit.

use byway_ebpf::{address::Tuple, flow::side, reason::Reason};

use crate::{
    flows,
    maps::{OWN_SOCKETS, STRAYS, entry},
    packet::{Kind, tcp},
    skb::{Skb, note},
    work::Work,
};

/// `reply` is the tuple of what may still come in by that exit.
#[inline(always)]
pub fn expect(reply: &Tuple, exit_ifindex: &u32) {
    let _ = STRAYS.insert(reply, exit_ifindex, 0);
}

/// For a packet with which the node opens a connection. The agent's probes can get late replies too.
#[inline(never)]
pub fn expect_if_the_agents(skb: Skb, work: &mut Work) {
    if work.device.has_flows != 0 && OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_some() {
        work.key = work.packet.tuple.reversed(side::REPLY);
        expect(&work.key, &skb.ifindex());
    }
}

/// For every other packet that the node itself sends.
#[inline(never)]
pub fn guard(skb: Skb, work: &mut Work) -> Result<(), Reason> {
    let packet = &work.packet;
    if packet.kind == Kind::IcmpError {
        work.key = work.quoted.tuple;
        work.key.side = side::REPLY;
    } else if packet.has_flag(tcp::RST) {
        work.key = packet.tuple.reversed(side::REPLY);
    } else {
        return Ok(());
    }
    let noted = entry(STRAYS.get_ptr_mut(&work.key)).map_or(0, |exit| *exit);
    let exit = if noted == 0 {
        flows::exit_of(&work.key)
    } else {
        noted
    };
    match exit {
        0 => {}
        exit if exit != skb.ifindex() => return Err(Reason::FlowGone),
        // So that a device below the exit does not take it for one that has gone astray.
        _ => skb.set_note(note::JUDGED),
    }
    Ok(())
}

//! What an uplink's ingress does for gateway exits.

use aya_ebpf::bindings::BPF_F_INGRESS;
use byway_ebpf::{
    flow::{Flow, side},
    gateway::{AddressKey, kind},
    reason::Reason,
};

use super::{neighbours, wrapping};
use crate::{
    common::{
        maps::{GATEWAY_EXITS, MOVABLE_ADDRESSES, entry},
        packet,
        packet::Kind,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{Outcome, Stop},
    },
    nat::forward::{self, RELAY_MACS},
};

/// Leaves in `scratch.wrapping.header.kind` what the packet has come as, or zero. A reply is unwrapped
/// and parsed. What is for a gateway is redirected, and then that is [`kind::OUT`].
#[inline(never)]
pub fn receive(skb: Skb, scratch: &mut Scratch) -> Outcome {
    if scratch.device.gateway_exit != 0 {
        let header = &mut scratch.wrapping.header;
        (header.kind, header.port) = (kind::BACK, skb.note::<0>() as u16);
        header.token = bytemuck::must_cast([skb.note::<1>(), skb.note::<2>()]);
        return Ok(());
    }
    let exit = (is_for_this_host(skb) && wrapping::read_header(skb, scratch))
        .then(|| entry(GATEWAY_EXITS.get_ptr_mut(&scratch.wrapping.header.exit)));
    let header = &mut scratch.wrapping.header;
    let Some(Some(exit)) = exit else {
        header.kind = 0;
        return Ok(());
    };
    match header.kind {
        kind::STRAY if header.token != exit.stray_token => Err(Reason::GatewayForged.into()),
        kind::BACK | kind::STRAY => {
            wrapping::unwrap(skb, scratch)?;
            Ok(packet::parse(skb, scratch, scratch.packet.l3)?)
        }
        _ => {
            header.kind = kind::OUT;
            to_device(skb, scratch, exit.device, tag::WRAPPED)
        }
    }
}

/// A switch floods what is sent to a dead gateway, and no other must answer in its name.
#[inline(always)]
fn is_for_this_host(skb: Skb) -> bool {
    skb.packet_type() == 0
}

#[inline(always)]
fn to_device(skb: Skb, scratch: &Scratch, device: u32, tag: u32) -> Outcome {
    if scratch.packet.l3 == 0 {
        skb.set_ethernet_header(0, &[0; 3])?;
    }
    skb.set_tag(tag);
    skb.redirect(device, 0);
    Ok(())
}

/// Whether the flow may have a packet that came as `scratch.wrapping.header` says.
#[inline(always)]
pub fn is_for(skb: Skb, scratch: &Scratch, flow: &mut Flow) -> bool {
    let header = &scratch.wrapping.header;
    match header.kind {
        0 => flow.exit_ifindex == skb.ifindex(),
        kind::STRAY => flow.is_remote(),
        _ => {
            let is_its = flow.reply_side() == side::FROM_GATEWAY
                && flow.binding().token == header.token
                && header.token != 0;
            if is_its && flow.binding().port != header.port {
                flow.binding().port = header.port;
            }
            is_its && !flow.has_ended()
        }
    }
}

/// For a server's packet of a remote flow, which has had its NAT and has its tag.
#[inline(never)]
pub fn return_to_node(skb: Skb, scratch: &Scratch, flow: &Flow) -> Outcome {
    let device = flow.origin.generation;
    if flow.origin.ifindex != 0 {
        forward::note_flow(skb, kind::BACK, flow, scratch.slot);
        return to_device(skb, scratch, device, skb.tag());
    }
    let [low, high] = bytemuck::must_cast(flow.route);
    skb.set_notes([flow.translated.source_port.into(), low, high]);
    skb.set_ethernet_header(scratch.packet.l3, &RELAY_MACS)?;
    skb.redirect(device, BPF_F_INGRESS);
    Ok(())
}

/// For a packet with no flow, at a device by which other nodes' flows leave.
///
/// The node's stack knows nothing of a movable address. Just after a handover, the other gateway may have the flow.
#[inline(never)]
pub fn take_if_movable(skb: Skb, scratch: &mut Scratch) -> Outcome {
    if scratch.packet.kind == Kind::Other {
        return neighbours::discovery(skb, scratch);
    }
    if !is_for_this_host(skb) {
        scratch.never_repeat();
        return Err(Stop::Pass);
    }
    let tuple = &scratch.packet.tuple;
    scratch.wrapping.key = AddressKey {
        address: tuple.destination,
        exit: 0,
        family: tuple.family.into(),
    };
    let movable = entry(MOVABLE_ADDRESSES.get_ptr_mut(&scratch.wrapping.key)).ok_or(Stop::Pass)?;
    let exit = entry(GATEWAY_EXITS.get_ptr_mut(&movable.exit)).ok_or(Reason::FlowGone)?;
    skb.set_notes([kind::STRAY.into(), 0, 0]);
    to_device(skb, scratch, exit.device, tag::JUDGED)
}

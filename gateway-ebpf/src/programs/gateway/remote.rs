//! A gateway's flows for other nodes, and for its own pods.

use byway_ebpf::{
    address::{Address, Tuple, family},
    flow::{Flow, delivery, seen, side},
    gateway::{self, Exit, FIRST_STEADY_PORT, Service, TAKEOVER_PORTS, kind, mix},
    reason::Reason,
    settings::FIRST_PORT,
};

use super::wrapping;
use crate::{
    common::{
        maps::{GATEWAY_EXITS, GATEWAY_SERVICES, SECOND, entry},
        packet::Kind,
        records::{Ports, Wrapping},
        scratch::Scratch,
        skb::Skb,
        verdict::{Outcome, Stop},
    },
    conntrack::flows,
    nat::later_fragments,
    policy::route,
};

/// For the exit and the source in `wrapping`.
#[inline(never)]
pub fn token(exit: &Exit, wrapping: &Wrapping, tuple: &Tuple) -> u64 {
    gateway::token(&exit.key, wrapping.header.exit, &wrapping.source, tuple)
}

/// For a parsed packet that has come as `scratch.wrapping` says. With `Ok`, it goes on by the flow in `scratch.slot`.
#[inline(never)]
pub fn find_flow(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let found = if scratch.packet.kind == Kind::LaterFragment {
        later_fragments::follow_first(skb, scratch).or(Err(Reason::StrayFragment))?;
        flows::at(scratch.slot)
    } else {
        look_up(scratch)
    };
    let header = &scratch.wrapping.header;
    if found
        .as_ref()
        .is_some_and(|flow| flow.route != header.token || !flow.is_remote())
    {
        // The key may have changed since that flow was made.
        admit(scratch)?;
    }
    let header = &scratch.wrapping.header;
    let is_current = |flow: &Flow| {
        flow.route == header.token
            && flow.origin.generation == skb.ifindex()
            && !flows::is_superseded(flow, &scratch.packet)
            && (header.port == flow.translated.source_port || header.kind != kind::BIND)
    };
    let mtu = found
        .as_ref()
        .filter(|flow| is_current(flow))
        .and_then(|flow| skb.mtu_of(flow.exit_ifindex));
    if let Some(mtu) = mtu {
        scratch.mtu = mtu;
    } else {
        admit(scratch)?;
        if let Some(flow) = found {
            flows::release(flow, scratch.slot);
        }
        open(skb, scratch)?;
    }
    let flow = flows::at(scratch.slot).ok_or(Reason::FlowGone)?;
    (flow.origin.ifindex, flow.origin.macs) = (scratch.wrapping.arrived_by, scratch.wrapping.macs);
    if scratch.wrapping.header.kind == kind::BIND {
        resume(skb, scratch, flow);
        return Err(Stop::Consumed);
    }
    Ok(())
}

#[inline(always)]
fn look_up(scratch: &mut Scratch) -> Option<&'static mut Flow> {
    let egress = scratch.packet.tuple.source;
    let source = mix(scratch.wrapping.source, egress);
    let quoted = core::mem::replace(&mut scratch.quoted.tuple.destination, source);
    scratch.packet.tuple.source = source;
    let flow = flows::of_packet(scratch, side::REMOTE);
    (
        scratch.packet.tuple.source,
        scratch.quoted.tuple.destination,
    ) = (egress, quoted);
    flow
}

/// Whether the packet may make a flow.
#[inline(never)]
fn admit(scratch: &mut Scratch) -> Result<(), Reason> {
    let exit = entry(GATEWAY_EXITS.get_ptr_mut(&scratch.wrapping.header.exit))
        .ok_or(Reason::GatewayUnready)?;
    if !matches!(
        scratch.packet.kind,
        Kind::Tcp | Kind::Udp | Kind::EchoRequest
    ) {
        return Err(Reason::FlowGone);
    }
    if token(exit, &scratch.wrapping, &scratch.packet.tuple) != scratch.wrapping.header.token {
        return Err(Reason::GatewayForged);
    }
    (scratch.packet.may_open() || scratch.wrapping.header.port != 0)
        .then_some(())
        .ok_or(Reason::FlowGone)
}

#[inline(never)]
fn open(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let service = entry(GATEWAY_SERVICES.get_ptr_mut(&scratch.wrapping.header.exit))
        .ok_or(Reason::GatewayUnready)?;
    scratch.mtu = skb
        .mtu_of(service.ifindex)
        .filter(|_| service.offer.is_ready != 0)
        .ok_or(Reason::GatewayUnready)?;
    choose_ports(scratch, service)?;
    route::start_draft(scratch, service.ifindex, service.delivery as u8);
    let (draft, wrapping) = (&mut scratch.draft, &scratch.wrapping);
    (draft.original.side, draft.original.source) =
        (side::REMOTE, mix(wrapping.source, draft.translated.source));
    (draft.route, draft.exit) = (wrapping.header.token, wrapping.header.exit.into());
    (draft.origin.generation, draft.origin.link_header_len) = (skb.ifindex(), wrapping.family);
    if draft.delivery == delivery::ETHERNET {
        scratch.draft.next_hop = route::next_hop(
            scratch,
            service.ifindex,
            scratch.draft.translated.destination,
        );
    }
    if scratch.ports.wanted != 0 && scratch.now < service.settles_at {
        // What has that port is left from the last time that this node was the holder.
        scratch.key = scratch.draft.translated.reversed(side::REPLY);
        scratch.key.destination_port = scratch.ports.wanted;
        if let Some(stale) =
            flows::find(&scratch.key, &mut scratch.slot).filter(|it| it.is_remote())
        {
            flows::release(stale, scratch.slot);
        }
    }
    flows::open(skb, scratch)
}

#[inline(never)]
fn choose_ports(scratch: &mut Scratch, service: &Service) -> Result<(), Reason> {
    let (offer, tuple) = (&service.offer, &scratch.packet.tuple);
    // With no branch for each address, which the verifier would have to walk.
    let mut matches = 0u32;
    for (index, address) in offer.addresses.iter().enumerate() {
        let differences = (address.0 ^ tuple.source.0) | (address.1 ^ tuple.source.1);
        matches |= ((!differences & differences.wrapping_sub(1)) >> 63 << index) as u32;
    }
    let of_family = if tuple.family == family::V4 {
        !offer.are_ipv6
    } else {
        offer.are_ipv6
    };
    matches &= u32::from(of_family);
    if matches == 0 || tuple.source.is_unset() {
        return Err(Reason::GatewayUnready);
    }
    let (first, len) = if matches & u32::from(offer.are_movable) == 0 {
        (FIRST_PORT as u16, 0)
    } else if scratch.now < service.settles_at {
        // The server would take a SYN on an old flow's port for that connection's, and the pod then reset it.
        (
            FIRST_PORT as u16 + (offer.term >> 32) as u16 % 4 * TAKEOVER_PORTS,
            TAKEOVER_PORTS,
        )
    } else {
        (FIRST_STEADY_PORT, FIRST_STEADY_PORT.wrapping_neg())
    };
    scratch.ports = Ports {
        wanted: scratch.wrapping.header.port,
        first,
        len: len.into(),
    };
    Ok(())
}

/// Makes the flow as old and as established as the node's own.
#[inline(always)]
fn resume(skb: Skb, scratch: &Scratch, flow: &mut Flow) {
    if flow.is_tcp() {
        flow.track_sent(&scratch.packet.segment(skb));
    } else if flow.received == 0 {
        flow.opened = flow.opened.saturating_sub(3 * SECOND);
    }
    flow.received |= seen::PACKET | seen::ACK;
    flows::refresh(flow, scratch.now);
}

/// Wraps a server's packet, and sends it back the way that the node's last one came.
#[inline(never)]
pub fn send_back(skb: Skb, scratch: &mut Scratch, flow: &Flow) -> Result<(), Reason> {
    let wrapping = &mut scratch.wrapping;
    let service =
        entry(GATEWAY_SERVICES.get_ptr_mut(&wrapping.header.exit)).ok_or(Reason::GatewayUnready)?;
    (wrapping.header.port, wrapping.header.token) = (flow.translated.source_port, flow.route);
    wrapping.family = flow.origin.link_header_len;
    let local: &Address = &service.local[crate::common::scratch::index_below::<2>(wrapping.family)];
    (wrapping.source, wrapping.destination) =
        (*local, mix(flow.original.source, flow.translated.source));
    wrapping::wrap(skb, scratch)?;
    let [a, b, c, d, e, f]: [u16; 6] = bytemuck::must_cast(flow.origin.macs);
    skb.store(0, &[d, e, f, a, b, c])?;
    skb.redirect(flow.origin.ifindex, 0);
    Ok(())
}

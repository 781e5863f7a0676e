//! The hook on the egress of a gateway exit's own device, which no packet passes.
//!
//! The other hooks send here what is to be wrapped, and on a gateway also what has come wrapped.

use byway_ebpf::{
    flow::{Flow, delivery, generation, side},
    gateway::{AddressKey, Path, kind},
    reason::Reason,
};

use super::to_net;
use crate::{
    common::{
        maps::{GATEWAY_EXITS, GATEWAY_PATHS, GATEWAY_SERVICES, OWN_SOCKETS, entry},
        packet,
        packet::Kind,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb, tag},
        verdict::{Outcome, Stop},
    },
    conntrack::flows,
    gateway::{health, remote, wrapping},
    nat::forward,
    policy::route,
};

#[inline(always)]
pub fn to_gateway(skb: Skb, scratch: &mut Scratch) -> Outcome {
    match skb.tag() {
        tag::JUDGED => {
            let kind = skb.note::<0>() as u8;
            if kind == kind::STRAY {
                return send_stray(skb, scratch);
            }
            let flow = flows::at(skb.note::<1>()).filter(|it| it.opened as u32 == skb.note::<2>());
            let flow = flow.ok_or(Reason::FlowGone)?;
            let header = &mut scratch.wrapping.header;
            (header.kind, header.exit) = (kind, byway_ebpf::gateway::short_id(flow.exit));
            if kind == kind::BACK {
                return Ok(remote::send_back(skb, scratch, flow)?);
            }
            let path = path_of(scratch, flow)?;
            if path.ifindex != 0 {
                return Ok(wrapping::send(skb, scratch, path)?);
            }
            scratch.wrapping.arrived_by = 0;
        }
        tag::WRAPPED => {
            read_outer(skb, scratch)?;
            if scratch.wrapping.header.kind == kind::ASK {
                let id = &scratch.wrapping.header.exit;
                let found = entry(GATEWAY_EXITS.get_ptr_mut(id))
                    .zip(entry(GATEWAY_SERVICES.get_ptr_mut(id)));
                let (exit, service) = found.ok_or(Reason::GatewayUnready)?;
                return health::answer(skb, scratch, exit, service);
            }
            wrapping::unwrap(skb, scratch)?;
        }
        _ => {
            find_own_flow(skb, scratch)?;
            return send(skb, scratch);
        }
    }
    packet::parse(skb, scratch, ETHERNET_LEN)?;
    remote::find_flow(skb, scratch)?;
    send(skb, scratch)
}

#[inline(never)]
fn send(skb: Skb, scratch: &mut Scratch) -> Outcome {
    forward::send(skb, scratch, 0)
}

#[inline(never)]
fn read_outer(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    packet::parse(skb, scratch, ETHERNET_LEN)?;
    wrapping::read_header(skb, scratch)
        .then_some(())
        .ok_or(Reason::Malformed)?;
    let (wrapping, tuple) = (&mut scratch.wrapping, &scratch.packet.tuple);
    (wrapping.source, wrapping.family) = (tuple.source, tuple.family.into());
    wrapping.arrived_by = skb.ingress_ifindex();
    skb.load_header::<12, _>(0, &mut wrapping.macs)
}

/// Also fills in the flow's port and token, and this node's address.
#[inline(always)]
fn path_of(scratch: &mut Scratch, flow: &mut Flow) -> Result<&'static Path, Reason> {
    let (wrapping, tuple) = (&mut scratch.wrapping, &flow.translated);
    wrapping.key = AddressKey {
        address: tuple.source,
        exit: wrapping.header.exit,
        family: tuple.family.into(),
    };
    let path = entry(GATEWAY_PATHS.get_ptr_mut(&wrapping.key)).ok_or(Reason::ExitMissing)?;
    (wrapping.source, wrapping.family) = (path.local, path.family);
    let digest = path.local.0 ^ path.local.1;
    let made_for = (digest ^ digest >> 32) as u32;
    if flow.binding().token == 0 || flow.binding().made_for != made_for {
        let exit =
            entry(GATEWAY_EXITS.get_ptr_mut(&wrapping.header.exit)).ok_or(Reason::ExitMissing)?;
        let token = remote::token(exit, wrapping, &flow.translated);
        (flow.binding().token, flow.binding().made_for) = (token, made_for);
    }
    (wrapping.header.token, wrapping.header.port) = (flow.binding().token, flow.binding().port);
    Ok(path)
}

#[inline(never)]
fn send_stray(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let id = to_net::device(skb).gateway_exit;
    scratch.wrapping.key = AddressKey {
        exit: id,
        ..AddressKey::default()
    };
    let path = entry(GATEWAY_PATHS.get_ptr_mut(&scratch.wrapping.key));
    let (exit, path) = entry(GATEWAY_EXITS.get_ptr_mut(id))
        .zip(path)
        .ok_or(Reason::FlowGone)?;
    let header = &mut scratch.wrapping.header;
    (header.kind, header.exit, header.port, header.token) = (kind::STRAY, id, 0, exit.stray_token);
    Ok(wrapping::send(skb, scratch, path)?)
}

/// The agent's probes, lookups and proxied connections come by a socket that is bound to the device.
#[inline(never)]
fn find_own_flow(skb: Skb, scratch: &mut Scratch) -> Outcome {
    packet::parse(skb, scratch, ETHERNET_LEN)?;
    if scratch.packet.kind == Kind::Other {
        return Err(Stop::Consumed);
    }
    scratch.mtu = skb.mtu_of(skb.ifindex()).ok_or(Reason::ExitDown)?;
    let is_its = |flow: &&mut Flow| flow.exit_ifindex == skb.ifindex();
    if flows::of_packet(scratch, side::STACK)
        .filter(is_its)
        .is_some_and(|flow| !flows::is_superseded(flow, &scratch.packet))
    {
        return Ok(());
    }
    if !scratch.packet.may_open() || OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_none() {
        return Err(Reason::Exclusive.into());
    }
    route::start_draft(scratch, skb.ifindex(), delivery::GATEWAY);
    scratch.draft.exit = to_net::device(skb).gateway_exit.into();
    skb.describe_origin(&mut scratch.draft.origin, generation::HOST, ETHERNET_LEN);
    route::pick_gateway(scratch)
        .then_some(())
        .ok_or(Reason::ExitDown)?;
    Ok(flows::open(skb, scratch)?)
}

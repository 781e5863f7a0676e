//! DNS over TCP, steered to the agent only just after it sent the pod a truncated answer.
//!
//! The name in such a query comes too late to choose by.

use byway_ebpf::{address::Address, dns::PORT, flow::side, routing::Prefix};

use crate::{
    common::{
        maps::{STEERED, TCP_INVITATIONS, entry, now, setting},
        packet::Kind,
        scratch,
        scratch::Scratch,
        skb::Skb,
        verdict::{Outcome, Stop},
    },
    nat::rewrite,
};

/// `Ok` if the packet is not steered.
#[inline(always)]
pub fn steer(skb: Skb, scratch: &mut Scratch) -> Outcome {
    if scratch.packet.kind == Kind::Tcp && scratch.packet.tuple.destination_port == PORT {
        steer_query(skb, scratch)
    } else {
        Ok(())
    }
}

#[inline(never)]
fn steer_query(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let tuple = &mut scratch.packet.tuple;
    tuple.side = side::POD;
    scratch::copy(tuple, &mut scratch.target);
    scratch.target.destination_port = setting!(agent_port);
    if scratch.packet.is_syn() {
        let tuple = &scratch.packet.tuple;
        scratch.prefix = Prefix::host(skb.ifindex(), tuple.family, tuple.source);
        let Some(invitation) =
            entry(TCP_INVITATIONS.get_ptr_mut(&scratch.prefix)).filter(|invitation| {
                now() < invitation.expires && invitation.resolver == tuple.destination
            })
        else {
            let _ = STEERED.remove(tuple);
            return Ok(());
        };
        scratch.target.destination = invitation.listener;
        scratch.key = scratch.target.reversed(side::REPLY);
        let _ = STEERED.insert(&scratch.key, tuple.destination, 0);
        let _ = STEERED.insert(tuple, invitation.listener, 0);
    }
    let Some(listener) = entry(STEERED.get_ptr_mut(&scratch.packet.tuple)) else {
        return Ok(());
    };
    scratch.target.destination = *listener;
    rewrite::rewrite(skb, &scratch.packet, &scratch.target, 0)?;
    Err(Stop::Pass)
}

/// Makes the agent's packets come from the resolver that the pod dialled.
#[inline(always)]
pub fn restore(skb: Skb, scratch: &mut Scratch) -> Outcome {
    if scratch.packet.kind != Kind::Tcp || scratch.packet.tuple.source_port != setting!(agent_port)
    {
        return Ok(());
    }
    scratch.packet.tuple.side = side::REPLY;
    let resolver: &Address = entry(STEERED.get_ptr_mut(&scratch.packet.tuple)).ok_or(Stop::Pass)?;
    scratch::copy(&scratch.packet.tuple, &mut scratch.target);
    (scratch.target.source, scratch.target.source_port) = (*resolver, PORT);
    Ok(rewrite::rewrite(skb, &scratch.packet, &scratch.target, 0)?)
}

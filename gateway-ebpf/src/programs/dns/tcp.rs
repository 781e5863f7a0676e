//! DNS over TCP, steered to the agent only just after it sent the pod a truncated answer.
//!
//! The name in such a query comes too late to choose by.

use byway_ebpf::{address::Address, dns::PORT, flow::side, routing::Prefix};

use crate::{
    maps::{STEERED, TCP_INVITATIONS, entry, now, setting},
    packet::Kind,
    rewrite,
    skb::Skb,
    verdict::{Outcome, Stop},
    work::{self, Work},
};

/// `Ok` if the packet is not steered.
#[inline(always)]
pub fn steer(skb: Skb, work: &mut Work) -> Outcome {
    if work.packet.kind == Kind::Tcp && work.packet.tuple.destination_port == PORT {
        steer_query(skb, work)
    } else {
        Ok(())
    }
}

#[inline(never)]
fn steer_query(skb: Skb, work: &mut Work) -> Outcome {
    let tuple = &mut work.packet.tuple;
    tuple.side = side::POD;
    work::copy(tuple, &mut work.target);
    work.target.destination_port = setting!(agent_port);
    if work.packet.is_syn() {
        let tuple = &work.packet.tuple;
        work.prefix = Prefix::host(skb.ifindex(), tuple.family, tuple.source);
        let Some(invitation) =
            entry(TCP_INVITATIONS.get_ptr_mut(&work.prefix)).filter(|invitation| {
                now() < invitation.expires && invitation.resolver == tuple.destination
            })
        else {
            let _ = STEERED.remove(tuple);
            return Ok(());
        };
        work.target.destination = invitation.listener;
        work.key = work.target.reversed(side::REPLY);
        let _ = STEERED.insert(&work.key, tuple.destination, 0);
        let _ = STEERED.insert(tuple, invitation.listener, 0);
    }
    let Some(listener) = entry(STEERED.get_ptr_mut(&work.packet.tuple)) else {
        return Ok(());
    };
    work.target.destination = *listener;
    rewrite::rewrite(skb, &work.packet, &work.target, 0)?;
    Err(Stop::Pass)
}

/// Makes the agent's packets come from the resolver that the pod dialled.
#[inline(always)]
pub fn restore(skb: Skb, work: &mut Work) -> Outcome {
    if work.packet.kind != Kind::Tcp || work.packet.tuple.source_port != setting!(agent_port) {
        return Ok(());
    }
    work.packet.tuple.side = side::REPLY;
    let resolver: &Address = entry(STEERED.get_ptr_mut(&work.packet.tuple)).ok_or(Stop::Pass)?;
    work::copy(&work.packet.tuple, &mut work.target);
    (work.target.source, work.target.source_port) = (*resolver, PORT);
    Ok(rewrite::rewrite(skb, &work.packet, &work.target, 0)?)
}

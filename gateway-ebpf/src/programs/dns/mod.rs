//! Answering queries for routed names. Every other query goes on untouched.

mod ask;
mod edns;
mod question;
mod respond;
pub mod servers;
pub mod tcp;

use byway_ebpf::{
    dns::{Answer, PORT, Pattern, RecordSet, rcode, record_type},
    reason::Reason,
    routing::action,
};

pub use self::question::read;
use crate::{
    common::{
        maps,
        maps::{ANSWERS, entry, now},
        packet::{Kind, Packet},
        records::Query,
        scratch::Scratch,
        skb::Skb,
        verdict::{Outcome, Stop},
    },
    policy::route,
};

#[inline(always)]
pub fn is_query(skb: Skb, packet: &Packet) -> bool {
    packet.kind == Kind::Udp
        && packet.tuple.destination_port == PORT
        && !packet.is_first_fragment
        && skb.gso_size() == 0
}

/// Reads the question, and says whether some route may want it.
#[inline(always)]
pub fn is_routed(skb: Skb, scratch: &mut Scratch) -> bool {
    scratch.query.pattern = Pattern::default();
    if read(skb, scratch).is_err() {
        return false;
    }
    let query = &mut scratch.query;
    look_up(query);
    query.is_expansion = query.pattern.search_labels != 0;
    if query.is_expansion {
        // CoreDNS's `autopath` would answer this for the name without its search domain.
        let labels = query
            .labels
            .saturating_sub(query.pattern.search_labels.into());
        if labels < 2 || question::make_key(query, labels).is_err() {
            return false;
        }
        look_up(query);
    }
    query.pattern.group != 0 && (query.pattern.is_bare == 0 || query.labels > 1)
}

#[inline(always)]
fn look_up(query: &mut Query) {
    query.pattern = maps::pattern(&query.key.name).copied().unwrap_or_default();
}

/// For a query that [`is_routed`], with its origin in `scratch.query`. `Ok` if the packet has become the answer.
#[inline(never)]
pub fn answer(skb: Skb, scratch: &mut Scratch, class: u32) -> Outcome {
    let rule = route::rule_for(scratch, scratch.query.pattern.group, class).ok_or(Stop::Pass)?;
    let query = &mut scratch.query;
    let kind = u16::from_be(query.asked.tail[0]);
    let leads_to_address = matches!(
        kind,
        record_type::A
            | record_type::AAAA
            | record_type::HTTPS
            | record_type::SVCB
            | record_type::ANY
    );
    let is_optional = rule.direct_on_failure != 0;
    let is_ours = if query.is_expansion {
        leads_to_address && !is_optional
    } else {
        leads_to_address || rule.resolves_in_exit != 0
    };
    if rule.action == action::DIRECT || !is_ours {
        return Err(Stop::Pass);
    }
    // Two labels before the search domain may also be a pod of a headless Service.
    let may_be_in_cluster = query.is_expansion && query.pattern.is_bare != 0 && query.labels == 2;
    if rule.action == action::HOLD {
        return Err(if may_be_in_cluster {
            Stop::Pass
        } else {
            Reason::UnidentifiedPod.into()
        });
    }
    (query.key.view, query.asked.view) =
        (rule.route, if may_be_in_cluster { 0 } else { rule.route });

    edns::prepare(skb, scratch)?;
    let query = &mut scratch.query;

    let mut code = rcode::NO_SUCH_NAME;
    let mut records: Option<&RecordSet> = None;
    let mut is_final = query.is_expansion && !may_be_in_cluster;
    let mut has_stand_by = !query.is_expansion && !is_optional;
    if !query.is_expansion && leads_to_address {
        let known: Option<&Answer> = entry(ANSWERS.get_ptr_mut(&query.key)).map(|answer| &*answer);
        if let Some(answer) = known {
            code = answer.rcode as u8;
            records = match kind {
                record_type::A => Some(&answer.a),
                record_type::AAAA => Some(&answer.aaaa),
                _ => None,
            };
            if records.is_some_and(|set| set.has_failed != 0) {
                code = rcode::SERVER_FAILURE;
            }
            // With a long name and a cookie, the records may not fit what the sender takes.
            let room = query.asked.udp_payload.max(512) as u64;
            let rest = 16 + u64::from(query.asked.name_len) + query.asked.opt_len;
            let is_whole =
                |set: &RecordSet| set.is_partial == 0 && rest + u64::from(set.len) <= room;
            is_final = now() < answer.fresh_until && records.is_none_or(is_whole);
            has_stand_by = true;
        } else if !matches!(kind, record_type::A | record_type::AAAA) && !is_optional {
            // Hints in such a record would lead the client round the route.
            (code, is_final) = (rcode::NO_ERROR, true);
        }
    } else if !query.is_expansion {
        code = rcode::NO_ERROR;
    }
    if !is_final {
        if ask::is_agent_alive(skb, records.is_some()) {
            return ask::agent(skb, scratch);
        }
        if !has_stand_by {
            return Err(Stop::Pass);
        }
    }
    // With no agent, an unknown name does not exist: any other error would end a search list.
    Ok(respond::turn_into(skb, scratch, code, records)?)
}

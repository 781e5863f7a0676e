//! Queries for routed names. Every other query goes on untouched.

use byway_ebpf::{
    dns::{Answer, PORT, Pattern, RecordSet, handoff, lookup, rcode, record_type, way},
    reason::Reason,
    routing::{Rule, action},
};

use super::{ask, client, edns, question, respond, servers, stream};
use crate::{
    common::{
        maps,
        maps::{ANSWERS, HEARD, LOOKUPS, entry, situation},
        packet::{Kind, Packet},
        records::Query,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{Outcome, Stop},
    },
    policy::route,
};

#[inline(always)]
pub fn is_datagram(skb: Skb, packet: &Packet) -> bool {
    packet.kind == Kind::Udp
        && packet.tuple.destination_port == PORT
        && !packet.is_first_fragment
        && skb.gso_size() == 0
}

#[inline(always)]
pub fn is_for_server(skb: Skb, packet: &Packet) -> bool {
    is_datagram(skb, packet)
        || (packet.kind == Kind::Tcp
            && packet.tuple.destination_port == PORT
            && skb.tag() != tag::OWN_DNS)
}

/// For the client in `scratch.dns.lookup`. `Ok` if the packet has become the answer.
#[inline(always)]
pub fn handle(skb: Skb, scratch: &mut Scratch) -> Outcome {
    scratch.query.pattern = Pattern::default();
    if scratch.packet.kind == Kind::Tcp {
        return stream::from_client(skb, scratch);
    }
    let mut id = 0u16;
    skb.load(scratch.packet.l4 + 8, &mut id)
        .or(Err(Stop::Pass))?;
    let client = &scratch.dns.lookup.client;
    if client.way == way::INBOUND {
        // Another program may have wiped the stamp of the pod's own hook.
        let noted = entry(LOOKUPS.get_ptr_mut(client::datagram_key(client.tuple.source_port, id)));
        if noted.is_some_and(|it| it.client.way == way::INTO_POD && scratch.now < it.expires) {
            return Err(Stop::Pass);
        }
    }
    let is_routed = is_routed(skb, scratch);
    let client = &scratch.dns.lookup.client;
    if client.way == way::INTO_POD && (is_routed || client.is_checked_early != 0) {
        scratch.dns.lookup.client.is_exempt =
            servers::is_forwarding(skb, scratch.query.hash).into();
    }
    if is_routed && scratch.dns.lookup.client.is_exempt == 0 {
        let answered = answer(skb, scratch);
        if answered != Err(Stop::Pass) {
            return answered;
        }
    }
    if scratch.dns.lookup.client.is_checked_early != 0 || scratch.dns.lookup.passed_hash != 0 {
        client::note_query(skb, scratch);
    }
    Err(Stop::Pass)
}

/// Reads the question, and says whether some route may want it.
#[inline(always)]
fn is_routed(skb: Skb, scratch: &mut Scratch) -> bool {
    if question::read(skb, scratch).is_err() {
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
        if labels < 2 || !question::make_key(query, labels) {
            return false;
        }
        look_up(query);
    }
    has_views(query)
}

#[inline(always)]
pub fn look_up(query: &mut Query) {
    query.pattern = maps::pattern(&query.key.name).copied().unwrap_or_default();
}

#[inline(always)]
pub fn has_views(query: &Query) -> bool {
    query.pattern.group != 0 && (query.pattern.is_bare == 0 || query.labels > 1)
}

/// The client's rule for the name that was looked up.
#[inline(always)]
pub fn rule(scratch: &Scratch) -> Option<&'static Rule> {
    route::rule_for(
        scratch,
        scratch.query.pattern.group,
        scratch.dns.lookup.client.class,
    )
}

#[inline(always)]
pub fn kind(query: &Query) -> u16 {
    u16::from_be(query.asked.tail[0])
}

/// Hints in the other kinds would lead the client round the route.
#[inline(always)]
pub fn leads_to_address(kind: u16) -> bool {
    use record_type::{A, AAAA, ANY, HTTPS, SVCB};
    matches!(kind, A | AAAA | HTTPS | SVCB | ANY)
}

#[inline(always)]
pub fn records_of(answer: &Answer, kind: u16) -> Option<&RecordSet> {
    match kind {
        record_type::A => Some(&answer.a),
        record_type::AAAA => Some(&answer.aaaa),
        _ => None,
    }
}

/// Whether the client's own server may be asked, since a policy may need to see that answer.
#[inline(always)]
pub fn may_pass(scratch: &Scratch, rule: &Rule) -> bool {
    let client = &scratch.dns.lookup.client;
    rule.lookup & lookup::MAY_PASS != 0
        && client.way == way::INTO_POD
        && (client.asks_resolver != 0
            || (situation(|it| &it.has_dns_proxy) != 0 && scratch.packet.kind == Kind::Udp))
        && situation(|it| &it.lacks_pod_egress_hooks) == 0
}

/// Whether a query that is only to go through an exit takes one as it is.
#[inline(never)]
pub fn is_tunnelled_anyway(scratch: &mut Scratch, rule: &Rule) -> bool {
    rule.lookup & lookup::ONLY_FORWARDED != 0
        && route::covers(scratch, scratch.packet.tuple.destination)
        && route::must_not_go_direct(scratch, scratch.dns.lookup.client.class)
}

/// A key in `HEARD`.
#[inline(always)]
pub fn heard_key(scratch: &Scratch, name_hash: u64) -> u64 {
    let pod = u64::from(scratch.dns.lookup.client.origin.generation) << 16;
    name_hash ^ (pod | u64::from(scratch.query.asked.tail[0])).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Lets a query go on to its server, unless that has just told the pod what the kernel would.
#[inline(never)]
fn passes(skb: Skb, scratch: &mut Scratch, known: Option<&Answer>) -> bool {
    if let Some(answer) = known {
        let digest = records_of(answer, kind(&scratch.query)).map_or(0, |set| set.digest);
        let heard = entry(HEARD.get_ptr_mut(heard_key(scratch, scratch.query.hash)));
        let hides_nothing = digest == 0
            || heard.is_some_and(|it| scratch.now < it.until && it.digest == digest.into());
        if answer.is_failing != 0 || (hides_nothing && scratch.now < answer.fresh_until) {
            return false;
        }
    }
    if !ask::is_agent_alive(skb, true) {
        return false;
    }
    ask::load_datagram(skb, scratch);
    let passes = ask::agent(scratch, handoff::PASSED).is_ok();
    scratch.dns.lookup.passed_hash = if passes { scratch.query.hash } else { 0 };
    passes
}

#[inline(never)]
fn answer(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let rule = rule(scratch).ok_or(Stop::Pass)?;
    let query = &scratch.query;
    let (kind, is_expansion) = (kind(query), query.is_expansion);
    let is_optional = rule.direct_on_failure != 0;
    let is_ours = if is_expansion {
        leads_to_address(kind) && !is_optional
    } else {
        leads_to_address(kind) || rule.lookup & lookup::IN_EXIT != 0
    };
    // Two labels before the search domain may also be a pod of a headless Service.
    let may_be_in_cluster = is_expansion && query.pattern.is_bare != 0 && query.labels == 2;
    if rule.action == action::DIRECT || !is_ours || is_tunnelled_anyway(scratch, rule) {
        return Err(Stop::Pass);
    }
    if rule.action == action::HOLD {
        return Err(if may_be_in_cluster {
            Stop::Pass
        } else {
            Reason::UnidentifiedPod.into()
        });
    }
    scratch.query.key.view = rule.route;
    scratch.dns.message.handoff.view = if may_be_in_cluster { 0 } else { rule.route };
    edns::prepare(skb, scratch)?;

    let mut code = rcode::NO_SUCH_NAME;
    let mut records: Option<&RecordSet> = None;
    let mut is_final = is_expansion && !may_be_in_cluster;
    let mut has_stand_by = !is_expansion && !is_optional;
    if !is_expansion && rule.lookup & lookup::ONLY_FORWARDED != 0 {
        code = rcode::SERVER_FAILURE;
    } else if !is_expansion && leads_to_address(kind) {
        let is_for_addresses = matches!(kind, record_type::A | record_type::AAAA);
        let known: Option<&Answer> = entry(ANSWERS.get_ptr_mut(&scratch.query.key)).map(|it| &*it);
        if is_for_addresses && may_pass(scratch, rule) && passes(skb, scratch, known) {
            return Err(Stop::Pass);
        }
        if let Some(answer) = known {
            (code, records) = (answer.rcode as u8, records_of(answer, kind));
            if records.is_some_and(|set| set.has_failed != 0) {
                code = rcode::SERVER_FAILURE;
            }
            // With a long name and a cookie, the records may not fit what the sender takes.
            let asked = &scratch.query.asked;
            let room = asked.udp_payload.max(512) as u64;
            let rest = 16 + u64::from(asked.name_len) + asked.opt_len;
            let is_whole =
                |set: &RecordSet| set.is_partial == 0 && rest + u64::from(set.len) <= room;
            is_final = scratch.now < answer.fresh_until && records.is_none_or(is_whole);
            has_stand_by = true;
        } else if !is_for_addresses && !is_optional {
            (code, is_final) = (rcode::NO_ERROR, true);
        }
    } else if !is_expansion {
        code = rcode::NO_ERROR;
    }
    if !is_final {
        if ask::is_agent_alive(skb, records.is_some()) {
            ask::load_datagram(skb, scratch);
            ask::agent(scratch, handoff::QUERY)?;
            return Err(Stop::Consumed);
        }
        let family = scratch.packet.tuple.family;
        if !is_expansion
            && rule.lookup & lookup::to_resolver(family) != 0
            && scratch.dns.lookup.client.way == way::INTO_POD
        {
            (
                scratch.dns.needs_flow,
                scratch.dns.lookup.client.is_checked_early,
            ) = (1, 1);
            return Err(Stop::Pass);
        }
        if !has_stand_by {
            return Err(Stop::Pass);
        }
    }
    // With no agent, an unknown name does not exist: any other error would end a search list.
    Ok(respond::turn_into(skb, scratch, code, records)?)
}

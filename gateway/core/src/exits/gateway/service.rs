//! A gateway's own part: what it offers, and whether it is the holder of the movable addresses.
//!
//! When no gateway that it hears is the holder, the best of those that could be takes a new term. Of two
//! holders that hear each other, the one with the lower term steps down.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{ids::id_of, problem::Problem};
use byway_ebpf::{
    address::{Address, family},
    gateway::{Offer, Service},
};

use super::{Group, Input, Outcome, Peer};
use crate::{
    codes::{self, warning},
    endpoints::network::{Framing, Link, Network},
    exits::{delivery_of, sources},
};

/// For nodes to tell a new holder of their flows.
const SETTLING: Duration = Duration::from_secs(5);
/// For so long after a handover, the two gateways pass each other what they have no flow for.
const OVERLAP: Duration = Duration::from_secs(10);
/// After a takeover, in case one is lost.
const ANNOUNCEMENTS: [u64; 4] = [0, 100, 1000, 3000];
const BETWEEN_PROBES: Duration = Duration::from_secs(2);
/// For the host that has an address to say so.
const PROBE_TIME: Duration = Duration::from_millis(300);
const CLAIM_LASTS: Duration = Duration::from_secs(5);
/// A holder whose tunnel is down for this long lets another try.
const TUNNEL_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Duty {
    pub has_begun: bool,
    /// Those of the gateways, past and present.
    pub known_macs: BTreeSet<[u8; 6]>,
    pub claims: BTreeMap<(IpAddr, [u8; 6]), Duration>,
    /// Each floating address, with when it was first probed.
    probed: BTreeMap<IpAddr, Duration>,
    next_probe: Duration,
    announcements: Vec<Duration>,
    /// The last other holder, and when it was that.
    other_holder: Option<(String, Duration)>,
    unready_since: Option<Duration>,
    /// When each address was last served.
    pub served: BTreeMap<IpAddr, Duration>,
    /// The device by which other nodes' flows leave.
    pub device: Option<String>,
    pub problems: Vec<Problem>,
}

fn default_uplink(network: &Network) -> Option<&Link> {
    let best = network
        .default_routes()
        .min_by_key(|it| (it.prefix.addr().is_ipv6(), it.metric))?;
    network.links.get(&best.ifindex)
}

impl Group {
    pub(super) fn serve(&mut self, input: &Input<'_>, outcome: &mut Outcome) {
        let (network, now) = (&*input.surroundings.network, input.now);
        self.duty.has_begun = true;
        self.duty.problems.clear();
        self.duty.served.retain(|_, at| now < *at + OVERLAP);
        let Some(own) = self.peers.get(&self.node) else {
            self.duty.device = None;
            self.duty.served.clear();
            return;
        };
        let before = input.service.unwrap_or_default();
        let (tunnel, is_wireguard) = (
            self.exit.tunnel_on_gateway(),
            self.exit.wireguard().is_some(),
        );
        let link = match tunnel.as_ref().and_then(|it| it.device()) {
            Some(name) => network.link_named(name),
            None => default_uplink(network),
        };
        let local = [family::V4, family::V6].map(|family| local_address(own, network, family));
        let is_leaving = own.member.is_cordoned || own.left_at.is_some();
        let is_usable = link
            .is_some_and(|it| it.is_up && input.surroundings.prepared.contains(&it.index))
            && input.tunnel.is_none_or(|it| it.trouble.is_none());
        self.duty.device = link.map(|it| it.name.clone());

        let addresses = link.map(|it| self.addresses(it, input)).unwrap_or_default();
        let movable = addresses.iter().filter(|(_, is_movable)| *is_movable);
        outcome.movable = movable
            .map(|(address, _)| (*address, !is_wireguard))
            .collect();
        let is_free = self.check_claims(outcome, is_usable, now);
        let was_holder = before.offer.is_holder != 0;
        let is_eligible = match is_wireguard {
            true => input.has_tunnel_key,
            false => is_usable && !outcome.movable.is_empty() && (is_free || was_holder),
        };
        let is_ready = is_usable && !addresses.is_empty();
        let unready_since = &mut self.duty.unready_since;
        *unready_since = (was_holder && !is_ready).then(|| unready_since.unwrap_or(now));
        let mut offer = Offer {
            term: before.offer.term,
            is_holder: (was_holder && is_eligible).into(),
            is_eligible: is_eligible.into(),
            is_ready: is_ready.into(),
            is_draining: (is_leaving || unready_since.is_some_and(|at| now > at + TUNNEL_PATIENCE))
                .into(),
            mtu: link.map_or(0, |it| it.mtu.try_into().unwrap_or(u16::MAX)),
            mac: link.map(|it| it.mac).unwrap_or_default(),
            ..Offer::default()
        };
        offer.set_addresses(&addresses);
        let has_outlasted_rival = self.elect(&mut offer, now);
        let has_taken_over = offer.is_holder != 0 && !was_holder;
        if has_taken_over || has_outlasted_rival {
            self.duty.announcements = ANNOUNCEMENTS
                .map(|ms| now + Duration::from_millis(ms))
                .into();
        }
        let due = self
            .duty
            .announcements
            .extract_if(.., |at| *at <= now)
            .count();
        outcome.announces = due > 0 && offer.is_holder != 0;
        // The very first holder has no flows to wait for.
        let inherits_flows = has_outlasted_rival || (has_taken_over && offer.term >> 32 > 1);
        outcome.service = Some(Service {
            offer,
            local,
            settles_at: if inherits_flows {
                (now + SETTLING).as_nanos() as u64
            } else {
                before.settles_at
            },
            ifindex: link.map_or(0, |it| it.index),
            delivery: link.map_or(0, delivery_of).into(),
        });
        outcome.runs_tunnel = !is_wireguard || offer.is_holder != 0;
        let other = self
            .duty
            .other_holder
            .as_ref()
            .filter(|(_, at)| now < *at + OVERLAP);
        let other = other
            .and_then(|(name, _)| self.peers.get(name))
            .filter(|it| it.is_live());
        outcome.strays_to = other.and_then(|it| Some(it.path?.0));
        self.hear(&self.node.clone(), offer, true);
        let served = self
            .peers
            .get(&self.node)
            .into_iter()
            .flat_map(Peer::serves);
        self.duty
            .served
            .extend(served.map(|(address, _)| (address, now)));
    }

    /// What it offers by `link`, each with whether it is movable.
    fn addresses(&mut self, link: &Link, input: &Input<'_>) -> Vec<(IpAddr, bool)> {
        let is_wireguard = self.exit.wireguard().is_some();
        let mut held = sources(&self.exit, link, &input.surroundings.network);
        if self.exit.source.is_empty() {
            held = [IpAddr::is_ipv4, IpAddr::is_ipv6]
                .iter()
                .filter_map(|is| held.iter().copied().find(is))
                .collect();
        }
        let mut addresses = Vec::from_iter(held.iter().map(|it| (*it, is_wireguard)));
        if is_wireguard || link.framing != Framing::Ethernet {
            return addresses;
        }
        // Also while that gateway is down, since it will have the address when it is back.
        let offers = self
            .others()
            .flat_map(|it| &it.offer)
            .flat_map(Offer::addresses);
        held.extend(offers.filter(|(_, is_movable)| !is_movable).map(|it| it.0));
        for address in self.exit.source.iter().filter(|it| !held.contains(it)) {
            if input.taken.contains(address) {
                let problem = warning(
                    codes::ADDRESS_IN_USE,
                    format!("another exit has {address} too"),
                );
                self.duty
                    .problems
                    .push(problem.with_fix(
                        "give each exit its own address, or use one exit in both routes",
                    ));
            } else {
                addresses.push((*address, true));
            }
        }
        addresses
    }

    /// Whether the network has been asked for each floating address, and no other host has it.
    fn check_claims(&mut self, outcome: &mut Outcome, is_usable: bool, now: Duration) -> bool {
        let duty = &mut self.duty;
        let floating = Vec::from_iter(
            outcome
                .movable
                .iter()
                .filter(|it| *it.1 && is_usable)
                .map(|it| *it.0),
        );
        duty.probed.retain(|address, _| floating.contains(address));
        let has_new = floating.len() > duty.probed.len();
        outcome.probes = has_new || (!floating.is_empty() && now >= duty.next_probe);
        if outcome.probes {
            duty.next_probe = now + BETWEEN_PROBES;
        }
        for address in &floating {
            duty.probed.entry(*address).or_insert(now);
        }
        (duty.claims).retain(|(address, mac), at| {
            now < *at + CLAIM_LASTS && floating.contains(address) && !duty.known_macs.contains(mac)
        });
        for (address, mac) in duty.claims.keys() {
            let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
            let problem = warning(
                codes::ADDRESS_IN_USE,
                format!("{address} is in use by another host, {mac}"),
            );
            duty.problems
                .push(problem.with_fix("give `source` a free address, or take it off that host"));
        }
        duty.claims.is_empty() && duty.probed.values().all(|at| now >= *at + PROBE_TIME)
    }

    /// Returns whether this node stays the holder after another has been one too.
    fn elect(&mut self, own: &mut Offer, now: Duration) -> bool {
        let term_of = |peer: &Peer| peer.offer.map_or(0, |it| it.term);
        let holder = self
            .others()
            .filter(|it| it.is_holder())
            .max_by_key(|it| term_of(it));
        let highest = self.others().map(term_of).fold(own.term, u64::max);
        let rank =
            |node: &str, is_draining: bool| (!is_draining, id_of(&format!("{}/{node}", self.name)));
        let own_rank = rank(&self.node, own.is_draining != 0);
        let can_take_over = |it: &&Peer| {
            it.is_live() && it.has_agent && it.offer.is_some_and(|it| it.is_eligible != 0)
        };
        let is_best = self
            .others()
            .filter(can_take_over)
            .all(|it| rank(&it.member.node, it.is_draining()) < own_rank);
        let has_heard_all = self.others().all(|it| it.offer.is_some() || it.is_silent());
        let is_vacant = holder.is_none_or(|it| it.is_draining() && own.is_draining == 0);
        let was_holder = own.is_holder != 0;
        if holder.is_some_and(|it| term_of(it) > own.term) {
            own.is_holder = 0;
        }
        if own.is_holder == 0 {
            own.term = highest;
            if own.is_eligible != 0 && is_vacant && is_best && has_heard_all {
                // The lower half tells apart two that take the same number.
                (own.term, own.is_holder) = (((highest >> 32) + 1) << 32 | own_rank.1 >> 32, 1);
            }
        }
        // One that was cut off may have been the holder meanwhile, and have stepped down before it is heard.
        let rival = self
            .others()
            .find(|it| it.is_live() && it.was_silent && term_of(it) != 0);
        let rival = holder.or(rival).map(|it| it.member.node.clone());
        for peer in self.peers.values_mut() {
            peer.was_silent = peer.is_silent();
        }
        let Some(rival) = rival else {
            return false;
        };
        self.duty.other_holder = Some((rival, now));
        was_holder && own.is_holder != 0
    }
}

/// The Node's own address in that family, or else any.
fn local_address(own: &Peer, network: &Network, family: u8) -> Address {
    let held = own
        .member
        .node_addresses
        .iter()
        .copied()
        .filter(|it| network.has_address(*it));
    let any = default_uplink(network)
        .into_iter()
        .flat_map(Link::source_addresses);
    held.chain(any)
        .find(|it| family::of(*it) == family)
        .map(Address::from)
        .unwrap_or_default()
}

//! One gateway exit, as one node sees it: which gateways answer, which one holds the movable addresses,
//! and what the kernel must know.
//!
//! The agent calls [`Group::ask`] when that is due, sends the questions, hands the answers to
//! [`Group::hear`], and then calls [`Group::settle`]. Nothing here needs the API server to be up.

mod peers;
mod report;
mod service;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use byway_config::{Exit, ids, problem::Problem};
use byway_ebpf::gateway::{MAX_GATEWAYS, Offer, Path, Service, short_id};

pub use self::{
    peers::Member,
    report::{Facts, GatewayRow, State},
};
use self::{peers::Peer, service::Duty};
use super::CheckResult;
use crate::endpoints::network::Network;

/// Between questions to another gateway.
const GATEWAY_PACE: Duration = Duration::from_millis(50);
/// The same from a node with selected pods, to a gateway that it uses or may soon need.
const BUSY_PACE: Duration = Duration::from_millis(100);
const STANDBY_PACE: Duration = Duration::from_secs(1);
const IDLE_PACE: Duration = Duration::from_secs(5);
/// An election is over well within this, so new connections are not refused during one.
const ELECTION_TIME: Duration = Duration::from_secs(1);
/// A node that is no longer selected drains for this long. So long, too, may one be silent and keep its flows.
const LINGER: Duration = Duration::from_secs(3);

pub fn id_of(exit: &str) -> u32 {
    short_id(ids::id_of(exit))
}

/// What the loop tells of the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surroundings {
    pub network: Arc<Network>,
    /// The devices whose hooks are ready to forward for other nodes.
    pub prepared: BTreeSet<u32>,
    /// The exits to which a route may send one of this node's pods.
    pub busy: BTreeSet<String>,
}

pub struct Input<'a> {
    pub surroundings: &'a Surroundings,
    /// As the kernel has it, where a question may have deposed the holder.
    pub service: Option<Service>,
    /// Of the exit's interface or WireGuard tunnel, on a gateway.
    pub tunnel: Option<&'a CheckResult>,
    /// Why no gateway can be asked, or why this one cannot run its tunnel.
    pub obstacle: Option<Problem>,
    pub has_tunnel_key: bool,
    /// The floating addresses of other exits.
    pub taken: &'a BTreeSet<IpAddr>,
    pub now: Duration,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub paths: BTreeMap<IpAddr, Path>,
    /// The addresses among which new flows are spread.
    pub choices: Vec<IpAddr>,
    pub service: Option<Service>,
    /// On a gateway, each with whether it is floating.
    pub movable: BTreeMap<IpAddr, bool>,
    /// The gateway that may have a flow that this one lacks.
    pub strays_to: Option<Path>,
    /// Now is the time to tell the network of the floating addresses.
    pub announces: bool,
    /// Or to ask whether another host has them.
    pub probes: bool,
    /// An address has moved, so its new holder must be told of this node's flows.
    pub rebinds: bool,
    pub runs_tunnel: bool,
    pub result: CheckResult,
}

/// An egress address, and who last offered it.
struct Way {
    gateway: String,
    path: Path,
    term: u64,
    seen_at: Duration,
}

pub struct Group {
    name: String,
    exit: Exit,
    node: String,
    /// This node among them, if it is a gateway.
    peers: BTreeMap<String, Peer>,
    left_out: usize,
    /// That by which the peers' paths were found.
    network: Option<Arc<Network>>,
    duty: Duty,
    ways: BTreeMap<IpAddr, Way>,
    choices: (Vec<IpAddr>, Duration),
    mtu: Option<u32>,
    is_busy: bool,
}

impl Group {
    /// `earlier` is what the last agent knew.
    pub fn new(
        name: &str,
        exit: &Exit,
        node: &str,
        earlier: Option<&Facts>,
        now: Duration,
    ) -> Self {
        let mut group = Self {
            name: name.to_owned(),
            exit: exit.clone(),
            node: node.to_owned(),
            peers: BTreeMap::new(),
            left_out: 0,
            network: None,
            duty: Duty::default(),
            ways: BTreeMap::new(),
            choices: Default::default(),
            mtu: earlier.and_then(|it| it.mtu),
            is_busy: true,
        };
        let known = earlier.iter().flat_map(|it| &it.gateways);
        group.set_members(known.map(|it| it.member.clone()).collect(), now);
        group
    }

    pub fn redefine(&mut self, exit: &Exit) {
        self.exit = exit.clone();
    }

    /// The Nodes that the exit selects.
    pub fn set_members(&mut self, mut members: Vec<Member>, now: Duration) {
        members.sort();
        self.left_out = members.len().saturating_sub(MAX_GATEWAYS);
        members.truncate(MAX_GATEWAYS);
        for (name, peer) in &mut self.peers {
            let is_member = members.iter().any(|it| it.node == *name);
            peer.left_at = if is_member {
                None
            } else {
                peer.left_at.or(Some(now))
            };
        }
        for member in members {
            let peer = self.peers.entry(member.node.clone()).or_default();
            peer.member = member;
        }
        self.network = None;
    }

    pub fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    pub fn is_gateway(&self) -> bool {
        self.peers.contains_key(&self.node)
    }

    /// The gateways that are to be asked now, and the way to each.
    pub fn ask(&mut self, now: Duration) -> Vec<(String, Path)> {
        let due = Vec::from_iter(
            self.others()
                .filter(|it| self.is_due_at(it) <= now)
                .map(|it| it.member.node.clone()),
        );
        let mut asked = Vec::new();
        for peer in self
            .peers
            .values_mut()
            .filter(|it| due.contains(&it.member.node))
        {
            (peer.asked_at, peer.unanswered) = (Some(now), peer.unanswered.saturating_add(1));
            asked.extend(peer.path.map(|(path, _)| (peer.member.node.clone(), path)));
        }
        asked
    }

    pub fn hear(&mut self, gateway: &str, offer: Offer, has_agent: bool) {
        if let Some(peer) = self.peers.get_mut(gateway) {
            (peer.offer, peer.has_agent, peer.unanswered) = (Some(offer), has_agent, 0);
            self.duty.known_macs.insert(offer.mac);
        }
    }

    /// Some host has claimed a floating address by ARP or NDP.
    pub fn hear_claim(&mut self, address: IpAddr, mac: [u8; 6], now: Duration) {
        self.duty.claims.insert((address, mac), now);
    }

    /// When to call [`ask`](Self::ask) and [`settle`](Self::settle) again, at the latest.
    pub fn next_turn(&self, now: Duration) -> Duration {
        let most = if self.is_gateway() {
            GATEWAY_PACE
        } else {
            STANDBY_PACE
        };
        self.others()
            .map(|it| self.is_due_at(it))
            .fold(now + most, Duration::min)
    }

    fn others(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values().filter(|it| it.member.node != self.node)
    }

    fn is_due_at(&self, peer: &Peer) -> Duration {
        let has_sound_holder = self
            .others()
            .any(|it| it.is_holder() && it.unanswered <= 1 && !it.is_draining());
        let is_standby = peer.offer.is_some_and(|it| {
            it.is_holder == 0 && it.addresses().all(|(_, is_movable)| is_movable)
        });
        let pace = match () {
            () if self.is_gateway() => GATEWAY_PACE,
            () if peer.unanswered > 0 && !peer.is_silent() => BUSY_PACE,
            () if self.is_busy && !(has_sound_holder && is_standby) => BUSY_PACE,
            () if self.is_busy || self.choices.0.is_empty() => STANDBY_PACE,
            () => IDLE_PACE,
        };
        peer.asked_at.map_or(Duration::ZERO, |at| at + pace)
    }

    /// `None` until each gateway has answered or failed to, so that the last agent's tables stand until then.
    pub fn settle(&mut self, input: &Input<'_>) -> Option<Outcome> {
        let (network, now) = (&input.surroundings.network, input.now);
        self.is_busy = input.surroundings.busy.contains(&self.name);
        self.peers
            .retain(|_, peer| peer.left_at.is_none_or(|at| now < at + LINGER));
        if !self
            .network
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(it, network))
        {
            self.network = Some(network.clone());
            for peer in self.peers.values_mut() {
                peer.find_path(network, peer.member.node == self.node);
            }
        }
        let is_known = |peer: &Peer| peer.offer.is_some() || peer.is_silent();
        if !self.duty.has_begun && input.obstacle.is_none() && !self.others().all(is_known) {
            return None;
        }
        let mut outcome = Outcome::default();
        self.serve(input, &mut outcome);
        self.choose(now, &mut outcome);
        outcome.result = self.report(input, &outcome);
        Some(outcome)
    }

    /// Which gateway each egress address leads to.
    fn choose(&mut self, now: Duration, outcome: &mut Outcome) {
        let mut offered = BTreeMap::<IpAddr, (&Peer, _, bool)>::new();
        for peer in self.peers.values() {
            for (address, is_movable) in peer.serves() {
                let term = peer.offer.filter(|_| is_movable).map_or(0, |it| it.term);
                // Two that hold one address themselves each have their own flows, so a node stays with one.
                let is_in_use = self
                    .ways
                    .get(&address)
                    .is_some_and(|it| it.gateway == peer.member.node);
                if offered
                    .get(&address)
                    .is_none_or(|(_, rank, _)| (term, is_in_use) > *rank)
                {
                    offered.insert(address, (peer, (term, is_in_use), is_movable));
                }
            }
        }
        for (address, (peer, (term, _), is_movable)) in &offered {
            let Some((path, _)) = peer.path else { continue };
            let way = Way {
                gateway: peer.member.node.clone(),
                path,
                term: *term,
                seen_at: now,
            };
            let before = self.ways.insert(*address, way);
            outcome.rebinds |= *is_movable && before.is_none_or(|it| it.term != *term);
        }
        // With no way at all, connections wait for theirs to come back.
        self.ways.retain(|_, way| {
            let is_recent = now < way.seen_at + LINGER;
            is_recent || (offered.is_empty() && self.peers.contains_key(&way.gateway))
        });
        outcome.paths = self
            .ways
            .iter()
            .map(|(address, way)| (*address, way.path))
            .collect();

        let rank = |(peer, _, is_movable): &(&Peer, _, bool)| {
            (
                !peer.is_draining(),
                !is_movable && peer.member.node == self.node,
            )
        };
        let mut choices = Vec::new();
        for is_ipv4 in [true, false] {
            let of_family = offered
                .iter()
                .filter(|(address, _)| address.is_ipv4() == is_ipv4);
            let best = of_family.clone().map(|(_, it)| rank(it)).max();
            choices.extend(
                of_family
                    .filter(|(_, it)| Some(rank(it)) == best)
                    .map(|it| *it.0)
                    .take(MAX_GATEWAYS),
            );
        }
        if !choices.is_empty() || now >= self.choices.1 + ELECTION_TIME {
            self.choices = (choices, now);
        }
        outcome.choices = self.choices.0.clone();
        let mtus = self
            .peers
            .values()
            .filter(|it| it.is_live())
            .filter_map(Peer::mtu);
        self.mtu = mtus.min().or(self.mtu);
    }
}

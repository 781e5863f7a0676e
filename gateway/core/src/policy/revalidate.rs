//! What a change means for the flows that are open.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use byway_config::{Protocol, matching::Sender};
use byway_ebpf::{
    address::Address,
    flow::{Flow, delivery, generation},
    gateway::short_id,
    routing::{Exit, ExitKey, Rule, action},
};

use super::{
    evaluate::{Audience, Fate, Selection},
    plan::Plan,
    rules::rule_in,
};
use crate::{
    endpoints::{identity::PodSource, network::Network},
    exits::Exits,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Keep,
    /// Its exit is gone, or no route sends it there any more.
    End,
    /// Its pod is gone.
    Forget,
    /// The exit's routes now lead by this next hop, or the exit has come back as another device.
    Repoint {
        ifindex: u32,
        next_hop: Address,
    },
}

pub struct Revalidation {
    plan: Arc<Plan>,
    exits: Exits,
    network: Arc<Network>,
    /// By generation.
    senders: BTreeMap<u32, Option<Sender>>,
}

impl Revalidation {
    pub fn new(
        plan: Arc<Plan>,
        exits: Exits,
        network: Arc<Network>,
        sources: Vec<PodSource>,
    ) -> Self {
        let pods = sources
            .into_iter()
            .map(|source| (source.generation, Some(source.sender)));
        let others = [
            (generation::HOST, Some(Sender::Host)),
            (generation::UNIDENTIFIED, None),
        ];
        Self {
            plan,
            exits,
            network,
            senders: pods.chain(others).collect(),
        }
    }

    pub fn decide(&self, flow: &Flow) -> Decision {
        if flow.delivery == delivery::IN_PLACE {
            return Decision::Keep;
        }
        let egress = (short_id(flow.exit), flow.translated.sender().ip());
        let has_device = self.network.links.contains_key(&flow.exit_ifindex);
        if flow.is_remote() {
            return match has_device && self.exits.served_addresses.contains(&egress) {
                true => self.follow(flow.exit_ifindex, flow),
                false => Decision::Forget,
            };
        }
        // The agent's own, which no route has sent.
        if flow.delivery == delivery::GATEWAY && flow.route == 0 {
            let is_sound = has_device && self.exits.egress_addresses.contains(&egress);
            return if is_sound {
                Decision::Keep
            } else {
                Decision::End
            };
        }
        let Some(sender) = self.senders.get(&flow.origin.generation) else {
            return Decision::Forget;
        };
        if flow.is_direct() || flow.has_ended() {
            return Decision::Keep;
        }
        let dialled = flow.original.receiver();
        let protocol = Protocol::from_number(flow.original.protocol);
        let audience = sender
            .as_ref()
            .map_or(Audience::Unidentified, Audience::Known);
        let mut selection = Selection::new(audience, protocol, dialled.port());
        // Not knowing the pod is no reason to cut its connection: any route that may be its own will do.
        let candidates = self.plan.candidates(dialled.ip()).iter();
        let rules = candidates.filter(|it| !matches!(selection.judge(&it.terms()), Fate::Loses(_)));
        let mut may_wait = false;
        for rule in rules.map(|candidate| &candidate.rule) {
            if let Some(exit) = self.exit_for(rule, flow) {
                return self.follow(exit.ifindex, flow);
            }
            may_wait |= self.may_wait(rule, flow);
        }
        if may_wait {
            Decision::Keep
        } else {
            Decision::End
        }
    }

    /// Whether a TCP connection between these two would now take an exit or be refused.
    pub fn must_not_go_direct(&self, source: IpAddr, destination: SocketAddr) -> bool {
        let is_it = |sender: &&Sender| match sender {
            Sender::Pod { address } | Sender::KnownPod { address, .. } => *address == source,
            Sender::Host => self.network.has_address(source),
        };
        let candidates = self.plan.candidates(destination.ip());
        let mut senders = self
            .senders
            .values()
            .flatten()
            .take_while(|_| !candidates.is_empty());
        senders.find(is_it).is_some_and(|sender| {
            let rule = rule_in(
                candidates,
                Audience::Known(sender),
                Protocol::Tcp,
                destination.port(),
            );
            !matches!(rule.action, action::DIRECT | action::HOLD) && rule.direct_on_failure == 0
        })
    }

    fn follow(&self, ifindex: u32, flow: &Flow) -> Decision {
        let next_hop = match flow.delivery {
            delivery::ETHERNET => self
                .exits
                .next_hop(ifindex, flow.translated.receiver().ip()),
            _ => flow.next_hop,
        };
        if (ifindex, next_hop) == (flow.exit_ifindex, flow.next_hop) {
            Decision::Keep
        } else {
            Decision::Repoint { ifindex, next_hop }
        }
    }

    /// By device and address, so that renaming an exit cuts nothing. Proxies share both.
    fn exit_for(&self, rule: &Rule, flow: &Flow) -> Option<&Exit> {
        let has_lost_its_device = !self.network.links.contains_key(&flow.exit_ifindex);
        rule.exits.iter().find_map(|&id| {
            let exit = self.exits.up.get(&key_of(id, flow))?;
            let (is_its_exit, is_its_device) = (id == flow.exit, exit.ifindex == flow.exit_ifindex);
            let is_back = is_its_exit && has_lost_its_device && exit.delivery == flow.delivery;
            let fits = match flow.delivery {
                delivery::RELAY => is_its_exit && is_its_device,
                delivery::GATEWAY => {
                    let egress = (short_id(id), flow.translated.sender().ip());
                    (is_its_device || is_back) && self.exits.egress_addresses.contains(&egress)
                }
                _ => exit.address == flow.translated.source && (is_its_device || is_back),
            };
            fits.then_some(exit)
        })
    }

    /// Whether its exit may yet come back, and a new connection would fare no better.
    fn may_wait(&self, rule: &Rule, flow: &Flow) -> bool {
        let is_up = |id: &u64| self.exits.up.contains_key(&key_of(*id, flow));
        flow.is_established()
            && rule.exits.contains(&flow.exit)
            && self.exits.awaited.contains(&key_of(flow.exit, flow))
            && rule.direct_on_failure == 0
            && !rule.exits.iter().any(is_up)
    }
}

fn key_of(exit: u64, flow: &Flow) -> ExitKey {
    let family = flow.original.family.into();
    ExitKey { exit, family }
}

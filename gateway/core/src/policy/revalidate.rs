//! What a change means for the flows that are open.

use std::{collections::BTreeMap, sync::Arc};

use byway_config::{Protocol, matching::Sender};
use byway_ebpf::{
    address::Address,
    flow::{Flow, delivery, generation},
    routing::{Exit, ExitKey, Rule},
};

use super::{
    evaluate::{Audience, Fate, Selection},
    plan::Plan,
};
use crate::{endpoints::identity::PodSource, exits::Exits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Keep,
    /// Its pod or exit is gone, or no route sends it there any more.
    End,
    /// The exit's routes now lead by this next hop.
    Repoint(Address),
}

pub struct Revalidation {
    plan: Arc<Plan>,
    exits: Exits,
    /// By generation.
    senders: BTreeMap<u32, Option<Sender>>,
}

impl Revalidation {
    pub fn new(plan: Arc<Plan>, exits: Exits, sources: Vec<PodSource>) -> Self {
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
            senders: pods.chain(others).collect(),
        }
    }

    pub fn decide(&self, flow: &Flow) -> Decision {
        if flow.delivery == delivery::IN_PLACE {
            return Decision::Keep;
        }
        let Some(sender) = self.senders.get(&flow.origin.generation) else {
            return Decision::End;
        };
        if flow.is_direct() {
            return Decision::Keep;
        }
        let dialled = flow.original.receiver();
        let protocol = Protocol::from_number(flow.original.protocol);
        let audience = sender
            .as_ref()
            .map_or(Audience::Unidentified, Audience::Known);
        let mut selection = Selection::new(audience, protocol, dialled.port());
        // Not knowing the pod is no reason to cut its connection: any route that may be its own will do.
        let is_still_sent = self.plan.candidates(dialled.ip()).iter().any(|candidate| {
            !matches!(selection.judge(&candidate.terms()), Fate::Loses(_))
                && self.leads_to_exit(&candidate.rule, flow)
        });
        if !is_still_sent {
            return Decision::End;
        }
        let server = flow.translated.receiver().ip();
        let next_hop = self.exits.next_hop(flow.exit_ifindex, server);
        if flow.delivery == delivery::ETHERNET && next_hop != flow.next_hop {
            Decision::Repoint(next_hop)
        } else {
            Decision::Keep
        }
    }

    /// By device and address, so that renaming an exit cuts nothing. Proxies share both.
    fn leads_to_exit(&self, rule: &Rule, flow: &Flow) -> bool {
        let family = flow.original.family.into();
        let up = |exit: &u64| {
            self.exits.up.get(&ExitKey {
                exit: *exit,
                family,
            })
        };
        let is_its_device = |exit: &&Exit| exit.ifindex == flow.exit_ifindex;
        if flow.delivery == delivery::RELAY {
            return rule.exits.contains(&flow.exit)
                && up(&flow.exit).filter(is_its_device).is_some();
        }
        let mut exits = rule.exits.iter().filter_map(up).filter(is_its_device);
        exits.any(|exit| exit.address == flow.translated.source)
    }
}

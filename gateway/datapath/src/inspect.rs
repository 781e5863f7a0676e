//! Reading the pinned maps, with or without an agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use aya::maps::{Array, PerCpuArray};
use byway_core::names::{Remains, addresses_in};
use byway_ebpf::{
    address::{Tuple, family},
    dns::{Answer, AnswerKey},
    reason::Reason,
    routing::{
        Destination, Exit, ExitKey, Node, Observation, Prefix, RouteCounters, Rule, RuleKey, Source,
    },
    settings::{FROZEN_AFTER_SECONDS, duty},
};
use byway_io::clock;
use ipnet::IpNet;

use crate::{
    FlowTable, Pins,
    flow_events::FlowEvents,
    typed::{Hash, Trie},
};

pub struct Inspector<'a>(pub(super) &'a Pins);

impl<'a> Inspector<'a> {
    pub fn open(pins: &'a Pins) -> Result<Self> {
        ensure!(
            pins.are_in_use()?,
            "nothing is pinned in {}: start `byway agent`, or give the --pin-dir that it uses",
            pins.root().display()
        );
        Ok(Self(pins))
    }

    pub fn flows(&self) -> Result<FlowTable> {
        FlowTable::open(self.0)
    }

    /// How many flows count against a sender's share.
    pub fn flow_count(&self, holder: u32) -> Result<u64> {
        let flow_counts: Array<_, u64> = self.0.open("HOLDINGS")?.try_into()?;
        Ok(flow_counts.get(&holder, 0)?)
    }

    /// Whether the agent's heartbeat has stopped. An earlier release pins none.
    pub fn is_agent_frozen(&self) -> bool {
        let last = || {
            anyhow::Ok(Array::<_, u64>::try_from(self.0.open("HEARTBEAT")?)?.get(&duty::LOOP, 0)?)
        };
        last().is_ok_and(|at| {
            clock::now() > Duration::from_nanos(at) + Duration::from_secs(FROZEN_AFTER_SECONDS)
        })
    }

    pub fn flow_events(&self) -> Result<FlowEvents> {
        FlowEvents::open(self.0)
    }

    pub fn sources(&self) -> Result<Vec<(Prefix, Source)>> {
        Hash::new(self.0.open("SOURCES")?)?.entries()
    }

    pub fn exits(&self) -> Result<Vec<(ExitKey, Exit)>> {
        Hash::new(self.0.open("EXITS")?)?.entries()
    }

    pub fn is_bypassed(&self) -> Result<bool> {
        let node: Option<Node> = Hash::new(self.0.open("NODE")?)?.get(0u32)?;
        Ok(node.is_some_and(|node| node.is_bypassed != 0))
    }

    pub fn observations(&self) -> Result<Vec<(Tuple, Observation)>> {
        Hash::new(self.0.open("OBSERVED")?)?.entries()
    }

    pub fn answers(&self) -> Result<Vec<(AnswerKey, Answer)>> {
        Hash::new(self.0.open("ANSWERS")?)?.entries()
    }

    pub fn route_counters(&self) -> Result<Vec<(u64, RouteCounters)>> {
        Hash::new(self.0.open("ROUTE_COUNTERS")?)?.entries()
    }

    /// The routes that win in each group for some sender and port.
    fn routes_by_group(&self) -> Result<BTreeMap<u32, BTreeSet<u64>>> {
        let mut routes_by_group: BTreeMap<u32, BTreeSet<u64>> = BTreeMap::new();
        for (key, rule) in Trie::<RuleKey, 12, Rule>::new(self.0.open("RULES")?)?.entries()? {
            let routes = routes_by_group.entry(key.group).or_default();
            routes.extend([rule.route, rule.observer]);
        }
        Ok(routes_by_group)
    }

    /// For each route, the prefixes at which it wins.
    pub fn destinations(&self) -> Result<BTreeMap<u64, BTreeSet<IpNet>>> {
        let routes_by_group = self.routes_by_group()?;
        let mut destinations: BTreeMap<u64, BTreeSet<IpNet>> = BTreeMap::new();
        let trie = Trie::<Prefix, 20, Destination>::new(self.0.open("DESTINATIONS")?)?;
        for (prefix, Destination { group, .. }) in trie.entries()? {
            let prefix = IpNet::new(prefix.ip(), prefix.prefix_len())?;
            for route in routes_by_group.get(&group).into_iter().flatten() {
                destinations.entry(*route).or_default().insert(prefix);
            }
        }
        Ok(destinations)
    }

    /// A table that another release has laid out differently adds nothing.
    pub fn remains_of_names(&self) -> Remains {
        let answer = |(key, answer): (AnswerKey, Answer)| {
            (
                key.name.bytes().map(char::from).collect(),
                key.view,
                addresses_in(&answer),
            )
        };
        let mut remains = Remains {
            answers: self.answers().into_iter().flatten().map(answer).collect(),
            ..Remains::default()
        };
        let routes_by_group = self.routes_by_group().unwrap_or_default();
        let destinations = self
            .0
            .open("DESTINATIONS")
            .and_then(|map| Trie::<Prefix, 20, Destination>::new(map)?.entries());
        for (prefix, it) in destinations
            .into_iter()
            .flatten()
            .filter(|it| it.1.is_of_name != 0)
        {
            let address = prefix.ip();
            if it.true_address.is_unset() {
                remains.addresses.insert(
                    address,
                    routes_by_group.get(&it.group).cloned().unwrap_or_default(),
                );
            } else {
                remains
                    .true_addresses
                    .insert(address, it.true_address.to_ip(family::of(address)));
            }
        }
        remains
    }

    pub fn drops(&self) -> Result<Vec<(Reason, u64)>> {
        let drops: PerCpuArray<_, u64> = self.0.open("DROPS")?.try_into()?;
        Reason::ALL
            .iter()
            .map(|reason| Ok((*reason, drops.get(&(*reason as u32), 0)?.iter().sum())))
            .collect()
    }
}

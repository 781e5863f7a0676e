//! The writes that take the kernel's tables from one state to the next.
//!
//! They are ordered so that after each, every packet gets its old verdict or its new one:
//! rules are written before anything points to them, and deleted a while after nothing does.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem::{replace, take},
    net::IpAddr,
    time::Duration,
};

use byway_config::{Host, matching::Sender};
use byway_ebpf::{
    address::Address,
    dns::{Answer, AnswerKey, MAX_ANSWERS, NameKey, Pattern, Situation},
    routing::{Destination, Exit, ExitKey, Node, Prefix, Rule, RuleKey, Source, Uplink, class},
};
use ipnet::IpNet;

use super::{
    evaluate::Audience,
    mirror::{Changes, Mirror},
    patterns::NameCoverage,
    plan::{Candidate, Coverage, Group, Plan},
    rules::rules_for,
};
use crate::{endpoints::identity::PodSource, exits::Exits};

/// Far longer than a packet takes between its two lookups.
const LINGER: Duration = Duration::from_secs(1);

/// `None` deletes the key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    Rule(RuleKey, Option<Rule>),
    Destination(Prefix, Option<Destination>),
    Pattern(Box<NameKey>, Option<Pattern>),
    Answer(Box<AnswerKey>, Option<Box<Answer>>),
    Source(Prefix, Option<Source>),
    Exit(ExitKey, Option<Exit>),
    NextHop(Prefix, Option<Address>),
    Uplink(u32, Option<Uplink>),
    Node(Box<Node>),
    MasqueradeAddress(Prefix, Option<Address>),
    Resolver(Prefix, Option<u32>),
    DnsSituation(Situation),
}

impl Write {
    /// Whether a change to a destination may is for the plan to say.
    pub fn may_end_flows(&self) -> bool {
        matches!(self, Self::Source(..) | Self::Exit(..) | Self::NextHop(..))
    }
}

pub struct Wanted<'a> {
    pub plan: &'a Plan,
    /// The prefixes that updates have changed since the last time. `None` for a new plan.
    pub changed: Option<&'a BTreeSet<IpNet>>,
    pub sources: &'a [PodSource],
    pub exits: &'a Exits,
    pub uplinks: &'a BTreeMap<u32, Uplink>,
    pub node: &'a Node,
    pub masquerade_addresses: &'a BTreeMap<Prefix, Address>,
    /// Where pods reach the agent's own resolver.
    pub resolvers: &'a BTreeSet<IpAddr>,
    pub dns: Situation,
}

/// A mirror of one set of maps, which start empty.
#[derive(Default)]
pub struct Tables {
    groups: Numbered<Group>,
    /// For each of the plan's groups, its number and whether it captures pods' packets.
    plan_groups: Vec<(u32, bool)>,
    classes: Numbered<Sender>,
    /// The keys written for each group and class.
    rules: BTreeMap<(u32, u32), Vec<RuleKey>>,
    destinations: Mirror<IpNet, Destination>,
    patterns: Mirror<NameKey, Pattern>,
    /// By name and view, a hash of each answer: the answers themselves would take megabytes.
    answers: BTreeMap<String, BTreeMap<u64, u64>>,
    answer_count: usize,
    sources: Mirror<Prefix, Source>,
    exits: Mirror<ExitKey, Exit>,
    next_hops: Mirror<Prefix, Address>,
    uplinks: Mirror<u32, Uplink>,
    node: Option<Node>,
    masquerade_addresses: Mirror<Prefix, Address>,
    resolvers: Mirror<Prefix, u32>,
    dns: Situation,
}

impl Tables {
    pub fn advance(&mut self, wanted: &Wanted<'_>, now: Duration) -> Vec<Write> {
        let (known_groups, known_classes) = (self.groups.last, self.classes.last);
        let (destinations, patterns) = self.follow_plan(wanted.plan, wanted.changed, now);
        let patterns = patterns.in_prefix_order(|it| it.bits);
        let pattern = |key, value| Write::Pattern(Box::new(key), value);
        let senders = wanted.sources.iter().map(|source| &source.sender);
        self.classes.mark_all_unused(now);
        let class_ids = Vec::from_iter(senders.map(|it| self.classes.number(it)));
        let destination = |prefix: IpNet, value| {
            Write::Destination(Prefix::new(0, prefix.addr(), prefix.prefix_len()), value)
        };
        let sources = wanted.sources.iter().zip(class_ids).map(|(source, class)| {
            let generation = source.generation;
            (source.key, Source { class, generation })
        });
        let destinations = destinations.in_prefix_order(|prefix| prefix.prefix_len().into());
        let sources = self.sources.follow(BTreeMap::from_iter(sources));
        let exits = self.exits.follow(wanted.exits.up.clone());
        let next_hops =
            (self.next_hops.follow(wanted.exits.next_hops.clone())).in_prefix_order(|key| key.bits);
        let uplinks = self.uplinks.follow(wanted.uplinks.clone());
        let masquerade = (self.masquerade_addresses).follow(wanted.masquerade_addresses.clone());

        let mut writes = self.new_rules(known_groups, known_classes);
        if self.node.replace(*wanted.node).as_ref() != Some(wanted.node) {
            writes.push(Write::Node(Box::new(*wanted.node)));
        }
        let resolvers = wanted
            .resolvers
            .iter()
            .map(|it| (Prefix::new(0, *it, 128), 0));
        let resolvers = self.resolvers.follow(BTreeMap::from_iter(resolvers));
        writes.extend(
            resolvers
                .deleted(Write::Resolver)
                .chain(resolvers.set(Write::Resolver)),
        );
        if replace(&mut self.dns, wanted.dns) != wanted.dns {
            writes.push(Write::DnsSituation(wanted.dns));
        }
        writes.extend(masquerade.set(Write::MasqueradeAddress));
        writes.extend(masquerade.deleted(Write::MasqueradeAddress));
        writes.extend(uplinks.set(Write::Uplink));
        writes.extend(next_hops.set(Write::NextHop));
        writes.extend(exits.set(Write::Exit));
        writes.extend(destinations.set(destination));
        writes.extend(destinations.deleted(destination));
        writes.extend(patterns.set(pattern).chain(patterns.deleted(pattern)));
        writes.extend(sources.deleted(Write::Source));
        writes.extend(sources.set(Write::Source));
        writes.extend(exits.deleted(Write::Exit));
        writes.extend(next_hops.deleted(Write::NextHop));
        writes.extend(uplinks.deleted(Write::Uplink));
        writes
    }

    fn follow_plan(
        &mut self,
        plan: &Plan,
        changed: Option<&BTreeSet<IpNet>>,
        now: Duration,
    ) -> (Changes<IpNet, Destination>, Changes<NameKey, Pattern>) {
        let mut patterns = self.patterns.patch([]);
        if changed.is_none() {
            self.plan_groups.clear();
            self.groups.mark_all_unused(now);
            let numbered = plan
                .patterns
                .iter()
                .map(|(key, NameCoverage { views, pattern })| {
                    let group = if views.is_empty() {
                        0
                    } else {
                        self.groups.number(views)
                    };
                    (*key, Pattern { group, ..*pattern })
                });
            patterns = self.patterns.follow(numbered);
        }
        let captures = |it: &Candidate| it.captures() && it.from.host != Host::Only;
        for group in &plan.groups[self.plan_groups.len()..] {
            self.plan_groups
                .push((self.groups.number(group), group.iter().any(captures)));
        }
        let value = |prefix: &IpNet, coverage: &Coverage| {
            let (group, captures_pods) =
                coverage.group.map_or((0, false), |it| self.plan_groups[it]);
            let true_address = coverage
                .is_of_name
                .then(|| plan.true_addresses.get(&prefix.addr()))
                .flatten();
            Destination {
                true_address: true_address.map(|it| (*it).into()).unwrap_or_default(),
                group,
                identify: coverage.identify.into(),
                captures_pods: captures_pods.into(),
                is_of_name: coverage.is_of_name.into(),
                last_used: 0,
            }
        };
        let planned = &plan.destinations;
        let destinations = match changed {
            None => self.destinations.follow(
                planned
                    .iter()
                    .map(|(prefix, it)| (*prefix, value(prefix, it))),
            ),
            Some(changed) => self.destinations.patch(
                changed
                    .iter()
                    .map(|prefix| (*prefix, planned.get(prefix).map(|it| value(prefix, it)))),
            ),
        };
        (destinations, patterns)
    }

    /// Call it after [`advance`](Self::advance), so that no answer outruns its route.
    pub fn answer(&mut self, name: &str, answers: &BTreeMap<u64, Answer>) -> Vec<Write> {
        let key = |view: u64| {
            Box::new(AnswerKey {
                view,
                padding: 0,
                name: NameKey::exact(name),
            })
        };
        let digest = |answer: &Answer| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one(bytemuck::bytes_of(answer))
        };
        let mut before = self.answers.remove(name).unwrap_or_default();
        self.answer_count -= before.len();
        let (mut digests, mut changed) = (BTreeMap::new(), Vec::new());
        // What does not fit the map is a miss each time, which the agent answers.
        let room = MAX_ANSWERS as usize - self.answer_count;
        for (&view, answer) in answers.iter().take(room) {
            let digest = digest(answer);
            if before.remove(&view) != Some(digest) {
                changed.push(Write::Answer(key(view), Some(Box::new(*answer))));
            }
            digests.insert(view, digest);
        }
        self.answer_count += digests.len();
        let gone = before.into_keys().map(|it| Write::Answer(key(it), None));
        let writes = gone.chain(changed).collect();
        if !digests.is_empty() {
            self.answers.insert(name.to_owned(), digests);
        }
        writes
    }

    pub fn answered_names(&self) -> impl Iterator<Item = &String> {
        self.answers.keys()
    }

    /// Deletes the rules that nothing has pointed to for a while.
    pub fn tidy(&mut self, now: Duration) -> Vec<Write> {
        let groups = self.groups.forget_unused(now);
        let classes = self.classes.forget_unused(now);
        if groups.is_empty() && classes.is_empty() {
            return Vec::new();
        }
        let unused = self.rules.extract_if(.., |(group, class), _| {
            groups.contains(group) || classes.contains(class)
        });
        let keys = unused.flat_map(|(_, keys)| keys);
        keys.map(|key| Write::Rule(key, None)).collect()
    }

    /// Lingering groups and classes count too: midway, an old one meets a new one.
    fn new_rules(&mut self, known_groups: u32, known_classes: u32) -> Vec<Write> {
        if (known_groups, known_classes) == (self.groups.last, self.classes.last) {
            return Vec::new();
        }
        let fixed = [
            (class::ANY_POD, Audience::AnyPod),
            (class::HOST, Audience::Known(&Sender::Host)),
            (class::UNIDENTIFIED, Audience::Unidentified),
        ];
        let pods = Vec::from_iter(
            self.classes
                .iter()
                .map(|(id, it)| (id, Audience::Known(it))),
        );
        let mut writes = Vec::new();
        for (group_id, group) in self.groups.iter() {
            let is_new = group_id > known_groups;
            let is_selective = group.iter().any(|it| it.from.tells_pods_apart());
            let pods = if is_selective { &pods[..] } else { &[] };
            let classes = fixed.iter().chain(pods);
            for &(class, audience) in classes.filter(|it| is_new || it.0 > known_classes) {
                for (mut key, rule) in rules_for(group, audience) {
                    (key.group, key.class) = (group_id, class);
                    self.rules.entry((group_id, class)).or_default().push(key);
                    writes.push(Write::Rule(key, Some(rule)));
                }
            }
        }
        writes
    }
}

/// Gives each distinct value a number that is never used for another.
struct Numbered<T> {
    /// With the time since which each is unused.
    ids: BTreeMap<T, (u32, Option<Duration>)>,
    last: u32,
    may_have_unused: bool,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self {
            ids: BTreeMap::new(),
            last: class::FIRST_POD - 1,
            may_have_unused: false,
        }
    }
}

impl<T: Ord + Clone> Numbered<T> {
    fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.ids.iter().map(|(value, (id, _))| (*id, value))
    }

    fn mark_all_unused(&mut self, now: Duration) {
        self.may_have_unused = true;
        for (_, unused_since) in self.ids.values_mut() {
            unused_since.get_or_insert(now);
        }
    }

    /// Also marks it as used.
    fn number(&mut self, value: &T) -> u32 {
        if let Some((id, unused_since)) = self.ids.get_mut(value) {
            *unused_since = None;
            return *id;
        }
        self.last += 1;
        self.ids.insert(value.clone(), (self.last, None));
        self.last
    }

    fn forget_unused(&mut self, now: Duration) -> BTreeSet<u32> {
        if !take(&mut self.may_have_unused) {
            return BTreeSet::new();
        }
        let unused = self.ids.extract_if(.., |_, (_, since)| {
            self.may_have_unused |= since.is_some();
            since.is_some_and(|since| since + LINGER <= now)
        });
        unused.map(|(_, (id, _))| id).collect()
    }
}

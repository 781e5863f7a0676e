//! The writes that take the kernel's tables from one state to the next.
//!
//! They are ordered so that after each, every packet gets its old verdict or its new one:
//! rules are written before anything points to them, and deleted a while after nothing does.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem::take,
    time::Duration,
};

use byway_config::{Host, matching::Sender};
use byway_ebpf::{
    address::Address,
    dns::{Answer, AnswerKey, MAX_ANSWERS, NameKey, Pattern},
    routing::{Destination, Exit, ExitKey, Node, Prefix, Rule, RuleKey, Source, Uplink, class},
};
use ipnet::IpNet;

use super::{
    evaluate::Audience,
    mirror::Mirror,
    plan::{Candidate, Group, Plan},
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
}

impl Write {
    pub fn may_end_flows(&self) -> bool {
        matches!(
            self,
            Self::Destination(..) | Self::Source(..) | Self::Exit(..) | Self::NextHop(..)
        )
    }
}

pub struct Wanted<'a> {
    pub plan: &'a Plan,
    pub sources: &'a [PodSource],
    pub exits: &'a Exits,
    pub uplinks: &'a BTreeMap<u32, Uplink>,
    pub node: &'a Node,
    pub masquerade_addresses: &'a BTreeMap<Prefix, Address>,
}

/// A mirror of one set of maps, which start empty.
#[derive(Default)]
pub struct Tables {
    groups: Numbered<Group>,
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
}

impl Tables {
    pub fn advance(&mut self, wanted: &Wanted<'_>, now: Duration) -> Vec<Write> {
        let (known_groups, known_classes) = (self.groups.last, self.classes.last);
        let plan = wanted.plan;
        let views = plan.patterns.values().map(|coverage| &coverage.views);
        let group_ids = self.groups.keep_only(plan.groups.iter().chain(views), now);
        let patterns = plan.patterns.iter().zip(&group_ids[plan.groups.len()..]);
        let patterns = patterns.map(|((key, coverage), id)| {
            let mut pattern = coverage.pattern;
            pattern.group = if coverage.views.is_empty() { 0 } else { *id };
            (*key, pattern)
        });
        let patterns = self.patterns.follow(patterns).in_prefix_order(|it| it.bits);
        let pattern = |key, value| Write::Pattern(Box::new(key), value);
        let senders = wanted.sources.iter().map(|source| &source.sender);
        let class_ids = self.classes.keep_only(senders, now);
        let captures = |it: &Candidate| it.captures() && it.from.host != Host::Only;
        let captures_pods = Vec::from_iter(plan.groups.iter().map(|it| it.iter().any(captures)));
        let destinations = wanted.plan.destinations.iter().map(|(prefix, coverage)| {
            let destination = Destination {
                group: coverage.group.map_or(0, |index| group_ids[index]),
                identify: coverage.identify.into(),
                captures_pods: coverage.group.is_some_and(|it| captures_pods[it]).into(),
            };
            (*prefix, destination)
        });
        let destination = |prefix: IpNet, value| {
            Write::Destination(Prefix::new(0, prefix.addr(), prefix.prefix_len()), value)
        };
        let sources = wanted.sources.iter().zip(class_ids).map(|(source, class)| {
            let generation = source.generation;
            (source.key, Source { class, generation })
        });
        let destinations = (self.destinations.follow(destinations))
            .in_prefix_order(|prefix| prefix.prefix_len().into());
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

    /// Returns the numbers of `values`, and marks all others as unused.
    fn keep_only<'a>(&mut self, values: impl Iterator<Item = &'a T>, now: Duration) -> Vec<u32>
    where
        T: 'a,
    {
        self.may_have_unused = true;
        for (_, unused_since) in self.ids.values_mut() {
            unused_since.get_or_insert(now);
        }
        let number = |value: &T| {
            if let Some((id, unused_since)) = self.ids.get_mut(value) {
                *unused_since = None;
                return *id;
            }
            self.last += 1;
            self.ids.insert(value.clone(), (self.last, None));
            self.last
        };
        values.map(number).collect()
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

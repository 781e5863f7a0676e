//! Which routes cover each prefix that the configuration mentions.

use byway_config::{
    Route,
    matching::{Answers, Rank},
};
use ipnet::IpNet;

use super::{
    labels::Label,
    plan::{Coverage, Member},
};
use crate::names::NameIndex;

/// A prefix that encloses the one being visited, and where its part of each stack ends.
#[derive(Clone, Copy)]
struct Level {
    prefix: IpNet,
    coverage: Coverage,
    claims: usize,
    exceptions: usize,
    is_protected: bool,
    is_cluster: bool,
}

/// All that decides the coverage of a prefix that one route claims, and that encloses no other.
#[derive(Clone, Copy, PartialEq)]
struct Leaf {
    rank: Rank,
    is_ipv4: bool,
    outer: Option<IpNet>,
}

/// In order, each labelled prefix whose coverage is not that of the one around it. `cover` is given whether a
/// prefix is IPv4, its routes with the strongest first, and whether it is the cluster's.
pub fn flatten(
    all: &[(IpNet, Label)],
    index: &NameIndex<'_>,
    targets: &Answers,
    mut cover: impl FnMut(bool, &[Member], bool) -> Coverage,
) -> Vec<(IpNet, Coverage)> {
    let mut levels: Vec<Level> = Vec::new();
    // Each level has the claims that are left after its exceptions, at the end of `claims`.
    let mut claims: Vec<(usize, Rank)> = Vec::new();
    let mut exceptions: Vec<(usize, bool)> = Vec::new();
    let (mut own, mut members) = (Vec::new(), Vec::new());
    // For each route, the last prefix of which it was a member.
    let mut last_seen = vec![None; index.routes.len()];

    // For each route. A long list is mostly leaves that are all alike.
    let mut last_leaf: Vec<Option<(Leaf, Coverage)>> = vec![None; index.routes.len()];

    let mut flat = Vec::with_capacity(all.len());

    // The order of prefixes puts each straight after those that enclose it.
    let mut by_prefix = all.chunk_by(|a, b| a.0 == b.0).peekable();
    while let Some(labels) = by_prefix.next() {
        let prefix = labels[0].0;
        while levels.pop_if(|it| !it.prefix.contains(&prefix)).is_some() {}
        let outer = levels.last().copied();
        let inherited = outer.map(|it| it.coverage).unwrap_or_default();
        let is_ipv4 = matches!(prefix, IpNet::V4(_));
        let is_innermost = prefix.prefix_len() == prefix.max_prefix_len()
            || by_prefix
                .peek()
                .is_none_or(|next| !prefix.contains(&next[0].0));
        let leaf = match *labels {
            [(_, Label::Claim(route, rank))] if is_innermost => {
                let outer = outer.map(|it| it.prefix);
                let leaf = Leaf {
                    rank,
                    is_ipv4,
                    outer,
                };
                Some((route as usize, leaf))
            }
            _ => None,
        };
        if let Some((route, leaf)) = leaf
            && let Some((_, coverage)) = last_leaf[route].filter(|last| last.0 == leaf)
        {
            flat.extend((coverage != inherited).then_some((prefix, coverage)));
            continue;
        }

        claims.truncate(outer.map_or(0, |it| it.claims));
        exceptions.truncate(outer.map_or(0, |it| it.exceptions));
        let mut is_protected = outer.is_some_and(|it| it.is_protected);
        let mut is_cluster = outer.is_some_and(|it| it.is_cluster);
        own.clear();
        for (_, mark) in labels {
            match *mark {
                Label::Claim(route, rank) => own.push((route as usize, rank)),
                Label::Exception { route, by_name } => exceptions.push((route as usize, by_name)),
                Label::Protected => is_protected = true,
                Label::Cluster => is_cluster = true,
            }
        }
        let inherited_from = levels.iter().nth_back(1).map_or(0, |it| it.claims);
        own.extend_from_slice(&claims[inherited_from..]);
        own.sort_by_key(|&(route, rank)| index.strength(route, rank));
        own.retain(|&(route, rank)| {
            let takes_it_out = |&(excepting, by_name): &(usize, bool)| {
                excepting == route && rank.yields_to_exception(by_name)
            };
            !is_protected
                && !exceptions.iter().any(takes_it_out)
                && last_seen[route].replace(prefix) != Some(prefix)
        });
        claims.extend_from_slice(&own);
        members.clear();
        let routes = own.iter().map(|(route, _)| *route);
        members.extend(routes.filter_map(|route| member(route, prefix, index, targets)));
        let coverage = Coverage {
            is_of_name: !is_protected && labels.iter().any(|(_, label)| label.is_by_name()),
            ..cover(is_ipv4, &members, is_cluster)
        };
        flat.extend((coverage != inherited).then_some((prefix, coverage)));
        // What a `to` or a team's `allow` makes of a prefix depends on the prefix itself.
        let is_plain = |route: &Route| route.to.is_none() && route.team.is_none();
        if let Some((route, leaf)) = leaf
            && own.iter().all(|claim| is_plain(index.routes[claim.0]))
        {
            last_leaf[route] = Some((leaf, coverage));
        }
        levels.push(Level {
            prefix,
            coverage,
            claims: claims.len(),
            exceptions: exceptions.len(),
            is_protected,
            is_cluster,
        });
    }
    flat
}

fn member(route: usize, prefix: IpNet, index: &NameIndex<'_>, targets: &Answers) -> Option<Member> {
    let written = index.routes[route];
    let mut targets = written.targets(targets).into_iter();
    let member = Member {
        route,
        is_target: targets.any(|address| IpNet::from(address) == prefix),
        is_allowed: written.allows(prefix),
    };
    // Outside `allow`, a team's route can only refuse what it was meant to forward.
    (member.is_allowed || !written.exits().is_empty()).then_some(member)
}

//! What the picture shows: pods, routes and exits, and the traffic between them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_api::{
    events::EventRow,
    report::Interface,
    views::{ExitRow, RouteLabel},
};
use byway_config::{Mode, OnFailure, Standing, ids::id_of};
use byway_core::endpoints::devices::Role;
use jiff::{SignedDuration, Timestamp};

use super::format;
use crate::views::flows::{Load, Traffic};

/// In each column. The rest share one box.
const MAX_BOXES: usize = 10;
const DIRECT: &str = "direct";
/// The table of refusals goes further back.
const REFUSAL_SHOWN_FOR: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Bad,
    Degraded,
    #[default]
    Good,
}

#[derive(Default)]
pub struct Item {
    /// A route's or an exit's id in the kernel, or a pod's interface.
    key: u64,
    pub title: String,
    pub detail: String,
    pub grade: Grade,
    pub load: Load,
}

pub struct Graph {
    /// Pods, routes, exits.
    pub columns: [Vec<Item>; 3],
    /// From each column to the next, by position.
    pub edges: [BTreeMap<(usize, usize), Load>; 2],
    /// The edges from a pod to a route on which it was just refused.
    pub refused: BTreeSet<(usize, usize)>,
}

impl Graph {
    pub fn of(
        interfaces: &[Interface],
        routes: &[RouteLabel],
        exits: &[ExitRow],
        traffic: &Traffic,
        refusals: &[EventRow],
    ) -> Self {
        let pods = interfaces.iter().filter(|it| it.role == Role::Pod);
        let addresses =
            (pods.clone()).flat_map(|pod| pod.addresses.iter().map(|it| (*it, pod.index)));
        let addresses: BTreeMap<IpAddr, u32> = addresses.collect();
        let pod_at = |address| addresses.get(&address).map_or(0, |it| u64::from(*it));
        let mut items: [BTreeMap<u64, Item>; 3] = [
            by_key(pods.map(of_pod)),
            by_key(routes.iter().map(|route| of_route(route, exits))),
            by_key(exits.iter().map(of_exit)),
        ];
        let mut edges: [BTreeMap<(u64, u64), Load>; 2] = Default::default();
        for route in routes {
            let fallback = (route.on_failure == OnFailure::Direct).then_some(DIRECT);
            for exit in route.via.iter().map(String::as_str).chain(fallback) {
                edges[1].entry((id_of(&route.id), id_of(exit))).or_default();
                if exit == DIRECT {
                    items[2].insert(id_of(DIRECT), direct());
                }
            }
        }
        for (path, load) in &traffic.paths {
            if !items[1].contains_key(&path.route) {
                continue;
            }
            let pod = pod_at(path.source);
            items[0].entry(pod).or_insert_with(the_node).load += *load;
            // A virtual IP that goes direct has a flow, but no exit.
            let exit = Some(path.exit).filter(|it| items[2].contains_key(it));
            let exit = exit.unwrap_or_else(|| id_of(DIRECT));
            items[2].entry(exit).or_insert_with(direct).load += *load;
            items[1].entry(path.route).and_modify(|it| it.load += *load);
            *edges[0].entry((pod, path.route)).or_default() += *load;
            *edges[1].entry((path.route, exit)).or_default() += *load;
        }
        let (mut refused, since) = (BTreeSet::new(), Timestamp::now() - REFUSAL_SHOWN_FOR);
        for refusal in refusals.iter().filter(|it| it.time > since) {
            let route = id_of(&refusal.route);
            if items[1].contains_key(&route) {
                let pod = pod_at(refusal.source.ip());
                items[0].entry(pod).or_insert_with(the_node).mark_refused();
                edges[0].entry((pod, route)).or_default();
                refused.insert((pod, route));
            }
        }
        let columns = items.map(|column| shown(column.into_values().collect()));
        let position = |column: usize, key: u64| {
            let items = &columns[column];
            let own = items.iter().position(|item| item.key == key);
            own.or((items.len() > MAX_BOXES).then_some(MAX_BOXES))
        };
        let edges = [0, 1].map(|column| {
            let mut placed: BTreeMap<_, Load> = BTreeMap::new();
            for ((from, to), load) in &edges[column] {
                if let Some(ends) = position(column, *from).zip(position(column + 1, *to)) {
                    *placed.entry(ends).or_default() += *load;
                }
            }
            placed
        });
        let refused = (refused.into_iter())
            .filter_map(|(pod, route)| position(0, pod).zip(position(1, route)))
            .collect();
        Self {
            columns,
            edges,
            refused,
        }
    }
}

impl Item {
    fn mark_refused(&mut self) {
        if std::mem::replace(&mut self.grade, Grade::Degraded) == Grade::Good {
            self.detail.insert_str(0, "refused · ");
        }
    }
}

fn by_key(items: impl Iterator<Item = Item>) -> BTreeMap<u64, Item> {
    items.map(|item| (item.key, item)).collect()
}

/// Chosen by health and traffic, but ordered by name, so that they keep their places.
fn shown(mut items: Vec<Item>) -> Vec<Item> {
    items.sort_by(|a, b| a.title.cmp(&b.title));
    if items.len() <= MAX_BOXES + 1 {
        return items;
    }
    items.sort_by_key(|item| (item.grade, Reverse(item.load.open)));
    let hidden = items.split_off(MAX_BOXES);
    items.sort_by(|a, b| a.title.cmp(&b.title));
    let mut rest = Item {
        key: u64::MAX,
        title: format!("{} more", hidden.len()),
        grade: hidden[0].grade,
        ..Item::default()
    };
    hidden.iter().for_each(|item| rest.load += item.load);
    items.push(rest);
    items
}

fn of_pod(interface: &Interface) -> Item {
    let address = interface.addresses.first().map(IpAddr::to_string);
    Item {
        key: interface.index.into(),
        title: (interface.pod.as_ref()).unwrap_or(&interface.name).clone(),
        detail: address.unwrap_or_default(),
        ..Item::default()
    }
}

fn of_route(route: &RouteLabel, exits: &[ExitRow]) -> Item {
    let is_up =
        |name: &&String| *name == DIRECT || exits.iter().any(|it| it.name == **name && it.up);
    let (grade, remark) = match (route.standing, route.via.iter().filter(is_up).count()) {
        (Standing::Broken, _) => (Grade::Bad, "broken · "),
        _ if route.mode == Mode::Observe => (Grade::Good, "observes "),
        (_, 0) if route.on_failure == OnFailure::Direct => (Grade::Degraded, "goes direct · "),
        (_, 0) => (Grade::Bad, "no exit is up · "),
        (Standing::LastGood, _) => (Grade::Degraded, "last good · "),
        _ => (Grade::Good, ""),
    };
    Item {
        key: id_of(&route.id),
        title: route.id.clone(),
        detail: format!("{remark}{}", format::list(&route.matches)),
        grade,
        load: Load::default(),
    }
}

fn of_exit(exit: &ExitRow) -> Item {
    let grade = match (exit.up, exit.held_down) {
        (false, _) => Grade::Bad,
        (true, true) => Grade::Degraded,
        (true, false) => Grade::Good,
    };
    Item {
        key: id_of(&exit.name),
        title: exit.name.clone(),
        detail: match (&exit.facts.gateway, exit.addresses.first()) {
            (Some(_), Some(address)) => format!("{} · {address} · {}", exit.state(), exit.way()),
            _ => format!("{} · {}", exit.state(), exit.way()),
        },
        grade,
        load: Load::default(),
    }
}

fn the_node() -> Item {
    Item {
        title: "the node".to_owned(),
        detail: "and other senders".to_owned(),
        ..Item::default()
    }
}

fn direct() -> Item {
    Item {
        key: id_of(DIRECT),
        title: DIRECT.to_owned(),
        detail: "no exit".to_owned(),
        ..Item::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::flows::Path;

    #[test]
    fn of_many_routes_the_broken_and_the_busy_are_shown_and_no_flow_is_lost() {
        let route = |number: usize| RouteLabel {
            id: format!("a/{number:02}"),
            via: vec![DIRECT.to_owned()],
            standing: if number == 38 {
                Standing::Broken
            } else {
                Standing::Current
            },
            ..RouteLabel::default()
        };
        let routes: Vec<_> = (0..40).map(route).collect();
        let paths = routes.iter().zip(0..20).map(|(route, open)| {
            let path = Path {
                source: [10, 0, 0, 1].into(),
                route: id_of(&route.id),
                exit: 0,
            };
            (
                path,
                Load {
                    open,
                    ..Load::default()
                },
            )
        });
        let traffic = Traffic {
            paths: paths.collect(),
            span: None,
        };
        let graph = Graph::of(&[], &routes, &[], &traffic, &[]);
        let titles: Vec<_> = graph.columns[1].iter().map(|it| &*it.title).collect();
        assert_eq!(
            (titles[0], &titles[8..]),
            ("a/11", &["a/19", "a/38", "30 more"][..])
        );
        for edges in &graph.edges {
            assert_eq!(edges.values().map(|load| load.open).sum::<u64>(), 190);
        }
    }
}

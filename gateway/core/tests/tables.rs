//! The compiled tables against the plain rules in `matching`, at the end of an edit and midway.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use byway_core::{
    config::{Destination, Host, OnFailure, PortRange, Protocol, Route, Selector, Standing, Via},
    exits::Exits,
    ids::id_of,
    matching::{Answers, Connection, Sender, winner},
    plan::{Inputs, Plan},
    tables::{PodSource, Tables, Wanted, Write},
};
use byway_ebpf::{
    address::protocol,
    routing::{self, Prefix, Rule, RuleKey, Source, action, class},
};
use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

/// The kernel's maps, and its lookup.
#[derive(Default)]
struct Kernel {
    destinations: BTreeMap<Prefix, routing::Destination>,
    rules: BTreeMap<RuleKey, Rule>,
    sources: BTreeMap<Prefix, Source>,
}

fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => drop(map.insert(key, value)),
        None => assert!(map.remove(&key).is_some(), "deleted what is not there"),
    }
}

impl Kernel {
    fn apply(&mut self, write: Write) {
        match write {
            Write::Rule(key, value) => put(&mut self.rules, key, value),
            Write::Destination(key, value) => put(&mut self.destinations, key, value),
            Write::Source(key, value) => put(&mut self.sources, key, value),
            Write::Exit(..) | Write::NextHop(..) | Write::Uplink(..) => {}
        }
    }

    fn rule(&self, class: u32, connection: &Connection) -> Option<Rule> {
        let mut prefixes =
            std::iter::successors(Some(IpNet::from(connection.destination)), IpNet::supernet);
        let group = prefixes
            .find_map(|net| {
                self.destinations
                    .get(&Prefix::new(0, net.addr(), net.prefix_len()))
            })?
            .group;
        let number = match connection.protocol {
            Protocol::Tcp => protocol::TCP,
            Protocol::Udp => protocol::UDP,
            Protocol::Ping => protocol::PING,
        };
        let of_class = |class| {
            let by_port = (0..=16).map(|free| {
                let first = (u32::from(connection.port) >> free << free) as u16;
                RuleKey::new(RuleKey::ONE_PORT - free, group, class, number, first)
            });
            by_port
                .chain([RuleKey::new(RuleKey::ALL_PORTS, group, class, 0, 0)])
                .find_map(|key| self.rules.get(&key).copied())
        };
        of_class(class).or_else(|| of_class(class::ANY_POD).filter(|_| class != class::HOST))
    }

    /// The id of the route that wins, or zero.
    fn route(&self, connection: &Connection) -> u64 {
        let class = match connection.sender {
            Sender::Host => class::HOST,
            Sender::Pod { address } | Sender::KnownPod { address, .. } => {
                self.sources[&Prefix::new(7, address, 128)].class
            }
        };
        self.rule(class, connection).map_or(0, |rule| rule.route)
    }
}

#[derive(Debug, Clone)]
struct World {
    routes: Vec<Route>,
    answers: Answers,
    cluster: Vec<IpNet>,
}

impl World {
    fn writes(&self, tables: &mut Tables, now: Duration) -> Vec<Write> {
        let plan = Plan::compile(&Inputs {
            routes: &self.routes,
            outgoing: &[],
            routed: &self.answers,
            current: &self.answers,
            cluster: &self.cluster,
            protected: &BTreeSet::new(),
        });
        let source = |address| PodSource {
            key: Prefix::new(7, address, 128),
            generation: 16,
            sender: Sender::Pod { address },
        };
        let sources: Vec<_> = (0..4).map(pod).map(source).collect();
        tables.advance(
            &Wanted {
                plan: &plan,
                sources: &sources,
                exits: &Exits::default(),
                uplinks: &BTreeMap::new(),
            },
            now,
        )
    }

    fn route(&self, connection: &Connection) -> u64 {
        winner(&self.routes, &self.answers, &self.cluster, connection)
            .map_or(0, |route| id_of(&route.id))
    }
}

fn pod(number: u8) -> IpAddr {
    Ipv4Addr::new(10, 244, 0, number).into()
}

/// Sixteen in each family, so that prefixes nest and collide.
fn address() -> impl Strategy<Value = IpAddr> {
    prop_oneof![
        4 => (0..16u8).prop_map(|last| Ipv4Addr::new(100, 64, 0, last).into()),
        1 => (0..16u16).prop_map(|last| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, last).into()),
    ]
}

fn prefix() -> impl Strategy<Value = IpNet> {
    (address(), select(&[0u8, 1, 2, 3, 4, 128][..])).prop_map(|(address, free)| {
        let len = IpNet::from(address).prefix_len().saturating_sub(free);
        IpNet::new(address, len).unwrap().trunc()
    })
}

fn destination() -> impl Strategy<Value = Destination> {
    prop_oneof![
        3 => prefix().prop_map(Destination::Cidr),
        1 => select(&["a", "b"][..]).prop_map(|name| Destination::Name(name.to_owned())),
    ]
}

fn port() -> impl Strategy<Value = u16> {
    prop_oneof![1..20u16, 65530..=65535u16]
}

fn route() -> impl Strategy<Value = Route> {
    let range = (
        select(&[None, Some(Protocol::Tcp), Some(Protocol::Udp)][..]),
        port(),
        port(),
    )
        .prop_map(|(protocol, a, b)| PortRange {
            protocol,
            first: a.min(b),
            last: a.max(b),
        });
    let cidrs = vec(
        (0..4u8, 31..=32u8).prop_map(|(number, len)| IpNet::new(pod(number), len).unwrap().trunc()),
        0..2,
    );
    let from = (
        cidrs,
        select(&[Host::No, Host::No, Host::Also, Host::Only][..]),
    )
        .prop_map(|(cidrs, host)| Selector {
            cidrs,
            host,
            ..Selector::default()
        });
    (
        vec(destination(), 1..3),
        vec(destination(), 0..2),
        vec(range, 0..3),
        from,
        any::<bool>(),
    )
        .prop_map(|(matches, except, ports, from, is_direct)| Route {
            id: String::new(),
            name: String::new(),
            place: Default::default(),
            matches,
            except,
            ports,
            from,
            to: None,
            via: if is_direct {
                Via::Direct
            } else {
                Via::Exits(vec!["exit".to_owned()])
            },
            on_failure: OnFailure::Reject,
            standing: Standing::Current,
            nodes: Default::default(),
            mode: Default::default(),
            team: None,
            address: Default::default(),
            resolver: None,
        })
}

fn world(label: &'static str) -> impl Strategy<Value = World> {
    let cluster = vec(
        address().prop_map(|address| IpNet::from(address).supernet().unwrap()),
        0..2,
    );
    (
        vec(route(), 0..7),
        vec(address(), 0..3),
        vec(address(), 0..3),
        cluster,
    )
        .prop_map(move |(mut routes, a, b, cluster)| {
            for (index, route) in routes.iter_mut().enumerate() {
                route.id = format!("{label}/{index}");
            }
            let answers = [("a", a), ("b", b)]
                .map(|(name, addresses)| (name.to_owned(), addresses.into_iter().collect()));
            World {
                routes,
                answers: answers.into(),
                cluster,
            }
        })
}

fn connections() -> impl Strategy<Value = Vec<Connection>> {
    let sender = prop_oneof![1 => Just(Sender::Host), 3 => (0..4u8).prop_map(|number| Sender::Pod { address: pod(number) })];
    let protocol = select(&[Protocol::Tcp, Protocol::Udp, Protocol::Ping][..]);
    let connection = (sender, address(), protocol, port());
    vec(
        connection.prop_map(|(sender, destination, protocol, port)| Connection {
            sender,
            destination,
            protocol,
            port,
        }),
        24,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_step_of_an_edit_gives_the_old_route_or_the_new(old in world("old"), new in world("new"), connections in connections()) {
        let (mut tables, mut kernel) = (Tables::default(), Kernel::default());
        old.writes(&mut tables, Duration::ZERO).into_iter().for_each(|write| kernel.apply(write));
        let expected: Vec<_> = connections.iter().map(|connection| [old.route(connection), new.route(connection)]).collect();
        for (connection, [before, _]) in connections.iter().zip(&expected) {
            prop_assert_eq!(kernel.route(connection), *before);
        }
        for write in new.writes(&mut tables, Duration::ZERO) {
            kernel.apply(write);
            for (connection, either) in connections.iter().zip(&expected).filter(|_| !matches!(write, Write::Rule(..))) {
                prop_assert!(either.contains(&kernel.route(connection)), "{connection:?} after {write:?}");
            }
        }
        prop_assert_eq!(tables.tidy(Duration::ZERO), []);
        tables.tidy(Duration::from_secs(2)).into_iter().for_each(|write| kernel.apply(write));
        for (connection, [_, after]) in connections.iter().zip(&expected) {
            prop_assert_eq!(kernel.route(connection), *after);
        }

        let nothing = World { routes: Vec::new(), ..new };
        let mut writes = nothing.writes(&mut tables, Duration::from_secs(2));
        writes.extend(tables.tidy(Duration::from_secs(4)));
        writes.into_iter().for_each(|write| kernel.apply(write));
        prop_assert!(kernel.rules.is_empty() && kernel.destinations.is_empty());
    }

    #[test]
    fn an_unidentified_pod_is_held_unless_every_pod_gets_the_same_route(world in world("only"), connections in connections()) {
        let mut kernel = Kernel::default();
        world.writes(&mut Tables::default(), Duration::ZERO).into_iter().for_each(|write| kernel.apply(write));
        for connection in connections {
            let rule = kernel.rule(class::UNIDENTIFIED, &connection).unwrap_or_default();
            for number in (0..5).filter(|_| rule.action != action::HOLD) {
                let sender = Sender::Pod { address: pod(number) };
                prop_assert_eq!(rule.route, world.route(&Connection { sender, ..connection.clone() }));
            }
        }
    }
}

//! The compiled tables against the evaluator, at the end of an edit and midway.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use byway_config::{
    Destination, Host, LabelSelector, Mode, OnFailure, PortRange, Protocol, Route, Selector,
    Standing, Team, Via,
    ids::id_of,
    matching::{Answers, Sender},
};
use byway_core::{
    endpoints::identity::PodSource,
    exits::Exits,
    names::NameIndex,
    policy::{
        evaluate::{self, Attempt, Dialled, names_at},
        plan::{Inputs, Plan},
        tables::{Tables, Wanted, Write},
    },
};
use byway_ebpf::{
    address::protocol,
    routing::{self, Prefix, Rule, RuleKey, Source, action, class},
};
use ipnet::IpNet;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::RngSeed,
};

const PODS: u8 = 4;
const NAMESPACES: [&str; 2] = ["blue", "green"];
const APPS: [Option<&str>; 3] = [None, Some("git"), Some("web")];

#[derive(Clone, Debug)]
struct Connection {
    sender: Sender,
    destination: IpAddr,
    protocol: Protocol,
    port: u16,
}

/// Routes are given by their ids, with zero for none.
#[derive(Debug, PartialEq)]
struct Verdict {
    route: u64,
    observer: u64,
    is_forbidden: bool,
}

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
            Write::Pattern(..)
            | Write::Answer(..)
            | Write::Exit(..)
            | Write::NextHop(..)
            | Write::Uplink(..)
            | Write::Node(_)
            | Write::Resolver(..)
            | Write::DnsSituation(_)
            | Write::MasqueradeAddress(..) => {}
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
            Protocol::Ping | Protocol::Other => protocol::PING,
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

    fn class_of(&self, sender: &Sender) -> u32 {
        address_of(sender).map_or(class::HOST, |address| {
            self.sources[&Prefix::new(7, address, 128)].class
        })
    }

    fn verdict(&self, connection: &Connection) -> Verdict {
        let rule = self
            .rule(self.class_of(&connection.sender), connection)
            .unwrap_or_default();
        assert_ne!(rule.action, action::HOLD, "a known sender is held");
        Verdict {
            route: rule.route,
            observer: rule.observer,
            is_forbidden: rule.action == action::REFUSE_NOT_ALLOWED,
        }
    }
}

#[derive(Debug, Clone)]
struct World {
    routes: Vec<Route>,
    answers: Answers,
    cluster: Vec<IpNet>,
}

impl World {
    fn writes(&self, pods: &[Sender], tables: &mut Tables, now: Duration) -> Vec<Write> {
        let plan = Plan::compile(&Inputs {
            index: &NameIndex::new(&self.routes, &Default::default()),
            names: &self.answers.clone().into(),
            leases: &Default::default(),
            cluster: &self.cluster,
            protected: &BTreeSet::new(),
        });
        let source = |sender: &Sender| PodSource {
            key: Prefix::new(7, address_of(sender).unwrap(), 128),
            generation: 16,
            sender: sender.clone(),
        };
        let sources: Vec<_> = pods.iter().map(source).collect();
        tables.advance(
            &Wanted {
                plan: &plan,
                changed: None,
                sources: &sources,
                exits: &Exits::default(),
                uplinks: &BTreeMap::new(),
                node: &bytemuck::Zeroable::zeroed(),
                masquerade_addresses: &BTreeMap::new(),
                resolvers: &BTreeSet::new(),
                dns: Default::default(),
            },
            now,
        )
    }

    fn verdict(&self, connection: &Connection) -> Verdict {
        let world = evaluate::World {
            routes: &self.routes,
            node_labels: None,
            scope: &Default::default(),
            never_captured: &self.cluster,
        };
        let evaluation = world.evaluate(&Attempt {
            sender: &connection.sender,
            dialled: Dialled::Address(connection.destination),
            names: &names_at(connection.destination, &self.answers),
            protocol: connection.protocol,
            port: connection.port,
        });
        let won = evaluation.winner();
        let is_outside = |team: &Team| {
            !team
                .allow
                .iter()
                .any(|net| net.contains(&connection.destination))
        };
        Verdict {
            route: won.map_or(0, |route| id_of(&route.id)),
            observer: evaluation.rule().observer,
            is_forbidden: won.is_some_and(|route| {
                route.via != Via::Direct && route.team.as_ref().is_some_and(is_outside)
            }),
        }
    }
}

fn pod(number: u8) -> IpAddr {
    Ipv4Addr::new(10, 244, 0, number).into()
}

fn address_of(sender: &Sender) -> Option<IpAddr> {
    match sender {
        Sender::Host => None,
        Sender::Pod { address } | Sender::KnownPod { address, .. } => Some(*address),
    }
}

/// Every pod that may be behind `address`.
fn identities(address: IpAddr) -> Vec<Sender> {
    let in_namespace = |namespace: &str| {
        APPS.map(|app| Sender::KnownPod {
            namespace_labels: None,
            service_account: None,
            address,
            namespace: namespace.to_owned(),
            labels: app
                .iter()
                .map(|app| ("app".to_owned(), (*app).to_owned()))
                .collect(),
        })
    };
    NAMESPACES.map(in_namespace).concat()
}

fn known_pods() -> impl Strategy<Value = Vec<Sender>> {
    let each = (0..PODS).map(|number| select(identities(pod(number))));
    each.collect::<Vec<_>>()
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
        (0..PODS, 31..=32u8)
            .prop_map(|(number, len)| IpNet::new(pod(number), len).unwrap().trunc()),
        0..2,
    );
    let from = (
        cidrs,
        select(&[Host::No, Host::No, Host::Also, Host::Only][..]),
        subsequence(NAMESPACES.map(str::to_owned).to_vec(), 0..=1),
        option::weighted(0.4, select(&["app=git", "app!=git", "app", "!app"][..])),
    )
        .prop_map(|(cidrs, host, namespaces, labels)| Selector {
            cidrs,
            host,
            namespaces,
            labels: labels.map_or_else(LabelSelector::default, |text| {
                text.to_owned().try_into().unwrap()
            }),
            ..Selector::default()
        });
    (
        vec(destination(), 1..3),
        vec(destination(), 0..2),
        vec(range, 0..3),
        from,
        any::<bool>(),
        select(&[Mode::Enforce, Mode::Enforce, Mode::Observe][..]),
    )
        .prop_map(|(matches, except, ports, from, is_direct, mode)| Route {
            is_shared: false,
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
            mode,
            team: None,
            address: Default::default(),
            resolver: None,
            door: false,
            proxies: Default::default(),
        })
}

/// Confined as the configuration confines it: only its names can lead outside `allow`.
fn teams_route() -> impl Strategy<Value = Route> {
    (route(), select(&NAMESPACES[..]), vec(prefix(), 0..2)).prop_map(
        |(mut route, namespace, mut allow)| {
            allow.extend(route.matches.iter().filter_map(|each| match each {
                Destination::Cidr(net) => Some(*net),
                _ => None,
            }));
            let namespace = namespace.to_owned();
            (route.from.namespaces, route.from.host) = (vec![namespace.clone()], Host::No);
            route.team = Some(Team { namespace, allow });
            route
        },
    )
}

fn world(label: &'static str) -> impl Strategy<Value = World> {
    let cluster = vec(
        address().prop_map(|address| IpNet::from(address).supernet().unwrap()),
        0..2,
    );
    (
        vec(prop_oneof![3 => route(), 2 => teams_route()], 0..9),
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

/// Of their pods, only the addresses are set.
fn connections() -> impl Strategy<Value = Vec<Connection>> {
    let sender = prop_oneof![1 => Just(Sender::Host), 3 => (0..PODS).prop_map(|number| Sender::Pod { address: pod(number) })];
    let protocol = select(&[Protocol::Tcp, Protocol::Udp, Protocol::Ping][..]);
    let connection = (sender, address(), protocol, port());
    vec(
        connection.prop_map(|(sender, destination, protocol, port)| Connection {
            sender,
            destination,
            protocol,
            port,
        }),
        32,
    )
}

fn among(pods: &[Sender], connection: &Connection) -> Connection {
    let known = pods
        .iter()
        .find(|pod| address_of(pod) == address_of(&connection.sender));
    Connection {
        sender: known.cloned().unwrap_or(Sender::Host),
        ..connection.clone()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 250, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_step_of_an_edit_gives_the_old_route_or_the_new(
        old in world("old"),
        new in world("new"),
        old_pods in known_pods(),
        relabelled in select(identities(pod(0))),
        connections in connections(),
    ) {
        let new_pods = [&[relabelled], &old_pods[1..]].concat();
        let (mut tables, mut kernel) = (Tables::default(), Kernel::default());
        old.writes(&old_pods, &mut tables, Duration::ZERO).into_iter().for_each(|write| kernel.apply(write));
        // The edit and the new labels may take effect in either order.
        let states = [(&old, &old_pods), (&old, &new_pods), (&new, &old_pods), (&new, &new_pods)];
        let verdicts = |connection| states.map(|(world, pods)| world.verdict(&among(pods, connection)));
        let expected: Vec<_> = connections.iter().map(verdicts).collect();
        for (connection, [before, ..]) in connections.iter().zip(&expected) {
            prop_assert_eq!(&kernel.verdict(connection), before);
        }
        for write in new.writes(&new_pods, &mut tables, Duration::ZERO) {
            kernel.apply(write.clone());
            for (connection, any) in connections.iter().zip(&expected).filter(|_| !matches!(write, Write::Rule(..))) {
                prop_assert!(any.contains(&kernel.verdict(connection)), "{connection:?} after {write:?}");
            }
        }
        prop_assert_eq!(tables.tidy(Duration::ZERO), []);
        tables.tidy(Duration::from_secs(2)).into_iter().for_each(|write| kernel.apply(write));
        for (connection, [.., after]) in connections.iter().zip(&expected) {
            prop_assert_eq!(&kernel.verdict(connection), after);
        }

        let nothing = World { routes: Vec::new(), ..new };
        let mut writes = nothing.writes(&new_pods, &mut tables, Duration::from_secs(2));
        writes.extend(tables.tidy(Duration::from_secs(4)));
        writes.into_iter().for_each(|write| kernel.apply(write));
        prop_assert!(kernel.rules.is_empty() && kernel.destinations.is_empty());
    }

    #[test]
    fn an_unidentified_pod_is_held_unless_every_pod_gets_the_same_route(world in world("only"), connections in connections()) {
        let by_address: Vec<_> = (0..PODS).map(|number| Sender::Pod { address: pod(number) }).collect();
        let mut kernel = Kernel::default();
        world.writes(&by_address, &mut Tables::default(), Duration::ZERO).into_iter().for_each(|write| kernel.apply(write));
        for connection in connections {
            let (class, addresses) = match address_of(&connection.sender) {
                Some(address) => (kernel.class_of(&connection.sender), vec![address]),
                None => (class::UNIDENTIFIED, (0..=PODS).map(pod).collect()),
            };
            let rule = kernel.rule(class, &connection).unwrap_or_default();
            if rule.action == action::HOLD {
                let holder = world.routes.iter().find(|route| id_of(&route.id) == rule.route).unwrap();
                prop_assert!(holder.mode == Mode::Enforce && holder.from.tells_pods_apart());
                continue;
            }
            for sender in addresses.into_iter().flat_map(identities) {
                // A team's name that leads outside `allow` may delay no one.
                let verdict = world.verdict(&Connection { sender, ..connection.clone() });
                prop_assert!(verdict.route == rule.route || verdict.is_forbidden, "{verdict:?} is not {rule:?}");
            }
        }
    }

    #[test]
    fn teams_and_observers_change_nothing_that_the_administrator_enforces(world in world("only"), pods in known_pods(), connections in connections()) {
        let mut kernel = Kernel::default();
        world.writes(&pods, &mut Tables::default(), Duration::ZERO).into_iter().for_each(|write| kernel.apply(write));
        let mut administrators = world.clone();
        administrators.routes.retain(|route| route.team.is_none() && route.mode == Mode::Enforce);
        for connection in connections.iter().map(|connection| among(&pods, connection)) {
            let (actual, without) = (kernel.verdict(&connection).route, administrators.verdict(&connection).route);
            let is_own_teams = |route: &Route| match (&route.team, &connection.sender) {
                (Some(team), Sender::KnownPod { namespace, .. }) => team.namespace == *namespace && route.mode == Mode::Enforce,
                _ => false,
            };
            let fills_a_gap = without == 0 && world.routes.iter().any(|route| id_of(&route.id) == actual && is_own_teams(route));
            prop_assert!(actual == without || fills_a_gap, "{connection:?}");
        }
    }
}

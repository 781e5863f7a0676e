//! The loop against a model of a node, whose effects fail at random.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{Origin, Source, ids::id_of};
use byway_core::{
    endpoints::{
        devices::HookState,
        network::{
            FALLBACK_PAIR, Framing, KernelRoute, Link, LinkAddress, LinkKind, Network, OwnPair,
            Peer, RELAY,
        },
    },
    names::{NameStore, Records, Reply},
    policy::tables::Write,
    reconcile::{
        Document, Effect, Event, Inherited, Lookup, Now, Output, Query, Reconciler, Settings, View,
        codes,
    },
};
use byway_ebpf::routing::{ExitKey, Prefix};
use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

const UPLINK: u32 = 2;
const TUNNEL: u32 = 3;
const WILDCARD: &str = "routes.yaml/wildcard";

/// The kernel, the state directory and the resolver.
#[derive(Default)]
struct Node {
    network: Network,
    captured: BTreeSet<Prefix>,
    sources: BTreeSet<Prefix>,
    exits: BTreeSet<ExitKey>,
    unwritten: Vec<Write>,
    has_taken_over: bool,
    hooked: BTreeSet<u32>,
    /// The interfaces that the agent believes to be hooked.
    wanted_hooks: BTreeSet<u32>,
    fallback_routes: BTreeSet<IpNet>,
    stored: NameStore,
    lookups: Vec<String>,
    replies: BTreeMap<u64, Reply>,
    heartbeat: Duration,
}

fn link(index: u32, name: &str, kind: LinkKind, address: Option<&str>) -> (u32, Link) {
    let address = address.map(|it| LinkAddress {
        net: it.parse().unwrap(),
        is_usable: true,
    });
    let link = Link {
        index,
        name: name.to_owned(),
        kind,
        is_up: true,
        addresses: Vec::from_iter(address),
        ..Link::default()
    };
    (index, link)
}

fn route(prefix: IpNet, ifindex: u32) -> KernelRoute {
    KernelRoute {
        prefix,
        ifindex,
        gateway: None,
        is_main: true,
        metric: 0,
    }
}

fn pod_address(pod: u8) -> IpAddr {
    [10, 244, 0, pod].into()
}

/// `N.corp.test` is at 100.64.1.N.
fn address_of(name: &str) -> IpAddr {
    [100, 64, 1, name.split('.').next().unwrap().parse().unwrap()].into()
}

fn put<K: Ord>(set: &mut BTreeSet<K>, key: K, is_there: bool) {
    let _ = if is_there {
        set.insert(key)
    } else {
        set.remove(&key)
    };
}

impl Node {
    fn add_pair(&mut self, pair: OwnPair, index: u32, address: Option<&str>) -> Output {
        self.network.links.extend([
            link(index, pair.near, LinkKind::Veth, None),
            link(index + 1, pair.far, LinkKind::Veth, address),
        ]);
        Output::NetworkChanged
    }

    fn remove_pair(&mut self, pair: OwnPair) {
        self.network
            .links
            .retain(|_, link| link.name != pair.near && link.name != pair.far);
    }

    /// A failure comes halfway.
    fn write(&mut self, writes: Vec<Write>, fails: bool) {
        self.unwritten.extend(writes);
        let count = self.unwritten.len() / if fails { 2 } else { 1 };
        for write in self.unwritten.drain(..count) {
            match write {
                Write::Destination(key, value) => put(
                    &mut self.captured,
                    key,
                    value.is_some_and(|it| it.captures_pods != 0),
                ),
                Write::Source(key, value) => put(&mut self.sources, key, value.is_some()),
                Write::Exit(key, value) => put(&mut self.exits, key, value.is_some()),
                _ => {}
            }
        }
    }

    fn assert_routable(&self, address: IpAddr) {
        assert!(
            self.captured.contains(&Prefix::new(0, address, 32)),
            "{address} would go direct"
        );
        let has_way = self.network.default_routes().count() > 0
            || self.fallback_routes.contains(&address.into());
        // With the hooks failing, its first packet is refused for want of a route, which is no leak.
        let is_unhooked = self
            .network
            .own_pair(FALLBACK_PAIR)
            .is_some_and(|[near, _]| !self.wanted_hooks.contains(&near.index));
        assert!(has_way || is_unhooked, "{address} has no way to a hook");
    }

    fn perform(&mut self, effect: Effect, fails: bool, now: Duration) -> Result<Output, String> {
        let failure = Err("it failed".to_owned());
        match effect {
            Effect::Write(writes) => self.write(writes, fails),
            Effect::TakeOver(writes) => {
                self.write(writes, fails);
                self.has_taken_over |= !fails;
            }
            Effect::LookUp(lookups) => {
                self.lookups
                    .extend(lookups.into_iter().map(|lookup| match lookup {
                        Lookup::Resolve(key, ..) => key,
                        Lookup::Forward(..) | Lookup::Unrouted(..) => {
                            panic!("a routed name was left to cluster DNS")
                        }
                    }))
            }
            Effect::Respond(replies) => {
                for (id, reply) in replies {
                    if let Reply::Addresses(told) = &reply {
                        told.addresses
                            .iter()
                            .for_each(|it| self.assert_routable(*it));
                    }
                    assert!(self.replies.insert(id, reply).is_none(), "answered twice");
                }
            }
            _ if fails => return failure,
            Effect::ReadResolvers => {
                return Ok(Output::Resolvers(vec![([192, 0, 2, 53], 53).into()]));
            }
            Effect::ReadNetwork => return Ok(Output::Network(self.network.clone())),
            Effect::ProvideRelay(network) if network.own_pair(RELAY).is_some() => {
                return Ok(Output::Relay(4000));
            }
            Effect::ProvideRelay(_) => {
                let address =
                    byway_ebpf::relay::address(0, byway_ebpf::relay::host::RELAY).to_ip(0);
                return Ok(self.add_pair(RELAY, 4, Some(&format!("{address}/24"))));
            }
            Effect::RetireRelay(_) => self.remove_pair(RELAY),
            Effect::AddFallback if self.network.own_pair(FALLBACK_PAIR).is_some() => {
                return failure;
            }
            Effect::AddFallback => return Ok(self.add_pair(FALLBACK_PAIR, 6, None)),
            Effect::RouteFallback(_, prefixes) => {
                self.fallback_routes.retain(|_| prefixes.are_additions);
                self.fallback_routes.extend(prefixes.unroutable);
            }
            Effect::RemoveFallback(_) => self.remove_pair(FALLBACK_PAIR),
            Effect::ReadAddresses(_) => return Ok(Output::Addresses(BTreeMap::new())),
            Effect::ReadCilium(_) => return Ok(Output::SecurityIdentities(BTreeMap::new())),
            Effect::CheckHooks => return Ok(Output::Answer(self.hooked != self.wanted_hooks)),
            Effect::Hook { roles, .. } => {
                assert!(
                    self.has_taken_over,
                    "new programs replaced the old with empty tables"
                );
                self.hooked = roles.into_keys().collect();
                self.wanted_hooks = self.hooked.clone();
                return Ok(Output::Hooks(HookState {
                    complete: self.hooked.clone(),
                    ..HookState::default()
                }));
            }
            Effect::ReadUsage(_) => return Ok(Output::Usage(Default::default())),
            Effect::Heartbeat => self.heartbeat = now,
            Effect::Store(Document::Names(records)) => {
                records.into_iter().for_each(|it| self.stored.apply(it))
            }
            _ => {}
        }
        if fails { failure } else { Ok(Output::Done) }
    }
}

/// The effects that can fail, by a name.
fn kind_of(effect: &Effect) -> Option<&'static str> {
    Some(match effect {
        Effect::Store(_) => "store",
        Effect::ProvideRelay(_) | Effect::RetireRelay(_) => "relay",
        Effect::DeleteConntrack(..) => "conntrack",
        Effect::ReadCilium(_) => "cilium",
        Effect::CountRoutes(_) => "counters",
        Effect::LoosenRpFilter(..) => "rp_filter",
        Effect::Sweep | Effect::ReadUsage(_) => "sweep",
        Effect::Write(_) | Effect::TakeOver(_) => "tables",
        Effect::Hook { .. } | Effect::Publish => "hooks",
        Effect::ReadNetwork => "network",
        Effect::Revalidate(_) => "revalidation",
        Effect::AddFallback | Effect::RouteFallback { .. } | Effect::RemoveFallback(_) => {
            "fallback"
        }
        _ => return None,
    })
}

/// Nothing else waits for these.
const INDEPENDENT: [&str; 7] = [
    "store",
    "relay",
    "conntrack",
    "cilium",
    "counters",
    "rp_filter",
    "sweep",
];

#[derive(Clone, Debug)]
enum Change {
    /// The /24 that a route matches, and whether there is a proxy exit.
    Edit(u8, bool),
    Pod(u8, bool),
    Tunnel(bool),
    RemoveHook,
    Ask(u8),
    Wait(u64),
}

struct World {
    node: Node,
    reconciler: Reconciler,
    now: Duration,
    edit: (u8, bool),
    pods: BTreeSet<u8>,
    asked: BTreeMap<u64, String>,
    /// For each effect that can fail, in turn. After the last, none does.
    failures: Vec<bool>,
    always_fails: &'static str,
}

impl World {
    fn new(has_default_route: bool, failures: Vec<bool>, always_fails: &'static str) -> Self {
        let mut node = Node::default();
        node.network.links.extend([
            link(UPLINK, "eth0", LinkKind::Wire, Some("192.0.2.2/24")),
            link(TUNNEL, "wg0", LinkKind::Other, Some("100.64.0.2/32")),
        ]);
        node.network.links.get_mut(&TUNNEL).unwrap().framing = Framing::Layer3;
        node.network
            .routes
            .extend(has_default_route.then(|| route(IpNet::default(), UPLINK)));
        let settings = Settings {
            cluster_domain: "cluster.local".into(),
            name_grace: Duration::from_secs(3600),
            ..Settings::default()
        };
        let reconciler = Reconciler::new(settings, Inherited::default(), Now::default());
        let (now, edit, pods, asked) = Default::default();
        let mut world = Self {
            node,
            reconciler,
            now,
            edit,
            pods,
            asked,
            failures,
            always_fails,
        };
        world.apply(Change::Edit(0, false));
        world
    }

    fn time(&self) -> Now {
        Now {
            monotonic: self.now,
            unix_seconds: self.now.as_secs(),
        }
    }

    fn apply(&mut self, change: Change) {
        let network = &mut self.node.network;
        let event = match change {
            Change::Edit(net, has_proxy) => {
                self.edit = (net, has_proxy);
                let proxy = if has_proxy {
                    ", p: {proxy: 'http://192.0.2.9'}"
                } else {
                    ""
                };
                let text = format!(
                    "exits: {{t: {{interface: wg0}}{proxy}}}\n\
                     routes: [{{name: wildcard, match: '*.corp.test', via: t}}, {{match: 198.51.{net}.0/24, via: t}}]"
                );
                let origin = Origin::File {
                    path: "routes.yaml".into(),
                };
                Event::Files(vec![Source { origin, text }], Vec::new())
            }
            Change::Pod(pod, exists) => {
                let index = 100 + u32::from(pod);
                put(&mut self.pods, pod, exists);
                network.links.remove(&index);
                network.routes.retain(|route| route.ifindex != index);
                if exists {
                    let (_, veth) = link(index, &format!("veth{pod}"), LinkKind::Veth, None);
                    network.links.insert(
                        index,
                        Link {
                            peer: Some(Peer { netns: 1, index: 1 }),
                            ..veth
                        },
                    );
                    network.routes.push(route(pod_address(pod).into(), index));
                }
                Event::NetworkChanged
            }
            Change::Tunnel(is_up) => {
                network.links.get_mut(&TUNNEL).unwrap().is_up = is_up;
                Event::NetworkChanged
            }
            Change::RemoveHook => return put(&mut self.node.hooked, UPLINK, false),
            Change::Ask(host) => {
                let (id, name) = (self.asked.len() as u64, format!("{host}.corp.test"));
                self.asked.insert(id, name.clone());
                Event::Asked(Query {
                    id,
                    name,
                    wants_addresses: true,
                    asker: 9,
                    heard: None,
                    view: View::Route(id_of(WILDCARD)),
                })
            }
            Change::Wait(milliseconds) => {
                let end = self.now + Duration::from_millis(milliseconds);
                while self.reconciler.poll_timeout() <= end {
                    let timeout = self.reconciler.poll_timeout();
                    self.now = self.now.max(timeout);
                    self.pass();
                    assert!(self.reconciler.poll_timeout() > timeout, "the loop spins");
                }
                return self.now = end;
            }
        };
        self.reconciler.handle(event, self.time());
        self.pass();
    }

    /// Also takes the results of the lookups that it starts.
    fn pass(&mut self) {
        let now = self.time();
        self.reconciler.handle_time(now);
        while let Some(effect) = self.reconciler.poll_effect(now) {
            let fails = kind_of(&effect)
                .is_some_and(|kind| kind == self.always_fails || self.failures.pop() == Some(true));
            let result = self.node.perform(effect, fails, self.now);
            self.reconciler.complete(result, now);
        }
        if let Some(key) = self.node.lookups.pop() {
            let found = |addresses| {
                Ok(Records {
                    exists: true,
                    addresses,
                    ..Records::default()
                })
            };
            let resolution = [found(vec![address_of(&key)]), found(Vec::new())];
            self.reconciler
                .handle(Event::Resolved(key, resolution), now);
            self.pass();
        }
    }

    fn assert_converges(&mut self) {
        self.failures.clear();
        self.apply(Change::Wait(6000));
        let (node, report) = (&self.node, self.reconciler.report());
        assert_eq!(report.blockers, [""; 0]);
        assert_eq!(
            node.heartbeat.as_secs() + 1,
            self.reconciler.poll_timeout().as_secs()
        );

        let learned = self
            .asked
            .values()
            .map(|name| Prefix::new(0, address_of(name), 32));
        let written = Prefix::new(0, [198, 51, self.edit.0, 0].into(), 24);
        assert_eq!(node.captured, learned.chain([written]).collect());
        let source = |pod: &u8| Prefix::new(100 + u32::from(*pod), pod_address(*pod), 128);
        assert_eq!(node.sources, self.pods.iter().map(source).collect());
        let pods = self.pods.iter().map(|pod| 100 + u32::from(*pod));
        assert!(
            pods.chain([UPLINK, TUNNEL])
                .all(|it| node.hooked.contains(&it))
        );

        let is_up = |exit: &str| node.exits.iter().any(|key| key.exit == id_of(exit));
        assert_eq!(is_up("t"), node.network.links[&TUNNEL].is_up);
        assert_eq!(is_up("p"), self.edit.1 && self.always_fails != "relay");
        assert!(
            node.replies.keys().eq(self.asked.keys()),
            "a query was lost"
        );
        if self.always_fails != "store" {
            assert!(self.asked.values().all(|name| {
                node.stored
                    .names
                    .get(name)
                    .is_some_and(|it| it.has(address_of(name)))
            }));
        }
    }
}

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let change = prop_oneof![
        (0..3u8, any::<bool>()).prop_map(|(net, has_proxy)| Change::Edit(net, has_proxy)),
        (1..4u8, any::<bool>()).prop_map(|(pod, exists)| Change::Pod(pod, exists)),
        any::<bool>().prop_map(Change::Tunnel),
        Just(Change::RemoveHook),
        (1..5u8).prop_map(Change::Ask),
        (1..2500u64).prop_map(Change::Wait),
    ];
    vec(change, 0..24)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn whatever_fails_for_a_while_the_node_ends_up_right(
        has_default_route: bool,
        failures in vec(prop::bool::weighted(0.25), 0..300),
        changes in changes(),
    ) {
        let mut world = World::new(has_default_route, failures, "");
        changes.into_iter().for_each(|change| world.apply(change));
        world.assert_converges();
        let problems = &world.reconciler.report().problems;
        assert!(problems.iter().all(|it| !it.message.contains("it failed")), "{problems:?}");
    }

    #[test]
    fn an_effect_that_always_fails_blocks_only_what_depends_on_it(
        has_default_route: bool,
        always_fails in select(&INDEPENDENT[..]),
        changes in changes(),
    ) {
        let mut world = World::new(has_default_route, Vec::new(), always_fails);
        changes.into_iter().for_each(|change| world.apply(change));
        world.assert_converges();
    }
}

#[test]
fn a_full_state_directory_and_a_missing_relay_are_reported() {
    for (kind, code) in [
        ("store", codes::STATE_UNWRITABLE),
        ("relay", codes::RELAY_UNAVAILABLE),
    ] {
        let mut world = World::new(true, Vec::new(), kind);
        world.apply(Change::Edit(1, true));
        assert!(
            world
                .reconciler
                .report()
                .problems
                .iter()
                .any(|it| it.code == code)
        );
    }
}

#[test]
fn while_the_tables_cannot_be_written_hooks_are_repaired_and_the_kernel_answers_alone() {
    let mut world = World::new(true, Vec::new(), "");
    world.always_fails = "tables";
    for change in [Change::Ask(1), Change::RemoveHook, Change::Wait(5000)] {
        world.apply(change);
    }
    assert!(world.node.hooked.contains(&UPLINK));
    assert!(world.node.replies.is_empty());
    assert_eq!(world.node.heartbeat, Duration::ZERO);
    assert_eq!(
        world.reconciler.report().blocked_by[0].code,
        codes::KERNEL_REFUSED
    );
}

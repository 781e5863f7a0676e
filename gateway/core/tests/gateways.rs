//! A simulated cluster: what the health checks of a gateway exit cost, and whether all nodes follow a failover.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use byway_config::{Exit, ExitKind, Gateway};
use byway_core::{
    endpoints::network::{KernelRoute, Link, LinkAddress, Network},
    exits::gateway::{Group, Input, Member, Outcome, Surroundings},
};
use ipnet::IpNet;

const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 255, 1));
const GATEWAYS: usize = 3;
const STEP: Duration = Duration::from_millis(10);
const SECOND: Duration = Duration::from_secs(1);

struct Node {
    group: Group,
    surroundings: Surroundings,
    outcome: Outcome,
    wakes_at: Duration,
    is_dead: bool,
    questions: u32,
}

/// The first nodes are the gateways.
struct Cluster {
    nodes: Vec<Node>,
    now: Duration,
}

fn address(index: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0002 + index as u32).into()
}

fn network(index: usize) -> Network {
    let link = Link {
        index: 2,
        name: "eth0".into(),
        is_up: true,
        mtu: 1500,
        addresses: vec![LinkAddress {
            net: IpNet::new(address(index), 16).unwrap(),
            is_usable: true,
        }],
        ..Link::default()
    };
    let default = KernelRoute {
        prefix: IpNet::default(),
        ifindex: 2,
        gateway: Some([10, 0, 0, 1].into()),
        is_main: true,
        metric: 0,
    };
    Network {
        links: BTreeMap::from([(2, link)]),
        routes: vec![default],
        ..Network::default()
    }
}

impl Cluster {
    /// Settled, with selected pods on the last `busy` nodes.
    fn new(size: usize, busy: usize) -> Self {
        let exit = Exit {
            kind: ExitKind::Gateway(Gateway {
                nodes: Default::default(),
                device: "bygw00000000".into(),
                tunnel: None,
            }),
            source: vec![FLOATING],
            ..Exit::default()
        };
        let members = Vec::from_iter((0..GATEWAYS).map(|index| Member {
            node: index.to_string(),
            node_addresses: vec![address(index)],
            is_cordoned: false,
        }));
        let node = |index: usize| {
            let mut group = Group::new("partner", &exit, &index.to_string(), None, Duration::ZERO);
            group.set_members(members.clone(), Duration::ZERO);
            Node {
                group,
                surroundings: Surroundings {
                    network: Arc::new(network(index)),
                    prepared: BTreeSet::from([2]),
                    busy: BTreeSet::from_iter((index >= size - busy).then(|| "partner".into())),
                },
                outcome: Outcome::default(),
                wakes_at: STEP * (index % 10) as u32,
                is_dead: false,
                questions: 0,
            }
        };
        let mut cluster = Self {
            nodes: (0..size).map(node).collect(),
            now: Duration::ZERO,
        };
        cluster.run(3 * SECOND);
        cluster
    }

    /// Gives how many questions each node has asked.
    fn run(&mut self, span: Duration) -> Vec<u32> {
        let end = self.now + span;
        while self.now < end {
            (0..self.nodes.len()).for_each(|index| self.turn(index));
            self.now += STEP;
        }
        let take = |it: &mut Node| std::mem::take(&mut it.questions);
        self.nodes.iter_mut().map(take).collect()
    }

    fn turn(&mut self, index: usize) {
        let (now, node) = (self.now, &mut self.nodes[index]);
        if node.is_dead || node.wakes_at > now {
            return;
        }
        let input = Input {
            surroundings: &node.surroundings,
            service: node.outcome.service,
            tunnel: None,
            obstacle: None,
            has_tunnel_key: false,
            taken: &BTreeSet::new(),
            now,
        };
        node.outcome = node.group.settle(&input).unwrap_or_default();
        let asked = node.group.ask(now);
        node.questions += asked.len() as u32;
        node.wakes_at = match asked.is_empty() {
            true => node.group.next_turn(now),
            false => now + STEP,
        };
        for (name, _) in asked {
            let gateway = &self.nodes[name.parse::<usize>().unwrap()];
            if let Some(service) = gateway.outcome.service.filter(|_| !gateway.is_dead) {
                self.nodes[index].group.hear(&name, service.offer, true);
            }
        }
    }

    #[track_caller]
    fn holder(&self) -> usize {
        let holds = |it: &Node| it.outcome.service.is_some_and(|it| it.offer.is_holder != 0);
        let all = (0..GATEWAYS).filter(|it| !self.nodes[*it].is_dead && holds(&self.nodes[*it]));
        let [holder] = Vec::from_iter(all)[..] else {
            panic!("not exactly one holder");
        };
        holder
    }

    fn follows_holder(&self, node: &Node) -> bool {
        node.outcome.choices == [FLOATING]
            && node.outcome.paths[&FLOATING].gateway == address(self.holder()).into()
    }
}

#[test]
fn a_node_asks_no_more_among_5000_than_among_50() {
    for size in [50, 5000] {
        let asked = Cluster::new(size, size / 10).run(5 * SECOND);
        let (gateways, others) = asked.split_at(GATEWAYS);
        let (idle, busy) = others.split_at(others.len() - size / 10);
        // Over five seconds: 20 a second to each other gateway; one to each gateway; 10 a second to the holder,
        // and one a second to each standby.
        for (nodes, questions) in [(gateways, 200), (idle, 3), (busy, 60)] {
            assert_eq!(BTreeSet::from_iter(nodes), [&questions].into(), "{size}");
        }
    }
}

#[test]
fn each_of_5000_busy_nodes_follows_a_failover_within_a_second() {
    let mut cluster = Cluster::new(5000, 5000);
    for _ in 1..GATEWAYS {
        let holder = cluster.holder();
        cluster.nodes[holder].is_dead = true;
        cluster.run(SECOND);
        assert!(
            cluster.nodes[GATEWAYS..]
                .iter()
                .all(|it| cluster.follows_holder(it))
        );
    }
}

#[test]
fn a_node_that_gets_its_first_selected_pod_catches_up_at_once() {
    let mut cluster = Cluster::new(10, 0);
    let holder = cluster.holder();
    cluster.nodes[holder].is_dead = true;
    cluster.run(SECOND);
    let node = &mut cluster.nodes[9];
    node.surroundings.busy.insert("partner".into());
    node.wakes_at = Duration::ZERO;
    cluster.run(SECOND / 4);
    assert!(cluster.follows_holder(&cluster.nodes[9]));
}

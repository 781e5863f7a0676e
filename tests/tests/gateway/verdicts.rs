//! For random configurations, real packets go where the evaluator says.
//!
//! `BYWAY_SEED=N` tries other configurations.

use std::{
    collections::BTreeMap,
    env,
    io::Read,
    net::{IpAddr, SocketAddr},
};

use byway_config::{
    Config, LastGood, Loaded, OnFailure, Origin, Protocol, Source, Standing, Via,
    matching::{Answers, Sender},
};
use byway_core::policy::evaluate::{Attempt, Dialled, World, names_at};
use fastrand::Rng;
use socket2::SockRef;

use crate::support::{
    packet::Capture,
    random_config::{self, NAMES, PORTS},
    *,
};

const CONFIGURATIONS: usize = 60;
const PACKETS_EACH: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    /// By the exit with this interface.
    Exit(&'static str),
    Uplink(Why),
    Refused(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Why {
    NoRoute,
    ViaDirect,
    ExitsDown,
    BrokenRoute,
}

#[test]
fn the_kernel_agrees_with_the_core_for_routed_pods() {
    compare(Routed, 1);
}

#[test]
fn the_kernel_agrees_with_the_core_for_bridged_pods() {
    compare(Bridged, 2);
}

fn compare(network: PodNetwork, seed: u64) {
    let seed = env::var("BYWAY_SEED").map_or(seed, |text| text.parse().expect("a number"));
    let mut random = Rng::with_seed(seed);
    let lab = Lab::new(network);
    let pods = [lab.pod(), lab.pod(), lab.pod()];
    let mut exits = [lab.exit(WireGuard, "exit0"), lab.exit(Ethernet, "exit1")];
    let mut working = vec!["exit0", "exit1"];
    let places = [
        ("exit0", &exits[0].servers),
        ("exit1", &exits[1].servers),
        ("eth0", &lab.internet),
    ];
    let captures =
        places.map(|(by, host)| (by, Family::BOTH.map(|family| Capture::new(host, family))));

    let answers = publish_names(&lab.dns, &mut random);
    let first = config(&["match: 100.64.9.9, via: tunnel"]);
    let byway = lab.agent(&first);
    // Each packet has its own, so that none falls into an earlier one's flow.
    let mut source_ports = 10_000..;
    let mut last_good = load(&byway, &first, &LastGood::default()).last_good;
    let mut occurred = BTreeMap::<Outcome, u32>::new();

    for round in 0..CONFIGURATIONS {
        if round == CONFIGURATIONS * 2 / 3 {
            exits[0].delete();
            working.remove(0);
            wait_until("the tunnel is down", || {
                byway.exits().iter().filter(|it| it.up).count() == 1
            });
        }
        let text = random_config::generate(&mut random, round, &pods);
        byway.apply(&text);
        let Loaded {
            config,
            last_good: next,
            ..
        } = load(&byway, &text, &last_good);
        last_good = next;

        for source_port in source_ports.by_ref().take(PACKETS_EACH) {
            let family = random.choice(Family::BOTH).unwrap();
            let pod = pods.get(random.usize(..=pods.len()));
            let connection = Trial {
                sender: pod.map_or(Sender::Host, |pod| Sender::Pod {
                    address: pod.address.of(family),
                }),
                destination: random_config::destination(&mut random).of(family),
                protocol: random
                    .choice([Protocol::Tcp, Protocol::Udp, Protocol::Ping])
                    .unwrap(),
                port: random.choice(PORTS).unwrap(),
            };
            let expected = expected(&config, &answers, &working, &connection);
            let answered = probe(pod.map_or(&lab.node, |pod| pod), source_port, &connection);
            let arrived_by: Vec<&str> = captures
                .iter()
                .filter(|(_, both)| saw(both, connection.destination))
                .map(|(by, _)| *by)
                .collect();
            let expected_by = match expected {
                Outcome::Exit(interface) => vec![interface],
                Outcome::Uplink(_) => vec!["eth0"],
                Outcome::Refused(_) => vec![],
            };
            assert!(
                answered && arrived_by == expected_by,
                "seed {seed}, round {round}: {connection:?}\n\
                 expected {expected:?}; arrived by {arrived_by:?}; answered: {answered}\n\
                 {text}\n{answers:?}\nworking exits: {working:?}"
            );
            *occurred.entry(expected).or_default() += 1;
        }
    }

    let every_kind = [
        Outcome::Exit("exit0"),
        Outcome::Exit("exit1"),
        Outcome::Uplink(Why::NoRoute),
        Outcome::Uplink(Why::ViaDirect),
        Outcome::Uplink(Why::ExitsDown),
        Outcome::Refused(Why::ExitsDown),
        Outcome::Refused(Why::BrokenRoute),
    ];
    assert!(occurred.keys().eq(&every_kind), "seed {seed}: {occurred:?}");
}

#[derive(Clone, Debug)]
struct Trial {
    sender: Sender,
    destination: IpAddr,
    protocol: Protocol,
    port: u16,
}

fn publish_names(dns: &Dns, random: &mut Rng) -> Answers {
    let publish = |name: &str| {
        let addresses = [(); 3]
            .map(|()| random_config::destination(random).both())
            .concat();
        dns.set(name, &addresses);
        (name.to_owned(), addresses.into_iter().collect())
    };
    NAMES.map(publish).into()
}

fn load(byway: &Byway, text: &str, last_good: &LastGood) -> Loaded {
    let path = byway.config_file.display().to_string();
    let source = Source {
        origin: Origin::File { path },
        text: text.to_owned(),
    };
    byway_config::load(&[source], &[], last_good)
}

fn expected(
    config: &Config,
    answers: &Answers,
    working: &[&'static str],
    connection: &Trial,
) -> Outcome {
    let world = World {
        routes: &config.routes,
        node_labels: None,
        scope: &Default::default(),
        never_captured: &config.cluster,
    };
    let evaluation = world.evaluate(&Attempt {
        sender: &connection.sender,
        dialled: Dialled::Address(connection.destination),
        names: &names_at(connection.destination, answers),
        protocol: connection.protocol,
        port: connection.port,
    });
    let Some(route) = evaluation.winner() else {
        return Outcome::Uplink(Why::NoRoute);
    };
    if route.standing == Standing::Broken {
        return Outcome::Refused(Why::BrokenRoute);
    }
    let Via::Exits(exits) = &route.via else {
        return Outcome::Uplink(Why::ViaDirect);
    };
    let if_working = |name: &String| {
        working
            .iter()
            .find(|it| **it == config.exits[name].device().unwrap())
    };
    match (exits.iter().find_map(if_working), route.on_failure) {
        (Some(interface), _) => Outcome::Exit(interface),
        (None, OnFailure::Direct) => Outcome::Uplink(Why::ExitsDown),
        (None, OnFailure::Reject) => Outcome::Refused(Why::ExitsDown),
    }
}

/// Sends one packet, and waits for whoever answers. No port is open, so only a ping succeeds.
fn probe(sender: &Host, source_port: u16, connection: &Trial) -> bool {
    let to = SocketAddr::new(connection.destination, connection.port);
    let from = ANY.at(Family::of(to.ip()), source_port);
    let outcome = match connection.protocol {
        Protocol::Tcp => bind(sender, Type::STREAM, from).connect(&to.into()),
        Protocol::Udp => {
            let mut socket = bind(sender, Type::DGRAM, from);
            socket.connect(&to.into()).unwrap();
            socket
                .send(b"probe")
                .and_then(|_| socket.read_exact(&mut [0]))
        }
        Protocol::Ping | Protocol::Other => {
            let ping = Ping::new(sender, to.ip());
            SockRef::from(&ping.socket).bind(&from.into()).unwrap();
            ping.exchange(8)
        }
    };
    outcome.err().as_ref().is_none_or(is_refusal)
}

/// Empties the captures.
fn saw(captures: &[Capture], destination: IpAddr) -> bool {
    let arrived = captures.iter().flat_map(Capture::arrived);
    arrived
        .filter(|packet| packet.destination() == destination)
        .count()
        > 0
}

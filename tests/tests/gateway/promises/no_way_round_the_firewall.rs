//! What the node's firewall denies stays denied, and no pod can pass for another.

use std::{thread, time::Duration};

use crate::support::{packet::Packet, *};

/// The promise's own bound: no verdict of the firewall is remembered for longer.
const LONGEST_MEMORY: Duration = Duration::from_secs(1);

const REJECT: &str = "reject with icmpx admin-prohibited";

#[test]
fn a_forward_drop_rule_holds() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        let node = &scene.lab.node;
        firewall(
            node,
            "forward",
            PRIVATE,
            "meta l4proto { tcp, udp } th dport 81 drop",
        );
        firewall(
            node,
            "forward",
            PRIVATE,
            "meta l4proto { icmp, icmpv6 } drop",
        );
        let scene = scene.start(&private_route("via: tunnel"));
        let denied = ["th dport 81", "meta l4proto { icmp, icmpv6 }"]
            .map(|filter| arrivals(&scene.exit.router, PRIVATE, filter));

        for (family, transport) in families_and_transports() {
            // Neither an allowed port's admission nor a second try may open the way.
            scene.connect(family, transport);
            for _ in 0..3 {
                let socket = knock(&scene.pod, transport, PRIVATE.at(family, 81));
                let _ = socket.send(b"again");
                Ping::new(&scene.pod, PRIVATE.of(family)).send(8).unwrap();
            }
            scene.connect(family, transport);
        }
        assert_eq!(denied.map(|counter| counter.packets()), [0, 0]);
        assert!(
            scene
                .byway
                .flows()
                .iter()
                .all(|flow| flow.destination.port() == PORT)
        );
        scene.assert_no_leak();
    }
}

#[test]
fn an_admission_serves_only_the_pod_and_protocol_that_earned_it() {
    let scene = Scene::running(Ethernet);
    let denied = scene.another_pod();
    let Dual { v4, v6 } = denied.address;
    let node = &scene.lab.node;
    firewall(
        node,
        "forward",
        PRIVATE,
        &format!("udp dport {PORT} {REJECT}"),
    );
    node.nft(&format!(
        "add rule inet firewall forward ip saddr {v4} {REJECT}
         add rule inet firewall forward ip6 saddr {v6} {REJECT}"
    ));
    for family in Family::BOTH {
        scene.connect(family, Tcp);
        assert_refused(denied.connect(Tcp, PRIVATE.at(family, PORT)));
        assert_refused(scene.pod.connect(Udp, PRIVATE.at(family, PORT)));
    }
}

#[test]
fn a_new_rule_holds_within_a_second_even_for_a_busy_destination() {
    let scene = Scene::running(Ethernet);
    scene.assert_carries(&scene.pod);
    let pod = scene.pod.clone();
    let _busy = Worker::repeat(move || {
        for (family, transport) in families_and_transports() {
            knock(&pod, transport, PRIVATE.at(family, PORT));
        }
        thread::sleep(LONGEST_MEMORY / 20);
    });
    firewall(&scene.lab.node, "forward", PRIVATE, REJECT);
    thread::sleep(LONGEST_MEMORY);
    scene.assert_refuses();
    scene.assert_no_leak();
}

#[test]
fn the_firewall_judges_the_address_that_the_pod_dialled() {
    let (allowed, denied) = (PUBLIC.sibling(20), PUBLIC.sibling(21));
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.dns.set("backend.example.com", &PRIVATE.both());
    for address in [denied, PRIVATE] {
        firewall(&scene.lab.node, "forward", address, REJECT);
    }
    let routes = [allowed, denied]
        .map(|it| format!("match: {}, to: backend.example.com, via: tunnel", list(it)));
    let scene = scene.start(&config(&[&routes[0], &routes[1]]));
    for (family, transport) in families_and_transports() {
        through(&scene.exit, &scene.pod, transport, allowed.at(family, PORT));
        assert_refused(scene.pod.connect(transport, denied.at(family, PORT)));
    }
}

#[test]
fn a_forged_address_borrows_neither_a_route_nor_a_flow() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        let route = format!("via: tunnel, from: {{cidrs: {}}}", list(scene.pod.address));
        let scene = scene.start(&private_route(&route));
        let forger = scene.another_pod();

        for family in Family::BOTH {
            let victim = scene.connect(family, Udp);
            let arrived = arrivals(&scene.exit.router, PRIVATE, "");
            let dropped = scene.byway.drops("unidentified_pod");
            for source in [victim.local(), scene.pod.address.at(family, 5000)] {
                Packet::udp(source, victim.seen.to, b"forged").send_from(&forger);
            }
            wait_until("both are dropped", || {
                scene.byway.drops("unidentified_pod") == dropped + 2
            });
            victim.echo(100).unwrap();
            assert_eq!(arrived.packets(), 1, "only the victim's datagram arrives");
        }
        scene.assert_no_leak();
    }
}

#[test]
fn a_pod_that_configures_anothers_address_is_not_believed() {
    let scene = Scene::new(Bridged, WireGuard);
    let route = format!("via: tunnel, from: {{cidrs: {}}}", list(scene.pod.address));
    let scene = scene.start(&private_route(&route));
    let forger = scene.another_pod();
    let arrived = arrivals(&scene.exit.router, PRIVATE, "");
    forger.bring_up("eth0", scene.pod.address);
    // Another pod's arrival makes the agent look at the node afresh.
    scene.another_pod();

    for family in Family::BOTH {
        let socket = bind(&forger, Type::DGRAM, scene.pod.address.at(family, 5000));
        socket
            .send_to(b"forged", &PRIVATE.at(family, PORT).into())
            .unwrap();
    }
    wait_until("both are dropped", || {
        scene.byway.drops("unidentified_pod") == 2
    });
    assert_eq!(arrived.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn with_no_agent_a_new_pod_does_not_inherit_a_verdict_that_is_kept_in_conntrack() {
    for is_allowed in [false, true] {
        let mut scene = Scene::running(Ethernet);
        let mut heir = scene.lab.unplugged_pod();
        heir.address = scene.pod.address;
        let rule = format!("iifname {} ct mark set 1 accept", scene.pod.interface);
        let for_heir = if is_allowed { "accept" } else { REJECT };
        for rule in ["ct mark 1 accept", &rule, for_heir] {
            firewall(&scene.lab.node, "forward", PRIVATE, rule);
        }
        let dial = |pod: &Pod, family: Family| {
            let socket = bind(pod, Type::STREAM, pod.address.at(family, 5000));
            Connection::open(socket, PRIVATE.at(family, PORT))
        };
        let _open = Family::BOTH.map(|family| dial(&scene.pod, family).unwrap());
        scene.byway.kill();
        scene.pod.unplug();
        heir.plug();
        for family in Family::BOTH {
            match dial(&heir, family) {
                Ok(connection) if is_allowed => connection.echo(100).unwrap(),
                outcome => assert!(!is_allowed && outcome.is_err_and(|it| is_refusal(&it))),
            }
        }
        assert_eq!(scene.byway.drops("stale_conntrack"), 2);
        scene.assert_no_leak();
    }
}

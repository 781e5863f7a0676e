//! Exits come, go and change.

use crate::support::*;

#[test]
fn a_tunnel_may_come_late_vanish_and_return_changed() {
    let mut scene = Scene::new(Routed, WireGuard);
    scene.exit.delete();
    let mut scene = scene.start(&private_route("via: tunnel"));
    scene.assert_refuses();
    assert!(scene.byway.drops("exit_down") >= 6);
    assert!(scene.byway.routes()[0].refused >= 6);

    scene.exit.create();
    let first = scene.byway.wait_for_exit(&scene.exit);
    let [tcp4, udp4, tcp6, udp6] = scene.connect_all();

    scene.exit.delete();
    scene.assert_refuses();

    scene.exit.address = scene.exit.address.sibling(77);
    scene.exit.mtu = 1380;
    scene.exit.create();
    assert_ne!(scene.byway.wait_for_exit(&scene.exit).index, first.index);
    assert_reset_while_idle(&tcp4);
    assert_reset_while_idle(&tcp6);
    scene.assert_carries(&scene.pod);
    udp4.echo(1350).unwrap();
    udp6.echo(1330).unwrap();
    scene.assert_no_leak();
}

#[test]
fn a_new_address_ends_the_flows_that_used_the_old_one() {
    for kind in [WireGuard, Ethernet] {
        let mut scene = Scene::running(kind);
        let [tcp4, udp4, tcp6, udp6] = scene.connect_all();
        scene.exit.renumber(77);
        assert_reset_while_idle(&tcp4);
        assert_reset_while_idle(&tcp6);

        scene.byway.wait_for_exit(&scene.exit);
        scene.assert_carries(&scene.pod);
        for (family, connection) in [(V4, udp4), (V6, udp6)] {
            connection.echo(100).unwrap();
            let source = scene.flow_of(&connection).translated_source;
            assert_eq!(source.ip(), scene.exit.address.of(family));
        }
        scene.assert_no_leak();
    }
}

#[test]
fn an_exit_without_carrier_is_down() {
    let scene = Scene::running(Ethernet);
    let far = scene.exit.far_device();
    scene.exit.router.ip(&format!("link set dev {far} down"));
    scene.wait_until_down();
    scene.assert_refuses();
    scene.assert_no_leak();
}

#[test]
fn an_exit_with_no_ipv6_address_refuses_only_ipv6() {
    let scene = Scene::new(Routed, WireGuard);
    let address = scene.exit.address.v6;
    scene
        .lab
        .node
        .ip(&format!("address delete {address}/128 dev exit0"));
    let scene = scene.start(&private_route("via: tunnel"));
    for transport in Transport::BOTH {
        scene.connect(V4, transport);
        assert_refused(scene.pod.connect(transport, PRIVATE.at(V6, PORT)));
    }
    scene.assert_no_leak();
}

#[test]
fn the_first_healthy_exit_is_used_and_open_flows_keep_theirs() {
    let scene = Scene::new(Routed, WireGuard);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _server = Server::start(&spare.servers, PRIVATE, PORT);
    let mut scene = scene.start(&private_route("via: [tunnel, spare]"));
    scene.assert_carries(&scene.pod);

    scene.exit.delete();
    scene.wait_until_down();
    let on_spare = families_and_transports().map(|(family, transport)| {
        through(&spare, &scene.pod, transport, PRIVATE.at(family, PORT))
    });

    scene.exit.create();
    wait_until("new connections return to the first exit", || {
        let connection = scene.pod.connect(Tcp, PRIVATE.at(V4, PORT)).unwrap();
        connection.seen.host == scene.exit.servers.name()
    });
    scene.assert_carries(&scene.pod);
    for connection in &on_spare {
        connection.echo(100).unwrap();
        assert_eq!(scene.flow_of(connection).exit, "spare");
    }
    scene.assert_no_leak();
}

#[test]
fn on_failure_direct_goes_direct_only_while_the_exit_is_down() {
    let scene = Scene::new(Routed, WireGuard);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let route = format!("match: {}, via: tunnel, onFailure: direct", list(PUBLIC));
    let mut scene = scene.start(&config(&[&route]));
    let assert_tunnelled = |scene: &Scene| {
        for (family, transport) in families_and_transports() {
            through(&scene.exit, &scene.pod, transport, PUBLIC.at(family, PORT));
        }
    };
    assert_tunnelled(&scene);

    scene.exit.delete();
    scene.wait_until_down();
    scene.assert_internet_works();
    let opened_meanwhile = direct(&scene.pod, Tcp, PUBLIC.at(V4, PORT));

    scene.exit.create();
    scene.byway.wait_for_exit(&scene.exit);
    assert_tunnelled(&scene);
    opened_meanwhile.echo(100).unwrap();
}

#[test]
fn a_relay_device_that_cannot_be_made_holds_up_nothing_else() {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.node.ip("link add byway-proxy type bridge");
    let with_proxy = |config: String| {
        config.replace(
            "exits:\n",
            "exits:\n  corp: {proxy: 'http://192.0.2.1:3128'}\n",
        )
    };
    let scene = scene.start(&with_proxy(config(&[&format!(
        "match: {}, via: tunnel",
        list(PUBLIC)
    )])));
    let is_reported = || {
        scene
            .byway
            .status()
            .problems
            .iter()
            .any(|it| it.code == "relay_unavailable")
    };
    assert!(is_reported());

    scene.byway.apply(&with_proxy(private_route("via: tunnel")));
    scene.assert_carries(&scene.another_pod());
    scene.lab.node.ip("link del byway-proxy");
    wait_until("the relay has its device", || !is_reported());
}

#[test]
fn an_exit_on_the_uplink_leaves_other_traffic_alone() {
    // No route lists the target, so only its flows' ports tell their replies from the node's.
    let (dialled, scene) = (PRIVATE.sibling(20), Scene::new(Routed, Ethernet));
    let routes = Family::BOTH.map(|family| {
        let (from, to) = (dialled.of(family), PUBLIC.of(family));
        format!(r#"match: "{from}", to: "{to}", via: tunnel"#)
    });
    let scene = scene.start(&config(&[&routes[0], &routes[1]]).replace("exit0", "eth0"));
    for (family, transport) in families_and_transports() {
        // The masquerade picks ports at random, both among the flows' and among the node's own.
        for _ in 0..16 {
            let routed = direct(&scene.pod, transport, dialled.at(family, PORT));
            let unrouted = [&*scene.pod, &scene.lab.node]
                .map(|sender| direct(sender, transport, PUBLIC.at(family, PORT)));
            for connection in unrouted.iter().chain([&routed]) {
                connection.echo(1000).unwrap();
            }
            assert_eq!(scene.flow_of(&routed).path, "fast");
        }
    }
}

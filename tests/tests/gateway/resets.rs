//! Which resets end a TCP connection, and what becomes of one that byway ends.

use std::net::SocketAddr;

use crate::support::{packet::Packet, *};

fn route_elsewhere(scene: &Scene) {
    scene
        .byway
        .apply(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
}

/// As the ends of so many other flows would.
fn overflow(scene: &Scene, pin: &str, value: &[u8]) {
    let map = scene.byway.kernel_map(pin);
    for number in 0..60_000u64 {
        map.set(&number.to_ne_bytes().repeat(5), value);
    }
}

#[test]
fn one_with_a_wrong_number_ends_nothing() {
    let scene = Scene::running(Ethernet);
    for family in Family::BOTH {
        let connection = scene.connect(family, Tcp);
        let arrived = [
            arrivals(&scene.exit.servers, PRIVATE, "tcp flags rst"),
            arrivals(&scene.pod, scene.pod.address, "tcp flags rst"),
        ];
        send_stray_resets(&scene.pod, &scene.exit.servers, &connection);
        wait_until("both have arrived", || {
            arrived.iter().all(|it| it.packets() == 1)
        });
        let flow = scene.flow_of(&connection);
        assert_eq!(flow.state, "open");
        connection.echo(100).unwrap();
    }
}

#[test]
fn both_ends_of_an_expired_flow_get_one() {
    for kind in [WireGuard, Ethernet] {
        let scene = Scene::new(Routed, kind).flags(&["--tcp-idle", "1"]);
        let scene = scene.start(&private_route("via: tunnel"));
        let ends = Family::BOTH.map(|family| scene.both_ends(family));
        ends.iter().flatten().for_each(assert_reset);
        wait_until("the flows are freed", || {
            scene.byway.kernel_map("flows/FLOW_INDEX").keys().is_empty()
        });
        assert_eq!(scene.byway.drops("flow_gone"), 0);
        scene.assert_no_leak();
    }
}

#[test]
fn with_no_agent_to_send_them_an_idle_connection_lives_on() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--tcp-idle", "1"]);
    let mut scene = scene.start(&private_route("via: tunnel"));
    scene.byway.kill();
    let idle = scene.connect(V4, Tcp);
    wait_until("its time is up", || scene.byway.flows().is_empty());
    idle.echo(100).unwrap();
}

#[test]
fn a_pod_that_missed_its_reset_never_goes_direct_however_many_flows_end_later() {
    let scene = Scene::running(Ethernet);
    let open = Family::BOTH.map(|family| scene.connect(family, Tcp));
    firewall(&scene.pod, "input", scene.pod.address, "tcp flags rst drop");
    route_elsewhere(&scene);
    assert!(scene.byway.flows().is_empty());
    overflow(&scene, "kept-1/ENDED", &[0; 8]);

    scene.pod.nft("delete table inet firewall");
    for connection in &open {
        assert_refused(connection.echo(100));
    }
    scene.assert_no_leak();
}

#[test]
fn the_nodes_answers_stay_off_the_default_route_however_many_flows_end_later() {
    for kind in [WireGuard, Ethernet] {
        let scene = Scene::running(kind);
        let seen = families_and_transports().map(|(family, transport)| {
            let port = scene.connect(family, transport).seen.from.port();
            // No flow has this port, and none is remembered.
            (
                transport,
                SocketAddr::new(scene.exit.address.of(family), port ^ 1),
            )
        });
        overflow(&scene, "kept-1/STRAYS", &[0; 4]);
        for (transport, to) in seen {
            let (from, before) = (
                PRIVATE.at(Family::of(to.ip()), 81),
                scene.byway.drops("flow_gone"),
            );
            match transport {
                Tcp => drop(
                    bind(&scene.exit.servers, Type::STREAM, from)
                        .connect_timeout(&to.into(), std::time::Duration::from_millis(1)),
                ),
                Udp => Packet::udp(from, to, b"late").send_from(&scene.exit.servers),
            }
            wait_until("the answer is dropped, or leaks", || {
                scene.byway.drops("flow_gone") > before || scene.lab.leaked() > 0
            });
        }
        scene.assert_no_leak();
    }
}

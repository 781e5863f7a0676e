//! Whose traffic a route takes: `from.cidrs`, `from.host`, and what comes through a Service.

use crate::support::*;

/// `PUBLIC` has a server on either path, and the route for it has `from`.
fn selecting(kind: ExitKind, from: impl Fn(&Scene) -> String) -> (Scene, Server) {
    let scene = Scene::new(Routed, kind);
    let server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let route = format!(
        "match: {}, from: {{{}}}, via: tunnel",
        list(PUBLIC),
        from(&scene)
    );
    (scene.start(&(cluster() + &config(&[&route]))), server)
}

fn only_the_pod(scene: &Scene) -> String {
    format!("cidrs: {}", list(scene.pod.address))
}

#[test]
fn cidrs_take_some_pods_and_leave_the_others_and_the_node() {
    let (scene, _server) = selecting(WireGuard, only_the_pod);
    let other = scene.another_pod();
    for (family, transport) in families_and_transports() {
        let to = PUBLIC.at(family, PORT);
        let selected = through(&scene.exit, &scene.pod, transport, to);
        assert_eq!(scene.flow_of(&selected).path, "fast");
        direct(&other, transport, to).echo(1000).unwrap();
        direct(&scene.lab.node, transport, to).echo(1000).unwrap();
    }
}

#[test]
fn by_default_a_route_takes_pods_and_leaves_the_node() {
    let scene = Scene::new(Routed, WireGuard);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let scene = scene.start(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
    for (family, transport) in families_and_transports() {
        through(&scene.exit, &scene.pod, transport, PUBLIC.at(family, PORT));
        direct(&scene.lab.node, transport, PUBLIC.at(family, PORT));
    }
}

#[test]
fn host_adds_the_nodes_own_connections() {
    for kind in [WireGuard, Ethernet] {
        let scene =
            Scene::new(Routed, kind).start(&private_route("via: tunnel, from: {host: true}"));
        scene.assert_carries(&scene.pod);
        scene.assert_carries(&scene.lab.node);
        for family in Family::BOTH {
            let connection = through(&scene.exit, &scene.lab.node, Tcp, PRIVATE.at(family, PORT));
            connection.echo(1_000_000).unwrap();
            assert_eq!(scene.flow_of(&connection).path, "stack");
        }
        scene.assert_no_leak();
    }
}

#[test]
fn host_only_leaves_pods_alone() {
    let (scene, _server) = selecting(WireGuard, |_| "host: only".into());
    for (family, transport) in families_and_transports() {
        through(
            &scene.exit,
            &scene.lab.node,
            transport,
            PUBLIC.at(family, PORT),
        );
    }
    scene.assert_internet_works();
}

#[test]
fn the_nodes_connections_are_refused_when_the_exit_is_gone() {
    let mut scene = Scene::new(Routed, WireGuard);
    scene.exit.delete();
    let scene = scene.start(&private_route("via: tunnel, from: {host: true}"));
    for (family, transport) in families_and_transports() {
        assert_refused(scene.lab.node.connect(transport, PRIVATE.at(family, PORT)));
    }
    scene.assert_no_leak();
}

#[test]
fn a_socket_with_a_mark_is_left_alone() {
    let (scene, _server) = selecting(WireGuard, |_| "host: true".into());
    for (family, transport) in families_and_transports() {
        let socket = scene.lab.node.socket(family, transport.socket_type(), None);
        socket.set_mark(0x8_0000).unwrap();
        let connection = Connection::open(socket, PUBLIC.at(family, PORT)).unwrap();
        assert_eq!(connection.seen.host, "internet");
    }
}

#[test]
fn a_service_whose_backend_is_routed_leads_through_the_exit() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard).start(&private_route("via: tunnel"));
        add_service(&scene.lab.node, PRIVATE);
        for (family, transport) in families_and_transports() {
            let connection = through(&scene.exit, &scene.pod, transport, SERVICE.at(family, PORT));
            connection
                .echo(if transport == Tcp { 500_000 } else { 1000 })
                .unwrap();
        }
        let flows = scene.byway.flows();
        assert!(
            flows.len() == 4 && flows.iter().all(|flow| flow.path == "stack"),
            "{flows:?}"
        );
        scene.assert_no_leak();
    }
}

#[test]
fn cidrs_tell_pods_apart_behind_a_service() {
    let (scene, _server) = selecting(WireGuard, only_the_pod);
    let other = scene.another_pod();
    add_service(&scene.lab.node, PUBLIC);
    for (family, transport) in families_and_transports() {
        let to = SERVICE.at(family, PORT);
        through(&scene.exit, &scene.pod, transport, to)
            .echo(1000)
            .unwrap();
        direct(&other, transport, to).echo(1000).unwrap();
    }
}

#[test]
fn a_pod_that_is_not_identified_yet_is_delayed_and_not_refused() {
    let scene = Scene::new(Routed, WireGuard);
    let late = scene.lab.unplugged_pod();
    let route = format!("via: tunnel, from: {{cidrs: {}}}", list(late.address));
    let mut scene = scene.start(&private_route(&route));
    scene.byway.kill();
    late.plug();

    let waiting = Family::BOTH.map(|family| knock(&late, Tcp, PRIVATE.at(family, PORT)));
    scene.wait_for_drop("unidentified_pod");
    scene.byway.start();
    for socket in waiting {
        wait_until("the retried SYN gets through", || {
            assert!(socket.take_error().unwrap().is_none());
            socket.peer_addr().is_ok()
        });
    }
    scene.assert_no_leak();
}

#[test]
fn what_comes_by_an_interface_named_with_uplink_is_not_a_pods() {
    let (mut scene, _server) = selecting(Ethernet, |_| "host: false".into());
    let container = scene.another_pod();
    through(&scene.exit, &container, Tcp, PUBLIC.at(V4, PORT));

    scene.byway.stop();
    let mut scene = scene.flags(&["--uplink", &container.interface]);
    scene.byway.start();
    let mut interfaces = scene.byway.status().interfaces.into_iter();
    let named = interfaces.find(|found| found.name == container.interface);
    assert_eq!(named.unwrap().role, "uplink");
    for (family, transport) in families_and_transports() {
        let to = PUBLIC.at(family, PORT);
        direct(&container, transport, to).echo(1000).unwrap();
        through(&scene.exit, &scene.pod, transport, to);
    }
}

#[test]
fn an_overlays_own_packets_are_left_alone() {
    let (scene, _server) = selecting(Ethernet, |_| "host: true".into());
    for port in [4789, 8472, 6081] {
        let sides = [&scene.lab.internet, &scene.exit.servers];
        let _servers = sides.map(|host| Server::start(host, PUBLIC, port));
        for family in Family::BOTH {
            let to = PUBLIC.at(family, port);
            direct(&scene.lab.node, Udp, to);
            through(&scene.exit, &scene.lab.node, Tcp, to);
            through(&scene.exit, &scene.pod, Udp, to);
            let mut explain = scene.byway.command("explain");
            let said = run(explain.args(["host", &format!("{to}/udp")]), "");
            assert!(said.contains("goes direct"), "{said}");
        }
    }
}

//! A hook that something else removes opens no leak, while another of byway's remains.

use std::io::Write;

use crate::support::{load::Load, packet::Capture, *};

fn classic(network: PodNetwork, fields: &str) -> Scene {
    let scene = Scene::new(network, WireGuard).flags(&["--attach", "tc"]);
    scene.start(&private_route(fields))
}

/// As Cilium does at each reload.
fn delete_filters(scene: &Scene, device: &str, direction: &str) {
    let line = format!("tc filter delete dev {device} {direction}");
    scene.lab.node.run(&line);
}

#[test]
fn without_the_uplinks_filter_new_connections_wait_for_the_agent() {
    let mut scene = classic(Bridged, "via: tunnel");
    let _server = Server::start(&scene.exit.servers, PRIVATE, 81);
    scene.byway.kill();
    delete_filters(&scene, "eth0", "egress");
    let on_the_wire = Capture::of_everything(&scene.lab.internet);
    let waiting = Family::BOTH.map(|family| knock(&scene.pod, Tcp, PRIVATE.at(family, 81)));
    for family in Family::BOTH {
        let socket = scene.pod.socket(family, Type::DGRAM, None);
        let to = PRIVATE.at(family, 81).into();
        socket.send_to(&b"secret".repeat(200), &to).unwrap();
    }
    wait_until("all four are dropped", || {
        scene.byway.drops("uplink_unhooked") >= 4
    });
    let probes: Vec<_> = on_the_wire
        .arrived()
        .filter(|it| it.0.len() > 1000)
        .collect();
    assert_eq!(probes.len(), 2);
    assert!(probes.iter().flat_map(|it| &it.0).all(|byte| *byte == 0));
    scene.assert_internet_works();

    scene.byway.start();
    for socket in waiting {
        wait_until("the retried SYN gets through", || {
            socket.peer_addr().is_ok()
        });
    }
    scene.assert_no_leak();
}

#[test]
fn a_flow_that_began_with_no_pod_hook_waits_for_the_uplinks_filter() {
    let mut scene = classic(Routed, "via: tunnel");
    scene.byway.kill();
    delete_filters(&scene, &scene.pod.interface, "ingress");
    let open =
        families_and_transports().map(|(family, transport)| scene.connect(family, transport));
    scene.byway.start();
    scene.byway.wait_for_pod(&scene.pod);
    open.iter().for_each(|it| it.echo(100).unwrap());
    let flows = scene.byway.flows();
    assert_eq!(
        flows.iter().filter(|it| it.path == "stack").count(),
        4,
        "{flows:?}"
    );

    scene.byway.kill();
    delete_filters(&scene, "eth0", "egress");
    for connection in &open {
        let before = scene.byway.drops("uplink_unhooked");
        connection.socket.send(b"secret").unwrap();
        wait_until("it is dropped, or leaks", || {
            scene.byway.drops("uplink_unhooked") > before || scene.lab.leaked() > 0
        });
    }
    scene.assert_no_leak();
}

#[test]
fn a_running_agent_puts_the_filters_back_and_nothing_leaks_meanwhile() {
    for network in [Routed, Bridged] {
        let mut scene = classic(network, "via: tunnel");
        let open = scene.connect(V6, Tcp);
        let stream = Load::numbered_stream(&open);
        for (device, direction) in [("eth0", "egress"), (&scene.pod.interface, "ingress")] {
            scene.byway.process().freeze();
            delete_filters(&scene, device, direction);
            let load = Load::new_flows(&scene.pod, PRIVATE);
            load.advance();
            scene.byway.process().thaw();
            wait_until("the filter is back", || {
                let listing = format!("tc filter show dev {device} {direction}");
                scene.lab.node.run(&listing).contains("byway_")
            });
            stream.advance();
        }
        assert!(scene.byway.drops("uplink_unhooked") > 0);
        scene.assert_no_leak();
    }
}

#[test]
fn an_older_connection_through_a_service_is_not_taken_for_a_flow_with_no_hook() {
    let scene = Scene::new(Routed, Ethernet);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    add_service(&scene.lab.node, PUBLIC);
    let older = Family::BOTH.map(|family| direct(&scene.pod, Tcp, SERVICE.at(family, PORT)));
    let scene = scene.start(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
    for (family, connection) in Family::BOTH.into_iter().zip(older) {
        through(&scene.exit, &scene.pod, Tcp, PUBLIC.at(family, PORT));
        connection.echo(100_000).unwrap();
    }
}

#[test]
fn without_the_uplinks_filter_a_late_packet_is_refused_through_the_exit() {
    for (family, transport) in families_and_transports() {
        let mut scene = classic(Routed, "via: tunnel");
        let to = PRIVATE.at(family, 81);
        let server = bind(&scene.exit.servers, transport.socket_type(), to);
        let _ = server.listen(1);
        let _client = knock(&scene.pod, transport, to);
        let mut server = match transport {
            Tcp => server.accept().unwrap().0,
            Udp => {
                server.connect(&server.peek_sender().unwrap()).unwrap();
                server
            }
        };
        // The server misses the reset that ends its flow.
        firewall(
            &scene.exit.servers,
            "input",
            PRIVATE,
            "tcp flags & rst != 0 counter drop",
        );
        scene
            .byway
            .apply(&config(&["match: 100.64.9.9, via: tunnel"]));
        wait_until("the flow has ended", || scene.byway.flows().is_empty());
        wait_until("the reset is lost", || {
            transport == Udp
                || scene
                    .exit
                    .servers
                    .run("nft list table inet firewall")
                    .contains("packets 1 ")
        });
        scene.exit.servers.nft("delete table inet firewall");
        scene.byway.kill();
        delete_filters(&scene, "eth0", "egress");

        server.write_all(b"late").unwrap();
        wait_until("the server is refused, or the answer leaks", || {
            server.take_error().unwrap().is_some() || scene.lab.leaked() > 0
        });
        scene.assert_no_leak();
    }
}

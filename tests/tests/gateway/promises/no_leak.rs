//! A new connection that a route matches leaves by its exit or is refused.

use crate::support::{load::Load, *};

fn pods_that_send_the_moment_their_link_is_up(network: PodNetwork, fields: &str) {
    let scene = Scene::new(network, WireGuard).start(&private_route(fields));
    for _ in 0..5 {
        let pod = scene.lab.unplugged_pod();
        let load = Load::new_flows(&pod, PRIVATE);
        load.advance();
        pod.plug();
        scene.byway.wait_for_pod(&pod);
        load.advance();
        scene.assert_carries(&pod);
        pod.unplug();
    }
    scene.assert_no_leak();
}

#[test]
fn from_a_routed_pods_first_packet() {
    pods_that_send_the_moment_their_link_is_up(Routed, "via: tunnel");
}

#[test]
fn from_a_bridged_pods_first_packet() {
    pods_that_send_the_moment_their_link_is_up(Bridged, "via: tunnel");
}

#[test]
fn from_a_selected_pods_first_packet() {
    let fields = format!(
        "via: tunnel, from: {{cidrs: {:?}}}",
        [POD_NET.v4, POD_NET.v6]
    );
    pods_that_send_the_moment_their_link_is_up(Bridged, &fields);
}

/// Each covers `PRIVATE` in another way, so that an edit swaps the entries that match it.
fn ways_to_cover_the_server() -> Vec<Vec<String>> {
    let (server, ranges) = (list(PRIVATE), PRIVATE_RANGES);
    let pods = [POD_NET.v4, POD_NET.v6];
    vec![
        vec![format!("match: {ranges}, via: tunnel")],
        vec![format!("match: {server}, via: spare")],
        vec!["match: git.example.com, via: tunnel".into()],
        vec![
            format!("match: {ranges}, except: {server}, via: direct"),
            format!("match: {EVERYTHING}, via: spare"),
        ],
        vec![
            format!("match: {ranges}, via: direct"),
            format!("match: {server}, via: tunnel"),
        ],
        vec![
            format!("match: {server}, ports: 1-4000, via: spare"),
            format!("match: {ranges}, via: [spare, tunnel]"),
        ],
        vec![
            format!("match: {server}, via: direct"),
            format!("match: {server}, from: {{cidrs: {pods:?}}}, via: tunnel"),
        ],
    ]
}

#[test]
fn during_500_edits_under_load() {
    // Every edit and every `status` walks the table, so it is small; quick expiry keeps room in it.
    let scene = Scene::new(Routed, Ethernet).flags(&["--max-flows", "8192", "--udp-idle", "2"]);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    scene.lab.dns.set("git.example.com", &PRIVATE.both());
    let ways = ways_to_cover_the_server();
    let steady = format!("name: steady, match: {}, via: tunnel", list(PUBLIC));
    let version = |edit: usize, way: usize| {
        let named = |(n, route)| format!("name: edit{edit}-{n}, {route}");
        let routes: Vec<String> = ways[way].iter().enumerate().map(named).collect();
        config(
            &routes
                .iter()
                .chain([&steady])
                .map(String::as_str)
                .collect::<Vec<_>>(),
        )
    };
    let scene = scene.start(&version(0, 0));

    let arrived = [&scene.exit, &spare].map(|exit| arrivals(&exit.servers, PRIVATE, ""));
    let untouched = through(&scene.exit, &scene.pod, Udp, PUBLIC.at(V4, PORT));
    let loads = [
        Load::new_flows(&scene.pod, PRIVATE),
        Load::numbered_stream(&untouched),
    ];
    let mut random = fastrand::Rng::with_seed(500);
    for edit in 1..=500 {
        scene
            .byway
            .apply(&version(edit, random.usize(..ways.len())));
    }
    loads.iter().for_each(Load::advance);
    drop(loads);
    assert!(arrived.iter().all(|counter| counter.packets() > 0));
    scene.assert_no_leak();
}

#[test]
fn with_the_tunnel_deleted_under_load() {
    let mut scene = Scene::running(WireGuard);
    let load = Load::new_flows(&scene.pod, PRIVATE);
    for _ in 0..3 {
        load.advance();
        scene.exit.delete();
        load.advance();
        scene.assert_refuses();
        scene.exit.create();
        scene.byway.wait_for_exit(&scene.exit);
        scene.assert_carries(&scene.pod);
    }
    scene.assert_no_leak();
}

fn with_the_agent_killed(network: PodNetwork, attach: &str) {
    let scene = Scene::new(network, WireGuard).flags(&["--attach", attach]);
    let mut scene = scene.start(&private_route("via: tunnel"));
    let load = Load::new_flows(&scene.pod, PRIVATE);
    load.advance();
    scene.byway.kill();
    load.advance();
    scene.assert_carries(&scene.pod);

    let unattached = scene.lab.pod();
    scene.assert_carries(&unattached);

    let open = scene.connect_all();
    scene.exit.delete();
    load.advance();
    scene.assert_refuses();
    for connection in &open {
        let before = scene.byway.drops("exit_missing");
        connection.socket.send(b"secret").unwrap();
        wait_until("it is dropped", || {
            scene.byway.drops("exit_missing") > before
        });
    }
    for (family, transport) in families_and_transports() {
        assert_refused(unattached.connect(transport, PRIVATE.at(family, PORT)));
    }
    scene.assert_no_leak();
}

#[test]
fn with_the_agent_killed_and_then_the_tunnel_deleted() {
    with_the_agent_killed(Routed, "auto");
}

#[test]
fn with_the_agent_killed_and_then_the_tunnel_deleted_with_classic_tc() {
    with_the_agent_killed(Bridged, "tc");
}

#[test]
fn by_an_uplink_that_appears_while_no_agent_runs() {
    let mut scene = Scene::running(WireGuard);
    scene.byway.kill();
    add_uplink(&scene);
    let waiting = knock(&scene.pod, Tcp, PRIVATE.at(V4, PORT));
    scene.wait_for_drop("uplink_unhooked");
    scene.byway.start();
    wait_until("the retried SYN gets through", || {
        waiting.peer_addr().is_ok()
    });
    scene.assert_no_leak();
}

/// `eth1`, to which the node routes the private range.
fn add_uplink(scene: &Scene) {
    let (node, internet) = (&scene.lab.node, &scene.lab.internet);
    let (near, far) = (NODE.sibling(12), INTERNET.sibling(11));
    node.wire("eth1", internet, "node1");
    internet.ip(&format!(
        "address add {}/32 dev node1\nlink set node1 up",
        far.v4
    ));
    node.ip(&format!(
        "address add {} peer {} dev eth1\nlink set eth1 up\nroute add {} via {1}",
        near.v4, far.v4, PRIVATE_NET.v4
    ));
}

#[test]
fn by_an_uplink_that_appears_later() {
    let scene = Scene::running(WireGuard);
    add_uplink(&scene);
    wait_until("eth1 is an uplink", || {
        let interfaces = scene.byway.status().interfaces;
        interfaces
            .iter()
            .any(|it| it.name == "eth1" && it.role == "uplink")
    });
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn the_nodes_answer_to_a_late_packet_does_not_take_the_default_route() {
    for (family, transport) in families_and_transports() {
        let scene = Scene::running(Ethernet);
        let to = PRIVATE.at(family, 81);
        let server = bind(&scene.exit.servers, transport.socket_type(), to);
        let _ = server.listen(1);
        let _client = knock(&scene.pod, transport, to);
        let (server, peer) = match transport {
            Tcp => server.accept().unwrap(),
            Udp => (server.try_clone().unwrap(), server.peek_sender().unwrap()),
        };
        // The server misses the reset that ends its flow, and so sends on.
        firewall(&scene.exit.servers, "input", PRIVATE, "tcp flags rst drop");
        scene
            .byway
            .apply(&config(&["match: 100.64.9.9, via: tunnel"]));
        wait_until("the flow has ended", || scene.byway.flows().is_empty());

        server.send_to(b"late", &peer).unwrap();
        scene.wait_for_drop("flow_gone");
        scene.assert_no_leak();
    }
}

#[test]
fn when_a_route_goes_while_no_agent_runs() {
    let mut scene = Scene::running(Ethernet);
    let open = Family::BOTH.map(|family| scene.connect(family, Tcp));
    // The pod does not hear the reset, so it will go on sending.
    firewall(&scene.pod, "input", scene.pod.address, "tcp flags rst drop");
    // The first new agent finds the flows open, and the second finds them ended.
    for _ in 0..2 {
        scene.byway.stop();
        scene
            .byway
            .write_config(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
        scene.byway.start();
        let before = scene.byway.drops("flow_gone");
        for connection in &open {
            connection.socket.send(b"secret").unwrap();
        }
        wait_until("the segments are refused", || {
            scene.byway.drops("flow_gone") >= before + 2
        });
        scene.assert_no_leak();
    }
}

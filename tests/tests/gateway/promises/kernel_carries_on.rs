//! Killing or replacing the agent costs flows no packet.

use crate::support::{load::Load, *};

fn twenty_restarts_lose_no_datagram(network: PodNetwork, attach: &str) {
    let scene = Scene::new(network, WireGuard).flags(&["--attach", attach]);
    let mut scene = scene.start(&private_route("via: tunnel, from: {host: true}"));
    let connections = [
        scene.connect(V4, Udp),
        scene.connect(V6, Udp),
        scene.connect(V4, Tcp),
        through(&scene.exit, &scene.lab.node, Udp, PRIVATE.at(V4, PORT)),
    ];
    let streams = connections.each_ref().map(Load::numbered_stream);
    let _new_flows = Load::new_flows(&scene.pod, PRIVATE);
    for restart in 0..20 {
        if restart % 2 == 0 {
            scene.byway.kill();
        } else {
            scene.byway.stop();
        }
        streams.iter().for_each(Load::advance);
        scene.byway.start();
        streams.iter().for_each(Load::advance);
    }
    drop(streams);
    for connection in &connections {
        assert_eq!(
            scene.flow_of(connection).translated_source,
            connection.seen.from
        );
    }
    scene.assert_no_leak();
}

#[test]
fn twenty_restarts_lose_no_datagram_of_a_numbered_stream() {
    twenty_restarts_lose_no_datagram(Routed, "auto");
}

#[test]
fn twenty_restarts_lose_no_datagram_with_classic_tc() {
    twenty_restarts_lose_no_datagram(Bridged, "tc");
}

#[test]
fn a_second_agent_waits_for_the_first_and_takes_over() {
    let mut scene = Scene::running(Ethernet);
    let connection = scene.connect(V4, Udp);
    let stream = Load::numbered_stream(&connection);
    let mut second = scene.byway.spawn_agent();
    wait_until("the second agent says that it waits", || {
        second.log().to_lowercase().contains("waiting")
    });
    stream.advance();
    assert_eq!(second.exit_status(), None);

    scene.byway.stop();
    scene.byway.adopt(second);
    scene.byway.apply(&private_route("via: [tunnel, spare]"));
    stream.advance();
}

#[test]
fn an_edit_made_while_no_agent_ran_applies_at_the_next_start() {
    let mut scene = Scene::running(Ethernet);
    let open = scene.connect(V4, Tcp);
    scene.byway.stop();
    scene.byway.write_config(&private_route("via: spare"));
    open.echo(100).unwrap();
    scene.byway.start();
    assert_reset_while_idle(&open);
    scene.assert_refuses();
    scene.assert_no_leak();
}

#[test]
fn the_cli_reads_the_kernels_state_with_the_agent_stopped() {
    let mut scene = Scene::running(WireGuard);
    scene.byway.stop();
    let connection = scene.connect(V6, Tcp);

    let flow = scene.flow_of(&connection);
    assert_eq!(
        (flow.state.as_str(), flow.exit.as_str()),
        ("open", "tunnel")
    );
    let route = &scene.byway.routes()[0];
    assert_eq!((route.name.as_str(), route.flows), ("private", 1));
    assert_eq!(route.via, ["tunnel"]);
    assert_eq!(route.matches, [PRIVATE_NET.v4, PRIVATE_NET.v6]);
    assert_eq!(route.destinations, route.matches);
    assert_eq!(scene.byway.wait_for_exit(&scene.exit).interface, "exit0");
}

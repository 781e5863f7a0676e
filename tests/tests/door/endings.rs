//! What ends a connection through the explicit proxy, and what it may not get round.

use std::io::Write;

use byway_tests::{http, proxies::read_head};
use nix::sys::signal::Signal;

use crate::scene::*;

fn open_scene() -> Scene {
    scene(Routed, Ethernet).start(&private_route("door: true, via: tunnel"))
}

fn relayed(scene: &Scene) -> u64 {
    let status = scene.byway.command("status").args(["-o", "json"]).output();
    let status: serde_json::Value = serde_json::from_slice(&status.unwrap().stdout).unwrap();
    status["relayed"].as_u64().unwrap()
}

#[test]
fn going_direct_is_no_way_into_an_exclusive_exit() {
    let scene = scene(Routed, WireGuard);
    scene
        .lab
        .node
        .ip(&format!("route add {} dev exit0", PRIVATE_NET.v4));
    let config = |exclusive: bool| {
        format!(
            "exits: {{tunnel: {{interface: exit0, exclusive: {exclusive}}}}}\n\
             routes: [{{match: {PRIVATE_RANGES}, door: true, via: direct}}]"
        )
    };
    let (scene, server) = (scene.start(&config(false)), PRIVATE.v4.to_string());
    socks(&scene.pod, &server, PORT).unwrap();
    scene.byway.apply(&config(true));
    socks(&scene.pod, &server, PORT).unwrap_err();
    assert!(scene.byway.drops("exclusive") > 0);
}

#[test]
fn a_connection_takes_a_slot_and_gives_it_back_when_its_pod_goes() {
    let scene = open_scene();
    let _open = socks(&scene.pod, NAME, PORT).unwrap();
    wait_until("it has a slot", || relayed(&scene) == 1);
    scene
        .lab
        .node
        .ip(&format!("link delete {}", scene.pod.interface));
    wait_until("it has ended", || relayed(&scene) == 0);
}

#[test]
fn a_stopping_agent_serves_what_is_open_and_leaves_the_port_to_the_next() {
    let mut scene = scene(Routed, Ethernet).flags(&["--drain", "600"]);
    scene
        .byway
        .write_config(&private_route("door: true, via: tunnel"));
    let mut first = scene.byway.spawn_agent();
    wait_until("the agent is ready", || scene.byway.is_ready());
    let open = socks(&scene.pod, NAME, PORT).unwrap();
    first.signal(Signal::SIGTERM);
    wait_until("it has left the node", || !scene.byway.is_ready());
    scene.byway.start();
    socks(&scene.pod, NAME, PORT).unwrap();
    open.echo(1000).unwrap();
    drop(open);
    assert!(wait_for("it has drained", || first.exit_status()).success());
}

#[test]
fn a_malformed_second_request_is_answered_as_that() {
    let scene = open_scene();
    let _web = Web::start(&scene.exit.servers, PRIVATE.at(V4, 8080));
    let mut client = http::connect(&scene.pod, door(V4)).unwrap();
    write!(
        client,
        "GET http://{NAME}:8080/ HTTP/1.1\r\n\r\nno request\r\n\r\n"
    )
    .unwrap();
    assert!(read_head(&client).unwrap().starts_with("HTTP/1.1 200"));
    let rest = read_head(&client).unwrap();
    assert!(rest.contains("\nHTTP/1.1 400"), "{rest}");
}

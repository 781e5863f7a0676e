//! What users are shown, and what is left when the exit goes.

use byway_tests::{gateways, http};

use crate::scene::*;

fn printed(byway: &Byway, words: &str) -> String {
    let mut words = words.split(' ');
    let output = byway
        .command(words.next().unwrap())
        .args(words)
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let has_all = text
        .lines()
        .any(|line| parts.iter().all(|it| line.contains(it)));
    assert!(has_all, "{parts:?} in {text}");
}

#[test]
fn each_view_names_the_gateway_and_the_address_and_cleanup_leaves_nothing() {
    let scene = Scene::new(Routed);
    let state = |host: &Host| ["ip -br link", "ip -6 rule"].map(|it| host.run(it));
    let untouched = scene.nodes.each_ref().map(|it| state(&it.host));
    let mut scene = scene.start(&config(&source(FLOATING), ""));
    let (byway, gateway) = (&scene.nodes[0].byway, &scene.nodes[scene.holder()]);
    let (name, address) = (&*gateway.name, &*FLOATING.v4.to_string());
    let follower = byway.follow(&["-o", "json"]);
    let Connection { socket, seen, .. } = scene.pod.connect(Tcp, PUBLIC.at(V4, PORT)).unwrap();
    let own = socket.local_addr().unwrap().as_socket().unwrap();
    drop(socket);
    assert_eq!(
        follower.event("closed", own).translated_source,
        Some(seen.from)
    );
    let connection = scene.pod.connect(Tcp, PUBLIC.at(V4, PORT)).unwrap();

    assert_has(
        &printed(byway, "exits"),
        &["partner", &format!("gateway {name}"), address, "standby"],
    );
    assert_has(
        &printed(byway, "flows"),
        &[
            &connection.seen.from.to_string(),
            &format!("partner at {name}"),
        ],
    );
    let explained = printed(
        byway,
        &format!(
            "explain {} {} --probe",
            scene.pod.address.v4,
            PUBLIC.at(V4, PORT)
        ),
    );
    assert_has(&explained, &["which sees", address]);
    assert_has(&explained, &["gateway", name, address]);
    assert_has(&explained, &["connected to"]);
    let get = |host, path| {
        http::send(
            http::connect(host, ([127, 0, 0, 1], 9943).into()).unwrap(),
            &format!("GET {path}"),
            "",
        )
        .unwrap()
        .body
    };
    assert_has(&get(&scene.lab.node, "/"), &[name, address]);
    assert_has(
        &get(&scene.lab.node, "/metrics"),
        &["byway_gateway_address_info", name, address],
    );
    assert_has(
        &get(&scene.lab.node, "/metrics"),
        &["byway_gateway_up", name, "} 1"],
    );
    assert!(
        gateway.exit().forwarded >= Some(1)
            && gateway.byway.flows().iter().all(|it| it.route.is_empty())
    );
    for node in &scene.nodes {
        assert!(
            node.byway.status().problems.is_empty(),
            "{:?}",
            node.byway.status().problems
        );
    }

    // Both ends hear that the route has gone.
    let ends = scene.both_ends(V4, 5001);
    scene.apply(&config(&source(FLOATING), "ports: 1"));
    for mut end in &ends {
        assert!(is_refused(std::io::Read::read(&mut end, &mut [0])));
    }
    scene.nodes[1].byway.stop();
    scene.nodes[1].byway.cleanup();
    scene.apply("routes: []");
    for (node, untouched) in scene.nodes.iter().zip(untouched) {
        wait_until("the device is gone", || state(&node.host) == untouched);
    }
}

#[test]
fn doctor_finds_a_blocked_port_an_address_in_use_and_a_network_that_drops_it() {
    let mut scene = Scene::new(Routed);
    let squatter = scene.lab.neighbour("squatter", 100);
    let mac = squatter.read("/sys/class/net/eth0/address");
    scene.apply(&config(&source(FLOATING), ""));
    scene.nodes.iter_mut().for_each(|it| it.byway.start());
    for address in FLOATING.both() {
        scene.nodes[1]
            .byway
            .wait_for_code_with("address_in_use", &address.to_string());
    }
    assert_has(
        &printed(&scene.nodes[1].byway, "doctor"),
        &["in use", mac.trim()],
    );
    assert!(!scene.nodes[0].exit().up);
    scene.lab.internet.ping(FLOATING.v4.into()).unwrap();

    scene
        .lab
        .switch()
        .nft(&format!("table bridge cloud {{ chain forward {{ type filter hook forward priority 0; ip saddr {} drop; }}; }}", FLOATING.v4));
    squatter.ip("address flush dev eth0");
    scene.wait_until_sound();
    let holder = &scene.nodes[scene.holder()];
    holder
        .byway
        .wait_for_code_with("address_dropped", &FLOATING.v4.to_string());
    assert_has(
        &printed(&holder.byway, "doctor"),
        &["answers this node's own address"],
    );

    scene.lab.switch().nft(&format!(
        "add rule bridge cloud forward iifname node ip daddr {} udp dport {} drop",
        holder.address.v4,
        gateways::PORT
    ));
    scene.nodes[0]
        .byway
        .wait_for_code_with("gateway_silent", &holder.name);
    assert_has(
        &printed(&scene.nodes[0].byway, "doctor"),
        &["allow UDP port 9944"],
    );
}

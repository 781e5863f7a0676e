//! A floating address moves, and its connections go on.

use std::{io::Read, thread};

use crate::scene::*;

/// Whose cards answer when the router asks for the floating addresses.
fn announcers(scene: &Scene) -> Vec<usize> {
    let mac = |index: usize| scene.nodes[index].host.read("/sys/class/net/eth0/address");
    let (internet, switch) = (&scene.lab.internet, scene.lab.switch());
    switch.nft(&format!(
        "table bridge answers {{
            set of {{ type ether_addr; flags dynamic; }}
            chain forward {{
                type filter hook forward priority 0
                oifname internet arp operation reply arp saddr ip {} add @of {{ ether saddr }}
                oifname internet icmpv6 type nd-neighbor-advert ip6 saddr {} ip6 daddr != ff02::1 add @of {{ ether saddr }}
            }}
        }}",
        FLOATING.v4, FLOATING.v6
    ));
    internet.ip("neighbour flush dev node");
    assert_alive(&scene.open(&scene.pod, FLOATING));
    let listed = switch.run("nft list set bridge answers of");
    switch.nft("delete table bridge answers");
    (1..3)
        .filter(|index| listed.contains(mac(*index).trim()))
        .collect()
}

#[test]
fn after_a_power_cut_with_no_api_server_even_idle_connections_go_on() {
    let mut scene = Scene::floating(Routed);
    let open = scene.open(&scene.pod, FLOATING);
    for (round, port) in [(0, 5001), (1, 5002), (2, 5003)] {
        let idle = Family::BOTH.map(|family| scene.both_ends(family, port));
        let holder = scene.holder();
        if round == 2 {
            scene.cluster.kill_api_server();
        }
        scene.cut_power(holder);
        for [client, server] in &idle {
            server.send(b"!").unwrap();
            assert_eq!((&*client).read(&mut [0]).unwrap(), 1);
        }
        assert_alive(&open);
        assert_eq!(announcers(&scene), [3 - holder]);
        if round < 2 {
            scene.power_on(holder);
            assert_eq!(
                scene.holder(),
                3 - holder,
                "a gateway that returns takes nothing back"
            );
        }
    }
    scene.assert_no_leak();
}

/// Not even a datagram is lost, nor a new connection refused.
fn nothing_is_lost_during(scene: &mut Scene, change: impl FnOnce(&mut Scene) + Send) {
    let (open, pod) = (scene.open(&scene.pod, FLOATING), scene.pod.clone());
    thread::scope(|scope| {
        let change = scope.spawn(|| change(scene));
        while !change.is_finished() {
            open.iter().for_each(|it| it.echo(1000).unwrap());
            let new = pod.connect(Udp, PUBLIC.at(V4, PORT)).unwrap();
            assert_eq!(new.seen.from.ip(), FLOATING.v4);
            thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    assert_alive(&open);
}

#[test]
fn a_drain_a_removed_label_and_a_rollout_lose_nothing() {
    let mut scene = Scene::floating(Routed);
    let first = scene.holder();
    let (second, names) = (3 - first, scene.nodes.each_ref().map(|it| it.name.clone()));
    nothing_is_lost_during(&mut scene, |scene| {
        scene.cluster.kubectl(&format!("cordon {}", names[first]));
        wait_until("the other has taken over", || scene.holder() == second);
        scene.cluster.kubectl(&format!("uncordon {}", names[first]));
        scene.wait_until_sound();

        for node in &mut scene.nodes {
            node.byway.flags.push("--generation=2".to_owned());
            drop(node.byway.roll_out());
        }
        scene.wait_until_sound();
        assert_eq!(scene.holder(), second);

        scene
            .cluster
            .kubectl(&format!("label node {} role-", names[second]));
        wait_until("it is no gateway", || {
            scene.nodes.iter().all(|it| it.gateways().len() == 1)
        });
    });
    assert_eq!(announcers(&scene), [first]);
    wait_until("its flows are gone", || {
        scene.nodes[second].exit().forwarded.is_none()
    });

    scene
        .cluster
        .kubectl(&format!("label node {} role-", names[first]));
    scene.nodes[0].byway.wait_for_code("no_gateway");
    wait_until("connections are refused", || !scene.nodes[0].exit().up);
    for family in Family::BOTH {
        assert!(is_refused(scene.pod.connect(Tcp, PUBLIC.at(family, PORT))));
    }
    scene.assert_no_leak();
}

#[test]
fn after_a_handover_the_old_holder_serves_a_node_that_has_not_heard_of_it() {
    let mut scene = Scene::floating(Routed);
    let (open, first) = (scene.open(&scene.pod, FLOATING), scene.holder());
    scene.nodes[0].byway.kill();
    scene
        .cluster
        .kubectl(&format!("cordon {}", scene.nodes[first].name));
    let second = &scene.nodes[3 - first];
    let mac = second.host.read("/sys/class/net/eth0/address");
    wait_until("the router has the new holder for both addresses", || {
        let neighbours = scene.lab.internet.run("ip neighbour");
        let has_moved = |address| {
            neighbours
                .lines()
                .any(|it| it.starts_with(&format!("{address} ")) && it.contains(mac.trim()))
        };
        FLOATING.both().into_iter().all(has_moved)
    });
    for connection in &open {
        connection.echo(1000).unwrap();
    }
}

#[test]
fn one_gateway_announces_after_a_partition_even_if_its_rivals_agent_is_dead() {
    let mut scene = Scene::floating(Routed);
    let open = scene.open(&scene.pod, FLOATING);
    let first = scene.holder();
    let is_active = |scene: &Scene, index: usize| {
        let own = scene.nodes[index].gateways();
        own.iter()
            .any(|it| it.node == scene.nodes[index].name && it.state == "active")
    };

    // The standby is cut off, and takes the address on its own side.
    scene.cut_off(3 - first);
    wait_until("both are active", || is_active(&scene, 3 - first));
    assert_alive(&open);
    scene.reconnect(3 - first);
    wait_until("one steps down", || {
        is_active(&scene, 1) != is_active(&scene, 2)
    });
    scene.wait_until_sound();
    assert_alive(&open);
    let holder = wait_for("the first node follows", || {
        Some(scene.holder()).filter(|it| is_active(&scene, *it))
    });
    assert_eq!(announcers(&scene), [holder]);

    // The kernel goes on forwarding and answering.
    scene.nodes[holder].byway.kill();
    assert_alive(&open);
    assert_eq!(announcers(&scene), [holder]);

    // And it steps down by itself.
    scene.cut_off(holder);
    assert_alive(&open);
    scene.reconnect(holder);
    wait_until("it is a standby", || {
        scene.nodes[0]
            .gateways()
            .iter()
            .any(|it| it.node == scene.nodes[holder].name && it.state == "standby")
    });
    assert_eq!(announcers(&scene), [3 - holder]);
    assert_alive(&open);

    // With both gone, nothing leaves from another address. Open connections wait.
    (1..3).for_each(|index| scene.cut_off(index));
    wait_until("the exit is down", || !scene.nodes[0].exit().up);
    assert!(is_refused(scene.pod.connect(Tcp, PUBLIC.at(V4, PORT))));
    scene.reconnect(3 - holder);
    wait_until("the exit is up", || scene.nodes[0].exit().up);
    assert_alive(&open);
    scene.assert_no_leak();
}

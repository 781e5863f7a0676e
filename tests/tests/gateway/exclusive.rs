//! Pods enter an exclusive exit only by a route.

use crate::support::*;

/// The node's own routing leads into the exit and masquerades, as it does for Tailscale. The route
/// takes the first pod alone.
fn scene(network: PodNetwork, exclusive: bool, more_routes: &str) -> (Scene, Pod) {
    let scene = Scene::new(network, WireGuard);
    let (node, stranger) = (&scene.lab.node, scene.lab.pod());
    let DualNet { v4, v6 } = PRIVATE_NET;
    node.ip(&format!(
        "route add {v4} dev exit0\nroute add {v6} dev exit0"
    ));
    node.nft(
        "table inet into_exit {
            chain postrouting {
                type nat hook postrouting priority srcnat
                oifname exit0 masquerade
            }
        }",
    );
    let selected = list(scene.pod.address);
    let config = format!(
        "exits: {{tunnel: {{interface: exit0, exclusive: {exclusive}}}}}
routes:
  - {{match: {PRIVATE_RANGES}, from: {{cidrs: {selected}}}, via: tunnel}}
{more_routes}"
    );
    (scene.start(&(cluster() + &config)), stranger)
}

#[test]
fn without_it_any_pod_follows_the_nodes_routes_into_the_exit() {
    let (scene, stranger) = scene(Routed, false, "");
    scene.assert_carries(&stranger);
    assert_eq!(scene.byway.drops("exclusive"), 0);
}

#[test]
fn only_selected_pods_and_the_node_itself_enter() {
    for network in [Routed, Bridged] {
        let (mut scene, stranger) = scene(network, true, "");
        scene.byway.kill();
        let arrived = arrivals(&scene.exit.router, PRIVATE, "");
        for (family, transport) in families_and_transports() {
            assert_refused(stranger.connect(transport, PRIVATE.at(family, PORT)));
        }
        for address in PRIVATE.both() {
            assert_refused(stranger.ping(address));
        }
        assert_eq!(scene.byway.drops("exclusive"), 6);

        // Neither fragments nor a protocol that no route can match get by.
        scene.exit.set_mtu(1500);
        for family in Family::BOTH {
            let to = PRIVATE.at(family, PORT).into();
            let datagrams = stranger.socket(family, Type::DGRAM, None);
            datagrams.send_to(&[0; 4000], &to).unwrap();
            let raw = stranger.socket(family, Type::RAW, Some(253.into()));
            raw.send_to(b"hello", &PRIVATE.at(family, 0).into())
                .unwrap();
        }
        wait_until("they are dropped", || scene.byway.drops("exclusive") >= 10);
        // It has passed all that the stranger sent.
        scene.pod.ping(PRIVATE.v4.into()).unwrap();
        assert_eq!(arrived.packets(), 1);

        scene.assert_carries(&scene.pod);
        scene.assert_carries(&scene.lab.node);
        direct(&stranger, Tcp, PUBLIC.at(V4, PORT));
    }
}

#[test]
fn going_direct_is_no_way_in() {
    let hole = format!("  - {{match: {}, via: direct}}", list(PRIVATE));
    let (scene, _) = scene(Routed, true, &hole);
    scene.assert_refuses();
    assert_eq!(scene.byway.drops("exclusive"), 6);
}

#[test]
fn a_service_is_no_way_in() {
    let (scene, stranger) = scene(Routed, true, "");
    add_service(&scene.lab.node, PRIVATE);
    for (family, transport) in families_and_transports() {
        assert_refused(stranger.connect(transport, SERVICE.at(family, PORT)));
    }
    assert_eq!(scene.byway.drops("exclusive"), 4);
}

#[test]
fn a_node_port_is_no_way_in_for_another_nodes_pods() {
    let (scene, _) = scene(Routed, true, "");
    let (v4, v6) = (PRIVATE.v4, PRIVATE.v6);
    scene.lab.node.nft(&format!(
        "table inet node_port {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                meta l4proto {{ tcp, udp }} th dport 30080 dnat ip to {v4}:{PORT}
                meta l4proto {{ tcp, udp }} th dport 30080 dnat ip6 to [{v6}]:{PORT}
            }}
        }}"
    ));
    for (family, transport) in families_and_transports() {
        assert_refused(
            scene
                .lab
                .internet
                .connect(transport, NODE.at(family, 30080)),
        );
    }
    assert_eq!(scene.byway.drops("exclusive"), 4);
}

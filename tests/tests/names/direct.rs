//! A virtual IP's traffic that no route takes, which goes direct to the true address.

use std::net::{IpAddr, SocketAddr};

use crate::scene::*;

const UNLISTED_PORT: u16 = 81;

fn with_virtual_ips() -> (Scene, Vec<IpAddr>, Server) {
    let scene = Scene::new();
    scene.lab.dns.set("one.example.com", &PUBLIC.both());
    let server = Server::start(&scene.lab.internet, PUBLIC, UNLISTED_PORT);
    let route = "match: one.example.com, address: virtual, ports: 80, via: tunnel";
    let scene = scene.start(&[route]);
    let addresses = scene.stub().resolve("one.example.com");
    (scene, addresses.into_iter().collect(), server)
}

#[test]
fn it_may_start_with_a_fragment_and_outlasts_an_edit() {
    let (scene, addresses, _server) = with_virtual_ips();
    let mut open = Vec::new();
    for address in addresses {
        let to = SocketAddr::new(address, UNLISTED_PORT);
        let socket = (scene.pod).socket(Family::of(address), socket2::Type::DGRAM, None);
        socket.connect(&to.into()).unwrap();
        echo(&socket, 4000).unwrap();
        scene.pod.ping(address).unwrap();
        open.push(scene.pod.connect(Tcp, to).unwrap());
    }
    scene.byway.apply(&config(&[&corp_route()]));
    for connection in open {
        assert_eq!(
            connection.seen.from.ip(),
            NODE.of(Family::of(connection.local().ip()))
        );
        connection.echo(1_000_000).unwrap();
    }
}

/// Leads the true address to another server, as kube-proxy does a load balancer's, and connects.
fn through_a_balancer() -> (Scene, Vec<Connection>, Server) {
    let (scene, addresses, _) = with_virtual_ips();
    let backend = PUBLIC.sibling(77);
    let server = Server::start(&scene.lab.internet, backend, UNLISTED_PORT + 1);
    for (kind, old, new) in [
        ("ip", PUBLIC.of(V4), backend.at(V4, UNLISTED_PORT + 1)),
        ("ip6", PUBLIC.of(V6), backend.at(V6, UNLISTED_PORT + 1)),
    ] {
        scene.lab.node.nft(&format!(
            "table {kind} balancer {{ chain first {{ type nat hook prerouting priority dstnat; \
             {kind} daddr {old} tcp dport {UNLISTED_PORT} dnat to {new}; }}; }}"
        ));
    }
    let connect = |&address: &IpAddr| {
        let to = SocketAddr::new(address, UNLISTED_PORT);
        let connection = scene.pod.connect(Tcp, to).unwrap();
        assert_eq!(connection.seen.to.ip(), backend.of(Family::of(address)));
        connection
    };
    let open = addresses.iter().map(connect).collect();
    (scene, open, server)
}

#[test]
fn it_follows_the_node_to_another_server_and_outlasts_the_agent() {
    let (mut scene, open, _server) = through_a_balancer();
    scene.byway.stop();
    scene.byway.start();
    for connection in open {
        connection.echo(100_000).unwrap();
    }
}

/// Flows that are hidden from the new agent stand for ones that the old programs make as it takes over.
#[test]
fn it_may_open_in_the_instant_when_agents_swap() {
    let (mut scene, open, _server) = through_a_balancer();
    let index = scene.byway.kernel_map("flows/FLOW_INDEX");
    let hidden = index.take_all();
    scene.byway.kill();
    wait_until(
        "an agent dies before it has seen the last old flows",
        || {
            scene.byway.start();
            scene.byway.kill();
            !scene.byway.was_sole_owner()
        },
    );
    hidden.iter().for_each(|(key, slot)| index.set(key, slot));
    for connection in open {
        connection.echo(100_000).unwrap();
    }
}

#[test]
fn the_firewalls_refusal_of_the_true_address_reaches_the_pod() {
    let (scene, addresses, _server) = with_virtual_ips();
    for answer in ["icmpx admin-prohibited", "tcp reset"] {
        scene.lab.node.nft(&format!(
            "table inet denials {{
                chain forward {{
                    type filter hook forward priority filter
                    ip daddr {} reject with {answer}
                    ip6 daddr {} reject with {answer}
                }}
            }}",
            PUBLIC.v4, PUBLIC.v6
        ));
        assert_refused(
            &scene.pod,
            &addresses.iter().copied().collect(),
            UNLISTED_PORT,
        );
        scene.lab.node.nft("delete table inet denials");
    }
}

#[test]
fn a_pod_with_no_hook_is_held_since_the_firewall_saw_only_the_virtual_ip() {
    let (mut scene, addresses, _server) = with_virtual_ips();
    scene.byway.kill();
    let late = scene.lab.pod();
    let arrived = Counter::new(&scene.lab.internet, &format!("th dport {UNLISTED_PORT}"));
    for address in addresses {
        let socket = late.socket(Family::of(address), socket2::Type::DGRAM, None);
        let to = SocketAddr::new(address, UNLISTED_PORT);
        socket.send_to(b"unjudged", &to.into()).unwrap();
    }
    wait_until("both are dropped", || {
        scene.byway.drops("unidentified_pod") == 2
    });
    assert_eq!(arrived.packets(), 0);
}

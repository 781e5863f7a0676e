//! What is particular to Cilium: its L7 proxy, its NodePorts and its own endpoint.

use std::net::UdpSocket;

use super::*;

const SELECTED: u32 = 0x01_1234;
const OTHER: u32 = 0x4321;
const UNKNOWN: u32 = 0x7777;

/// A socket of the node, marked as Cilium's proxy marks one for a pod with that security identity.
fn proxy_socket(node: &Node, identity: u32, family: Family, transport: Transport) -> Socket {
    let socket = (node.scene.lab.node).socket(family, transport.socket_type(), None);
    socket
        .set_mark(identity << 16 | 0xb00 | identity >> 16)
        .unwrap();
    socket
}

fn assert_proxy_is_held(node: &Node, identity: u32) {
    for family in Family::BOTH {
        let socket = proxy_socket(node, identity, family, Udp);
        let to = PRIVATE.at(family, PORT).into();
        wait_until("the proxy's datagram is held back", || {
            let before = node.scene.byway.drops("unidentified_pod");
            let _ = socket.send_to(b"proxied", &to);
            node.scene.byway.drops("unidentified_pod") > before
        });
    }
}

#[test]
fn what_its_proxy_dials_for_a_pod_is_routed_as_that_pods() {
    let node = Node::new(Cilium);
    assert_proxy_is_held(&node, SELECTED);
    let cache = IpCache::pin(&node.scene.lab);
    for (pod, identity) in [(&node.other, OTHER), (&node.selected, SELECTED)] {
        pod.address
            .both()
            .into_iter()
            .for_each(|it| cache.set(it, identity));
    }
    // TCP goes first, and tries again until the agent has read the identities.
    for (transport, family) in [(Tcp, V6), (Tcp, V4), (Udp, V4), (Udp, V6)] {
        for (identity, host) in [
            (SELECTED, node.scene.exit.servers.name()),
            (OTHER, "internet"),
        ] {
            let socket = proxy_socket(&node, identity, family, transport);
            let connection = Connection::open(socket, PUBLIC.at(family, PORT)).unwrap();
            assert_eq!(connection.seen.host, host);
            connection.echo(1000).unwrap();
        }
    }
    assert_proxy_is_held(&node, UNKNOWN);
    node.scene.assert_no_leak();
}

#[test]
fn an_identity_whose_pods_get_different_routes_is_held() {
    let node = Node::new(Cilium);
    let cache = IpCache::pin(&node.scene.lab);
    for pod in [&node.selected, &node.other] {
        pod.address
            .both()
            .into_iter()
            .for_each(|it| cache.set(it, SELECTED));
    }
    // The agent reads the identities anew for each pod.
    started(&node.scene, node.scene.lab.unplugged_pod(), "web");
    assert_proxy_is_held(&node, SELECTED);
    node.scene.assert_no_leak();
}

#[test]
fn a_node_ports_reply_keeps_its_path_though_no_hook_saw_the_pod_get_the_request() {
    let Node {
        mut scene,
        selected,
        ..
    } = Node::new(Cilium);
    let Dual { v4, v6 } = selected.address;
    scene.lab.node.nft(&format!(
        "table inet node_ports {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                meta nfproto ipv4 udp dport 30080 dnat ip to {v4}:{PORT}
                meta nfproto ipv6 udp dport 30080 dnat ip6 to [{v6}]:{PORT}
            }}
            chain forward {{
                type filter hook forward priority filter
                ct status dnat ct direction reply meta mark set 0x300
            }}
        }}"
    ));
    let _server = Server::start(&selected, selected.address, PORT);
    scene.byway.kill();
    tcx::Hook::new(&scene.lab.node, &selected.interface, tcx::Direction::Egress).detach_links();
    // A reply must not even be refused with the route.
    scene.exit.delete();
    for family in Family::BOTH {
        let socket = bind(&scene.lab.internet, Type::DGRAM, PUBLIC.at(family, 0));
        let connection = Connection::open(socket, NODE.at(family, 30080)).unwrap();
        connection.echo(1000).unwrap();
        // A new flow to that very client is no reply.
        assert_refused(selected.connect(Udp, connection.local()));
        assert!(scene.byway.drops("exit_down") > 0);
    }
}

/// With BPF host routing, the reply has no mark, and still has the pod's address at the uplink.
#[test]
fn a_reply_that_only_its_conntrack_knows_keeps_its_path() {
    let Node {
        scene, selected, ..
    } = &mut Node::new(CiliumHostRouting);
    let conntrack = Conntrack::pin(&scene.lab);
    // The agent looks for the tables anew for each pod.
    started(scene, scene.lab.unplugged_pod(), "web");
    scene.exit.delete();
    for family in Family::BOTH {
        let client = UdpSocket::from(bind(&scene.lab.internet, Type::DGRAM, PUBLIC.at(family, 0)));
        let (from, to) = (
            client.local_addr().unwrap(),
            selected.address.at(family, PORT),
        );
        let node_port = UdpSocket::from(bind(&scene.lab.node, Type::DGRAM, NODE.at(family, 30080)));
        client.send_to(b"request", NODE.at(family, 30080)).unwrap();
        node_port.recv(&mut [0; 16]).unwrap();
        conntrack.add_inbound(from, to);

        bind(selected, Type::DGRAM, to)
            .send_to(b"reply", &from.into())
            .unwrap();
        assert_eq!(client.recv_from(&mut [0; 16]).unwrap(), (5, to));
        // A new flow to that very client is no reply.
        assert_refused(selected.connect(Udp, from));
    }
}

#[test]
fn its_health_endpoint_causes_no_warning() {
    let Node { scene, .. } = &Node::new(Cilium);
    let mut health = scene.lab.unplugged_pod();
    health.interface = "lxc_health".to_owned();
    health.plug();
    scene.byway.wait_for_pod(&health);
    let stranger = scene.lab.pod();
    let problem = scene.byway.wait_for_code("pod_unidentified");
    let only_the_strangers = format!("{} (and 1 more)", stranger.address.v4);
    (scene.byway).wait_for_code_with("pod_unidentified", &only_the_strangers);
    assert!(!problem.message.contains(&health.address.v4.to_string()));
}

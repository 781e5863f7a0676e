//! Only the cluster's agents can use a gateway, and only for the pods that a route selects.

use std::{io::Read, net::UdpSocket, time::Duration};

use byway_tests::gateways;
use socket2::{Domain, Protocol, Socket, Type};

use crate::scene::*;

/// Ethernet, IPv4 and UDP.
const OUTER_LEN: usize = 14 + 20 + 8;
const OUT: u8 = 1;
const BACK: u8 = 2;

/// The UDP payload of the first wrapped packet of this kind that passes the host's `eth0` during `act`.
fn overhear(host: &Host, kind: u8, act: impl FnOnce()) -> Vec<u8> {
    let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let tap = host
        .enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)))
        .unwrap();
    tap.set_read_timeout(Some(PATIENCE)).unwrap();
    act();
    let mut frame = [0; 2000];
    loop {
        let len = (&tap).read(&mut frame).unwrap();
        if len > OUTER_LEN
            && frame[23] == 17
            && frame[36..38] == gateways::PORT.to_be_bytes()
            && frame[OUTER_LEN] == kind
        {
            return frame[OUTER_LEN..len].to_vec();
        }
    }
}

#[test]
fn neither_a_neighbour_nor_an_unselected_pod_gets_through_or_injects_a_reply() {
    let scene = Scene::new(Routed);
    let (unselected, neighbour) = (scene.lab.pod(), scene.lab.neighbour("neighbour", 50));
    let from = format!("from: {{cidrs: {}}}", scene.pod.address.v4);
    let scene = scene.start(&config(&source(FLOATING), &from));
    let (node, gateway) = (&scene.nodes[0], &scene.nodes[scene.holder()]);
    let send = |sender: &Host, to: Dual, payload: &[u8]| {
        let socket = UdpSocket::from(sender.socket(V4, Type::DGRAM, None));
        socket.send_to(payload, to.at(V4, gateways::PORT)).unwrap();
    };
    assert_eq!(
        unselected
            .connect(Tcp, PUBLIC.at(V4, PORT))
            .unwrap()
            .seen
            .from
            .ip(),
        NODE.v4
    );
    let connection = scene.pod.connect(Udp, PUBLIC.at(V4, PORT)).unwrap();
    // They have the right exit, address and format, which is more than a stranger would.
    let out = overhear(&node.host, OUT, || connection.echo(100).unwrap());
    let back = overhear(&gateway.host, BACK, || connection.echo(100).unwrap());
    let changed = |packet: &[u8], at: usize| {
        let mut packet = packet.to_vec();
        packet[at] ^= 2;
        packet
    };
    let (token, server_port) = (9, 16 + 20 + 3);

    let arrivals = Counter::new(
        &scene.lab.internet,
        &format!("ip saddr {} meta l4proto udp", FLOATING.v4),
    );
    let attempts = [
        (&neighbour, out.clone()),
        (&neighbour, changed(&out, token)),
        (&*unselected, changed(&out, token)),
        (&*unselected, changed(&out, server_port)),
    ];
    for (sender, packet) in &attempts {
        send(sender, gateway.address, packet);
    }
    wait_until("each is counted", || {
        gateway.byway.drops("gateway_forged") == attempts.len() as u64
    });
    assert_eq!(arrivals.packets(), 0);

    let (on_gateway, before) = (
        scene.lab.pod_on(&gateway.host),
        node.byway.drops("flow_gone"),
    );
    for sender in [&neighbour, &*on_gateway] {
        send(sender, node.address, &changed(&back, token));
    }
    wait_until("each is counted", || {
        node.byway.drops("flow_gone") == before + 2
    });
    connection
        .socket
        .set_read_timeout(Some(Duration::from_millis(50)))
        .unwrap();
    assert!((&connection.socket).read(&mut [0]).is_err());

    // Nor does the gateway route for whoever sends it plain packets.
    neighbour.ip(&format!(
        "route add {} via {}",
        PUBLIC.v4, gateway.address.v4
    ));
    assert_eq!(
        neighbour
            .connect(Tcp, PUBLIC.at(V4, PORT))
            .unwrap()
            .seen
            .from
            .ip(),
        NODE.sibling(50).v4
    );

    // The pod's own node judges it.
    node.host.nft(&format!(
        "table inet enforcer {{ chain forward {{ type filter hook forward priority 0; ip saddr {} tcp dport {PORT} reject; }}; }}",
        scene.pod.address.v4
    ));
    assert!(is_refused(scene.pod.connect(Tcp, PUBLIC.at(V4, PORT))));
}

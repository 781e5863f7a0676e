//! SCTP, GRE and ESP, which no flow can carry.

use socket2::Protocol;

use crate::support::*;

const PROTOCOLS: [i32; 3] = [libc::IPPROTO_SCTP, libc::IPPROTO_GRE, libc::IPPROTO_ESP];

fn send(sender: &Host, to: Dual, protocols: &[i32]) -> Vec<Socket> {
    let send = |(family, number): (Family, &i32)| {
        let socket = sender.socket(family, Type::RAW, Some(Protocol::from(*number)));
        socket.connect(&to.at(family, 0).into()).unwrap();
        socket.send(&[1; 32]).unwrap();
        socket
    };
    let all = Family::BOTH
        .into_iter()
        .flat_map(|family| protocols.iter().map(move |it| (family, it)));
    all.map(send).collect()
}

#[test]
fn they_are_refused_where_a_route_takes_the_whole_destination() {
    let mut scene =
        Scene::new(Routed, WireGuard).start(&private_route("via: tunnel, from: {host: true}"));
    for socket in send(&scene.pod, PRIVATE, &PROTOCOLS) {
        wait_for("the sender is told", || socket.take_error().unwrap());
    }
    assert_eq!(scene.byway.drops("other_protocol"), 6);

    scene.byway.kill();
    scene.lab.node.nft("flush ruleset");
    send(&scene.lab.pod(), PRIVATE, &PROTOCOLS);
    send(&scene.lab.node, PRIVATE, &[libc::IPPROTO_SCTP]);
    wait_until(
        "those of a pod with no hook, and the node's SCTP, are too",
        || scene.byway.drops("other_protocol") == 14,
    );
    scene.assert_no_leak();
}

#[test]
fn they_go_direct_for_a_route_with_ports_an_unselected_pod_and_the_nodes_tunnels() {
    let scene = Scene::new(Routed, Ethernet);
    let (other, public) = (scene.lab.pod(), list(PUBLIC));
    let scene = scene.start(&config(&[
        &format!("match: {public}, ports: 1-65535, via: tunnel"),
        &format!(
            "match: {public}, from: {{cidrs: {}, host: true}}, via: tunnel",
            list(other.address)
        ),
    ]));
    let arrived = arrivals(&scene.lab.internet, PUBLIC, "meta l4proto { 4, 50 }");
    send(&scene.pod, PUBLIC, &[libc::IPPROTO_ESP]);
    send(&scene.lab.node, PUBLIC, &[libc::IPPROTO_IPIP]);
    wait_until("all have arrived", || arrived.packets() == 4);
    assert_eq!(scene.byway.drops("other_protocol"), 0);
}

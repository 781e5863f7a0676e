//! A file's `Address` is the node's only inside the tunnel.

use byway_tests::lab::{
    Family, Server, Transport,
    addresses::{PRIVATE, PUBLIC},
    wait_until,
};

use crate::scene::{PORT, Scene};

/// The other holder comes after the tunnel, and is wired like a pod on a bridge or a neighbour.
pub fn it_may_be_a_pods_or_a_neighbours_too(scene: &Scene) {
    let (node, address) = (&scene.lab.node, scene.address());
    let twin = scene.lab.host("twin");
    node.become_gateway("twin", &twin, address);
    let _servers = [
        Server::start(&twin, address, PORT),
        Server::start(&scene.lab.internet, PUBLIC, PORT),
    ];
    node.nft("add rule inet masquerading postrouting iifname twin oifname eth0 masquerade");
    for family in Family::BOTH {
        for client in [node, &*scene.pod] {
            wait_until("the other holder answers", || {
                let connection = client.connect(Transport::Tcp, address.at(family, PORT));
                connection.is_ok_and(|it| it.seen.host == "twin")
            });
        }
        let unrouted = twin.connect(Transport::Tcp, PUBLIC.at(family, PORT));
        assert_eq!(unrouted.expect("its own traffic").seen.host, "internet");
    }

    for family in Family::BOTH {
        let closed = PRIVATE.at(family, PORT + 1);
        scene.configure(&scene.config(&format!("wireguard: {{secret: pool}}, probe: '{closed}'")));
        // Only an answer that reached the agent's socket, and not the other holder, says this.
        scene.wait_until_down(
            "probe_failed",
            &format!("{closed} fails (Connection refused"),
        );
    }
    scene.configure(&scene.config("wireguard: {secret: pool}"));
    scene.carries();
    node.ip("link delete twin");
}

/// Unlike a pod's, the node's replies pass the stack.
pub fn replies_pass_the_reverse_path_filter(scene: &Scene) {
    let node = &scene.lab.node;
    node.sysctl("ipv4/conf/all/rp_filter", "2");
    for family in Family::BOTH {
        let connection = node.connect(Transport::Tcp, PRIVATE.at(family, PORT));
        let seen = connection.expect("the node's own connection").seen;
        assert_eq!(seen.from.ip(), scene.address().of(family));
    }
}

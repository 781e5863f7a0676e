//! One key for the whole cluster, in use on one gateway at a time.

use byway_tests::{
    in_cluster::API_SERVICE,
    lab::{
        Byway, Family, Host, Transport,
        addresses::{NODE, PRIVATE},
        wait_for, wait_until,
    },
};
use serde_json::json;

use crate::scene::{ENDPOINT, FIRST_ENDPOINT, PORT, Scene};

fn has_device(node: &Host) -> bool {
    node.run("wg show interfaces").contains("bywg")
}

pub fn the_device_moves_and_its_connections_go_on(scene: &mut Scene) {
    let (first, second) = (scene.lab.node.clone(), scene.lab.node("node2", 3));
    let address = NODE.sibling(3).v4;
    first.nft("table ip api { chain out { type nat hook postrouting priority 0; oifname api masquerade; }; }");
    second.ip(&format!("route add {API_SERVICE} via {}", NODE.v4));
    scene.far.router.ip(&format!(
        "route add {address} via {}",
        FIRST_ENDPOINT.sibling(1).v4
    ));
    let pod = scene.lab.pod_on(&second);
    let mut other = Byway::on(&second, &scene.lab, &["--kube", "--node-name", "node2"]);
    other.launcher = scene.byway.launcher.clone();

    let edit = |node: &str, patch| scene.ask("PATCH", &format!("/api/v1/nodes/{node}"), &patch);
    for (node, address) in [("node1", NODE.v4), ("node2", address)] {
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        edit(
            &format!("{node}/status"),
            json!({"status": {"addresses": addresses}}),
        );
    }
    let labelled = json!({"metadata": {"labels": {"role": "egress"}}});
    edit("node1", labelled.clone());
    let file = scene.file();
    scene.store(&file.replace(ENDPOINT, &FIRST_ENDPOINT.v4.to_string()));
    scene.configure(&format!(
        "exits: {{office: {{gateway: role=egress, wireguard: {{secret: pool}}}}}}\n\
         routes: {{match: [{}, '{}'], via: office}}",
        PRIVATE.v4, PRIVATE.v6
    ));
    other.start();
    wait_until("the other node has the exit", || other.exits()[0].up);
    let ends = [&pod, &scene.pod].map(|pod| Family::BOTH.map(|family| (pod, family)));
    let open = Vec::from_iter(ends.into_iter().flatten().map(|(pod, family)| {
        let connect = || pod.connect(Transport::Tcp, PRIVATE.at(family, PORT)).ok();
        let connection = wait_for("a connection", connect);
        assert_eq!(connection.seen.from.ip(), scene.address().of(family));
        connection
    }));
    assert!(has_device(&first) && !has_device(&second));

    edit("node2", labelled);
    wait_until("the other node is a standby", || {
        let gateways = scene.exit().and_then(|it| it.gateway);
        let mut gateways = gateways.into_iter().flat_map(|it| it.gateways);
        gateways.any(|it| it.state == "standby")
    });
    assert!(has_device(&first) && !has_device(&second));

    edit("node1", json!({"spec": {"unschedulable": true}}));
    wait_until("the device has moved", || {
        has_device(&second) && !has_device(&first)
    });
    for connection in &open {
        connection.echo(20_000).expect("an open connection");
    }
    scene.lab.assert_no_leak();

    other.stop();
    other.cleanup();
    assert!(!has_device(&second));
    scene.store(&file);
}

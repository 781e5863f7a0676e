//! Which address the partner sees.

use std::{collections::BTreeSet, net::IpAddr};

use crate::scene::*;

fn many(scene: &Scene, family: Family) -> Vec<Connection> {
    (0..30)
        .map(|_| scene.pod.connect(Tcp, PUBLIC.at(family, PORT)).unwrap())
        .collect()
}

fn sources(connections: &[Connection]) -> BTreeSet<IpAddr> {
    connections.iter().map(|it| it.seen.from.ip()).collect()
}

#[test]
fn connections_are_spread_over_the_gateways_own_addresses() {
    let scene = Scene::new(Routed);
    let selected = format!(
        "from: {{cidrs: [{}/30, '{}/126']}}",
        POD_GATEWAY.sibling(0).v4,
        POD_GATEWAY.sibling(0).v6
    );
    let mut scene = scene.start(&config("", &selected));
    let [second, third] = [1, 2].map(|index| scene.nodes[index].address);
    for family in Family::BOTH {
        assert_eq!(
            sources(&many(&scene, family)),
            [second.of(family), third.of(family)].into()
        );
    }

    // A gateway's own pods take no hop, and its own traffic and servers are undisturbed.
    let gateway = &scene.nodes[1];
    let [local, unselected] = [(); 2].map(|()| scene.lab.pod_on(&gateway.host));
    gateway.byway.wait_for_pod(&unselected);
    let _own_server = Server::start(&gateway.host, second, 10250);
    for _ in 0..10 {
        for sender in [&local, &*unselected, &gateway.host] {
            assert_alive(&scene.open(sender, second));
        }
        scene
            .lab
            .internet
            .connect(Tcp, second.at(V4, 10250))
            .unwrap();
    }
    assert!(
        gateway
            .byway
            .flows()
            .iter()
            .any(|it| it.source.ip() == local.address.v4)
    );

    // One goes and comes back, and the other's connections do not notice.
    let (lost, kept): (Vec<_>, Vec<_>) = many(&scene, V4)
        .into_iter()
        .partition(|it| it.seen.from.ip() == third.v4);
    scene.cut_power(2);
    for connection in &lost {
        assert!(is_refused(std::io::Read::read(
            &mut &connection.socket,
            &mut [0]
        )));
    }
    assert_eq!(sources(&many(&scene, V4)), [second.of(V4)].into());
    assert_alive(&kept);
    scene.power_on(2);
    let both = many(&scene, V4);
    assert_eq!(sources(&both).len(), 2);
    assert_alive(&kept);

    // A cordoned one keeps what it has, and gets no more.
    scene.cluster.kubectl("cordon node3");
    wait_until("it drains", || {
        scene.nodes[0].exit().addresses == second.both()
    });
    assert_eq!(sources(&many(&scene, V4)), [second.of(V4)].into());
    assert_alive(&both);
    scene.assert_no_leak();
}

#[test]
fn several_exits_have_an_address_each_and_one_that_a_gateway_holds_stays_there() {
    let scene = Scene::new(Routed);
    let (held, other_floating) = (NODE.sibling(110), NODE.sibling(101));
    scene.nodes[2].host.bring_up("eth0", held);
    let pods = [scene.pod.clone(), scene.lab.pod(), scene.lab.pod()];
    let exits = [
        ("partner", FLOATING),
        ("second", other_floating),
        ("held", held),
    ];
    let each = |write: &dyn Fn(&Pod, &str, Dual) -> String| {
        let written = pods
            .iter()
            .zip(exits)
            .map(|(pod, (name, address))| write(pod, name, address));
        Vec::from_iter(written).join(", ")
    };
    let list = |Dual { v4, v6 }| format!("[{v4}, '{v6}']");
    let routes = format!(
        "exits: {{{}}}\nroutes: [{}]",
        each(&|_, name, address| format!("{name}: {{gateway: role=egress, {}}}", source(address))),
        each(&|pod, name, _| format!(
            "{{name: {name}, match: {}, from: {{cidrs: {}}}, via: {name}}}",
            list(PUBLIC),
            list(pod.address)
        )),
    );
    let scene = scene.start(&routes);
    wait_until("all are up", || {
        scene.nodes[0].byway.exits().iter().all(|it| it.up)
    });
    let open = Vec::from_iter(
        pods.iter()
            .zip(exits)
            .flat_map(|(pod, (_, address))| scene.open(pod, address)),
    );

    scene.cut_off(2);
    assert_alive(&open[..8]);
    wait_until("the held address is down", || {
        scene.nodes[0]
            .byway
            .exits()
            .iter()
            .any(|it| it.name == "held" && !it.up)
    });
    assert!(is_refused(pods[2].connect(Tcp, PUBLIC.at(V4, PORT))));
    scene.reconnect(2);
    assert_alive(&open);
    scene.assert_no_leak();
}

#[test]
fn source_with_no_gateway_chooses_among_the_nodes_addresses() {
    let lab = Lab::default();
    let (pod, alias) = (lab.pod(), NODE.sibling(20));
    let _server = Server::start(&lab.internet, PUBLIC, PORT);
    let routes = config(&source(alias), "").replace("gateway: role=egress", "interface: eth0");
    let byway = lab.agent(&routes);
    byway.wait_for_code("source_missing");
    assert!(is_refused(pod.connect(Tcp, PUBLIC.at(V4, PORT))));

    lab.node.bring_up("eth0", alias);
    wait_until("the exit is up", || {
        byway.exits()[0].addresses == alias.both()
    });
    for family in Family::BOTH {
        let connection = pod.connect(Tcp, PUBLIC.at(family, PORT)).unwrap();
        assert_eq!(connection.seen.from.ip(), alias.of(family));
    }

    byway.apply(&config("", ""));
    byway.wait_for_code_with("no_gateway", "needs a cluster");
    assert!(is_refused(pod.connect(Tcp, PUBLIC.at(V4, PORT))));
}

//! What even a route for everything leaves alone.

use crate::support::*;

const ELSEWHERE_IN_THE_CLUSTER: Dual = Dual::new([203, 0, 113, 7], [0x2001, 0xdb8, 0x113]);
const LINK_LOCAL: &str = "169.254.20.10";

fn everything(from: &str) -> String {
    config(&[&format!("match: {EVERYTHING}, via: tunnel{from}")])
}

fn entering_the_tunnel(scene: &Scene) -> Counter {
    let device = scene.exit.far_device();
    Counter::new(
        &scene.exit.router,
        &format!("iifname {device} meta l4proto {{ tcp, udp }}"),
    )
}

/// Those of `addresses` that `explain` says are never captured. It sends nothing to them.
fn never_captured<'a>(scene: &Scene, addresses: &[&'a str]) -> Vec<&'a str> {
    let is_spared = |address: &&str| {
        let pod = scene.pod.address;
        let source = pod.of(if address.contains(':') { V6 } else { V4 });
        let mut explain = scene.byway.command("explain");
        explain.args([&source.to_string(), *address, "-o", "json"]);
        let said: serde_json::Value = run(&mut explain, "").parse().unwrap();
        said["cause"] == "never_captured"
    };
    addresses.iter().copied().filter(is_spared).collect()
}

#[test]
fn a_clouds_addresses_are_left_alone_unless_they_may_be_another_hosts() {
    let everywhere = ["168.63.129.16", "fd00:ec2::254", "fd20:ce::254"];
    let (alibaba, aws) = (["100.100.100.200", "100.100.2.136"], ["10.8.0.2"]);
    let others = ["168.63.129.17", "10.8.0.53"];
    let all = [&everywhere[..], &alibaba, &aws, &others].concat();

    // With no name in the route, the agent asks no resolver.
    let mut scene = Scene::new(Routed, Ethernet);
    let node = scene.lab.node.clone();
    node.set_resolv_conf("nameserver 10.8.0.2\nnameserver 10.8.0.53\n");
    // The lab's node has its own mounts.
    node.run("mount -t tmpfs firmware /sys/class");
    node.run("mkdir -p /sys/class/dmi/id");
    scene.byway.write_config(&everything(""));
    for (vendor, own) in [
        ("QEMU\n", &[][..]),
        ("Alibaba Cloud\n", &alibaba),
        ("Amazon EC2\n", &aws),
    ] {
        node.enter(|| std::fs::write("/sys/class/dmi/id/sys_vendor", vendor).unwrap());
        scene.byway.start();
        assert_eq!(never_captured(&scene, &all), [&everywhere, own].concat());
        scene.byway.stop();
    }
}

#[test]
fn pods_services_and_the_node_are_left_alone_with_no_cluster_line() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        let (neighbour, node) = (scene.lab.pod(), scene.lab.node.clone());
        add_service(&node, neighbour.address);
        let own = [NODE, POD_GATEWAY, scene.exit.address];
        let _node_servers = own.map(|address| Server::start(&node, address, PORT));
        let _neighbour_server = Server::start(&neighbour, neighbour.address, PORT);
        // On a bridge, replies from a Service's backend must pass conntrack.
        node.sysctl("bridge/bridge-nf-call-iptables", "1");
        node.sysctl("bridge/bridge-nf-call-ip6tables", "1");
        let scene = scene.start(&everything(""));
        let tunnelled = entering_the_tunnel(&scene);

        for (family, transport) in families_and_transports() {
            let in_pods = [neighbour.address, SERVICE].map(|address| (address, neighbour.name()));
            for (address, host) in own
                .map(|address| (address, "node"))
                .into_iter()
                .chain(in_pods)
            {
                let connection = connected(&scene.pod, transport, address.at(family, PORT));
                assert_eq!(connection.seen.host, host);
                assert_eq!(connection.seen.from, connection.local());
                connection.echo(1000).unwrap();
            }
        }
        assert_eq!((tunnelled.packets(), scene.byway.flows().len()), (0, 0));
        scene.assert_carries(&scene.pod);
        assert!(tunnelled.packets() > 0);
    }
}

#[test]
fn cluster_ranges_and_link_local_addresses_are_left_alone() {
    let scene = Scene::new(Routed, WireGuard);
    let (internet, remote) = (&scene.lab.internet, ELSEWHERE_IN_THE_CLUSTER);
    internet.answer_for(DualNet {
        v4: "203.0.113.0/24",
        v6: "2001:db8:113::/48",
    });
    internet.ip(&format!("address add {LINK_LOCAL} dev lo"));
    let link_local = Dual {
        v4: LINK_LOCAL.parse().unwrap(),
        ..remote
    };
    let _servers = [
        Server::start(internet, remote, PORT),
        Server::start(internet, link_local, 81),
    ];
    add_service(&scene.lab.node, remote);
    let cluster = "cluster: [203.0.113.0/24, \"2001:db8:113::/48\"]\n".to_owned();
    let scene = scene.start(&(cluster + &everything(", from: {host: true}")));
    let tunnelled = entering_the_tunnel(&scene);

    for (family, transport) in families_and_transports() {
        direct(&scene.pod, transport, SERVICE.at(family, PORT))
            .echo(1000)
            .unwrap();
        for sender in [&scene.pod, &scene.lab.node] {
            direct(sender, transport, remote.at(family, PORT));
            direct(sender, transport, link_local.at(V4, 81));
        }
    }
    assert_eq!(tunnelled.packets(), 0);
    scene.assert_carries(&scene.pod);
}

#[test]
fn the_tunnels_transport_and_the_agents_lookups_are_left_alone() {
    const NAME: &str = "git.example.com";
    let scene = Scene::new(Routed, WireGuard);
    scene.lab.dns.set(NAME, &PRIVATE.both());
    let mut scene = scene.start(&config(&[
        &format!("match: {EVERYTHING}, from: {{host: true}}, via: tunnel"),
        &format!("match: {NAME}, via: tunnel"),
    ]));
    scene.assert_carries(&scene.lab.node);

    // A new tunnel shakes hands while the route refuses everything else.
    scene.exit.delete();
    scene.exit.create();
    scene.byway.wait_for_exit(&scene.exit);
    scene.assert_carries(&scene.pod);
    scene.assert_carries(&scene.lab.node);

    let asked = scene.lab.dns.queries_for(NAME);
    wait_until("the agent asks again", || {
        scene.lab.dns.queries_for(NAME) > asked
    });
    let flows = scene.byway.flows();
    assert!(
        flows
            .iter()
            .all(|flow| PRIVATE.both().contains(&flow.destination.ip())),
        "{flows:?}"
    );
    scene.assert_no_leak();
}

#[test]
fn a_name_that_resolves_into_the_cluster_captures_nothing() {
    let scene = Scene::new(Routed, Ethernet);
    let neighbour = scene.lab.pod();
    let _server = Server::start(&neighbour, neighbour.address, PORT);
    let answer = [neighbour.address.both(), PUBLIC.both(), PRIVATE.both()].concat();
    scene.lab.dns.set("git.example.com", &answer);
    let cluster = format!("cluster: {}\n", list(PUBLIC));
    let scene = scene.start(&(cluster + &config(&["match: git.example.com, via: tunnel"])));

    scene.assert_carries(&scene.pod);
    scene.assert_internet_works();
    for (family, transport) in families_and_transports() {
        let connection = connected(&scene.pod, transport, neighbour.address.at(family, PORT));
        assert_eq!(connection.seen.from, connection.local());
    }
}

#[test]
fn the_nodes_and_pods_that_the_overlay_leads_to_are_left_alone() {
    let scene = Scene::running(Ethernet);
    let node = &scene.lab.node;
    // The overlay's own packets would go to a host of the lab.
    let (peer, pod, elsewhere) = (PUBLIC.sibling(9).v4.to_string(), "10.250.1.9", "10.251.1.9");
    scene.byway.apply(&everything(""));
    let all = [&peer, pod, elsewhere];
    assert_eq!(never_captured(&scene, &all), [""; 0]);

    // As flannel does it, beside a VXLAN of the user's.
    node.ip("link add office up type vxlan id 2 dstport 4789
        route add 10.251.1.0/24 dev office
        link add flannel.1 up type vxlan id 1 dstport 8472 nolearning");
    node.run(&format!(
        "bridge fdb add 02:00:00:00:00:01 dev flannel.1 dst {peer}"
    ));
    node.ip("route add 10.250.1.0/24 dev flannel.1");
    wait_until("the other node is known", || {
        never_captured(&scene, &all) == all[..2]
    });
}

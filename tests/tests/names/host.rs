//! `from.host`: the node's own lookups, the agent's among them.

use std::fs;

use byway_tests::kube::Cluster;
use serde_json::{Value, json};

use crate::scene::*;

#[test]
fn the_nodes_lookups_are_answered_only_for_routes_from_the_host() {
    let scene = Scene::new();
    let node = scene.lab.node.clone();
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let registry = "registry.example.com";
    let mut scene = scene.start(&[
        &format!("match: {CORP}, from: {{host: true}}, via: tunnel"),
        &format!(
            "match: {registry}, to: {}, from: {{host: only}}, via: tunnel",
            PRIVATE.v4
        ),
        &format!("match: {UNROUTED}, address: virtual, via: tunnel"),
    ]);

    for (client, host) in Client::ALL.into_iter().zip(20..) {
        let (name, server) = (format!("n{host}.corp.example.com"), PRIVATE.sibling(host));
        scene.lab.dns.set(&name, &server.both());
        let _server = Server::start(&scene.exit.servers, server, PORT);
        assert_through(&scene.exit, &node, &client.lookup(&node, &name), server);
        assert_through(&scene.exit, &node, &client.lookup(&node, registry), PRIVATE);
        assert_eq!(client.lookup(&node, UNROUTED), set(PUBLIC), "{client:?}");
    }
    scene.assert_routed("pods.corp.example.com", OTHER, &scene.exit);
    // Cluster DNS's query leaves by the uplink with the node's address, and is not the node's.
    assert_eq!(scene.stub().code(registry), NXDomain);

    scene.byway.kill();
    let found = Client::Glibc.lookup(&node, registry);
    assert_through(&scene.exit, &node, &found, PRIVATE);
    assert_eq!(Client::Glibc.lookup(&node, UNROUTED), set(PUBLIC));
    scene.assert_no_leak();

    // The agent asks the node's own resolver, which is off the node: its queries must not come back.
    scene.byway.flags.clear();
    scene.byway.start();
    let found = Client::Glibc.lookup(&node, "later.corp.example.com");
    assert_through(&scene.exit, &node, &found, OTHER);
}

#[test]
fn where_the_nodes_lookups_cannot_be_answered_byway_says_so() {
    let mut scene = Scene::new();
    let _cache = node_local_cache(&scene.lab);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    scene.byway.flags = vec!["--resolver".into(), format!("{NODE_LOCAL}:53")];
    let scene = scene.start(&[&format!("match: {CORP}, from: {{host: true}}, via: tunnel")]);
    assert!(scene.warns_of("resolver"));
    scene.assert_routed("pods.corp.example.com", OTHER, &scene.exit);

    let mut check = scene.byway.command("check");
    let output = check.arg(&scene.byway.config_file).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
    assert!(printed.contains("lookups"), "{printed}");
}

#[test]
fn a_resolver_that_forwards_by_way_of_the_node_is_warned_of_with_a_fix_that_works() {
    let mut scene = Scene::with(Routed, ClusterDns::by_way_of_the_node);
    let _forwarder = node_forwarder(&scene.lab);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let route = |matched| format!("match: {matched}, from: {{host: true}}, via: tunnel");

    // An exact name shows the loop when it is looked up, and a wildcard never does.
    scene.byway.write_config(&config(&[&route(GIT)]));
    let agent = scene.byway.spawn_agent();
    wait_until("the loop is reported", || {
        agent.log().contains("forwards by way of this node")
    });
    wait_until("status has it too", || {
        scene.warns_of("forwards by way of this node")
    });
    drop(agent);

    scene
        .byway
        .write_config(&config(&[&route(GIT), &route(CORP)]));
    let printed = run(
        scene.byway.command("check").arg(&scene.byway.config_file),
        "",
    );
    assert!(printed.contains("forwards by way of the node"), "{printed}");

    scene.byway.flags = vec!["--resolver".into(), scene.lab.dns.address.to_string()];
    scene.byway.start();
    scene.assert_routed(GIT, PRIVATE, &scene.exit);
    scene.assert_routed("pods.corp.example.com", OTHER, &scene.exit);
}

#[test]
fn the_widest_route_with_a_dead_exit_lets_a_restarting_agent_reach_the_api_server() {
    const API: &str = "api.example.com";
    let lab = Lab::default();
    let cluster = Cluster::start(&lab);
    let _server = Server::start(&lab.internet, PUBLIC, PORT);
    // A load balancer off the node, so that the way to the API server is one that a route can take.
    lab.internet.nft(&format!(
        "table ip balancer {{
            chain in {{ type nat hook prerouting priority -100; tcp dport 6443 dnat to {}; }}
            chain out {{ type nat hook postrouting priority 100; tcp dport 6443 masquerade; }}
        }}",
        NODE.v4
    ));
    lab.dns.set(API, &[PUBLIC.sibling(43).of(V4)]);
    lab.dns.set(UNROUTED, &PUBLIC.both());
    let resolv_conf = format!(
        "search corp.example.com\nnameserver {}\noptions ndots:5\n",
        RESOLVER.v4
    );
    lab.node.set_resolv_conf(&resolv_conf);

    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    let server = &mut kubeconfig["clusters"][0]["cluster"];
    server["server"] = json!(format!("https://{API}:6443"));
    server["tls-server-name"] = json!("kubernetes.default.svc");
    let by_name = lab.dir().join("kubeconfig-by-name");
    fs::write(&by_name, kubeconfig.to_string()).unwrap();
    let mut byway = cluster.byway(&lab, "default");
    byway
        .launcher
        .push(format!("KUBECONFIG={}", by_name.display()));

    let save = |name: &str| {
        let route = format!(
            r#"name: {name}, match: ["*", 0.0.0.0/0, "::/0"], from: {{host: true}}, via: tunnel"#
        );
        cluster.apply_routes("default", "routes", &[("routes.yaml", &config(&[&route]))]);
    };
    let assert_in_force = |byway: &Byway, name: &str| {
        wait_until(&format!("the route is {name}"), || {
            byway.routes().iter().any(|route| route.name == name)
        });
        assert_refused(&lab.node, &set(PUBLIC), PORT);
    };
    save("first");
    byway.start();
    assert_in_force(&byway, "first");

    byway.kill();
    save("second");
    byway.start();
    assert_in_force(&byway, "second");

    // A managed control plane's addresses change, also while no agent is there to see it.
    byway.kill();
    lab.dns.set(API, &[PUBLIC.sibling(44).of(V4)]);
    lab.internet.nft(&format!(
        "table ip retired {{
            chain in {{ type filter hook prerouting priority -300; ip daddr {} reject; }}
        }}",
        PUBLIC.sibling(43).v4
    ));
    save("third");
    byway.start();
    assert_in_force(&byway, "third");
}

#[test]
fn no_route_takes_the_name_or_the_address_by_which_kubelets_reach_the_api_server() {
    let lab = Lab::default();
    let cluster = Cluster::start(&lab);
    let kubeconfig = "clusters: [{name: default, cluster: {server: 'https://EKS.example.com'}}]";
    let sources = [
        (
            "kubeadm-config",
            "controlPlaneEndpoint: lb.example.com:6443",
            "lb.example.com",
            PUBLIC.sibling(43),
        ),
        (
            "kube-proxy",
            kubeconfig,
            "eks.example.com",
            PUBLIC.sibling(44),
        ),
    ];
    let _servers = sources.map(|(configmap, text, name, address)| {
        let metadata = json!({"namespace": "kube-system", "name": configmap});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"key": text}}));
        lab.dns.set(name, &address.both());
        Server::start(&lab.internet, address, PORT)
    });
    let _other = Server::start(&lab.internet, PUBLIC, PORT);
    lab.node
        .set_resolv_conf(&format!("nameserver {}\n", RESOLVER.v4));
    // The exit has no device, so all that the route takes is refused.
    let route = r#"match: ["*.example.com", 0.0.0.0/0, "::/0"], from: {host: true}, address: virtual, via: tunnel"#;
    cluster.apply_routes("default", "routes", &[("routes.yaml", &config(&[route]))]);
    let mut byway = cluster.byway(&lab, "default");
    byway.start();

    assert_refused(&lab.node, &set(PUBLIC), PORT);
    for (_, _, name, address) in sources {
        let found = Stub::new(&lab.node, lab.dns.address).resolve(name);
        assert_eq!(found, set(address), "{name}");
        for family in Family::BOTH {
            let connection = lab.node.connect(Tcp, address.at(family, PORT)).unwrap();
            assert_eq!(connection.seen.host, "internet");
        }
    }
}

/// No ConfigMap gives the kubelets' name on k3s or AKS, but the certificate must have it.
#[test]
fn no_route_of_the_nodes_takes_a_name_in_the_api_servers_certificate() {
    const CERTIFIED: &str = "kubernetes.default";
    let lab = Lab::default();
    let cluster = Cluster::start(&lab);
    lab.dns.set("*.default", &PUBLIC.both());
    let _server = Server::start(&lab.internet, PUBLIC, PORT);
    lab.node
        .set_resolv_conf(&format!("nameserver {}\n", RESOLVER.v4));
    let route = r#"match: "*.default", from: {host: true}, address: virtual, via: tunnel"#;
    cluster.apply_routes("default", "routes", &[("routes.yaml", &config(&[route]))]);
    let mut byway = cluster.byway(&lab, "default");
    byway.start();
    let stub = Stub::new(&lab.node, lab.dns.address);
    assert_in_pools(&stub.resolve("other.default"), DEFAULT_POOLS);
    byway.kill();
    assert_eq!(stub.resolve(CERTIFIED), set(PUBLIC));
    assert_direct(&lab.node, &set(PUBLIC), PORT);
}

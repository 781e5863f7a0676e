//! What pods see.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use byway_tests::git;
use byway_tests::lab::addresses::{INTERNET, NODE, PRIVATE};
use byway_tests::lab::{Counter, PATIENCE, Seen, Transport};
use byway_tests::node::pod::{self, Pod};
use serde_json::json;

use crate::scene::{PORT, Scene};

pub fn only_selected_pods_clone(scene: &Scene) {
    let script = format!(
        "cd $(mktemp -dp /); git clone -q {}; cat repo/README",
        git::URL
    );
    let clone = |pod| scene.node.exec(pod, &script);
    let leaked = scene.lab.leaked();
    assert_eq!(clone(&scene.selected).as_deref(), Ok(git::README));
    assert_eq!(scene.lab.leaked(), leaked);
    let login = format!(
        "Accepted publickey for git from {}",
        scene.tunnel.address.v4
    );
    assert!(scene.git.log().contains(&login), "{}", scene.git.log());

    for pod in [&scene.unlabelled, &scene.outsider] {
        let leaked = scene.lab.leaked();
        let complaint = clone(pod).expect_err(&pod.name);
        assert!(complaint.contains("Network is unreachable"), "{complaint}");
        assert!(
            scene.lab.leaked() > leaked,
            "{} did not go direct",
            pod.name
        );
    }
}

pub fn a_new_pods_first_connection_works(scene: &Scene) {
    let (node, leaked) = (&scene.node, scene.lab.leaked());
    let protocols = ["tcp", "udp"];
    for protocol in protocols {
        let mut pod = pod::manifest("ci", protocol, &[]);
        pod["metadata"]["labels"] = json!({"git": "allowed", "new": "true"});
        pod["spec"]["restartPolicy"] = json!("Never");
        let script = format!(
            "exec 3<>/dev/{protocol}/{}/{PORT}; printf 'who?' >&3; timeout 30 head -n1 <&3",
            PRIVATE.v4
        );
        pod["spec"]["containers"][0]["command"] = json!(["bash", "-ec", script]);
        node.apply(&pod);
    }
    for protocol in protocols {
        node.wait_until("the pod ends", || {
            let query = format!("-n ci get pod {protocol} -o jsonpath={{.status.phase}}");
            matches!(node.kubectl(&query).as_str(), "Succeeded" | "Failed")
        });
        let printed = node.kubectl(&format!("-n ci logs {protocol}"));
        let seen: Seen = serde_json::from_str(&printed)
            .unwrap_or_else(|_| panic!("no answer over {protocol}: {printed}"));
        assert_eq!(seen.from.ip(), scene.tunnel.address.v4);
    }
    assert_eq!(scene.lab.leaked(), leaked);
    node.kubectl("-n ci delete pods --selector=new");
}

pub fn a_label_change_applies_to_new_connections(scene: &Scene) {
    let (node, pod) = (&scene.node, &scene.unlabelled);
    node.kubectl("-n ci label pod unlabelled git=allowed");
    scene.wait_until_routed(pod);
    node.kubectl("-n ci label pod unlabelled git-");
    node.wait_until("the pod goes direct again", || !scene.is_routed(pod));
    assert!(scene.is_routed(&scene.selected));
}

/// The rules are an enforcer's for an egress policy that allows only port 22 of the tailnet. They sit
/// on the hook where kube-network-policies has its own, the last before the masquerade.
pub fn network_policy_holds(scene: &Scene) {
    let (pod, node) = (&scene.selected, &scene.lab.node);
    node.nft(&format!(
        "table inet enforcer {{
            chain egress {{
                type filter hook postrouting priority srcnat - 5
                ct state established,related accept
                ip saddr {} ip daddr 100.64.0.0/16 tcp dport 22 accept
                ip saddr {0} counter drop
            }}
        }}",
        pod.address
    ));
    // byway remembers for a moment that a connection was admitted.
    let attempt = |transport| pod.connect_within(Duration::from_secs(2), transport, scene.server());
    scene
        .node
        .wait_until("the policy applies", || attempt(Transport::Tcp).is_err());

    let arrivals = Counter::new(
        &scene.tunnel.servers,
        &format!("tcp flags syn tcp dport {PORT}; udp dport {PORT}"),
    );
    let leaked = scene.lab.leaked();
    for transport in Transport::BOTH {
        attempt(transport).expect_err("a denied connection");
    }
    assert_eq!((arrivals.packets(), scene.lab.leaked()), (0, leaked));
    let rules = node.run("nft list table inet enforcer");
    assert!(!rules.contains("packets 0 "), "{rules}");
    reach(pod, (PRIVATE.v4, 22).into());

    node.nft("delete table inet enforcer");
    assert!(scene.is_routed(pod));
}

pub fn a_wide_route_spares_the_cluster(scene: &Scene) {
    let (node, client, server) = (&scene.node, &scene.unlabelled, &scene.outsider);
    scene.kubectl_file("apply", "examples/tailnet.yaml");
    scene.wait_until_routed(client);

    let tunnelled = Counter::new(
        &scene.tunnel.router,
        "ip daddr 100.96.0.0/16; tcp dport 8080",
    );
    let in_pod = server
        .enter(|| TcpListener::bind("0.0.0.0:8080"))
        .expect("a port");
    let on_node = scene
        .lab
        .node
        .enter(|| TcpListener::bind("0.0.0.0:8080"))
        .expect("a port");
    node.kubectl("-n web expose pod outsider --port=80 --target-port=8080");
    node.wait_until("the Service answers, by its name", || {
        node.exec(client, "timeout 2 bash -c ': </dev/tcp/outsider.web/80'")
            .is_ok()
    });
    reach(client, (server.address, 8080).into());
    reach(client, (NODE.v4, 8080).into());
    // The node's address on the pod's link is inside the range too.
    reach(client, "100.96.0.1:8080".parse().expect("an address"));
    for listener in [&in_pod, &in_pod, &on_node, &on_node] {
        assert_eq!(listener.accept().expect("a client").1.ip(), client.address);
    }
    let from_node = || TcpStream::connect_timeout(&(server.address, 8080).into(), PATIENCE);
    scene
        .lab
        .node
        .enter(from_node)
        .expect("the node reaches a pod");
    assert_eq!(tunnelled.packets(), 0);
    scene.kubectl_file("delete", "examples/tailnet.yaml");
}

pub fn a_macvlan_pod_is_reported(scene: &Scene) {
    let node = &scene.node;
    let mentions_it = || scene.status().has_code("pod_interface_missing");
    assert!(!mentions_it());
    node.set_cni(
        json!({"type": "macvlan", "master": "eth0"}),
        json!({"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "gateway": INTERNET.v4}),
    );
    node.apply(&pod::manifest("ci", "on-macvlan", &[]));
    let pod = node.running("ci", "on-macvlan");
    assert_eq!(pod.address, NODE.sibling(100).v4);
    node.wait_until("status reports it", mentions_it);
    node.kubectl("-n ci delete pod on-macvlan");
}

#[track_caller]
fn reach(pod: &Pod, to: SocketAddr) {
    let connection = pod.enter(|| TcpStream::connect_timeout(&to, PATIENCE));
    connection.unwrap_or_else(|error| panic!("{} to {to}: {error}", pod.name));
}

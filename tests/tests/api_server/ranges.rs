//! Other nodes and the CNI's pools, under a route for everything. `explain` sends nothing to them.

use std::fs;

use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::{Byway, Family, run, wait_until};
use serde_json::{Value, json};

use crate::managed::ensure_chart;
use crate::scene::Scene;

/// Those of `addresses` that the route takes.
fn captured<'a>(scene: &Scene, addresses: &[&'a str]) -> Vec<&'a str> {
    let is_captured = |address: &&str| {
        let family = if address.contains(':') {
            Family::V6
        } else {
            Family::V4
        };
        let source = scene.pod.address.of(family).to_string();
        let mut explain = scene.byway.command("explain");
        explain.args([&source, *address, "-o", "json"]);
        let said: Value = run(&mut explain, "").parse().unwrap();
        said["cause"] != "never_captured"
    };
    addresses.iter().copied().filter(is_captured).collect()
}

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)})
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn node(name: &str, address: &str) -> Value {
    let mut node = object("v1", "Node", name, json!({}));
    node["status"] = json!({"addresses": [{"type": "InternalIP", "address": address}]});
    node
}

fn define_kinds(scene: &Scene) {
    let kinds = [
        ("crd.projectcalico.org", "v1", "IPPool"),
        ("cilium.io", "v2alpha1", "CiliumPodIPPool"),
        ("cilium.io", "v2", "CiliumNode"),
        ("config.openshift.io", "v1", "Network"),
    ];
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    scene.cluster.apply(&list(kinds.map(|(group, version, kind)| {
        let plural = format!("{}s", kind.to_lowercase());
        let spec = json!({
            "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        });
        let name = format!("{plural}.{group}");
        object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name, spec)
    })));
    scene
        .cluster
        .kubectl("wait --for=condition=Established crd --all");
}

pub fn the_cnis_pools_are_never_captured(scene: &mut Scene) {
    ensure_chart(scene);
    define_kinds(scene);
    let calico = |name, spec| object("crd.projectcalico.org/v1", "IPPool", name, spec);
    let multi_pool =
        json!({"ipv4": {"cidrs": ["172.21.0.0/16"]}, "ipv6": {"cidrs": ["fd21::/64"]}});
    let openshift =
        json!({"clusterNetwork": [{"cidr": "172.22.0.0/16"}], "serviceNetwork": ["172.23.0.0/16"]});
    scene.cluster.apply(&list([
        calico(
            "pods",
            json!({"cidr": "172.20.0.0/16", "allowedUses": ["Workload", "Tunnel"]}),
        ),
        calico("no-nat", json!({"cidr": "172.28.0.0/16", "disabled": true})),
        calico(
            "no-node",
            json!({"cidr": "172.29.0.0/16", "nodeSelector": "!all()"}),
        ),
        calico(
            "balancers",
            json!({"cidr": "172.30.0.0/16", "allowedUses": ["LoadBalancer"]}),
        ),
        object("cilium.io/v2alpha1", "CiliumPodIPPool", "more", multi_pool),
        object("config.openshift.io/v1", "Network", "cluster", openshift),
        json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"namespace": "kube-system", "name": "cilium-config"},
            "data": {"ipam": "cluster-pool", "cluster-pool-ipv4-cidr": "10.0.0.0/8 172.24.0.0/16",
                     "cluster-pool-ipv6-cidr": "fd24::/104"},
        }),
    ]));
    scene.route("git", r#"[0.0.0.0/0, "::/0"]"#);
    scene.byway.start();
    let pools = [
        "172.20.0.9",
        "172.21.0.9",
        "fd21::9",
        "172.22.0.9",
        "172.23.0.9",
        "172.24.0.9",
        "fd24::9",
    ];
    let outside = ["172.28.0.9", "172.29.0.9", "172.30.0.9", "10.20.0.9"];
    assert_eq!(captured(scene, &[&pools[..], &outside].concat()), outside);
}

pub fn other_nodes_are_never_captured_while_they_exist(scene: &Scene) {
    let its = [
        "172.16.0.2",
        "172.16.1.2",
        "172.17.2.9",
        "fd17:2::9",
        "10.20.2.9",
        "10.20.3.9",
    ];
    assert_eq!(captured(scene, &its), its);
    let mut joiner = node("joiner", its[0]);
    joiner["metadata"]["annotations"] = json!({"projectcalico.org/IPv4Address": "172.16.1.2/24"});
    joiner["spec"] =
        json!({"podCIDR": "172.17.2.0/24", "podCIDRs": ["172.17.2.0/24", "fd17:2::/64"]});
    let ipam = json!({"podCIDRs": ["10.20.2.0/24"], "pools": {"allocated": [{"cidrs": ["10.20.3.0/24"]}]}});
    let cilium = object(
        "cilium.io/v2",
        "CiliumNode",
        "joiner",
        json!({"ipam": ipam}),
    );
    scene.cluster.apply(&list([joiner, cilium]));
    wait_until("the node is left alone", || {
        captured(scene, &its).is_empty()
    });
    let neighbours = ["172.16.1.3", "10.20.4.9"];
    assert_eq!(captured(scene, &neighbours), neighbours);

    scene.cluster.kubectl("delete node joiner");
    wait_until("its addresses are routed again", || {
        captured(scene, &its) == its
    });
    assert!(scene.requests("update leases").is_empty());
}

fn knows(byway: &Byway, address: &str) -> bool {
    let view = fs::read_to_string(byway.state_dir.join("cluster.json"));
    view.is_ok_and(|view| view.contains(&format!("\"{address}/32\"")))
}

fn leader(scene: &Scene) -> String {
    scene.cluster.kubectl(&format!("-n {NAMESPACE} get lease byway-nodes --ignore-not-found -o jsonpath={{.spec.holderIdentity}}"))
}

pub fn in_a_large_cluster_one_agent_watches_the_nodes_for_all(scene: &mut Scene) {
    // More than one page of a list, with addresses that do not aggregate.
    let many = (0..110).map(|number| node(&format!("many{number}"), &format!("172.18.{number}.2")));
    let mut create = scene.cluster.command();
    run(
        create.args(["create", "--validate=false", "-f", "-"]),
        &list(many).to_string(),
    );
    wait_until("the only agent leads", || leader(scene) == NODE_NAME);
    let join = |scene: &Scene, address: &str| {
        scene
            .cluster
            .apply(&node(&format!("at-{address}"), address));
    };
    join(scene, "172.19.0.2");
    wait_until("the leader knows every node", || {
        captured(scene, &["172.18.0.2", "172.18.99.2", "172.19.0.2"]).is_empty()
    });

    // A follower knows them when it is first ready, and has not listed them.
    let listings = |scene: &Scene| {
        let lists = scene.requests("list nodes").into_iter();
        lists.filter(|it| it.uri.contains("limit=100")).count()
    };
    let before = listings(scene);
    let (mut follower, _host) = in_cluster::other_node(&scene.lab, 2);
    follower.start();
    assert!((0..110).all(|number| knows(&follower, &format!("172.18.{number}.2"))));

    let shard_writes = |scene: &Scene| {
        let writes = scene.requests("update leases").into_iter();
        writes.filter(|it| it.uri.contains("byway-nodes-")).count()
    };
    let written = shard_writes(scene);
    join(scene, "172.19.1.2");
    wait_until("the follower hears of it", || {
        knows(&follower, "172.19.1.2")
    });
    assert_eq!(
        (listings(scene), shard_writes(scene)),
        (before, written + 1)
    );

    // The leader dies. Its Lease is made to look old, to save waiting for that.
    scene.byway.kill();
    scene
        .cluster
        .kubectl(&format!(r#"-n {NAMESPACE} patch lease byway-nodes -p {{"spec":{{"renewTime":"2020-01-01T00:00:00.000000Z"}}}}"#));
    join(scene, "172.19.2.2");
    scene.cluster.kubectl("delete node many0");
    wait_until("the follower has taken over", || {
        knows(&follower, "172.19.2.2") && !knows(&follower, "172.18.0.2")
    });
    assert_eq!(leader(scene), "node2");
    assert!(!follower.has_code("api_failing") && !follower.has_code("api_forbidden"));
}

pub fn an_uninstall_removes_the_leases(scene: &Scene) {
    let leases = || {
        scene
            .cluster
            .kubectl(&format!("-n {NAMESPACE} get leases -o name"))
    };
    assert!(leases().contains("byway-nodes-31"));
    // No controller runs here, so say that the rollout has ended.
    scene
        .cluster
        .kubectl(&format!(r#"-n {NAMESPACE} patch daemonset byway --subresource=status -p {{"status":{{"observedGeneration":99}}}}"#));
    let administrator = scene.cluster.byway(&scene.lab, NAMESPACE);
    run(
        administrator
            .command("uninstall")
            .args(["--namespace", NAMESPACE]),
        "",
    );
    assert_eq!(leases(), "");
}

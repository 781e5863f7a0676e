//! What the agent reads of the cluster, and what it does when it may not.

use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::addresses::{PRIVATE, PRIVATE_NET};
use byway_tests::lab::{Dual, wait_until};
use serde_json::json;

use crate::scene::Scene;

fn in_subnet(subnet: u8) -> Dual {
    Dual::new([100, 64, subnet, 7], [0; 3])
}

pub fn the_clusters_ranges_are_never_captured(scene: &mut Scene) {
    let system = |name: &str| json!({"namespace": "kube-system", "name": name});
    scene.cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": system("kube-proxy"),
         "data": {"config.conf": "clusterCIDR: 100.64.1.0/24,fd00:1::/64\nmode: \"\"\n"}},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": system("kubeadm-config"),
         "data": {"ClusterConfiguration": "networking:\n  podSubnet: 100.64.2.0/24\n"}},
        {"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": {"name": "more"},
         "spec": {"cidrs": ["100.64.3.0/24"]}},
        {"apiVersion": "v1", "kind": "Service", "metadata": system("kube-dns"),
         "spec": {"clusterIP": "10.96.0.10", "ports": [{"port": 53}]}},
    ]}));
    scene.route("wide", PRIVATE_NET.v4);
    scene.byway.start();
    scene.byway.wait_for_pod(&scene.pod);
    let routed = |scene: &Scene| -> Vec<u8> {
        (0..=5)
            .filter(|subnet| scene.is_routed(in_subnet(*subnet)))
            .collect()
    };
    assert_eq!(routed(scene), [0, 4, 5]);
    let view = scene.stored_view();
    assert_eq!(view["cluster_dns"], "10.96.0.10");
    assert_eq!(view["api_endpoints"], json!(["192.0.2.2"]));

    for patch in [
        r#"--patch {"spec":{"podCIDRs":["100.64.4.0/24"],"podCIDR":"100.64.4.0/24"}}"#,
        r#"--subresource status --patch {"status":{"addresses":[{"type":"ExternalIP","address":"100.64.5.7"}]}}"#,
    ] {
        scene
            .cluster
            .kubectl(&format!("patch node {NODE_NAME} {patch}"));
    }
    wait_until("the Node's ranges are left alone", || routed(scene) == [0]);

    // The stored view must protect them too.
    wait_until("they are stored", || {
        scene.stored_view().to_string().contains("100.64.5.7")
    });
    scene.byway.kill();
    let mut cut_off = in_cluster::byway(&scene.lab);
    cut_off
        .launcher
        .push("KUBERNETES_SERVICE_PORT=1".to_owned());
    let revision = cut_off.status().revision;
    let agent = cut_off.spawn_agent();
    wait_until("an agent that is cut off has written its tables", || {
        cut_off.status().revision > revision
    });
    let status = cut_off.status();
    assert!(
        !status.ready && status.last_sync_age_seconds.is_some(),
        "{status:?}"
    );
    assert_eq!(routed(scene), [0]);
    drop(agent);
    scene.byway.start();
}

pub fn only_the_own_nodes_pods_are_followed(scene: &mut Scene) {
    scene.ensure_agent();
    let pod = |name: &str, node: &str, is_on_host: bool| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": NAMESPACE, "name": name},
            "spec": {"nodeName": node, "hostNetwork": is_on_host, "serviceAccountName": "byway",
                     "containers": [{"name": "a", "image": "a"}]},
        })
    };
    scene.cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        pod("elsewhere", "node2", false), pod("on-host", NODE_NAME, true), pod("here", NODE_NAME, false),
    ]}));
    let on_pod = |verb: &str, rest: &str| {
        scene
            .cluster
            .kubectl(&format!("{verb} pod here --namespace {NAMESPACE} {rest}"))
    };
    on_pod("label", "app=git");
    wait_until("the label is seen", || {
        scene.stored_view()["pods"][0]["labels"]["app"] == "git"
    });
    assert_eq!(scene.stored_view()["pods"].as_array().unwrap().len(), 1);

    on_pod(
        "patch",
        r#"--subresource status --patch {"status":{"phase":"Succeeded"}}"#,
    );
    wait_until("the finished pod is gone", || {
        scene.stored_view()["pods"] == json!([])
    });
}

pub fn teams_configmaps_are_followed_only_on_request(scene: &mut Scene) {
    scene
        .cluster
        .apply_routes("default", "team", &[("routes", "mtach: 1")]);
    let is_seen = |scene: &Scene| {
        let problems = scene.byway.status().problems;
        problems
            .iter()
            .any(|it| it.configmap.as_deref() == Some("default/team"))
    };
    scene.ensure_no_agent();
    scene.route("wide", PRIVATE_NET.v4);
    scene.byway.flags.push("--teams".to_owned());
    scene.byway.start();
    assert!(is_seen(scene) && scene.is_routed(PRIVATE));

    scene.byway.stop();
    scene.byway.flags.pop();
    scene.byway.start();
    assert!(!is_seen(scene));
}

pub fn a_missing_node_or_permission_is_only_a_warning(scene: &mut Scene) {
    scene.ensure_no_agent();
    scene.cluster.kubectl(&format!("delete node {NODE_NAME}"));
    scene.byway.start();
    assert!(scene.byway.has_code("node_not_found"));
    scene.byway.stop();

    in_cluster::allow_only(&scene.cluster, &in_cluster::rules()[..1]);
    scene.route("wide", PRIVATE.sibling(1).v4);
    scene.byway.start();
    assert_eq!(scene.routed_hosts(), [1]);
    for words in ["this node's pods", "this Node", "put Events"] {
        scene.byway.wait_for_code_with("api_forbidden", words);
    }
    let status = scene.byway.status();
    assert!(status.ready && status.last_sync_age_seconds.is_some());
    assert!(status.has_code("api_forbidden"), "{status:?}");

    in_cluster::allow_only(&scene.cluster, &in_cluster::rules());
    wait_until("the warnings clear", || {
        !scene.byway.has_code("api_forbidden")
    });
}

//! The chart, with its own role and admission policy, on what managed clusters do differently.

use std::fs;

use byway_tests::chart::render;
use byway_tests::dns::{Client, ClusterDns, NODE_LOCAL};
use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::addresses::{PRIVATE, SERVICE};
use byway_tests::lab::{Dns, wait_until};
use byway_tests::node::outcome;
use serde_json::{Value, json};

use crate::scene::Scene;

const TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/byway-not-ready";

pub fn scene_with_gkes_admission() -> Scene {
    let classes = ["system-node-critical", "system-cluster-critical"];
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": classes});
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": {
            "apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
            "limitedResources": [{"resource": "pods", "matchScopes": [scope]}],
        }}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, admission.to_string()).unwrap();
    Scene::with_flags(vec![format!(
        "--admission-control-config-file={}",
        file.path().display()
    )])
}

fn install(scene: &Scene, mut values: Value) {
    values["uninstall"]["renderHook"] = json!(true);
    scene.cluster.apply_text(&render(values).unwrap());
}

/// Unless an earlier scenario has installed it.
pub fn ensure_chart(scene: &Scene) {
    let get = format!("-n {NAMESPACE} get daemonsets -o name");
    if scene.cluster.kubectl(&get).is_empty() {
        install(scene, json!({}));
    }
}

fn pod_spec(scene: &Scene, workload: &str) -> Value {
    let get = format!("-n {NAMESPACE} get {workload} -o jsonpath={{.spec.template.spec}}");
    scene.cluster.kubectl(&get).parse().unwrap()
}

/// As the workload's controller would. The error is the API server's.
fn create_pod(scene: &Scene, spec: &Value) -> Result<String, String> {
    let metadata = json!({"namespace": NAMESPACE, "generateName": "pod-"});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    let file = scene.lab.dir().join("pod.json");
    fs::write(&file, pod.to_string()).unwrap();
    outcome(
        scene
            .cluster
            .command()
            .args(["create", "--validate=false", "-f"])
            .arg(file),
    )
}

pub fn the_quota_admits_the_charts_pods_and_limits_none(scene: &Scene) {
    install(scene, json!({"priorityClassQuota": false}));
    let pods = ["daemonset/byway", "job/byway-uninstall"].map(|it| pod_spec(scene, it));
    let refusal = create_pod(scene, &pods[0]).unwrap_err();
    assert!(refusal.contains("insufficient quota"), "{refusal}");

    // No controller runs here, and a quota with a limit admits nothing until one has counted.
    install(scene, json!({}));
    for pod in &pods {
        wait_until("the pod is admitted", || create_pod(scene, pod).is_ok());
    }
    let containers = json!([{"name": "a", "image": "a"}]);
    create_pod(
        scene,
        &json!({"serviceAccountName": "byway", "containers": containers}),
    )
    .unwrap();
}

pub fn the_chosen_taint_is_removed_under_the_admission_policy(scene: &mut Scene) {
    ensure_chart(scene);
    // A Job's pod cannot be changed.
    scene
        .cluster
        .kubectl(&format!("-n {NAMESPACE} delete job byway-uninstall"));
    install(scene, json!({"taint": {"key": TAINT}}));
    let arguments = pod_spec(scene, "daemonset/byway")["containers"][0]["args"].take();
    let arguments: Vec<String> = serde_json::from_value(arguments).unwrap();
    let flag = arguments.into_iter().filter(|it| it.contains("taint"));
    scene.byway.flags.extend(flag);
    scene.cluster.kubectl(&format!(
        "taint node {NODE_NAME} {TAINT}:NoSchedule byway/not-ready:NoSchedule"
    ));

    in_cluster::bind_token_to_node(&scene.lab, &scene.cluster);
    scene.route("git", PRIVATE.v4);
    scene.byway.start();
    let get = format!("get node {NODE_NAME} -o jsonpath={{.spec.taints[*].key}}");
    wait_until("the taint is gone", || {
        !scene.cluster.kubectl(&get).contains(TAINT)
    });
    assert!(scene.cluster.kubectl(&get).contains("byway/not-ready"));
    scene.byway.stop();
    in_cluster::renew_token(&scene.lab, &scene.cluster);
}

fn add_dns_service(scene: &Scene, namespace: &str, name: &str, address: &str) {
    scene.cluster.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name},
        "spec": {"clusterIP": address, "ports": [{"port": 53}]},
    }));
}

pub fn cluster_dns_is_found_under_its_other_names(scene: &mut Scene) {
    ensure_chart(scene);
    scene.cluster.kubectl("create namespace openshift-dns");
    // Each outranks those before it.
    for (namespace, name, address) in [
        ("openshift-dns", "dns-default", "10.96.0.11"),
        ("kube-system", "coredns", "10.96.0.12"),
        ("kube-system", "rke2-coredns-rke2-coredns", "10.96.0.13"),
    ] {
        add_dns_service(scene, namespace, name, address);
        scene.byway.start();
        assert_eq!(scene.stored_view()["cluster_dns"], address);
        scene.byway.stop();
    }
}

pub fn the_nodes_cache_is_asked_unless_the_nodes_lookups_are_answered(scene: &mut Scene) {
    const KUBE_DNS: &str = "10.96.0.14";
    ensure_chart(scene);
    let (node, _coredns) = (scene.lab.node.clone(), ClusterDns::start(&scene.lab));
    add_dns_service(scene, "kube-system", "kube-dns", KUBE_DNS);
    add_dns_service(
        scene,
        "kube-system",
        "kube-dns-upstream",
        &SERVICE.v4.to_string(),
    );
    // A bridge stands in for the dummy device, which some kernels lack.
    node.ip(&format!(
        "link add nodelocaldns up type bridge
        address add {NODE_LOCAL}/32 dev nodelocaldns
        address add {KUBE_DNS}/32 dev nodelocaldns"
    ));
    let cache = Dns::start(&node, (NODE_LOCAL, 53).into());
    let (in_stub_domain, public) = (PRIVATE.sibling(1), PRIVATE.sibling(2));
    cache.set("git.stub.example", &[in_stub_domain.v4.into()]);
    scene.lab.dns.set("a.corp.example", &[public.v4.into()]);

    let flags = std::mem::replace(&mut scene.byway.flags, vec!["--kube".to_owned()]);
    scene.route("git", "git.stub.example");
    scene.byway.start();
    wait_until("the cache's answer is routed", || {
        scene.is_routed(in_stub_domain)
    });

    let revision = scene.byway.status().revision;
    scene.route("git", r#""*.corp.example", from: {host: true}"#);
    wait_until("the edit applies", || {
        scene.byway.status().revision > revision
    });
    assert!(!scene.is_routed(public));
    wait_until("the node's lookup is routed", || {
        Client::Glibc.lookup(&node, "a.corp.example");
        scene.is_routed(public)
    });
    scene.byway.stop();
    scene.byway.flags = flags;
}

//! What the chart renders.

use std::fs;
use std::process::Command;

use byway_tests::chart::{helm, render};
use byway_tests::dist::{as_builder, checkout};
use byway_tests::lab::{binary, run};
use byway_tests::node::outcome;
use serde_json::{Value, json};

#[test]
fn the_plain_manifests_are_the_charts() {
    run(
        as_builder("cargo").args(["xtask", "manifests", "--check"]),
        "",
    );
}

#[test]
fn the_chart_passes_helms_lint_and_has_the_products_version() {
    run(helm("lint").arg("--strict"), "");
    let chart = fs::read_to_string(checkout("deploy/helm/byway/Chart.yaml")).expect("the chart");
    let version = format!("appVersion: {}\n", env!("CARGO_PKG_VERSION"));
    assert!(chart.contains(&version), "{chart}");
}

#[test]
fn the_examples_are_valid_alone_and_together() {
    let example = |name| fs::read_to_string(checkout("deploy/examples").join(name)).expect(name);
    let values = checkout("deploy/examples/values.yaml");
    let rendered = run(helm("template").arg("--values").arg(values), "");
    let examples = [example("git.yaml"), example("tailnet.yaml"), rendered];
    for example in &examples {
        assert_eq!(valid_routes(example), 1, "{example}");
    }
    assert_eq!(valid_routes(&examples.join("---\n")), 3);
}

#[test]
fn config_may_be_text() {
    let text = "exits: {out: {interface: wg0}}\nroutes: [{match: a.example.com, via: out}]";
    assert_eq!(
        valid_routes(&render(json!({"config": text})).expect("a chart")),
        1
    );
}

#[test]
fn wrong_values_are_refused_by_name() {
    for (values, name) in [
        (json!({"maxflows": 5}), "maxflows"),
        (json!({"maxFlows": 0}), "maxFlows"),
        (json!({"teams": {"enabled": "yes"}}), "teams"),
        (json!({"clusterDomain": ""}), "clusterDomain"),
        (json!({"virtualPools": ["198.18.0.0"]}), "virtualPools"),
        (json!({"config": {"route": []}}), "route"),
        (
            json!({"config": {"routes": [{"match": "*", "via": "a", "from": {"podSelector": {}}}]}}),
            "podSelector",
        ),
        (
            json!({"config": {"exits": {"tailnet": {"interfaec": "a"}}}}),
            "interfaec",
        ),
        (
            json!({"seccompProfile": {"type": "Localhost"}}),
            "localhostProfile",
        ),
        (json!({"taint": {"key": "not-ready:NoSchedule"}}), "taint"),
        // An empty name in a Role would stand for every Secret.
        (json!({"secrets": [""]}), "secrets"),
    ] {
        let refusal = render(values).expect_err(name);
        assert!(refusal.contains(name), "{refusal}");
    }
}

#[test]
fn a_digest_labels_volumes_and_flags_reach_their_places() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let rendered = render(json!({
        "image": {"digest": digest},
        "commonLabels": {"team": "net"},
        "extraVolumes": [{"name": "logs", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "logs", "mountPath": "/logs"}],
        "tailscale": {"enabled": true, "extraArgs": ["--accept-risk=all"]},
    }))
    .expect("a chart");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).expect("YAML");
    for object in &objects {
        assert_eq!(object["metadata"]["labels"]["team"], "net", "{object}");
        assert!(
            !object["spec"]["selector"].to_string().contains("team"),
            "{object}"
        );
    }
    let daemonsets = Vec::from_iter(objects.iter().filter(|it| it["kind"] == "DaemonSet"));
    let [agent, tailscale] = [0, 1].map(|it| &daemonsets[it]["spec"]["template"]["spec"]);
    let container = &agent["containers"][0];
    assert!(
        container["image"]
            .as_str()
            .unwrap()
            .ends_with(&format!("@{digest}"))
    );
    for list in [&agent["volumes"], &container["volumeMounts"]] {
        assert_eq!(list.as_array().unwrap().last().unwrap()["name"], "logs");
    }
    assert!(
        tailscale.to_string().contains("=off --accept-risk=all\""),
        "{tailscale}"
    );
}

#[test]
fn only_named_secrets_can_be_read() {
    let rules_on_secrets = |values| -> Vec<String> {
        let rendered = render(values).expect("a chart");
        let rendered = rendered.replace("[secrets], resourceNames: [byway-gateway]", "");
        let documents = rendered.split("\n---\n");
        documents
            .filter(|it| it.contains("[secrets]"))
            .map(String::from)
            .collect()
    };
    assert_eq!(
        rules_on_secrets(json!({"teams": {"enabled": true}})),
        [""; 0]
    );
    let roles = rules_on_secrets(json!({"secrets": ["office", "corp"]}));
    let [role] = &roles[..] else {
        panic!("{roles:?}")
    };
    assert!(role.contains("\nkind: Role\n"), "{role}");
    assert!(
        role.contains(r#"[secrets], resourceNames: ["office","corp"]"#),
        "{role}"
    );
}

#[test]
fn each_privilege_has_its_switch() {
    let defaults = render(json!({})).expect("a chart");
    let patches_nodes = "resources: [nodes], verbs: [patch]";
    for (values, text, by_default) in [
        (json!({"mountBpffs": true}), "privileged: true", false),
        (json!({"taint": {"remove": false}}), patches_nodes, true),
        (
            json!({"taint": {"admissionPolicy": false}}),
            "AdmissionPolicy",
            true,
        ),
        (
            json!({"services": {"enabled": true}}),
            "[services], verbs: [list, watch]",
            false,
        ),
        (json!({"priorityClassQuota": false}), "ResourceQuota", true),
        (json!({"priorityClassName": ""}), "ResourceQuota", true),
        (json!({"flowLog": {"enabled": true}}), "--flow-log=-", false),
        (
            json!({"routeSets": {"enabled": false}}),
            "CustomResourceDefinition",
            true,
        ),
        (json!({"cniDir": ""}), "/var/lib/cni", true),
        (
            json!({"door": {"enabled": true}}),
            "- --proxy-listen=:1055\n",
            false,
        ),
        (
            json!({"door": {"enabled": true}}),
            "internalTrafficPolicy: Local",
            false,
        ),
        (
            json!({"door": {"enabled": true, "port": 1080}}),
            "port: 1055\n      targetPort: 1080",
            false,
        ),
    ] {
        assert_eq!(defaults.contains(text), by_default, "{text}");
        assert_eq!(
            render(values).expect(text).contains(text),
            !by_default,
            "{text}"
        );
    }
    let refusal = outcome(helm("template").arg("--kube-version=1.29.0")).expect_err("a refusal");
    assert!(refusal.contains("taint.remove=false"), "{refusal}");
}

#[test]
fn values_reach_the_pods() {
    let proxy = json!({"name": "HTTPS_PROXY", "value": "http://proxy.example.com:3128"});
    for (values, text, times) in [
        (json!({"maxFlows": 2_000_000}), "--max-flows=2000000\n", 1),
        (json!({"maxFlows": 2_000_000}), "memory: 1018Mi", 1),
        (
            json!({"resources": {"requests": {"memory": "1Gi"}}}),
            "memory: 1Gi",
            1,
        ),
        (
            json!({"health": {"address": "::1"}}),
            "--health-listen=[::1]:9942",
            1,
        ),
        (json!({"health": {"address": ""}}), " host: ", 0),
        (json!({"services": {"enabled": true}}), "- --services\n", 1),
        (
            json!({"services": {"enabled": true}}),
            "resources: [events]",
            2,
        ),
        (
            json!({"services": {"enabled": true, "tailnetExit": "ts"}}),
            "--tailnet-exit=ts",
            1,
        ),
        (
            json!({"services": {"tailnetExit": "ts"}}),
            "--tailnet-exit",
            0,
        ),
        (
            json!({"clusterDomain": "k8s.example"}),
            "--cluster-domain=k8s.example",
            1,
        ),
        (
            json!({"virtualPools": ["240.0.0.0/16", "fd00:1::/64"]}),
            "--virtual-pool=",
            2,
        ),
        (
            json!({"seccompProfile": {"type": "Unconfined"}}),
            "type: Unconfined",
            1,
        ),
        (json!({"extraEnv": [proxy]}), "name: HTTPS_PROXY", 2),
        (json!({"image": {"tag": "edge"}}), "localhost/byway:edge", 2),
        (json!({"tolerations": []}), r#"key: "byway/not-ready""#, 2),
    ] {
        let rendered = render(with_hook(values)).expect(text);
        assert_eq!(
            rendered.matches(text).count(),
            times,
            "{text} in {rendered}"
        );
    }
}

#[test]
fn values_that_an_earlier_release_lacks_have_their_defaults() {
    // A null removes a default, as `helm upgrade --reuse-values` does.
    let lacking =
        json!({"taint": {"key": null}, "priorityClassQuota": null, "seccompProfile": null});
    assert_eq!(render(lacking), render(json!({})));
}

#[test]
fn every_pod_tolerates_the_chosen_taint() {
    let tailscale = json!({"enabled": true, "oauthSecret": "oauth", "tags": ["tag:k8s"]});
    let values = json!({"taint": {"key": "example.com/wait"}, "tailscale": tailscale});
    let rendered = render(with_hook(values)).expect("a chart");
    let toleration = r#"{key: "example.com/wait", operator: Exists}"#;
    let pods = rendered.matches("serviceAccountName:").count();
    assert_eq!((pods, rendered.matches(toleration).count()), (4, 4));
    assert!(!rendered.contains("byway/not-ready"), "{rendered}");
}

#[track_caller]
pub fn valid_routes(manifests: &str) -> usize {
    let report = run(
        Command::new(binary()).args(["check", "--namespace=byway", "-o", "json", "-"]),
        manifests,
    );
    let report: Value = serde_json::from_str(&report).expect(&report);
    // That one only reminds of a limit, which `status` lists as a note.
    let mut problems = report["problems"].as_array().expect("problems").iter();
    assert!(problems.all(|it| it["code"] == "host_lookups"), "{report}");
    report["routes"].as_array().expect("a list of routes").len()
}

fn with_hook(mut values: serde_json::Value) -> serde_json::Value {
    values["uninstall"]["renderHook"] = json!(true);
    values
}

#[test]
fn with_no_cluster_nothing_is_rendered_that_would_uninstall() {
    let has_job = |values| render(values).expect("a chart").contains("kind: Job");
    assert!(!has_job(json!({})));
    assert!(has_job(with_hook(json!({}))));
}

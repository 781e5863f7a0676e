//! Who may read the OAuth client, and what the chart and the command refuse.

use std::process::Command;

use byway_tests::{lab::binary, node::outcome};
use serde_json::json;

use crate::{
    scene::{ControlPlane, Release, render},
    stand_in::CLIENT_SECRET,
};

pub fn only_the_controllers_pod_gets_the_oauth_client(api: &ControlPlane) {
    let release = Release::install(api, "rights", &[]);
    let secret =
        json!({"metadata": {"name": "oauth"}, "stringData": {"client_secret": CLIENT_SECRET}});
    api.ask(&format!("POST {}", release.path("secrets")), secret);
    let daemonsets = api.get(&format!(
        "/apis/apps/v1/namespaces/{}/daemonsets",
        release.name
    ));
    let daemonsets = daemonsets["items"].as_array().unwrap();
    assert_eq!(daemonsets.len(), 2, "the agents and tailscaled");
    for workload in daemonsets.iter().chain([&release.deployment]) {
        let token = release.token_of(workload);
        for path in ["secrets/oauth", "secrets"] {
            let mut get = api.cluster.command();
            get.args(["get", "--token", &token, "--raw", &release.path(path)]);
            let refusal = outcome(&mut get).expect_err(path);
            assert!(refusal.contains("Forbidden"), "{refusal}");
        }
        let is_mounted = workload["spec"].to_string().contains(r#""oauth""#);
        assert_eq!(is_mounted, workload["spec"] == release.deployment["spec"]);
    }

    let pod = &release.deployment["spec"]["template"]["spec"];
    let tolerance = json!({"key": "byway/not-ready", "operator": "Exists"});
    assert!(pod["tolerations"].as_array().unwrap().contains(&tolerance));
    assert_eq!(
        (&pod["hostNetwork"], &pod["dnsPolicy"]),
        (&json!(true), &json!("Default"))
    );
}

#[test]
fn values_that_cannot_work_are_refused_with_the_fix() {
    for (values, fix) in [
        (json!({"tags": []}), "Set tailscale.tags"),
        (
            json!({"loginServer": "https://hs.example"}),
            "Use tailscale.authKeySecret",
        ),
        (
            json!({"oauthSecret": "byway-tailscale-keys"}),
            "another name",
        ),
        (json!({"keys": {"apiURL": ""}}), "apiURL"),
    ] {
        let refusal = render("byway", values).expect_err(fix);
        assert!(refusal.contains(fix), "{refusal}");
    }
}

#[test]
fn the_controller_comes_only_with_an_oauth_client_and_takes_its_values() {
    let without = render("byway", json!({"oauthSecret": ""})).unwrap();
    assert!(!without.contains("component: keys"));
    // As with `--reuse-values` from a release that had none of these.
    assert!(
        render("byway", json!({"keys": null}))
            .unwrap()
            .contains("component: keys")
    );
    let keys = json!({
        "caConfigMap": "corp-ca",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "dedicated"}],
        "resources": {"limits": {"memory": "77Mi"}},
    });
    let rendered = render("byway", json!({"keys": keys})).unwrap();
    for text in [
        "corp-ca",
        "SSL_CERT_FILE",
        "pool: system",
        "key: dedicated",
        "77Mi",
    ] {
        assert_eq!(rendered.matches(text).count(), 1, "{text}");
    }
}

#[test]
fn a_wrong_call_names_its_flag() {
    for (flag, value) in [
        ("--tag", "k8s"),
        ("--api-url", "api.example"),
        ("--interval", "0"),
        ("--secret", "../x"),
    ] {
        let mut keys = Command::new(binary());
        keys.args(["keys", "--oauth-dir=/none", "--tag=tag:a", flag, value]);
        let output = keys
            .env_clear()
            .env("KUBECONFIG", "/none")
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(flag));
    }
}

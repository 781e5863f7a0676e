//! What the chart renders for `tailscale`.

use std::{fs, process::Command};

use byway_tests::{
    chart::{self, render_one},
    lab::{binary, run},
};
use serde_json::{Value, json};

#[test]
fn the_exit_takes_the_users_fields_whichever_way_the_routes_are_written() {
    let route = json!({"match": "git.example.com", "via": "tailnet"});
    let fields = json!({"probe": "100.64.0.7:22", "exclusive": false, "resolver": ""});
    let with_fields = "tailnet:\n        exclusive: false\n        interface: tailscale0\n        probe: 100.64.0.7:22\n";
    let plain = "tailnet:\n        exclusive: true\n        interface: tailscale0\n        resolver: 100.100.100.100\n";
    let as_text = json!({"routes": [route]}).to_string();
    for (exit, config, expected) in [
        (json!({}), json!({"routes": [route]}), plain),
        (json!({}), json!(as_text), plain),
        (fields.clone(), json!(as_text), with_fields),
        (
            json!({}),
            json!({"exits": {"tailnet": fields}, "routes": [route]}),
            with_fields,
        ),
    ] {
        let values = json!({"tailscale": {"enabled": true, "exit": exit}, "config": config});
        let rendered = render_one(&chart::folder(), "configmap.yaml", &values).expect("a chart");
        assert!(rendered.contains(expected), "{rendered}");
        let mut check = Command::new(binary());
        let report = run(check.args(["check", "-o", "json", "-"]), &rendered);
        let report: Value = report.parse().expect("JSON");
        assert_eq!(report["problems"], json!([]));
        assert_eq!(report["routes"].as_array().map(Vec::len), Some(1));
    }
}

#[test]
fn wrong_values_are_refused_with_the_fix() {
    for (mut tailscale, secrets, advice) in [
        (
            json!({"authKeySecret": "a", "oauthSecret": "b", "tags": ["tag:a"]}),
            json!([]),
            "Set only one",
        ),
        (
            json!({"authKeySecret": "key"}),
            json!(["key"]),
            "take it out of `secrets`",
        ),
        (
            json!({"stateNamespace": "byway"}),
            json!([]),
            "Set tailscale.stateNamespace",
        ),
        (
            json!({"stateNamespace": "byway-tailscale"}),
            json!([]),
            "Helm would delete it",
        ),
        (json!({"tags": ["k8s"]}), json!([]), "tags"),
        (
            json!({"loginServer": "https://a --shields-up=false"}),
            json!([]),
            "loginServer",
        ),
    ] {
        tailscale["enabled"] = true.into();
        let values = json!({"tailscale": tailscale, "secrets": secrets});
        let refusal = render_one(&chart::folder(), "tailscale.yaml", &values).expect_err(advice);
        assert!(refusal.contains(advice), "{refusal}");
    }
}

/// `--reuse-values` from a release without the section gives the templates none of its defaults.
#[test]
fn the_pod_is_the_same_after_an_upgrade_of_byway_and_with_reused_values() {
    let copy = tempfile::tempdir().expect("a temporary folder");
    let later = copy.path().join("byway");
    run(
        Command::new("cp")
            .arg("-r")
            .arg(chart::folder())
            .arg(&later),
        "",
    );
    let edit = |file: &str, change: &dyn Fn(&str) -> String| {
        let before = fs::read_to_string(later.join(file)).expect(file);
        assert_ne!(change(&before), before);
        fs::write(later.join(file), change(&before)).expect(file);
    };
    edit("Chart.yaml", &|text| {
        text.replace(env!("CARGO_PKG_VERSION"), "99.0.0")
    });
    edit("values.yaml", &|text| {
        let (head, rest) = text.split_once("\ntailscale:\n").expect("the section");
        let is_inside = |line: &&str| line.is_empty() || line.starts_with(' ');
        let tail: Vec<_> = rest.lines().skip_while(is_inside).collect();
        format!("{head}\n{}", tail.join("\n"))
    });
    render_one(&later, "daemonset.yaml", &json!({})).expect("a chart without Tailscale");
    let values = json!({"tailscale": {"enabled": true, "authKeySecret": "key"}});
    assert_eq!(
        render_one(&later, "tailscale.yaml", &values).expect("the later chart"),
        render_one(&chart::folder(), "tailscale.yaml", &values).expect("the chart")
    );
}

#[test]
fn agents_get_a_socket_only_when_asked() {
    for (tailscale, own, hosts) in [
        (json!({}), false, false),
        (json!({"enabled": true}), true, false),
        (json!({"hostSocketDir": "/run/tailscale"}), false, true),
    ] {
        let values = json!({"tailscale": tailscale});
        let agents = render_one(&chart::folder(), "daemonset.yaml", &values).expect("a chart");
        assert_eq!(agents.contains("/run/byway-tailscale"), own, "{agents}");
        assert_eq!(agents.contains("/run/tailscale"), hosts, "{agents}");
    }
}

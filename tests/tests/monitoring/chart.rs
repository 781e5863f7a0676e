//! The chart's values for monitoring.

use std::process::Command;

use byway_tests::chart::render;
use byway_tests::lab::run;
use serde_json::{Value, json};

#[test]
fn nothing_is_opened_or_added_unless_it_is_asked_for() {
    let all = json!({
        "health": {"address": ""},
        "page": {"expose": true, "port": 9000, "readers": ["10.0.0.0/28"], "hosts": ["api.example.com"]},
        "tls": {"secret": "byway-tls"},
        "logFormat": "json",
        "metrics": {
            "podMonitor": {"enabled": true, "labels": {"release": "stack"}, "tlsConfig": {"serverName": "byway.example"}},
            "rules": {"enabled": true},
            "dashboard": {"enabled": true},
        },
    });
    // What `helm upgrade --reuse-values` brings from a chart that had none of these.
    let absent = json!({"page": null, "tls": null, "metrics": null, "logFormat": null});
    let [all, absent, defaults] = [all, absent, json!({})].map(|values| render(values).unwrap());
    for text in [
        "--listen=:9000\n",
        "--allow-reader=10.0.0.0/28",
        "--allow-host=api.example.com",
        "--tls-secret=byway-tls",
        "--log-format=json",
        r#"[secrets], resourceNames: ["byway-tls"]"#,
        r#"replacement: "$1:9942""#,
        "kind: PodMonitor",
        "release: stack",
        "scheme: https",
        "serverName: byway.example",
        "kind: PrometheusRule",
        r#"grafana_dashboard: "1""#,
    ] {
        let found = [&all, &absent, &defaults].map(|rendered| rendered.contains(text));
        assert_eq!(found, [true, false, false], "{text}");
    }
    assert!(!defaults.contains("--listen=") && !all.contains("[leases], verbs: [get, list"));
    let moved = render(json!({"page": {"port": 9000}})).unwrap();
    assert!(moved.contains("--listen=127.0.0.1:9000\n"));

    let after = |kind: &str, key: &str| {
        let document = all
            .split("\n---\n")
            .find(|it| it.contains(kind))
            .expect(kind);
        document.split_once(key).expect(key).1
    };
    let rules = after("kind: PrometheusRule", "\nspec:\n");
    let checked = run(
        Command::new("promtool").args(["check", "rules", "/dev/stdin"]),
        rules,
    );
    assert!(checked.contains("8 rules") && rules.contains("{{ $labels.instance }}"));
    let dashboard: Value = after("grafana_dashboard", "byway.json: |\n")
        .parse()
        .unwrap();
    assert_eq!(dashboard["title"], "byway");
}

#[test]
fn values_that_could_not_work_are_refused() {
    let monitor = json!({"podMonitor": {"enabled": true}});
    for (values, words) in [
        (json!({"metrics": monitor}), "health.address"),
        (
            json!({"metrics": monitor, "health": {"address": ""}, "tls": {"secret": "a"}}),
            "tlsConfig",
        ),
        (json!({"page": {"readers": ["10.0.0.7"]}}), "page.expose"),
        (json!({"logFormat": "xml"}), "logFormat"),
    ] {
        let refusal = render(values).expect_err(words);
        assert!(refusal.contains(words), "{refusal}");
    }
}

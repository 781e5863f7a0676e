//! `/metrics`, with the real promtool and Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use byway_tests::dist::checkout;
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Family, Transport, Worker, bind, run, wait_until};
use serde_json::{Value, json};
use socket2::Type;

use crate::scene::{CONFIG, PORT, Scene, curl};

const FLOWS: &str = r#"byway_route_flows_total{route="routes.yaml/git"}"#;
const BYTES_OUT: &str = r#"byway_route_bytes_total{route="routes.yaml/git",direction="out"}"#;

#[test]
fn the_metrics_agree_with_the_cli_and_pass_promtool_whatever_a_route_is_called() {
    let scene = Scene::running(&[]);
    scene.add_hostile_route();
    // One is spelled as the escape of the other.
    scene.add_route("\x1b.yaml", "name: twin, match: 100.64.1.0/24, via: tunnel");
    scene.add_route(
        r"\u{1b}.yaml",
        "name: twin, match: 100.64.2.0/24, via: tunnel",
    );
    let connection = scene.connect(Transport::Udp);
    connection.echo(1000).unwrap();
    scene.be_refused();

    let routes = scene.byway.routes();
    let git = routes.iter().find(|route| route.name == "git").unwrap();
    assert!(git.traffic.bytes_out > 1000);
    let expected = [
        (FLOWS, 1),
        (BYTES_OUT, git.traffic.bytes_out),
        (
            &BYTES_OUT.replace("\"out\"", "\"in\""),
            git.traffic.bytes_in,
        ),
        (&BYTES_OUT.replace("bytes", "packets"), 2),
        (r#"byway_route_open_flows{route="routes.yaml/git"}"#, 1),
        (r#"byway_routes{standing="current"}"#, 5),
        (r#"byway_drops_total{reason="exit_down"}"#, 1),
        (r#"byway_exit_up{exit="tunnel"}"#, 1),
        (r#"byway_exit_up{exit="spare"}"#, 0),
        (r#"byway_exit_open_flows{exit="tunnel"}"#, 1),
        (
            r#"byway_problems{severity="warning"}"#,
            scene.byway.status().problems.len() as u64,
        ),
        ("byway_ready", 1),
        ("byway_pods", 1),
        ("byway_open_flows", 1),
        ("byway_max_flows", 100_000),
    ];
    let samples = scene.samples();
    for (series, value) in expected {
        assert_eq!(
            samples.get(series),
            Some(&value),
            "{series} in {samples:#?}"
        );
    }
    let hostile = r#"byway_route_refused_total{route="\\u{1b}[31m\\n\\u{202e}.yaml/\"'></title><img id=owned src=x>\\\\"}"#;
    assert_eq!(samples.get(hostile), Some(&1), "{samples:#?}");
    let of_flows = |series: &&String| series.starts_with("byway_route_flows_total");
    assert_eq!(samples.keys().filter(of_flows).count(), 5);

    let text = scene.get("/metrics");
    run(Command::new("promtool").args(["check", "metrics"]), &text);
    assert!(!text.contains(['\x1b', '\u{202e}']) && !text.contains("10.244."));
    let table = run(&mut scene.byway.command("routes"), "");
    assert!(table.contains(r"\u{1b}[31m") && !table.contains('\x1b'));
}

#[test]
fn no_counter_falls_as_flows_end_the_agent_restarts_or_a_route_is_edited() {
    let mut scene = Scene::running(&["--udp-idle=1", "--max-flows=400"]);
    let pod = scene.pod.clone();
    let churn = Worker::repeat(move || {
        let socket = pod.socket(Family::V4, Type::DGRAM, None);
        let _ = socket.send_to(&[0; 1000], &PRIVATE.at(Family::V4, PORT).into());
    });
    let mut last: BTreeMap<String, u64> = BTreeMap::new();
    // More flows than the table holds, so that some have ended.
    let mut watch_flows_end = |scene: &Scene| {
        let goal = last.get(FLOWS).unwrap_or(&0) + 600;
        wait_until("flows come and go", || {
            let now = scene.samples();
            for (series, before) in last.iter().filter(|(series, _)| series.contains("_total")) {
                assert!(
                    now.get(series) >= Some(before),
                    "{series} fell from {before}: {now:#?}"
                );
            }
            last = now;
            last[FLOWS] > goal
        });
        assert!(last[BYTES_OUT] > goal * 900);
    };
    watch_flows_end(&scene);
    scene.byway.kill();
    scene.start();
    watch_flows_end(&scene);
    scene
        .byway
        .apply(&CONFIG.replace("via: tunnel", "via: [tunnel, spare]"));
    watch_flows_end(&scene);
    drop(churn);
}

#[test]
fn thousands_of_flows_and_drops_add_no_series_and_hardly_a_line_to_the_log() {
    const SHARE_USED: &str = r#"byway_drops_total{reason="share_used"}"#;
    let scene = Scene::running(&["--max-flows=1000"]);
    let (series, lines) = (scene.samples().len(), scene.byway.log().lines().count());
    let socket = bind(
        &scene.pod,
        Type::DGRAM,
        scene.pod.address.at(Family::V4, 5000),
    );
    for port in 1000..4000 {
        let _ = socket.send_to(b"x", &PRIVATE.at(Family::V4, port).into());
    }
    wait_until("the pod has its share", || {
        let samples = scene.samples();
        samples["byway_open_flows"] > 700 && samples[SHARE_USED] > 1000
    });
    assert_eq!(scene.samples().len(), series);
    let log = scene.byway.log();
    assert!(log.lines().count() < lines + 10, "{log}");
}

#[test]
fn the_alerts_fire_when_they_should() {
    let rules = checkout("deploy/helm/byway/files/alerts.yaml");
    run(
        Command::new("promtool").args(["check", "rules"]).arg(rules),
        "",
    );
    let cases = checkout("tests/tests/monitoring/alerts_test.yaml");
    run(
        Command::new("promtool").args(["test", "rules"]).arg(cases),
        "",
    );
}

#[test]
fn prometheus_answers_the_dashboards_queries_and_the_docs_list_each_metric() {
    let scene = Scene::running(&[]);
    let read = |path| fs::read_to_string(checkout(path)).expect(path);
    let dashboard = read("deploy/helm/byway/files/dashboard.json");
    let text = scene.get("/metrics");
    let declared = text.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let declared: BTreeSet<_> = declared.flat_map(metrics_in).collect();
    for file in [&dashboard, &read("deploy/helm/byway/files/alerts.yaml")] {
        let used = metrics_in(file);
        assert!(
            used.len() > 5 && used.is_subset(&declared),
            "{used:?} of {declared:?}"
        );
    }
    let docs = read("docs/metrics.md");
    let documented = metrics_in(&docs);
    assert!(
        declared.is_subset(&documented),
        "{:?}",
        declared.difference(&documented)
    );

    let settings = scene.lab.dir().join("prometheus.yaml");
    let job = json!({"job_name": "byway", "static_configs": [{"targets": ["127.0.0.1:9943"]}]});
    let global = json!({"scrape_interval": "1s"});
    fs::write(
        &settings,
        json!({"global": global, "scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    let mut prometheus = scene.lab.node.command("prometheus");
    prometheus.arg("--config.file").arg(settings);
    prometheus.args([
        "--storage.tsdb.path=/run/prometheus",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let _prometheus = scene.lab.node.spawn("prometheus", prometheus);

    let dashboard: Value = dashboard.parse().unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        let query = panel["targets"][0]["expr"].as_str().unwrap();
        let query = query
            .replace("$node", ".*")
            .replace("$__rate_interval", "1m");
        wait_until(&format!("an answer to {query}"), || {
            let request = [
                "http://127.0.0.1:9090/api/v1/query",
                "--data-urlencode",
                &format!("query={query}"),
            ];
            let answer = curl(&scene.lab.node, &request).ok();
            let answer: Option<Value> = answer.and_then(|it| it.body.parse().ok());
            // Only tunnels with keys have those times.
            answer.is_some_and(|it| {
                it["status"] == "success"
                    && (it["data"]["result"] != json!([]) || query.contains("_timestamp_"))
            })
        });
    }
}

fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    words.filter(|word| word.starts_with("byway_")).collect()
}

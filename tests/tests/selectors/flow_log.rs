//! `--flow-log`, and the metrics by namespace.

use std::{fs, path::Path};

use byway_tests::http;

use crate::support::*;

fn records(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    whole.map(|it| it.parse().unwrap()).collect()
}

#[test]
fn each_flow_gets_one_line_through_restarts_and_rotation_or_is_counted_as_lost() {
    let mut scene = Scene::new(Routed);
    let path = scene.lab.dir().join("flows.jsonl");
    scene
        .byway
        .flags
        .push(format!("--flow-log={}", path.display()));
    scene.start(&for_git_pods());
    let (pod, object) = scene.pod(&scene.blue, "git");
    let record_of = |source: std::net::SocketAddr| {
        wait_for("it is logged", || {
            records(&path)
                .into_iter()
                .find(|it| it["source"] == source.to_string())
        })
    };
    let metrics = |node: &Host| {
        let stream = http::connect(node, ([127, 0, 0, 1], 9943).into()).unwrap();
        http::send(stream, "GET /metrics", "").unwrap().body
    };

    for family in Family::BOTH {
        let connection = through(&scene.exit, &pod, Tcp, PRIVATE.at(family, PORT));
        connection.echo(5000).unwrap();
        let (source, seen) = (connection.local(), connection.seen.from);
        let open = format!("byway_namespace_open_flows{{namespace=\"{}\"}}", scene.blue);
        wait_until(&open, || {
            metrics(&scene.lab.node)
                .split_once(&open)
                .is_some_and(|(_, rest)| !rest.starts_with(" 0"))
        });
        drop(connection);
        let record = record_of(source);
        let expected = json!({
            "node": scene.node_name, "namespace": scene.blue, "pod": object.id.split_once('/').unwrap().1,
            "destination": PRIVATE.at(family, PORT), "route": "operator/git", "exit": "tunnel",
            "translated_source": seen, "verdict": "closed", "reason": "finished",
        });
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&record[field], value, "{record}");
        }
        assert!(
            record["bytes_in"].as_u64() > Some(5000) && record["start"].is_string(),
            "{record}"
        );
    }

    // The agent stores its place just after it has written a record.
    wait_until("the agent has stored its place", || {
        let stored = format!("byway_flow_log_records_total {}", records(&path).len());
        metrics(&scene.lab.node).lines().any(|it| it == stored)
    });
    fs::remove_file(&path).unwrap();
    scene.byway.kill();
    let connect = |scene: &Scene| through(&scene.exit, &pod, Tcp, PRIVATE.at(V4, PORT)).local();
    let unwatched = connect(&scene);
    scene.byway.start();
    record_of(unwatched);
    assert_eq!(records(&path).len(), 1);

    scene.byway.kill();
    (0..4200).for_each(|_| _ = connect(&scene));
    scene.byway.start();
    let lost = wait_for("the loss is told", || {
        records(&path)
            .into_iter()
            .find(|it| it["verdict"] == "lost")
    });
    let counted = format!("byway_flow_log_lost_total {}", lost["count"]);
    wait_until(&counted, || metrics(&scene.lab.node).contains(&counted));

    scene.exit.delete();
    wait_until("the exit is down", || !scene.byway.exits()[0].up);
    assert!(pod.connect(Tcp, PRIVATE.at(V4, 81)).is_err());
    let refused = wait_for("the refusal is logged", || {
        records(&path)
            .into_iter()
            .find(|it| it["verdict"] == "refused")
    });
    assert_eq!(
        (&refused["reason"], &refused["namespace"]),
        (&json!("exit_down"), &json!(scene.blue))
    );

    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    assert!(pod.connect(Tcp, PRIVATE.at(V4, 82)).is_err());
    scene.byway.wait_for_code("flow_log_unwritable");
}

//! Routes stay in force without the API server, and what was missed applies when it is back.

use std::fs;

use byway_tests::in_cluster::{self, API_SERVICE, NAMESPACE};
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Byway, eventually, wait_until};
use byway_tests::scenarios;
use serde_json::json;

use crate::scene::Scene;

/// Hosts 1 and 2 are routed.
fn scene_with_two_routes() -> Scene {
    let scene = Scene::new();
    scene.route("edited", PRIVATE.sibling(1).v4);
    scene.route("deleted", PRIVATE.sibling(2).v4);
    scene
}

/// Leaves only host 3 routed.
fn edit_and_delete(scene: &Scene) {
    scene.route("edited", PRIVATE.sibling(3).v4);
    scene.delete("deleted");
}

fn sync_age(byway: &Byway) -> u64 {
    byway.status().last_sync_age_seconds.expect("an age")
}

#[test]
fn a_watch_that_is_dropped_in_silence_is_noticed() {
    let mut scene = scene_with_two_routes();
    scene.byway.start();
    scene.byway.wait_for_pod(&scene.pod);
    wait_until("all three watches are open", || {
        ["watch configmaps", "watch pods", "watch nodes"]
            .iter()
            .all(|action| !scene.requests(action).is_empty())
    });

    // As a load balancer does that has forgotten its connections.
    let open = scene
        .lab
        .node
        .run(&format!("ss -Htn dst {API_SERVICE}:6443"));
    let ports = open
        .lines()
        .filter_map(|line| line.split_whitespace().nth(3)?.rsplit(':').next());
    let ports = ports.collect::<Vec<_>>().join(", ");
    scene.lab.node.nft(&format!(
        "table inet forgetful {{
            chain arriving {{
                type filter hook input priority filter
                ip daddr {API_SERVICE} tcp dport {{ {ports} }} drop
                ip daddr {API_SERVICE} tcp sport {{ {ports} }} drop
            }}
        }}"
    ));
    edit_and_delete(&scene);
    assert_eq!(scene.routed_hosts(), [1, 2]);

    // Two waits make the 60 s that are promised.
    let (revision, mut oldest) = (scene.byway.status().revision, 0);
    let mut has_applied = || {
        let status = scene.byway.status();
        assert!(status.ready, "{status:?}");
        oldest = oldest.max(status.last_sync_age_seconds.expect("an age"));
        // Polling at the usual pace for so long would starve the other tests.
        std::thread::sleep(std::time::Duration::from_millis(500));
        (status.revision > revision).then_some(())
    };
    assert!((0..2).any(|_| eventually(&mut has_applied).is_some()));
    assert_eq!(scene.routed_hosts(), [3]);
    assert!(oldest >= 35, "{oldest}");
    assert!(scene.byway.log().contains("the watch has gone silent"));
    wait_until("the agent is in sync again", || {
        !scene.byway.has_code("api_failing") && sync_age(&scene.byway) < oldest
    });
}

scenarios! {
    after_restarts: in_turn(scene_with_debug_log) {
        a_version_that_has_expired_is_listed_anew,
        an_outage_that_rotates_the_authority_and_the_token_is_outlived,
        a_version_from_before_etcd_was_restored_is_given_up,
    }
}

fn scene_with_debug_log() -> Scene {
    let mut scene = scene_with_two_routes();
    let flags = ["--log", "debug"].map(String::from);
    scene.byway.flags.extend(flags);
    scene
}

/// As the first scenario leaves it.
fn ensure_agent_with_host_3(scene: &mut Scene) {
    if !scene.byway.is_started() {
        edit_and_delete(scene);
        scene.byway.start();
        scene.byway.wait_for_pod(&scene.pod);
    }
}

fn a_version_that_has_expired_is_listed_anew(scene: &mut Scene) {
    let mut agent = scene.byway.spawn_agent();
    // A watch that ends sooner than this is not resumed.
    wait_until("the watch is some seconds old", || {
        scene.byway.is_ready() && sync_age(&scene.byway) >= 4
    });
    // Stopped, the agent sees no failure, and so resumes from a version that the new cache lacks.
    agent.freeze();
    // The new cache starts at etcd's revision, which must be past the agent's.
    scene.cluster.kubectl("create namespace one-more-revision");
    scene.cluster.kill_api_server();
    scene.cluster.start_api_server();
    edit_and_delete(scene);
    wait_until("the age grows", || sync_age(&scene.byway) >= 10);
    assert_eq!(scene.routed_hosts(), [1, 2]);
    agent.thaw();
    scene.byway.adopt(agent);

    wait_until("the edit and the delete apply", || {
        scene.routed_hosts() == [3]
    });
    let log = scene.byway.log();
    assert!(
        log.contains("listing the ConfigMaps again: too old"),
        "{log}"
    );
    let lists = scene.requests("list configmaps");
    let is_any_version = |index: usize| lists[index].uri.contains("resourceVersion=0&");
    assert!(is_any_version(0) && !is_any_version(lists.len() - 1));
}

fn an_outage_that_rotates_the_authority_and_the_token_is_outlived(scene: &mut Scene) {
    ensure_agent_with_host_3(scene);
    let (mut outside, _node) = in_cluster::other_node(&scene.lab, 2);
    let (kubeconfig, certificate) = (
        scene.lab.dir().join("kubeconfig"),
        scene.cluster.certificate(),
    );
    let write_kubeconfig = |token: &str| {
        let server = format!("https://{API_SERVICE}:6443");
        let text = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": NAMESPACE}}],
            "users": [{"name": "a", "user": {"token": token}}],
            "clusters": [{"name": "a", "cluster": {"server": server, "certificate-authority": certificate}}],
        });
        fs::write(&kubeconfig, text.to_string()).unwrap();
    };
    let old_token = in_cluster::renew_token(&scene.lab, &scene.cluster);
    write_kubeconfig(&old_token);
    outside
        .launcher
        .push(format!("KUBECONFIG={}", kubeconfig.display()));
    outside.start();

    // A token dies with its account.
    for verb in ["delete", "create"] {
        scene.cluster.kubectl(&format!(
            "{verb} serviceaccount byway --namespace {NAMESPACE}"
        ));
    }
    scene.cluster.kill_api_server();
    scene.byway.wait_for_code_with("api_failing", "ConfigMaps");
    assert!(scene.byway.is_ready());
    assert_eq!(scene.routed_hosts(), [3]);

    fs::remove_file(&certificate).unwrap();
    fs::remove_file(certificate.with_extension("key")).unwrap();
    scene.cluster.start_api_server();
    scene.byway.wait_for_code_with("api_failing", "certificate");
    in_cluster::renew_authority(&scene.lab, &scene.cluster);
    for byway in [&scene.byway, &outside] {
        byway.wait_for_code_with("api_failing", "Unauthorized");
    }
    let age = sync_age(&scene.byway);
    write_kubeconfig(&in_cluster::renew_token(&scene.lab, &scene.cluster));
    for byway in [&scene.byway, &outside] {
        wait_until("the warnings clear with nothing changed", || {
            !byway.has_code("api_failing")
        });
    }
    assert!(sync_age(&scene.byway) < age);
    assert!(!scene.byway.log().contains(&old_token));

    scene.route("edited", PRIVATE.sibling(4).v4);
    wait_until("an edit applies", || scene.routed_hosts() == [4]);
}

fn a_version_from_before_etcd_was_restored_is_given_up(scene: &mut Scene) {
    ensure_agent_with_host_3(scene);
    scene.byway.stop();
    let stored = scene.byway.state_dir.join("cluster.json");
    let mut view: serde_json::Value = fs::read_to_string(&stored).unwrap().parse().unwrap();
    view["versions"]["config_maps"] = "999999999".into();
    fs::write(stored, view.to_string()).unwrap();
    scene.route("edited", PRIVATE.sibling(5).v4);

    scene.byway.start();
    wait_until("the edit applies", || scene.routed_hosts() == [5]);
    assert!(scene.byway.log().contains("Too large resource version"));
}

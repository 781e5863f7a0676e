//! Keys and devices through a node's life.

use std::time::Duration;

use byway_tests::lab::wait_until;
use jiff::Timestamp;
use serde_json::json;

use crate::{
    scene::{ControlPlane, Release, field},
    stand_in::*,
};

pub const MARKER: &str = "reissue_authkey";

pub fn two_controllers_issue_reissue_and_remove_once(api: &ControlPlane) {
    let release = Release::install(api, "life", &[]);
    let long = "ip-10-0-0-1.with-a-name-that-is-longer-than-a-description.example";
    let controllers = [release.start(), release.start()];
    api.ask(
        "POST /api/v1/nodes",
        json!({"metadata": {"name": "no-pod"}}),
    );
    release.add_pod("no-node");
    let nodes = ["life", "steady", long];
    nodes.iter().for_each(|node| release.add_node(node));
    let [(first, old), (_, steady), (_, of_long)] = nodes.map(|node| release.log_in(node));
    assert_eq!(
        release.tailnet.lock().key(&first).asked["capabilities"]["devices"]["create"],
        json!({"reusable": false, "ephemeral": false, "preauthorized": true, "tags": [TAG]})
    );
    let event = release.event("KeyIssued", "node life:");
    assert_eq!(event["involvedObject"]["kind"], "Pod");

    // Neither names the node's present key.
    release.set_state("steady", MARKER, &first);
    release.set_state(long, MARKER, "no-authkey");
    release.set_state("life", MARKER, &first);
    let second = release.next_key("life", &first);
    assert!(!release.has_device(&old));
    release.event("KeyReissued", &old);

    let new = release.tailnet.lock().register(&second, "life");
    release.set_state("life", "device_id", &new);
    release.delete_node("life");
    release.event("NodeRemoved", &new);
    assert!(!release.has_device(&new) && release.state("life").is_null());
    assert_eq!(release.key("life"), None);

    for controller in controllers {
        assert!(controller.terminate().success());
    }
    assert!(release.has_device(&of_long));
    release.delete_node(long);
    let _controller = release.start();
    release.event("NodeRemoved", &of_long);
    let tailnet = release.tailnet.lock();
    assert_eq!(tailnet.devices.keys().collect::<Vec<_>>(), [&steady]);
    assert_eq!(tailnet.keys.len(), nodes.len() + 1);
    assert_eq!(tailnet.times_of(&format!("{DELETE_DEVICE}{old}")).len(), 1);
    assert!(!release.log().contains("WARN"), "{}", release.log());
}

pub fn a_device_that_a_node_merely_names_is_never_deleted(api: &ControlPlane) {
    let release = Release::install(api, "foreign", &[]);
    let _controller = release.start();
    release.add_node("honest");
    let (_, of_neighbour) = release.log_in("honest");
    release.event("LoggedIn", &of_neighbour);

    let yesterday = Timestamp::now() - Duration::from_secs(86_400);
    let add = |name, tag, created| release.tailnet.lock().add_device(name, tag, created);
    let cases: [(&str, &dyn Fn() -> String, &str); 5] = [
        (
            "older",
            &|| add("older", TAG, yesterday),
            "was not created while",
        ),
        (
            "tagged",
            &|| add("tagged", "tag:db", Timestamp::now()),
            "its tags",
        ),
        (
            "named",
            &|| add("db", TAG, Timestamp::now()),
            "its host name",
        ),
        ("thief", &|| of_neighbour.clone(), "another node"),
        ("mangled", &|| format!("x/../{of_neighbour}"), ""),
    ];
    // All stay until the end, since the cluster's burst is one reissue for each node that it has.
    let reissued = cases.map(|(node, device, doubt)| {
        release.add_node(node);
        let first = release.next_key(node, "");
        release.set_state(node, "device_id", &device());
        release.set_state(node, MARKER, &first);
        let second = release.next_key(node, &first);
        if !doubt.is_empty() {
            release.event("ForeignDevice", doubt);
        }
        (node, first, second)
    });
    for (node, first, second) in reissued {
        release.delete_node(node);
        release.event("NodeRemoved", &format!("node {node}:"));
        let mut tailnet = release.tailnet.lock();
        assert!(tailnet.key(&first).is_revoked && tailnet.key(&second).is_revoked);
    }
    let tailnet = release.tailnet.lock();
    assert_eq!(tailnet.times_of(DELETE_DEVICE), []);
    assert_eq!(tailnet.times_of(&format!("{GET_DEVICE}x")), []);
}

pub fn a_node_that_fails_for_ever_is_slowed_down_across_restarts(api: &ControlPlane) {
    let release = Release::install(api, "forever", &["--interval=6"]);
    let mut controller = release.start();
    release.add_node("forever");
    let mut keys = vec![release.next_key("forever", "")];
    for round in 0..4 {
        if round == 1 {
            release.event("LoginFailed", "see its tailscaled's log");
            drop(controller);
            controller = release.start();
        }
        release.set_state("forever", MARKER, &keys[round]);
        keys.push(release.next_key("forever", &keys[round]));
    }
    assert_eq!(
        release.events("LoginFailed").len(),
        2,
        "one from each controller"
    );

    let mut tailnet = release.tailnet.lock();
    for (index, pair) in keys.windows(2).enumerate() {
        assert!(tailnet.key(&pair[0]).is_revoked);
        let gap = tailnet.key(&pair[1]).at - tailnet.key(&pair[0]).at;
        assert!(index == 0 || gap >= Duration::from_secs(6), "{gap:?}");
    }
}

pub fn a_key_that_expires_unused_is_replaced(api: &ControlPlane) {
    let release = Release::install(api, "expiry", &["--key-lifetime=3"]);
    let _controller = release.start();
    release.add_node("late");
    let first = release.next_key("late", "");
    let second = release.next_key("late", &first);
    release.event("KeyReplaced", "expired unused");
    let mut tailnet = release.tailnet.lock();
    assert_eq!(tailnet.key(&first).asked["expirySeconds"], 3);
    assert!(tailnet.key(&second).at - tailnet.key(&first).at >= Duration::from_secs(3));
}

pub fn a_connected_device_outlasts_a_marker(api: &ControlPlane) {
    let release = Release::install(api, "connected", &["--interval=3"]);
    let _controller = release.start();
    release.add_node("connected");
    let (key, device) = release.log_in("connected");
    release.tailnet.lock().devices.get_mut(&device).unwrap()["connectedToControl"] = true.into();
    release.event("LoggedIn", &device);
    release.set_state("connected", MARKER, &key);
    wait_until("the marker is withdrawn", || {
        field(&release.state("connected"), MARKER).is_none()
    });
    assert_eq!(
        field(&release.state("connected"), "device_id"),
        Some(device.clone())
    );
    assert!(release.has_device(&device));
    assert_eq!(release.key("connected"), Some(key));
}

pub fn a_reissue_that_a_crash_cut_short_is_finished(api: &ControlPlane) {
    let release = Release::install(api, "crash", &["--interval=6"]);
    let mut controller = release.start();
    release.add_node("crash");
    let (first, device) = release.log_in("crash");
    release.tailnet.lock().faults = vec![(DELETE_DEVICE, Fault::Hold), (CREATE_KEY, Fault::Hold)];
    release.set_state("crash", MARKER, &first);
    for _ in 0..2 {
        wait_until("a request is held", || release.tailnet.lock().is_holding);
        drop(controller);
        release.tailnet.lock().is_holding = false;
        assert_eq!(release.key("crash").unwrap(), first);
        controller = release.start();
    }
    let second = release.next_key("crash", &first);
    assert!(!release.has_device(&device));
    release.tailnet.lock().register(&second, "crash");
}

pub fn a_key_made_while_another_controller_removed_its_node_is_revoked(api: &ControlPlane) {
    let release = Release::install(api, "race", &["--interval=90"]);
    release.tailnet.lock().faults = vec![(CREATE_KEY, Fault::Hold)];
    let _controllers = [release.start(), release.start()];
    release.add_node("race");
    wait_until("the key is held", || release.tailnet.lock().is_holding);
    release.delete_node("race");
    release.event("NodeRemoved", "node race:");
    release.tailnet.lock().is_holding = false;
    wait_until("it is revoked", || {
        release.tailnet.lock().keys[0].is_revoked
    });
    assert_eq!(release.key("race"), None);
    assert_eq!(release.tailnet.lock().keys.len(), 1);
}

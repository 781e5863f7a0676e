//! Tailscale's API and the cluster, when they fail.

use std::time::Duration;

use byway_tests::{
    lab::{
        Family,
        addresses::{NODE, PUBLIC},
        wait_until,
    },
    proxies::{HTTP_PORT, tinyproxy},
};
use serde_json::json;

use crate::{
    lifecycle::MARKER,
    scene::{ControlPlane, Release},
    stand_in::*,
};

pub fn a_bad_client_is_reported_once_and_a_rotated_one_applies(api: &ControlPlane) {
    let release = Release::install(api, "oauth", &[]);
    release.write("client_secret", "hunter-wrong");
    let _controller = release.start();
    let event = release.event(
        "OAuthFailed",
        "401 Unauthorized (API token invalid: [secret]); put a valid",
    );
    assert_eq!(event["type"], "Warning");
    wait_until("it tries again", || {
        release.tailnet.lock().times_of(TOKEN).len() >= 4
    });
    let tries = release.tailnet.lock().times_of(TOKEN);
    assert!(tries[3] - tries[2] >= Duration::from_secs(2));
    assert_eq!(release.events("OAuthFailed").len(), 1);
    assert_eq!(release.log().matches("WARN").count(), 1);

    release.write("client_secret", CLIENT_SECRET);
    release.add_node("oauth-1");
    release.next_key("oauth-1", "");

    // A token that is no longer accepted is replaced within the request, so no claim is lost.
    release.tailnet.lock().tokens.clear();
    release.add_node("oauth-2");
    release.next_key("oauth-2", "");
    assert_eq!(release.tailnet.lock().times_of(CREATE_KEY).len(), 3);

    // The old token is still valid, so only the changed file can lead to a new one.
    release.tailnet.lock().client_secret = "hunter3".to_owned();
    release.write("client_secret", "hunter3");
    wait_until("it logs in anew", || {
        release.tailnet.lock().tokens.len() == 2
    });
    release.write("client_id", "");
    wait_until("it names the file", || {
        release.log().contains("client_id: it is empty")
    });
}

pub fn creating_a_key_outlasts_errors_time_outs_and_nonsense(api: &ControlPlane) {
    let release = Release::install(api, "faults", &["--interval=6"]);
    let faults = [
        (
            Fault::Status(500),
            "500 Internal Server Error (no, [secret] of [secret])",
        ),
        (Fault::Hold, "no answer in 2.0s"),
        (Fault::Garble, "not what Tailscale's API sends"),
    ];
    release.tailnet.lock().faults = faults.map(|(fault, _)| (CREATE_KEY, fault)).into();
    release.add_node("faults");
    let _controller = release.start();
    for (_, words) in faults {
        wait_until(words, || release.log().contains(words));
    }
    let key = release.next_key("faults", "");
    assert_eq!(release.events("TailscaleUnavailable").len(), 1);
    release.tailnet.lock().register(&key, "faults");
}

pub fn retry_after_holds_up_every_node(api: &ControlPlane) {
    let release = Release::install(api, "limited", &[]);
    let _controller = release.start();
    release.add_node("limited-1");
    release.tailnet.lock().faults = vec![(GET_DEVICE, Fault::RetryAfter(8))];
    let (_, device) = release.log_in("limited-1");
    release.event("RateLimited", "429");
    release.add_node("limited-2");
    release.next_key("limited-2", "");
    release.event("LoggedIn", &device);
    let tailnet = release.tailnet.lock();
    let refused = tailnet.times_of(GET_DEVICE)[0];
    let next = tailnet.times_of("").into_iter().find(|at| *at > refused);
    assert!(next.unwrap() - refused >= Duration::from_secs(8));
}

pub fn no_key_is_issued_until_the_old_device_is_deleted(api: &ControlPlane) {
    let release = Release::install(api, "scopes", &["--interval=6"]);
    let _controller = release.start();
    release.add_node("scopes");
    let (first, device) = release.log_in("scopes");
    release.tailnet.lock().faults = [403, 503]
        .map(|it| (DELETE_DEVICE, Fault::Status(it)))
        .into();
    release.set_state("scopes", MARKER, &first);
    release.event(
        "TailscaleRefused",
        "give the OAuth client the scope devices:core",
    );
    wait_until("it is tried again", || release.log().contains("503"));
    release.next_key("scopes", &first);
    assert!(!release.has_device(&device));
    assert_eq!(release.tailnet.lock().times_of(DELETE_DEVICE).len(), 3);
}

pub fn damaged_records_and_missing_rights_are_reported(api: &ControlPlane) {
    let release = Release::install(api, "damage", &[]);
    let patch = |change| api.ask(&format!("PATCH {}", release.keys_path()), change);
    patch(json!({"stringData": {"_records": "{"}}));
    release.add_node("damage");
    let controller = release.start();
    release.event("ClusterFailed", "is damaged; restore it");
    assert_eq!(release.tailnet.lock().keys.len(), 0);
    patch(json!({"data": {"_records": null}}));
    release.next_key("damage", "");

    drop(controller);
    let bindings = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
    api.ask(
        &format!("DELETE {bindings}/{}-keys", release.name),
        json!({}),
    );
    let token = release.token_of(&release.deployment);
    wait_until("the right is gone", || {
        let mut get = api.cluster.command();
        get.args(["get", "--token", &token, "--raw", "/api/v1/nodes"]);
        byway_tests::node::outcome(&mut get).is_err_and(|it| it.contains("Forbidden"))
    });
    let _controller = release.start();
    release.event("ClusterFailed", "allow it in the key controller's role");
    assert!(
        release.key("damage").is_some(),
        "a node that cannot be seen is not gone"
    );
}

pub fn an_unknown_authority_is_refused_and_https_proxy_is_used(api: &ControlPlane) {
    let mut release = Release::install(api, "proxy", &[]);
    let authority = release.environment.pop().unwrap();
    let controller = release.start();
    release.event("TailscaleUnavailable", "invalid peer certificate");
    assert_eq!(release.tailnet.lock().requests.len(), 0);
    drop(controller);

    let address = PUBLIC.at(Family::V4, HTTP_PORT);
    let _proxy = tinyproxy(&api.lab, address, ("byway", "hunter4"));
    release.environment.extend([
        authority,
        ("HTTPS_PROXY", format!("byway:hunter4@{address}")),
        ("NO_PROXY", NODE.v4.to_string()),
    ]);
    let _controller = release.start();
    release.add_node("proxy");
    release.next_key("proxy", "");
    let tailnet = release.tailnet.lock();
    assert!(tailnet.requests.iter().all(|it| it.from != NODE.v4));
}

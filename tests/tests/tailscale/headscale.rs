//! The chart's pod against a real Headscale, over TLS with a private CA.

use std::fs;

use byway_tests::{
    lab::{Family, addresses::PUBLIC, run, wait_until},
    proxies::Authority,
};
use serde_json::{Value, json};

use crate::{
    release::{NAMESPACE, Release},
    scene::tailnet_exit,
};

const NAME: &str = "headscale.example.com";

#[test]
#[ignore = "needs BYWAY_HEADSCALE, the path of Headscale 0.28 or later"]
fn a_node_gets_its_keys_tags_and_logs_in_again_when_it_expires() {
    let program = std::env::var("BYWAY_HEADSCALE").expect("BYWAY_HEADSCALE");
    let (release, authority) = (Release::new(), Authority::new("Lab"));
    let (lab, address) = (&release.scene.lab, PUBLIC.sibling(81));
    let (pair, dir) = (authority.issue(NAME), lab.dir().join("headscale"));
    lab.dns.set(NAME, &[address.v4.into()]);
    let config = json!({
        "server_url": format!("https://{NAME}"),
        "listen_addr": address.at(Family::V4, 443),
        "metrics_listen_addr": "",
        "disable_check_updates": true,
        "tls_cert_path": dir.join("tls.crt"),
        "tls_key_path": dir.join("tls.key"),
        "unix_socket": dir.join("socket"),
        "noise": {"private_key_path": dir.join("noise.key")},
        "prefixes": {"v4": "100.64.0.0/10", "v6": "fd7a:115c:a1e0::/48"},
        "database": {"type": "sqlite", "sqlite": {"path": dir.join("db")}},
        "dns": {"magic_dns": true, "base_domain": "tail.example", "override_local_dns": false},
        "policy": {"mode": "file", "path": dir.join("policy.json")},
        "derp": {"urls": [], "server": {
            "enabled": true,
            "region_id": 999,
            "region_code": "lab",
            "stun_listen_addr": address.at(Family::V4, 3478),
            "private_key_path": dir.join("derp.key"),
            "automatically_add_embedded_derp_region": true,
        }},
    });
    fs::create_dir(&dir).expect("a folder");
    for (file, content) in [
        ("tls.crt", pair.certificate),
        ("tls.key", pair.key),
        ("config.yaml", config.to_string()),
        (
            "policy.json",
            json!({"tagOwners": {"tag:k8s": [], "tag:other": []}}).to_string(),
        ),
    ] {
        fs::write(dir.join(file), content).expect(file);
    }
    let command = |line: &str| {
        let mut command = lab.internet.command(&program);
        command
            .arg("--config")
            .arg(dir.join("config.yaml"))
            .args(line.split(' '));
        command
    };
    let headscale = |line: &str| run(&mut command(line), "");
    let mut server = lab.internet.spawn("headscale", command("serve"));
    wait_until("Headscale listens", || {
        assert_eq!(server.exit_status(), None, "{}", server.log());
        server.log().contains("listening and serving HTTP")
    });
    let store_key = |owner: &str| {
        let key = headscale(&format!(
            "preauthkeys create --reusable --expiration 90d {owner}"
        ));
        release.set_secret("key", "authkey", key.trim());
    };

    store_key("--tags tag:other");
    let ca = authority.file().display().to_string();
    release.cluster.kubectl(&format!(
        "-n {NAMESPACE} create configmap ca --from-file={ca}"
    ));
    let mut values = json!({
        "authKeySecret": "key",
        "tags": ["tag:k8s"],
        "loginServer": format!("https://{NAME}"),
        "caConfigMap": "ca",
    });
    release.install(values.clone());
    let (mut pod, byway) = (release.pod(), release.agent());
    wait_until("the wrong key is found out", || {
        pod.log().contains("does not have tag:k8s")
    });

    let node = || {
        headscale("nodes list -o json")
            .parse::<Value>()
            .expect("JSON")[0]
            .take()
    };
    let on_node = |verb: &str| {
        headscale(&format!(
            "nodes {verb} --force --identifier {}",
            node()["id"]
        ))
    };
    let is_up = || tailnet_exit(&byway)["up"] == true;
    store_key("--tags tag:k8s");
    pod.refresh_volumes(&release.cluster);
    on_node("delete");
    wait_until("the pod has started", || {
        pod.log().contains("Startup complete")
    });
    assert_eq!(node()["tags"], json!(["tag:k8s"]));
    pod.stop();
    pod = release.pod();
    wait_until("a new pod has started", || {
        pod.log().contains("Startup complete")
    });
    wait_until("the exit is up", is_up);

    // Only a user's nodes expire.
    pod.stop();
    on_node("delete");
    headscale("users create someone");
    store_key("--user 1");
    values["tags"] = json!([]);
    release.install(values);
    pod = release.pod();
    wait_until("the user's pod has started", || {
        pod.log().contains("Startup complete")
    });
    on_node("expire");
    pod.wait_for_end();
    wait_until("the exit is down", || !is_up());
    pod.start_container();
    wait_until("the exit is up again", is_up);
}

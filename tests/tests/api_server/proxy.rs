//! Reaching the API server through tinyproxy.

use std::fs;

use byway_tests::http;
use byway_tests::in_cluster;
use byway_tests::lab::addresses::{NODE, PUBLIC, PUBLIC_NET};
use byway_tests::lab::{Counter, Family, Server, wait_until};

use crate::scene::{PORT, Scene};

const PROXY_PORT: u16 = 3128;
const PASSWORD: &str = "hunter2";

/// Leaves the agent stopped.
pub fn https_proxy_is_used_and_never_captured_unless_no_proxy_says_otherwise(scene: &mut Scene) {
    let (internet, address) = (&scene.lab.internet, PUBLIC.at(Family::V4, PROXY_PORT));
    let settings = scene.lab.dir().join("tinyproxy.conf");
    let text = format!(
        "Port {PROXY_PORT}\nListen {}\nTimeout 600\nBasicAuth byway {PASSWORD}\n",
        PUBLIC.v4
    );
    fs::write(&settings, text).unwrap();
    let mut tinyproxy = internet.command("tinyproxy");
    tinyproxy.arg("-d").arg("-c").arg(settings);
    let _proxy = internet.spawn("tinyproxy", tinyproxy);
    wait_until("the proxy listens", || {
        http::connect(internet, address).is_ok()
    });
    let _direct = Server::start(internet, PUBLIC, PORT);

    scene.byway.stop();
    scene.route("wide", PUBLIC_NET.v4);
    for (no_proxy, is_proxied) in [(".svc,10.0.0.0/8", true), (".svc, 192.0.2.0/24,", false)] {
        let to_proxy = Counter::new(
            internet,
            &format!("tcp dport {PROXY_PORT} tcp flags == syn"),
        );
        let direct = Counter::new(
            &scene.lab.node,
            "iifname lo tcp dport 6443 ip daddr 192.0.2.2 tcp flags == syn",
        );
        let mut byway = in_cluster::byway(&scene.lab);
        byway.launcher.extend([
            format!("KUBERNETES_SERVICE_HOST={}", NODE.v4),
            format!("HTTPS_PROXY=byway:{PASSWORD}@{address}"),
            format!("no_proxy={no_proxy}"),
        ]);
        byway.start();
        let used = (to_proxy.packets() > 0, direct.packets() > 0);
        assert_eq!(used, (is_proxied, !is_proxied));
        assert!(scene.is_routed(PUBLIC.sibling(8)));
        wait_until("only a proxy that is in use is left alone", || {
            scene.is_routed(PUBLIC) != is_proxied
        });
        assert!(!byway.log().contains(PASSWORD));
        byway.stop();
    }
}

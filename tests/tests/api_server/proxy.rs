//! Reaching the API server through tinyproxy.

use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::lab::addresses::{NODE, PUBLIC, PUBLIC_NET};
use byway_tests::lab::{Counter, Family, Server, wait_until};
use byway_tests::proxies::{HTTP_PORT, tinyproxy};

use crate::scene::{PORT, Scene};

const PASSWORD: &str = "hunter2";

pub fn https_proxy_is_used_and_never_captured_unless_no_proxy_says_otherwise(scene: &mut Scene) {
    scene.ensure_no_agent();
    let (internet, address) = (&scene.lab.internet, PUBLIC.at(Family::V4, HTTP_PORT));
    let _proxy = tinyproxy(&scene.lab, address, ("byway", PASSWORD));
    let _direct = Server::start(internet, PUBLIC, PORT);

    scene.route("wide", PUBLIC_NET.v4);
    for (no_proxy, is_proxied) in [(".svc,10.0.0.0/8", true), (".svc, 192.0.2.0/24,", false)] {
        let to_proxy = Counter::new(internet, &format!("tcp dport {HTTP_PORT} tcp flags == syn"));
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

    // With a kubeconfig, kube itself would read the variable.
    let mut byway = scene.cluster.byway(&scene.lab, NAMESPACE);
    byway.launcher.extend([
        format!("HTTPS_PROXY={address}"),
        format!("NO_PROXY={},<local>,", NODE.v4),
    ]);
    byway.start();
    byway.stop();
}

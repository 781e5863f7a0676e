//! `--probe`, and proxies.

use std::net::SocketAddr;

use byway_tests::proxies::{Site, SquidRules};

use crate::asking::*;

#[test]
fn a_probe_tries_the_tunnel_or_the_proxy() {
    let scene = scene();
    let site = Site::new(&scene.lab, 1);
    let _squid = site.squid(SquidRules::default());
    let _server = Server::start(&site.host, PRIVATE, 443);
    let scene = scene.start(&format!(
        "exits: {{tunnel: {{interface: exit0}}, corp: {{proxy: '{}'}}}}
routes: [{{match: {NAME}, via: tunnel}}, {{match: [api.example.net, denied.example.net], via: corp}}]",
        site.http_url()
    ));
    let arrived = arrivals(&scene.exit.servers, PRIVATE, "tcp flags syn");
    explain(&scene, "git.example.com:80").is("carried", "routed", "exit tunnel");
    assert_eq!(arrived.packets(), 0);
    for (destination, code, words) in [
        ("git.example.com:80", 0, "connected to 100.64.0.7:80"),
        ("git.example.com:81", 1, "Connection refused"),
        ("git.example.com:80/udp", 0, "nothing was probed"),
        ("api.example.net:443", 0, "connected to api.example.net:443"),
        ("denied.example.net:443", 1, "the proxy answered 403"),
    ] {
        assert_eq!(
            explain(&scene, &format!("{destination} --probe"))
                .says(words)
                .code,
            Some(code)
        );
    }
    explain(&scene, "api.example.net:443").says("which sees the proxy's address");
    explain(&scene, "api.example.net:443/udp").is("refused", "proxy_tcp_only", "only TCP");

    // A probe leaves no record, and a pod's own failure does.
    let said = explain(&scene, "denied.example.net:443");
    assert!(said.json["last_failure"].is_null(), "{}", said.text);
    let virtual_ip = said.json["address"].as_str().unwrap().parse().unwrap();
    assert!(
        scene
            .pod
            .connect(Tcp, SocketAddr::new(virtual_ip, 443))
            .is_err()
    );
    wait_until("the proxy's refusal is shown", || {
        explain(&scene, "denied.example.net:443").json["last_failure"]["reason"] == "proxy_403"
    });
    explain(&scene, "denied.example.net:443").says("s ago: the proxy answered 403");
    assert!(explain(&scene, "api.example.net:443").json["last_failure"].is_null());

    let as_nobody = || {
        let mut command = scene.lab.node.command("unshare");
        command.arg("--map-user=65534").arg(binary()).arg("explain");
        command
    };
    let said = ask(as_nobody, "host git.example.com --probe");
    assert_eq!(said.says("--probe is for root on the node").code, Some(1));
    scene.assert_no_leak();
}

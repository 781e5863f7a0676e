//! A failure says whose it is.

use std::{
    io::{Read, Write},
    iter::repeat_with,
    net::TcpStream,
    time::Duration,
};

use byway_tests::{
    lab::{Family, PATIENCE, Server, addresses::PRIVATE, wait_until},
    proxies::{API, HTTP_PORT, Puppet, SOCKS_PORT, Site, SquidRules},
};

use crate::scene::{Scene, reset, reset_after, rest, send};

const LOGIN: (&str, &str) = ("operator", "right-s3cret");
/// Of `operator:`, which begins every header that we send.
const LOGIN_IN_BASE64: &str = "b3BlcmF0b3I6";

#[track_caller]
fn assert_shown(scene: &Scene, cause: &str, words: &str, target: &str) {
    scene.wait_for_failures(cause, 1);
    for view in ["status", "flows"] {
        let text = scene.text(view);
        let mut lines = text.lines();
        assert!(
            lines.any(|line| line.contains(words) && line.contains(target)),
            "{text}"
        );
    }
    let flows = scene.json("flows");
    let rows: Vec<_> = flows
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["failure"]["cause"] == cause && it["exit"] == "corp")
        .collect();
    assert_eq!(rows.len(), 1, "{flows}");
    assert_eq!(rows[0]["state"], "failed");
    let series = format!("byway_relay_failures_total{{exit=\"corp\",cause=\"{cause}\"}} 1\n");
    wait_until(&series, || {
        scene.get("/metrics").unwrap().body.contains(&series)
    });
}

#[test]
fn squids_refusals_are_told_apart_and_no_credential_shows() {
    let mut scene = Scene::new();
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let rules = SquidRules {
        login: Some(LOGIN),
        ..SquidRules::default()
    };
    let squid = scene.site.squid(rules);
    scene.start_with(
        &scene.site.http_url(),
        &scene.credentials("operator:wrong-s3cret"),
    );

    scene.assert_reset(API, 443);
    assert_shown(
        &scene,
        "proxy_407",
        "the proxy answered 407",
        "api.example.net:443",
    );
    scene
        .byway
        .wait_for_code_with("proxy_handshake_failed", "refused the user name");
    assert!(scene.byway.status().degraded);
    scene.credentials("operator:right-s3cret");
    scene.wait_for_no_problem();
    assert!(!scene.byway.status().degraded);
    scene.connect(API, 443).unwrap();

    scene.assert_reset("denied.example.net", 443);
    assert_shown(
        &scene,
        "proxy_403",
        "the proxy answered 403",
        "denied.example.net:443",
    );
    scene.assert_reset("no.such.example.net", 443);
    assert_shown(
        &scene,
        "server_unreachable",
        "the proxy answered 50",
        "no.such.example.net:443",
    );
    assert!(scene.byway.status().problems.is_empty() && scene.byway.exits()[0].up);

    scene.credentials("no colon in this s3cret");
    scene.byway.wait_for_code("secret_outdated");
    scene.connect(API, 443).unwrap();

    drop(squid);
    wait_until("Squid has gone", || {
        !scene.site.host.is_listening(HTTP_PORT)
    });
    scene.assert_reset(API, 443);
    assert_shown(
        &scene,
        "proxy_unreachable",
        "the proxy is unreachable",
        "api.example.net:443",
    );
    scene.byway.wait_for_code("proxy_unreachable");
    let all = scene.all_output();
    assert!(
        !all.contains("s3cret") && !all.contains(LOGIN_IN_BASE64),
        "{all}"
    );

    let _squid = scene.site.squid(rules);
    scene.wait_for_connection(443);
    scene.byway.stop();
    assert_eq!(scene.failures("proxy_403"), 1, "with no agent");
}

#[test]
fn a_servers_reset_and_a_wrong_protocol_are_told_apart_and_a_warning_lapses() {
    let (scene, puppet) = Scene::with_puppet();
    let (client, proxy) = scene.tunnel(&puppet);
    reset(proxy);
    assert_eq!(rest(&client), reset_after(""));
    assert_shown(
        &scene,
        "server_reset",
        "the server reset",
        "api.example.net:443",
    );

    let client = scene.dial(API, 22);
    send(&puppet.next_request().0, "SSH-2.0-\x1b[2J\r\n");
    assert_eq!(rest(&client), reset_after(""));
    assert_shown(&scene, "proxy_error", "not HTTP", "api.example.net:22");

    // A warning goes by itself once a connection has succeeded, however soon after.
    let _client = scene.dial(API, 22);
    send(&puppet.next_request().0, "HTTP/1.1 407 Who\r\n\r\n");
    scene
        .byway
        .wait_for_code_with("proxy_handshake_failed", "give the exit `credentials`");
    scene.tunnel(&puppet);
    scene.wait_for_no_problem();
}

#[test]
fn a_proxy_that_demands_ntlm_or_kerberos_gets_an_error_that_says_so() {
    let mut scene = Scene::new();
    let squid = |scene: &Scene, scheme| {
        scene.site.squid(SquidRules {
            foreign_scheme: Some(scheme),
            ..SquidRules::default()
        })
    };
    let ntlm = squid(&scene, "ntlm");
    scene.start_with(
        &scene.site.http_url(),
        &scene.credentials("operator:s3cret"),
    );
    scene.assert_reset(API, 443);
    scene.wait_for_status("it demands NTLM, and byway speaks only Basic");
    drop(ntlm);
    let _kerberos = squid(&scene, "negotiate");
    scene.assert_reset(API, 443);
    scene.wait_for_status("it demands Kerberos (Negotiate), and byway speaks only Basic");
}

#[test]
fn a_socks_proxy_that_demands_kerberos_gets_an_error_that_says_so() {
    let mut scene = Scene::new();
    // Debian's Dante is built without GSSAPI.
    let puppet = Puppet::listen(&scene.site.host, scene.site.at(SOCKS_PORT));
    let credentials = scene.credentials("operator:s3cret");
    scene.start_with(&scene.site.socks_url(), &credentials);
    let client = scene.dial(API, 443);
    // The first connections may be checks, which send nothing.
    let greeted = |mut proxy: &TcpStream| proxy.read_exact(&mut [0; 4]).is_ok();
    let mut proxy = repeat_with(|| puppet.accept())
        .find(|it| greeted(it))
        .unwrap();
    proxy.write_all(b"\x05\xff").unwrap();
    assert_eq!(rest(&client), reset_after(""));
    scene.wait_for_status("it may demand Kerberos (GSSAPI), which byway does not speak");
}

#[test]
fn a_server_that_never_answers_is_not_the_proxys_fault() {
    let mut scene = Scene::new();
    let _proxies = (scene.site.squid(SquidRules::default()), scene.site.dante());
    scene.site.host.nft("table inet deaf { chain input { type filter hook input priority 0; tcp dport 443 drop; }; }");
    let (http, socks) = (scene.site.http_url(), scene.site.socks_url());
    scene.start(&format!(
        "exits: {{corp: {{proxy: '{http}'}}, socks: {{proxy: '{socks}'}}}}
routes: [{{match: {API}, via: corp}}, {{match: b.example.net, via: socks}}]"
    ));
    for client in [API, "b.example.net"].map(|name| scene.dial(name, 443)) {
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(rest(&client), reset_after(""));
    }
    assert_shown(
        &scene,
        "server_unreachable",
        "the server does not answer the proxy",
        "api.example.net:443",
    );
    wait_until("the same for SOCKS5", || {
        scene.json("status")["relay_failures"]["socks"]["server_unreachable"]["count"] == 1
    });
}

#[test]
fn a_frozen_address_is_the_proxys_fault_though_its_next_answers() {
    let mut scene = Scene::new();
    let second = Site::new(&scene.lab, 2);
    let sites = [&scene.site, &second];
    let _server = Server::start(&second.host, PRIVATE, 443);
    let [mut squid, _other] = sites.map(|site| site.squid(SquidRules::default()));
    (scene.lab.dns).set("proxy.corp.test", &sites.map(|site| site.address.v4.into()));
    squid.process.freeze();
    scene.start_with(&format!("http://proxy.corp.test:{HTTP_PORT}"), "");
    let (stuck, mut later) = (scene.dial(API, 443), Vec::new());
    wait_until("the next address serves a pod", || {
        let client = scene.dial(API, 443);
        client
            .set_read_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        let is_greeted = client.peek(&mut [0]).is_ok();
        later.push(client);
        is_greeted
    });
    later.into_iter().for_each(reset);
    stuck.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(rest(&stuck), reset_after(""));
    wait_until("it counts as a stall", || {
        scene.failures("proxy_stalled") > 0
    });
    assert_eq!(scene.failures("server_unreachable"), 0);
}

#[test]
fn socks_refusals_are_told_apart() {
    let mut scene = Scene::new();
    let _server = Puppet::listen(&scene.site.host, PRIVATE.at(Family::V4, 443));
    let _socks = scene.site.microsocks(Some(LOGIN));
    scene.start_with(
        &scene.site.socks_url(),
        &scene.credentials(&format!("operator:{}", "x".repeat(256))),
    );
    scene.wait_for_status("SOCKS5 cannot carry a user name or a password of more than 255 bytes");
    assert!(!scene.byway.exits()[0].up);

    scene.credentials("operator:wrong");
    scene.wait_for_no_problem();
    scene.assert_reset(API, 443);
    assert_shown(
        &scene,
        "proxy_407",
        "refused the user name and password",
        "api.example.net:443",
    );
    scene.credentials("operator:right-s3cret");
    scene.wait_for_no_problem();
    scene.assert_reset(API, 444);
    assert_shown(
        &scene,
        "server_unreachable",
        "the proxy answered SOCKS 5",
        "api.example.net:444",
    );
}

#[test]
fn a_follower_is_told_of_the_proxys_refusal_and_the_server_is_not_blamed() {
    let (scene, puppet) = Scene::with_puppet();
    let follower = scene.byway.follow(&["-o", "json"]);
    let client = scene.dial(API, 443);
    let source = client.local_addr().unwrap();
    send(&puppet.next_request().0, "HTTP/1.1 403 Forbidden\r\n\r\n");
    let failed = follower.event("failed", source);
    assert_eq!(
        (&*failed.reason, failed.host.as_deref()),
        ("proxy_403", Some(API))
    );
    assert!(failed.message.starts_with("the proxy answered 403"));
    assert_eq!(follower.event("closed", source).reason, "relay_reset");
}

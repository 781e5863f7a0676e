//! Proxies take part in failover, and are checked only as much as that needs.

use byway_tests::{
    lab::{Counter, ExitKind, Server, addresses::PRIVATE, wait_until},
    proxies::{API, Authority, HTTP_PORT, HTTPS_PORT, Puppet, Site, SquidRules},
};

use crate::scene::{Scene, config};

#[track_caller]
fn wait_for_way(scene: &Scene, host: &str) {
    let is_down = |name: &str| {
        scene
            .byway
            .exits()
            .iter()
            .any(|it| it.name == name && !it.up)
    };
    // A connection to a silent proxy would wait for its time-out.
    wait_until("the first proxy's state is known", || {
        is_down("corp") == (host != "site1")
    });
    wait_until(&format!("connections arrive at {host}"), || {
        scene.connect(API, 443).is_ok_and(|it| it.seen.host == host)
    });
}

#[test]
fn a_dead_proxy_gives_way_to_the_next_then_to_a_tunnel_and_comes_back() {
    let mut scene = Scene::new();
    let (second, tunnel) = (
        Site::new(&scene.lab, 2),
        scene.lab.exit(ExitKind::Ethernet, "tunnel"),
    );
    let _servers = [&scene.site.host, &second.host, &tunnel.servers]
        .map(|host| Server::start(host, PRIVATE, 443));
    let squid = scene.site.squid(SquidRules::default());
    let socks = second.microsocks(None);
    scene.lab.dns.set(API, &PRIVATE.both());
    let exits = format!(
        "corp: {{proxy: '{}'}}, spare: {{proxy: '{}'}}, tunnel: {{interface: tunnel}}",
        scene.site.http_url(),
        second.socks_url()
    );
    scene.start(&config(&exits, "corp, spare, tunnel"));
    wait_for_way(&scene, "site1");
    wait_until("Squid has answered a check", || {
        squid.requests().iter().any(|it| it.starts_with("OPTIONS"))
    });

    // No connection is needed to find it dead.
    scene.site.go_silent();
    scene
        .byway
        .wait_for_code_with("proxy_unreachable", "`corp`");
    wait_for_way(&scene, "site2");
    drop(socks);
    wait_for_way(&scene, "behind-tunnel");
    scene.site.revive();
    wait_for_way(&scene, "site1");
    scene.lab.assert_no_leak();
}

#[test]
fn a_frozen_proxy_is_down_if_there_is_another_way() {
    let mut scene = Scene::new();
    let mut squid = scene.site.squid(SquidRules::default());
    squid.process.freeze();
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _socks = scene.site.microsocks(None);
    let exits = format!(
        "corp: {{proxy: '{}'}}, spare: {{proxy: '{}'}}",
        scene.site.http_url(),
        scene.site.socks_url()
    );
    scene.start(&config(&exits, "corp, spare"));
    scene
        .byway
        .wait_for_code_with("proxy_check_failed", "does not answer");
    scene.wait_for_connection(443);
}

#[test]
fn a_load_balancer_that_hangs_up_for_a_dead_proxy_is_down() {
    let mut scene = Scene::new();
    let second = Site::new(&scene.lab, 2);
    let _servers = [&scene.site, &second].map(|site| Server::start(&site.host, PRIVATE, 443));
    let (squid, _socks) = (
        scene.site.squid(SquidRules::default()),
        second.microsocks(None),
    );
    let (first, spare) = (scene.site.http_url(), second.socks_url());
    let exits = format!("corp: {{proxy: '{first}'}}, spare: {{proxy: '{spare}'}}");
    scene.start(&config(&exits, "corp, spare"));
    wait_for_way(&scene, "site1");
    wait_until("Squid has answered a check", || {
        squid.requests().iter().any(|it| it.starts_with("OPTIONS"))
    });

    drop(squid);
    wait_until("Squid has gone", || {
        !scene.site.host.is_listening(HTTP_PORT)
    });
    let _balancer = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT)).hang_up_on_all();
    wait_until("the hang-ups count", || {
        let status = scene.text("status");
        ["hung up", "reset the connection"]
            .iter()
            .any(|words| status.contains(&format!("exit `corp` is down: the proxy {words}")))
    });
    wait_for_way(&scene, "site2");
}

/// `{ca}` in `exit` stands for the file of the CA that vouches for the proxy.
fn a_frozen_address_gives_way(exit: &str) {
    let mut scene = Scene::new();
    let ca = Authority::new("corp");
    let rules = SquidRules {
        certificate: Some(&ca.issue("proxy.corp.test")),
        ..SquidRules::default()
    };
    let exit = exit.replace("{ca}", ca.file().to_str().unwrap());
    let second = Site::new(&scene.lab, 2);
    let sites = [&scene.site, &second];
    let _servers = sites.map(|site| Server::start(&site.host, PRIVATE, 443));
    let [mut squid, other] = sites.map(|site| site.squid(rules));
    (scene.lab.dns).set("proxy.corp.test", &sites.map(|site| site.address.v4.into()));
    scene.start(&format!(
        "exits: {{corp: {{{exit}}}}}
routes: [{{match: {API}, via: corp, onFailure: direct}}]"
    ));
    wait_for_way(&scene, "site1");
    let asked = other.requests().len();
    squid.process.freeze();
    wait_until("a check goes to the other", || {
        other.requests().len() > asked
    });
    assert_eq!(scene.wait_for_connection(443).seen.host, "site2");
}

#[test]
fn a_frozen_address_gives_way_to_the_proxys_next() {
    a_frozen_address_gives_way(&format!("proxy: 'http://proxy.corp.test:{HTTP_PORT}'"));
}

#[test]
fn a_frozen_address_gives_way_in_the_tls_handshake() {
    a_frozen_address_gives_way(&format!(
        "proxy: 'https://proxy.corp.test:{HTTPS_PORT}', tls: {{file: '{{ca}}'}}"
    ));
}

#[test]
fn a_frozen_address_gives_way_under_a_probe() {
    a_frozen_address_gives_way(&format!(
        "proxy: 'http://proxy.corp.test:{HTTP_PORT}', probe: '{API}:443'"
    ));
}

#[test]
fn with_no_other_way_a_proxy_is_left_alone_unless_it_has_a_probe() {
    let mut scene = Scene::new();
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let squid = scene.site.squid(SquidRules::default());
    let _socks = scene.site.microsocks(None);
    let opened = |port| Counter::new(&scene.site.host, &format!("tcp dport {port} tcp flags syn"));
    let (at_squid, at_socks) = (opened(3128), opened(1080));
    let (http, socks) = (scene.site.http_url(), scene.site.socks_url());
    scene.start(&format!(
        "exits: {{corp: {{proxy: '{http}'}}, watched: {{proxy: '{socks}'}}}}
routes: [{{match: {API}, via: corp}}, {{match: b.example.net, via: watched, onFailure: direct}}]"
    ));
    wait_until("the other proxy has had five checks", || {
        at_socks.packets() >= 5
    });
    assert_eq!(at_squid.packets(), 1);

    let probing = |host| {
        config(
            &format!("corp: {{proxy: '{http}', probe: '{host}:443'}}"),
            "corp",
        )
    };
    scene.byway.apply(&probing("denied.example.net"));
    scene.byway.wait_for_code_with(
        "proxy_check_failed",
        "denied.example.net:443, the proxy answered 403",
    );
    scene.byway.apply(&probing("health.example.net"));
    squid.wait_for_request("CONNECT health.example.net:443 200");
    scene.wait_for_connection(443);
}

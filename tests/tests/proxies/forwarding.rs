//! Pods with no proxy settings reach servers that only a proxy can.

use std::{io::ErrorKind, net::SocketAddr};

use byway_tests::{
    lab::{
        Dns, Family, Server, Transport,
        addresses::{PRIVATE, PUBLIC},
        run,
    },
    proxies::{API, Authority, HTTP_PORT, Site, SquidRules},
};

use crate::scene::{PASSWORD, Scene, USER, resolve};

#[test]
fn curl_fetches_https_with_no_outside_dns_and_no_default_route() {
    let mut scene = Scene::new();
    let ca = Authority::new("ca");
    let _server = ca.serve_https(&scene.site.host, API);
    let squid = scene.site.squid(SquidRules {
        names_only: true,
        login: Some((USER, PASSWORD)),
        ..SquidRules::default()
    });
    scene.lab.dns.set_failing(true);
    scene.lab.node.ip(
        "route add 10.99.0.0/16 via 192.0.2.1\nroute add 198.51.100.53 via 192.0.2.1
                       route delete 0.0.0.0/0\nroute delete ::/0",
    );
    scene.start_with(
        &scene.site.http_url(),
        &scene.credentials(&format!("{USER}:{PASSWORD}\n")),
    );

    let mut curl = scene.pod.command("curl");
    curl.args(["-sS", "--max-time", "30", "--noproxy", "*", "--cacert"])
        .arg(ca.file());
    let page = run(curl.arg("https://api.example.net"), "");
    assert!(page.contains("s_server"), "{page}");
    squid.wait_for_request("CONNECT api.example.net:443 200");
    assert_eq!(scene.lab.dns.queries_for(API), 0);

    // The proxy does refuse addresses.
    scene.assert_reset(&PRIVATE.v4.to_string(), 443);
    squid.wait_for_request("CONNECT 100.64.0.7:443 403");
}

#[test]
fn each_route_has_its_own_proxy_for_names_and_addresses_in_both_families() {
    let mut scene = Scene::new();
    let second = Site::new(&scene.lab, 2);
    let _servers = [&scene.site, &second]
        .map(|site| [22, 25].map(|port| Server::start(&site.host, PRIVATE, port)));
    let _squid = scene.site.squid(SquidRules {
        any_port: true,
        ..SquidRules::default()
    });
    let _socks = second.microsocks(Some((USER, PASSWORD)));
    scene.file("socks/username", USER);
    let directory = scene.file("socks/password", PASSWORD).with_file_name("");
    let all = "['*.example.net', 100.64.0.0/16, 'fd7a:115c:a1e0::/48']";
    scene.start(&format!(
        "exits:
  web: {{proxy: 'http://{}'}}
  socks: {{proxy: '{}', credentials: {{file: {}}}}}
routes:
  - {{name: ssh, match: {all}, ports: 22, via: web}}
  - {{name: mail, match: {all}, ports: 25, via: socks}}
  - {{match: alias.example.com, to: 'api.example.net:22', via: web}}",
        scene.site.address.at(Family::V6, HTTP_PORT),
        second.socks_url(),
        directory.display()
    ));

    for (port, site) in [(22, "site1"), (25, "site2")] {
        let by_name = resolve(&scene.pod, API, port);
        assert_eq!(by_name.len(), 2, "{by_name:?}");
        let by_name = by_name
            .into_iter()
            .map(|to| (to, PRIVATE.at(Family::V4, port)));
        let by_address = Family::BOTH
            .map(|family| PRIVATE.at(family, port))
            .map(|to| (to, to));
        for (dialled, reached) in by_name.chain(by_address) {
            // The server speaks first.
            let connection = scene.pod.connect(Transport::Tcp, dialled).unwrap();
            assert_eq!(
                (&*connection.seen.host, connection.seen.to),
                (site, reached)
            );
            connection.echo(3_000_000).unwrap();
        }
    }
    let aliased = scene.connect("alias.example.com", 8022).unwrap();
    assert_eq!(aliased.seen.to, PRIVATE.at(Family::V4, 22));
    scene.lab.assert_no_leak();
}

#[test]
fn the_proxys_name_is_cached_and_falls_back_to_the_nodes_resolver() {
    let mut scene = Scene::new();
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _socks = scene.site.microsocks(None);
    let nodes = Dns::start(&scene.lab.internet, SocketAddr::new(PUBLIC.v4.into(), 53));
    scene
        .lab
        .node
        .set_resolv_conf(&format!("nameserver {}\n", PUBLIC.v4));
    scene.start_with("socks5://proxy.corp.test:1080", "");
    scene
        .byway
        .wait_for_code_with("proxy_unreachable", "cannot resolve proxy.corp.test");

    nodes.set_ttl(60);
    // Nothing listens at the first address.
    nodes.set(
        "proxy.corp.test",
        &[
            scene.site.address.sibling(1).v4.into(),
            scene.site.address.v4.into(),
        ],
    );
    scene.wait_for_connection(443);
    let asked = nodes.queries_for("proxy.corp.test");
    for _ in 0..20 {
        scene.connect(API, 443).unwrap();
    }
    assert_eq!(nodes.queries_for("proxy.corp.test"), asked);
}

#[test]
fn udp_is_refused_at_once() {
    let (scene, _puppet) = Scene::with_puppet();
    let mut destinations = resolve(&scene.pod, API, 443);
    destinations.extend(Family::BOTH.map(|family| PRIVATE.at(family, 443)));
    for to in destinations {
        let error = scene.pod.connect(Transport::Udp, to).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{to}");
    }
    scene.lab.assert_no_leak();
}

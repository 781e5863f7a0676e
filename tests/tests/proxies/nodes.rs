//! The relay's place on the node: bridged pods, the node's own processes, and edits.

use byway_tests::{
    lab::{Family, PodNetwork, Server, Transport, addresses::PRIVATE, wait_until},
    proxies::API,
};

use crate::scene::{Scene, config, expect, finished, reset_after, rest, send};

#[test]
fn bridged_pods_and_the_node_are_forwarded_with_strict_filters_and_a_route_over_the_proxy() {
    let mut scene = Scene::on(PodNetwork::Bridged);
    scene.lab.node.sysctl("ipv4/conf/all/rp_filter", "1");
    scene.lab.node.nft("table inet firewall { chain input { type filter hook input priority 0; ct state invalid drop; }; }");
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _socks = scene.site.microsocks(None);
    scene.start(&format!(
        "exits: {{corp: {{proxy: '{}'}}}}
routes: [{{match: [{}, '{}', 10.99.0.0/16], from: {{host: true}}, via: corp}}]",
        scene.site.socks_url(),
        PRIVATE.v4,
        PRIVATE.v6
    ));
    for host in [&*scene.pod, &scene.lab.node] {
        for to in Family::BOTH.map(|family| PRIVATE.at(family, 443)) {
            let connection = host.connect(Transport::Tcp, to);
            let connection = connection.unwrap_or_else(|it| panic!("{}, {to}: {it}", host.name()));
            connection.echo(300_000).unwrap();
        }
    }
    scene.lab.assert_no_leak();
}

#[test]
fn an_edit_keeps_open_connections_unless_it_takes_their_route() {
    let (mut scene, puppet) = Scene::with_puppet();
    let (client, proxy) = scene.tunnel(&puppet);
    let (url, login) = (scene.site.http_url(), scene.credentials("user:pass"));
    let exit = format!("corp: {{proxy: '{url}', {login}}}");
    scene.byway.apply(&config(&exit, "corp"));
    assert_eq!(rest(&puppet.accept()), finished(""), "byway's first check");
    let _next = scene.dial(API, 443);
    let (_, head) = puppet.next_request();
    assert!(head.contains("Basic dXNlcjpwYXNz"), "{head}");
    send(&client, "still here");
    expect(&proxy, "still here");

    scene.byway.apply("routes: []");
    assert_eq!(
        [rest(&client), rest(&proxy)],
        [reset_after(""), reset_after("")]
    );
    let has_device = |scene: &Scene| scene.lab.node.run("ip link").contains("byway-relay");
    wait_until("the relay's device has gone", || !has_device(&scene));

    scene.byway.apply(&config(&exit, "corp"));
    wait_until("the proxy is up", || scene.byway.exits()[0].up);
    scene.tunnel(&puppet);
    scene.byway.kill();
    scene.byway.cleanup();
    assert!(!has_device(&scene));
}

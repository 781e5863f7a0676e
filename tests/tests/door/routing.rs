//! The explicit proxy follows routes and exits as the kernel does.

use byway_tests::{
    http,
    proxies::{Site, SquidRules},
};
use nix::sys::signal::Signal;

use crate::scene::*;

#[test]
fn to_a_resolver_and_a_virtual_ip_lead_where_they_do_for_the_kernel() {
    let scene = scene(Routed, WireGuard);
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    inside.set("db.corp.example.com", &[PRIVATE.v4.into()]);
    let scene = scene.start(&format!(
        "exits:
           tunnel: {{interface: exit0}}
           corp: {{interface: exit0, resolver: 100.64.0.53}}
routes:
  - {{match: registry.example.com, to: '{}:{PORT}', door: true, via: tunnel}}
  - {{match: '*.corp.example.com', except: www.corp.example.com, door: true, via: corp}}
  - {{match: {NAME}, address: virtual, door: true, via: tunnel}}",
        PRIVATE.v4
    ));
    let names = scene.byway.names();
    let virtual_ip = *names
        .iter()
        .find(|it| it.name == NAME)
        .unwrap()
        .addresses
        .first()
        .unwrap();
    assert!(!PRIVATE.both().contains(&virtual_ip));
    for (host, port) in [
        ("registry.example.com", 5000),
        ("db.corp.example.com", PORT),
        (&virtual_ip.to_string(), PORT),
    ] {
        let seen = socks(&scene.pod, host, port).expect(host).seen;
        assert_eq!(
            (seen.to, seen.from.ip()),
            (PRIVATE.at(V4, PORT), scene.exit.address.of(V4))
        );
    }
    assert_eq!(scene.lab.dns.queries_for("db.corp.example.com"), 0);
    let refusal = |host, port| socks(&scene.pod, host, port).unwrap_err();
    assert_eq!(refusal("www.corp.example.com", PORT), NOT_ALLOWED);
    assert_eq!(refusal("gone.corp.example.com", PORT), Refused::Code(4));
    assert_eq!(refusal(NAME, PORT + 1), Refused::Code(5));
    scene.assert_no_leak();
}

#[test]
fn it_fails_over_and_goes_direct_only_if_told_to() {
    let mut scene = scene(Routed, Ethernet);
    let mut spare = scene.lab.exit(Ethernet, "exit1");
    let _servers = [&scene.exit, &spare].map(|exit| Server::start(&exit.servers, PUBLIC, PORT));
    let route = |more| {
        config(&[&format!(
            "match: {}, door: true, via: [tunnel, spare]{more}",
            PUBLIC.v4
        )])
    };
    scene = scene.start(&route(""));
    let pod = scene.pod.clone();
    let connect = || socks(&pod, &PUBLIC.v4.to_string(), PORT);
    let first = connect().unwrap();
    assert_eq!(first.seen.host, "behind-exit0");

    scene.exit.delete();
    assert_reset_while_idle(&first);
    let second = connect().unwrap();
    assert_eq!(second.seen.host, "behind-exit1");

    let outside = arrivals(&scene.lab.internet, PUBLIC, "");
    spare.delete();
    assert_reset_while_idle(&second);
    assert_eq!(
        (connect().unwrap_err(), outside.packets()),
        (Refused::Code(3), 0)
    );
    scene.byway.apply(&route(", onFailure: direct"));
    assert_eq!(connect().unwrap().seen.host, "internet");
}

#[test]
fn a_connection_ends_when_no_route_allows_it_and_not_before() {
    let routes = |first: &str| {
        config(&[
            &format!("match: {NAME}, {first}"),
            &format!("match: {}, door: true, via: tunnel", PUBLIC.v4),
        ])
    };
    let open = "door: true, via: tunnel";
    let mut scene = scene(Routed, Ethernet)
        .flags(&["--drain", "60"])
        .start(&routes(open));
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let bystander = socks(&scene.pod, &PUBLIC.v4.to_string(), PORT).unwrap();
    for edit in [
        "via: tunnel",
        "door: true, via: tunnel, ports: 22",
        "door: true, via: tunnel, mode: observe",
        "door: true, via: tunnel, from: {cidrs: 10.244.9.0/24}",
        "door: true, via: tunnel, except: 100.64.0.0/24",
    ] {
        let connection = socks(&scene.pod, NAME, PORT).unwrap();
        scene
            .byway
            .apply(&routes(&format!("{open}, name: renamed")));
        connection.echo(10).unwrap();
        scene.byway.apply(&routes(edit));
        assert_reset_while_idle(&connection);
        scene.byway.apply(&routes(open));
    }

    // On SIGTERM the listener closes, and the agent stays for the open connections.
    scene.byway.process().signal(Signal::SIGTERM);
    wait_until("the listener is closed", || {
        http::connect(&scene.pod, door(V4)).is_err()
    });
    bystander.echo(10).unwrap();
    drop(bystander);
    let ended = wait_for("the agent ends", || scene.byway.process().exit_status());
    assert!(ended.success(), "{ended}");
}

#[test]
fn a_proxy_exit_is_given_the_name() {
    let scene = scene(Routed, Ethernet);
    let site = Site::new(&scene.lab, 1);
    let squid = site.squid(SquidRules::default());
    let scene = scene.start(&format!("exits: {{corp: {{proxy: '{}'}}}}\nroutes: {{match: '*.example.net', door: true, via: corp}}", site.http_url()));
    let _server = Server::start(&site.host, PRIVATE, 443);
    let _web = Web::start(&site.host, PRIVATE.at(V4, 80));
    socks(&scene.pod, "api.example.net", 443)
        .unwrap()
        .echo(1000)
        .unwrap();
    squid.wait_for_request("CONNECT api.example.net:443 200");
    let page = curl(
        &scene.pod,
        &format!("-x http://{} http://api.example.net/x", door(V4)),
    );
    assert!(page.unwrap().contains(" saw "));
    squid.wait_for_request("GET http://api.example.net/x 200");
    assert_eq!(
        socks(&scene.pod, "denied.example.net", 443).unwrap_err(),
        Refused::Code(4)
    );
    wait_until("the proxy's refusal is logged", || {
        scene.byway.log().contains("the proxy answered 403")
    });
    assert_eq!(scene.lab.dns.queries_for("api.example.net"), 0);
}

#[test]
fn a_name_is_resolved_by_the_exit_that_has_taken_over() {
    let scene = scene(Routed, Ethernet);
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    inside.set("db.corp.example.com", &[PRIVATE.v4.into()]);
    let scene = scene.start(
        "exits:
           gone: {interface: exit1, resolver: 100.64.0.54}
           tunnel: {interface: exit0, resolver: 100.64.0.53}
routes: {match: '*.corp.example.com', door: true, via: [gone, tunnel]}",
    );
    let seen = socks(&scene.pod, "db.corp.example.com", PORT).unwrap().seen;
    assert_eq!(seen.from.ip(), scene.exit.address.of(V4));
}

#[test]
fn a_client_that_asks_only_after_a_handover_still_gets_through_a_proxy() {
    let scene = scene(Routed, Ethernet);
    let site = Site::new(&scene.lab, 1);
    let (_proxy, _server) = (
        site.microsocks(None),
        Server::start(&site.host, PRIVATE, PORT),
    );
    let mut scene = scene.start(&format!(
        "exits: {{corp: {{proxy: '{}'}}}}\nroutes: [{{match: {}, door: true, via: corp}}]",
        site.socks_url(),
        PRIVATE.v4
    ));
    let (pod, server) = (scene.pod.clone(), PRIVATE.v4.to_string());
    let slow = http::connect(&pod, door(V4)).unwrap();
    // It is accepted after the slow one.
    wait_until("the exit is up", || socks(&pod, &server, PORT).is_ok());
    let agent = format!("pid={},", scene.byway.process().id());
    let has_relay = |lab: &Lab| {
        let listeners = lab.node.run("ss -Htlnp");
        listeners
            .lines()
            .any(|it| it.contains("%byway-relay") && it.contains(&agent))
    };
    assert!(has_relay(&scene.lab));
    scene.byway.flags.push("--generation=2".to_owned());
    let _old = scene.byway.roll_out();
    wait_until("the old agent takes no more connections", || {
        !has_relay(&scene.lab)
    });
    assert_eq!(
        socks_on(slow, &server, PORT).unwrap().seen.host,
        site.host.name()
    );
}

#[test]
fn a_port_alone_serves_both_families_even_with_bindv6only() {
    let scene = scene(Routed, Ethernet);
    scene.lab.node.sysctl("ipv6/bindv6only", "1");
    let scene = scene.start(&private_route("door: true, via: tunnel"));
    for family in Family::BOTH {
        let stream = http::connect(&scene.pod, door(family)).unwrap();
        socks_on(stream, &PRIVATE.v4.to_string(), PORT).unwrap();
    }
}

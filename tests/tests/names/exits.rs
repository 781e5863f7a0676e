//! What a route's exits mean for its names: failover of the resolver, and proxies.

use crate::scene::*;

const PROXY_HOST: &str = "proxy.example.org";

fn start_with_proxy(routes: &[&str]) -> Scene {
    let mut scene = Scene::new();
    scene.lab.dns.set(PROXY_HOST, &[PUBLIC.v4.into()]);
    let exits =
        format!("corp: {{proxy: 'http://{PROXY_HOST}:{PORT}'}}, tunnel: {{interface: exit0}}");
    scene.byway.write_config(&config_with(&exits, routes));
    scene.byway.start();
    scene
}

#[test]
fn the_backups_resolver_is_asked_while_the_backup_serves() {
    let mut scene = Scene::new();
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _server = Server::start(&spare.servers, OTHER, PORT);
    let address = PRIVATE.sibling(53).at(V4, 53);
    let [first, second] = [&scene.exit, &spare].map(|exit| Dns::start(&exit.servers, address));
    first.set("*.corp.example.com", &PRIVATE.both());
    second.set("*.corp.example.com", &OTHER.both());
    let exits = format!(
        "tunnel: {{interface: exit0, resolver: '{address}'}}, spare: {{interface: exit1, resolver: '{address}'}}"
    );
    let routes = [
        &format!("match: {CORP}, via: [tunnel, spare]"),
        "match: '*.only.corp.example.com', via: tunnel",
    ];
    scene.byway.write_config(&config_with(&exits, &routes));
    scene.byway.start();
    scene.assert_routed("before.corp.example.com", PRIVATE, &scene.exit);

    scene.exit.delete();
    wait_until("the exit is down", || {
        scene
            .byway
            .exits()
            .iter()
            .any(|it| it.name == "tunnel" && it.problem.is_some() && it.index.is_none())
    });
    scene.assert_routed("after.corp.example.com", OTHER, &spare);
    assert_eq!(
        insist(&scene.pod, "a.only.corp.example.com", A)
            .metadata
            .response_code,
        ServFail
    );
    assert_eq!(second.queries_for("a.only.corp.example.com"), 0);
}

#[test]
fn names_for_a_proxy_get_virtual_ips_and_are_never_looked_up() {
    let (exact, fresh, aliased) = (
        "api.example.net",
        "new.corp.example.com",
        "alias.example.net",
    );
    let mut scene = start_with_proxy(&[
        &format!("match: [{exact}, {CORP}], via: corp"),
        &format!("match: {aliased}, to: inside.example.net, via: corp"),
    ]);
    let told = [exact, fresh, aliased].map(|name| Client::Glibc.lookup(&scene.pod, name));
    for addresses in &told {
        assert_in_pools(addresses, DEFAULT_POOLS);
    }
    for name in [exact, fresh, aliased, "inside.example.net"] {
        assert_eq!(scene.lab.dns.queries_for(name), 0, "{name}");
    }
    assert!(!scene.warns_of("route `"));

    scene.byway.kill();
    for (name, addresses) in [exact, fresh, aliased].iter().zip(&told) {
        assert_eq!(&scene.stub().resolve(name), addresses);
        assert_refused(&scene.pod, addresses, PORT);
    }
    assert_eq!(scene.byway.drops("exit_down"), 6);
}

#[test]
fn with_no_agent_a_tunnel_takes_over_from_a_proxy_where_the_name_has_an_address() {
    let unknown = "unknown.example.net";
    let mut scene = start_with_proxy(&[&format!("match: [{GIT}, {unknown}], via: [corp, tunnel]")]);
    let [git, unknown] = [GIT, unknown].map(|name| scene.stub().resolve(name));
    assert_in_pools(&unknown, DEFAULT_POOLS);
    scene.byway.kill();
    assert_through(&scene.exit, &scene.pod, &git, PRIVATE);
    assert_refused(&scene.pod, &unknown, PORT);
}

#[test]
fn a_bare_wildcard_through_a_proxy_leaves_the_proxy_and_search_lists_alone() {
    let scene = start_with_proxy(&["match: '*', via: corp"]);
    scene.assert_passes(PROXY_HOST);
    assert_eq!(scene.stub().code("kubernetes.default.svc"), NXDomain);
    for client in Client::ALL {
        let found = client.lookup(&scene.pod, "api.example.net");
        assert_eq!(
            found,
            scene.listed("api.example.net").addresses,
            "{client:?}"
        );
    }
    assert_eq!(scene.byway.names().len(), 1);
}

fn with_magic_dns(names: &str) -> (Scene, Dns) {
    const MAGIC_DNS: &str = "100.100.100.100";
    let mut scene = Scene::new();
    scene
        .exit
        .router
        .ip(&format!("address add {MAGIC_DNS} dev lo"));
    let magic_dns = Dns::start(
        &scene.exit.router,
        (MAGIC_DNS.parse::<IpAddr>().unwrap(), 53).into(),
    );
    magic_dns.act_as_magic_dns();
    for name in ["git.lab.ts.net", "wiki.corp.example.com"] {
        magic_dns.set(name, &OTHER.both());
    }
    scene.lab.dns.alias("public.example.net", "git.lab.ts.net");
    scene.byway.flags = vec!["--resolver".into(), scene.lab.dns.address.to_string()];
    let exits = format!("tunnel: {{interface: exit0, resolver: {MAGIC_DNS}}}");
    scene.byway.write_config(&config_with(
        &exits,
        &[&format!("match: [{names}], via: tunnel")],
    ));
    scene.byway.start();
    (scene, magic_dns)
}

#[test]
fn a_public_name_that_is_an_alias_of_a_tailnets_needs_no_to() {
    let (scene, _magic_dns) = with_magic_dns("public.example.net");
    scene.assert_routed("public.example.net", OTHER, &scene.exit);
}

/// A real tailscaled is in this state for too short a time to test.
#[test]
fn magic_dns_that_knows_no_name_yet_takes_none_away_and_leaks_none() {
    let names = ["git.lab.ts.net", "wiki.corp.example.com"];
    let (scene, magic_dns) =
        with_magic_dns(&format!("{}, {GIT}, '*.lab.ts.net'", names.join(", ")));
    scene.assert_routed(GIT, PRIVATE, &scene.exit);
    for name in names {
        magic_dns.remove(name);
        scene.byway.wait_for_code_with("name_stale", name);
        scene.assert_routed(name, OTHER, &scene.exit);
    }
    assert_eq!(scene.stub().code("new.lab.ts.net"), ServFail);
    for name in [names[0], names[1], "new.lab.ts.net"] {
        assert_eq!(scene.lab.dns.queries_for(name), 0, "{name}");
    }
}

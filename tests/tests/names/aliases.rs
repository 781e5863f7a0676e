//! Lookups of names that are not routed themselves, and lead to one that is.

use hickory_proto::rr::{Name, RData, rdata::SRV};

use crate::scene::*;

const ALIAS: &str = "db.team.example";
const TARGET: &str = "x1.corp.example.com";

fn with_alias(scene: Scene) -> Scene {
    scene.lab.dns.alias(ALIAS, "middle.team.example");
    scene.lab.dns.alias("middle.team.example", TARGET);
    scene.lab.dns.set(TARGET, &OTHER.both());
    scene
}

#[test]
fn an_alias_is_routed_as_its_target_is_for_every_client() {
    for network in [Routed, Bridged] {
        let scene = Scene::with(network, ClusterDns::start).start(&[&corp_route()]);
        for (client, number) in Client::ALL.into_iter().zip(20..) {
            let (alias, target) = (
                format!("db{number}.team.example"),
                format!("x{number}.corp.example.com"),
            );
            let server = PRIVATE.sibling(number);
            let _server = Server::start(&scene.exit.servers, server, PORT);
            scene.lab.dns.alias(&alias, &target);
            scene.lab.dns.set(&target, &server.both());
            // Once with the agent's help, and once as the kernel lets it by.
            for _ in 0..2 {
                assert_eq!(client.lookup(&scene.pod, &alias), set(server), "{client:?}");
                assert_through(&scene.exit, &scene.pod, &set(server), server);
            }
        }
        scene.assert_no_leak();
    }
}

#[test]
fn an_alias_gets_its_targets_virtual_ip_but_only_in_a_selected_pod() {
    let scene = with_alias(Scene::new());
    let (bystander, selected) = (scene.lab.pod(), from(&[&scene.pod]));
    let scene = scene.start(&[&format!("{}, address: virtual, {selected}", corp_route())]);
    for resolver in [
        ClusterDns::address(V4),
        ClusterDns::address(V6),
        scene.lab.dns.address,
    ] {
        assert_eq!(Stub::new(&bystander, resolver).resolve(ALIAS), set(OTHER));
        let told = Stub::new(&scene.pod, resolver).resolve(ALIAS);
        assert_in_pools(&told, DEFAULT_POOLS);
        assert_eq!(told, scene.stub().resolve(TARGET));
        assert_through(&scene.exit, &scene.pod, &told, OTHER);
    }
    scene.assert_no_leak();
}

#[test]
fn an_alias_is_routed_when_the_pod_asks_a_server_behind_the_exit() {
    let scene = with_alias(Scene::new());
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    inside.alias(ALIAS, TARGET);
    inside.set(TARGET, &OTHER.both());
    let to_server = format!("match: {}, via: tunnel", inside.address.ip());
    let scene = scene.start(&[&corp_route(), &to_server]);
    assert_eq!(
        Stub::new(&scene.pod, inside.address).resolve(ALIAS),
        set(OTHER)
    );
    assert_through(&scene.exit, &scene.pod, &set(OTHER), OTHER);
    scene.assert_no_leak();
}

#[test]
fn a_short_name_that_autopath_completes_is_routed() {
    let scene = Scene::with(Routed, ClusterDns::with_autopath_into_corp);
    scene.lab.dns.set(TARGET, &OTHER.both());
    let scene = scene.start(&[&corp_route()]);
    assert_eq!(Client::Glibc.lookup(&scene.pod, "x1"), set(OTHER));
    assert_through(&scene.exit, &scene.pod, &set(OTHER), OTHER);
    scene.assert_no_leak();
}

#[test]
fn with_no_agent_an_alias_resolves_only_to_what_the_kernel_routes() {
    let scene = with_alias(Scene::new());
    scene
        .lab
        .dns
        .alias("new.team.example", "new.corp.example.com");
    scene.lab.dns.set("new.corp.example.com", &PRIVATE.both());
    scene.lab.dns.alias("cdn.team.example", UNROUTED);
    let mut scene = scene.start(&[&format!("match: {CORP}, via: tunnel")]);
    assert_eq!(scene.stub().resolve(TARGET), set(OTHER));
    scene.listed(TARGET);
    scene.byway.kill();
    assert_eq!(scene.stub().resolve(ALIAS), set(OTHER));
    assert_through(&scene.exit, &scene.pod, &set(OTHER), OTHER);
    assert_eq!(scene.stub().resolve("cdn.team.example"), set(PUBLIC));
    for client in Client::ALL {
        assert_eq!(
            client.lookup(&scene.pod, "new.team.example"),
            [].into(),
            "{client:?}"
        );
    }
    assert!(scene.byway.drops("dns_unroutable") > 0);
    scene.assert_no_leak();
}

#[test]
fn a_route_takes_no_alias_of_a_name_that_is_meant_to_go_direct() {
    let scene = Scene::new();
    for name in ["excepted.example.org", "direct.example.org"] {
        scene.lab.dns.alias(name, UNROUTED);
    }
    let mut scene = scene.start(&[
        "match: '*', except: excepted.example.org, address: virtual, via: tunnel",
        "match: direct.example.org, via: direct",
    ]);
    for _ in ["with the agent", "without"] {
        for name in ["excepted.example.org", "direct.example.org"] {
            assert_eq!(scene.stub().resolve(name), set(PUBLIC), "{name}");
        }
        if scene.byway.is_started() {
            scene.byway.kill();
        }
    }
}

#[test]
fn a_public_name_may_be_an_alias_of_one_that_only_the_exits_resolver_knows() {
    let mut scene = Scene::new();
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    inside.set(TARGET, &OTHER.both());
    scene.lab.dns.alias(ALIAS, TARGET);
    let exits = format!(
        "tunnel: {{interface: exit0, resolver: '{}'}}",
        inside.address
    );
    scene.byway.write_config(&config_with(
        &exits,
        &[&format!("match: {CORP}, via: tunnel")],
    ));
    scene.byway.start();
    assert_eq!(
        Stub::new(&scene.pod, scene.lab.dns.address).resolve(ALIAS),
        set(OTHER)
    );
    assert_through(&scene.exit, &scene.pod, &set(OTHER), OTHER);
}

#[test]
fn glue_and_odd_names_give_no_way_round() {
    let scene = with_alias(Scene::new()).start(&[&corp_route()]);
    let dns = &scene.lab.dns;
    for (service, target) in [
        ("_db._tcp.team.example", TARGET),
        ("_www._tcp.team.example", UNROUTED),
    ] {
        dns.add(
            service,
            RData::SRV(SRV::new(
                0,
                0,
                PORT,
                Name::from_ascii(format!("{target}.")).unwrap(),
            )),
        );
        let reply = Stub::new(&scene.pod, dns.address).ask(service, RecordType::SRV);
        assert_eq!(
            (reply.answers.len(), reply.additionals.is_empty()),
            (1, target == TARGET),
            "{reply}"
        );
    }
    dns.set("*.corp.example.com", &OTHER.both());
    assert_eq!(scene.stub().code("odd name.corp.example.com"), ServFail);
}

/// Else a pod could have any address that it likes routed through the exit.
#[test]
fn what_another_server_says_of_a_routed_name_is_not_believed() {
    let scene = with_alias(Scene::new());
    let other = Dns::start(&scene.lab.internet, PUBLIC.at(V4, 53));
    other.alias(ALIAS, TARGET);
    other.set(TARGET, &PRIVATE.both());
    let scene = scene.start(&[&format!("match: {CORP}, via: tunnel")]);
    assert_eq!(
        Stub::new(&scene.pod, other.address).resolve(ALIAS),
        set(OTHER)
    );
    assert_eq!(scene.listed(TARGET).retired, [].into());
}

/// The uplink's hook then sees the response under another port, and no hook sees it after that.
#[test]
fn an_alias_is_routed_behind_a_masquerade_that_changes_ports_with_no_hook_towards_the_pod() {
    let scene = with_alias(Scene::new()).flags(&["--attach", "tc"]);
    let mut pod = scene.lab.unplugged_pod();
    pod.interface = "cali0123456789a".into();
    pod.plug();
    scene.lab.node.nft(
        "table ip scrambling {
            chain out { type nat hook postrouting priority 90; oifname eth0 ip saddr 10.244.0.0/16 masquerade fully-random; }
        }",
    );
    let scene = scene.start(&[&format!("{}, address: virtual", corp_route())]);
    scene.byway.wait_for_pod(&pod);
    let qdiscs = scene
        .lab
        .node
        .run(&format!("tc qdisc show dev {}", pod.interface));
    assert!(qdiscs.contains("qdisc ingress"), "{qdiscs}");
    assert_in_pools(
        &Stub::new(&pod, scene.lab.dns.address).resolve(ALIAS),
        DEFAULT_POOLS,
    );
    scene.lab.node.ip("link add nodelocaldns type bridge");
    scene.byway.wait_for_code("aliases_unseen");
}

//! An address that a pod was told stays routed for as long as it may be in use.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::scene::*;

const WIKI: &str = "wiki.corp.example.com";
const IDLE: &str = "idle.corp.example.com";

fn is_listed(scene: &Scene, name: &str) -> bool {
    scene.byway.names().iter().any(|row| row.name == name)
}

/// As nginx does. Each flow ends at once, so only the kernel's note of the use can keep the address.
#[test]
fn a_client_that_resolves_once_keeps_its_address_by_using_it() {
    for address in ["real", "virtual"] {
        let scene = Scene::new().flags(&["--name-grace", "3"]);
        scene.lab.dns.set(WIKI, &PRIVATE.both());
        scene.lab.dns.set(IDLE, &OTHER.both());
        let scene = scene.start(&[&format!("match: {CORP}, address: {address}, via: tunnel")]);
        let told = scene.stub().resolve(WIKI);
        let use_briefly = || {
            for address in &told {
                let connection = scene.pod.connect(Tcp, (*address, PORT).into()).unwrap();
                assert_eq!(connection.seen.host, scene.exit.servers.name());
                connection.socket.set_linger(Some(Duration::ZERO)).unwrap();
            }
        };
        scene.stub().resolve(IDLE);
        scene.listed(IDLE);
        let mut last_use = Instant::now();
        wait_until("a name that was asked for later is forgotten", || {
            if last_use.elapsed() > Duration::from_secs(1) {
                use_briefly();
                last_use = Instant::now();
            }
            !is_listed(&scene, IDLE)
        });
        use_briefly();
        scene.assert_no_leak();
    }
}

#[test]
fn a_name_that_rotates_loses_none_of_its_addresses() {
    let mut scene = Scene::new();
    scene.byway.flags = vec!["--resolver".into(), scene.lab.dns.address.to_string()];
    let scene = scene.start(&[&corp_route()]);
    let open = scene.pod.connect(Tcp, PRIVATE.at(V4, PORT)).unwrap();
    for round in 1..=4u8 {
        let batch =
            (0..400u16).map(|it| IpAddr::from([100, 70 + round, (it >> 8) as u8, it as u8]));
        scene.lab.dns.set(GIT, &Vec::from_iter(batch));
        wait_until("the name has moved", || {
            scene.listed(GIT).retired.len() == 2 + 400 * usize::from(round - 1)
        });
    }
    open.echo(100).unwrap();
    assert_through(&scene.exit, &scene.pod, &set(PRIVATE), PRIVATE);
    scene.assert_no_leak();
}

#[test]
fn real_addresses_stay_routed_when_their_route_becomes_virtual() {
    for is_agent_down in [false, true] {
        let scene = Scene::new();
        scene.lab.dns.set(WIKI, &OTHER.both());
        let mut scene = scene.start(&[&corp_route()]);
        assert_eq!(scene.stub().resolve(WIKI), set(OTHER));
        if is_agent_down {
            scene.byway.kill();
        }
        scene
            .byway
            .write_config(&config(&[&format!("address: virtual, {}", corp_route())]));
        if is_agent_down {
            scene.byway.start();
        }
        wait_until("the name has a virtual IP", || {
            scene.stub().resolve(GIT).is_disjoint(&set(PRIVATE))
        });
        scene.byway.kill();
        scene.byway.start();
        assert_through(&scene.exit, &scene.pod, &set(PRIVATE), PRIVATE);
        assert_through(&scene.exit, &scene.pod, &set(OTHER), OTHER);
        scene.assert_no_leak();
    }
}

#[test]
fn the_kernel_gives_back_what_the_state_directory_has_lost() {
    for is_removed in [false, true] {
        let scene = Scene::new();
        scene.lab.dns.set(WIKI, &PUBLIC.both());
        scene.lab.dns.set("a.virtual.example", &OTHER.both());
        let virtual_route = r#"match: "*.virtual.example", address: virtual, via: tunnel"#;
        let mut scene = scene.start(&[&corp_route(), virtual_route]);
        assert_eq!(scene.stub().resolve(WIKI), set(PUBLIC));
        let virtual_ips = scene.stub().resolve("a.virtual.example");
        scene.lab.dns.set(GIT, &OTHER.both());
        wait_until("the name has moved", || {
            scene.listed(GIT).retired == set(PRIVATE)
        });
        let dial = |address: &IpAddr| scene.pod.connect(Tcp, (*address, PORT).into()).unwrap();
        let open = Vec::from_iter(virtual_ips.iter().chain(&set(PUBLIC)).map(dial));

        scene.byway.kill();
        let state = scene.byway.state_dir.clone();
        if is_removed {
            fs::remove_dir_all(&state).unwrap();
        } else {
            for file in ["names.json", "leases.json", "names-log.jsonl"] {
                fs::write(state.join(file), "{").unwrap();
            }
        }
        scene.byway.start();
        for connection in open {
            connection.echo(100).unwrap();
        }
        assert_through(&scene.exit, &scene.pod, &set(PUBLIC), PUBLIC);
        assert_through(&scene.exit, &scene.pod, &set(PRIVATE), PRIVATE);
        assert_through(&scene.exit, &scene.pod, &virtual_ips, OTHER);
        scene.assert_no_leak();
    }
}

#[test]
fn running_out_of_virtual_ips_is_counted_and_shown() {
    let scene = Scene::new().flags(&["--virtual-pool", "198.18.0.0/30"]);
    scene.lab.dns.set("*.corp.example.com", &PRIVATE.both());
    let scene = scene.start(&[&format!("match: {CORP}, address: virtual, via: tunnel")]);
    let codes = ["a", "b", "c", "d"].map(|it| scene.stub().code(&format!("{it}.corp.example.com")));
    assert_eq!(codes, [NoError, NoError, ServFail, ServFail]);
    wait_until("status says so", || {
        scene.warns_of("no virtual IP was free for 2 queries, last for d.corp")
    });
}

#[test]
fn real_addresses_stay_routed_when_their_name_moves_to_a_virtual_route() {
    let virtual_route =
        |names: &str| format!("name: virtual, match: [{names}], address: virtual, via: tunnel");
    let scene = Scene::new().start(&[&corp_route(), &virtual_route(UNROUTED)]);
    assert_eq!(scene.stub().resolve(GIT), set(PRIVATE));
    scene
        .byway
        .apply(&config(&[&virtual_route(&format!("{UNROUTED}, {GIT}"))]));
    assert_in_pools(&scene.stub().resolve(GIT), DEFAULT_POOLS);
    assert_through(&scene.exit, &scene.pod, &set(PRIVATE), PRIVATE);
    scene.assert_no_leak();
}

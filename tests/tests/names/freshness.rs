//! Records that change, resolvers that fail, and clients that cache past the TTL.

use std::time::Duration;

use crate::scene::*;

const WIKI: &str = "wiki.corp.example.com";

#[track_caller]
fn move_to(scene: &Scene, name: &str, address: Dual) {
    scene.lab.dns.set(name, &address.both());
    wait_until(&format!("{name} has moved"), || {
        scene.stub().resolve(name) == set(address)
    });
}

fn is_in_kernel(scene: &Scene, address: Dual) -> bool {
    let prefixes = [format!("{}/32", address.v4), format!("{}/128", address.v6)];
    let routes = scene.byway.routes();
    let mut destinations = routes.iter().flat_map(|route| &route.destinations);
    destinations.any(|prefix| prefixes.contains(prefix))
}

#[test]
fn old_addresses_stay_routed_and_old_answers_outlast_an_outage() {
    let scene = Scene::new();
    scene.lab.dns.set(WIKI, &PUBLIC.both());
    let mut scene = scene.start(&[&corp_route()]);
    assert_eq!(scene.stub().resolve(WIKI), set(PUBLIC));
    move_to(&scene, GIT, OTHER);
    move_to(&scene, WIKI, OTHER);
    let assert_all_is_routed = |scene: &Scene| {
        assert_through(&scene.exit, &scene.pod, &set(PRIVATE), PRIVATE);
        assert_through(&scene.exit, &scene.pod, &set(PUBLIC), PUBLIC);
        scene.assert_routed(GIT, OTHER, &scene.exit);
        scene.assert_routed(WIKI, OTHER, &scene.exit);
    };
    let assert_all_is_listed = |scene: &Scene| {
        for (name, origin, old) in [(GIT, "config", PRIVATE), (WIKI, "query", PUBLIC)] {
            wait_until("the move is listed", || {
                scene.listed(name).retired == set(old)
            });
            let row = scene.listed(name);
            assert!(row.route.ends_with("corp"), "{row:?}");
            assert_eq!((row.addresses, row.targets), (set(OTHER), set(OTHER)));
            assert_eq!((&*row.origin, row.resolver), (origin, None));
            assert!(!row.is_virtual);
        }
    };
    assert_all_is_routed(&scene);
    assert_all_is_listed(&scene);
    assert!(scene.listed(WIKI).expires_in_seconds.is_some());
    let table = run(&mut scene.byway.command("names"), "");
    let shows = |line: &str| line.contains(WIKI) && line.contains(&OTHER.v4.to_string());
    assert!(table.lines().any(shows), "{table}");

    scene.lab.dns.set_failing(true);
    let asked = [GIT, WIKI].map(|name| (name, scene.lab.dns.queries_for(name)));
    wait_until(
        "both names have expired, and were asked for in vain",
        || {
            assert_all_is_routed(&scene);
            let dns = &scene.lab.dns;
            asked
                .iter()
                .all(|(name, before)| dns.queries_for(name) >= before + 3)
        },
    );
    assert_all_is_routed(&scene);
    assert_eq!(scene.stub().code("new.corp.example.com"), ServFail);

    scene.byway.stop();
    assert_all_is_listed(&scene);
    scene.byway.start();
    assert_all_is_routed(&scene);

    scene.lab.dns.set_failing(false);
    move_to(&scene, GIT, PRIVATE);
    scene.assert_no_leak();
}

#[test]
fn after_the_grace_period_only_a_flow_keeps_an_address_routed() {
    let scene = Scene::new().flags(&["--name-grace", "2"]);
    let idle = "idle.example.com";
    scene.lab.dns.set(idle, &PUBLIC.both());
    let scene = scene.start(&[&format!("match: [{GIT}, {idle}], via: tunnel")]);
    let open = Family::BOTH.map(|it| scene.pod.connect(Tcp, PRIVATE.at(it, PORT)).unwrap());

    // The idle name moves second, so the end of its grace is after the end of the other's.
    move_to(&scene, GIT, OTHER);
    move_to(&scene, idle, OTHER);
    wait_until("the idle address is let go", || {
        let row = scene.listed(idle);
        row.addresses == set(OTHER) && row.retired.is_empty() && !is_in_kernel(&scene, PUBLIC)
    });
    assert_direct(&scene.pod, &set(PUBLIC), PORT);
    assert_eq!(scene.listed(GIT).retired, set(PRIVATE));

    for connection in open {
        connection.echo(100).unwrap();
        let another = scene.pod.connect(Tcp, connection.seen.to).unwrap();
        for socket in [connection.socket, another.socket] {
            // A reset ends a flow soonest.
            socket.set_linger(Some(Duration::ZERO)).unwrap();
        }
    }
    wait_until("the used address is let go", || {
        scene.listed(GIT).retired.is_empty() && !is_in_kernel(&scene, PRIVATE)
    });
    scene.assert_no_leak();
}

#[test]
fn a_family_that_was_never_resolved_fails_and_the_other_is_answered() {
    const LEARNED: &str = "learned.corp.example.com";
    let mut scene = Scene::new();
    scene.lab.dns.set(LEARNED, &PRIVATE.both());
    scene.lab.dns.break_type(Some(AAAA));
    scene.byway.flags = vec!["--resolver".into(), scene.lab.dns.address.to_string()];
    let mut scene = scene.start(&[&corp_route()]);
    let assert_half_known = |stub: Stub| {
        for name in [GIT, LEARNED] {
            assert_eq!(
                stub.ask(name, AAAA).metadata.response_code,
                ServFail,
                "{name}"
            );
            assert_eq!(
                addresses_in(&stub.ask(name, A)),
                [PRIVATE.of(V4)].into(),
                "{name}"
            );
        }
    };
    assert_half_known(scene.stub());
    scene.byway.kill();
    assert_half_known(scene.stub());
    scene.byway.start();
    assert_half_known(scene.stub());

    scene.lab.dns.break_type(None);
    for name in [GIT, LEARNED] {
        wait_until("both families are known", || {
            scene.stub().ask(name, AAAA).metadata.response_code == NoError
        });
        scene.assert_routed(name, PRIVATE, &scene.exit);
    }
}

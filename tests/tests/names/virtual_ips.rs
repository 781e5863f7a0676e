//! `address: virtual`.

use crate::scene::*;

const UNLISTED_PORT: u16 = 81;
const ONE: &str = "match: one.example.com, address: virtual, ports: 80, via: tunnel";
const TWO: &str = "match: two.example.com, address: virtual, via: spare, onFailure: direct";

fn two_names_on_one_address() -> (Scene, Exit, Server) {
    let scene = Scene::new();
    let spare = scene.lab.exit(Ethernet, "exit1");
    let server = Server::start(&spare.servers, PUBLIC, PORT);
    scene.lab.dns.set("one.example.com", &PUBLIC.both());
    scene.lab.dns.set("two.example.com", &PUBLIC.both());
    (scene, spare, server)
}

fn count_escapes(lab: &Lab, [v4, v6]: [&str; 2]) -> Counter {
    Counter::new(&lab.internet, &format!("ip daddr {v4}; ip6 daddr {v6}"))
}

#[test]
fn two_names_on_one_address_take_their_own_exits_or_go_to_the_true_address() {
    let (scene, mut spare, _server) = two_names_on_one_address();
    let _unlisted = Server::start(&scene.lab.internet, PUBLIC, UNLISTED_PORT);
    let escapes = count_escapes(&scene.lab, DEFAULT_POOLS);
    let recordless = format!(
        "match: made-up.example.com, to: {}, address: virtual, ports: 80, via: tunnel",
        PRIVATE.v4
    );
    let mut scene = scene.start(&[ONE, TWO, &recordless]);
    let (pod, stub) = (scene.pod.clone(), scene.stub());

    let [one, two] = ["one.example.com", "two.example.com"].map(|name| stub.resolve(name));
    assert_in_pools(&one, DEFAULT_POOLS);
    assert_in_pools(&two, DEFAULT_POOLS);
    assert_through(&scene.exit, &pod, &one, PUBLIC);
    assert_through(&spare, &pod, &two, PUBLIC);
    assert_direct(&pod, &set(PUBLIC), PORT);
    assert!(!scene.warns_of("share the address"));
    let row = scene.listed("one.example.com");
    assert!(row.is_virtual);
    assert_eq!((&row.addresses, &row.targets), (&one, &set(PUBLIC)));

    assert_direct(&pod, &one, UNLISTED_PORT);
    let made_up = stub.resolve("made-up.example.com");
    assert_through(&scene.exit, &pod, &made_up, PRIVATE);
    assert_refused(&pod, &made_up, UNLISTED_PORT);

    spare.delete();
    scene.exit.delete();
    wait_until("the exits are down", || {
        scene.byway.exits().iter().all(|exit| !exit.up)
    });
    assert_eq!(stub.resolve("two.example.com"), two);
    assert_direct(&pod, &two, PORT);
    assert_refused(&pod, &one, PORT);

    scene.byway.apply(&config(&[
        "match: one.example.com, via: tunnel",
        "match: two.example.com, via: spare",
    ]));
    wait_until("the collision is reported", || {
        scene.warns_of("share the address")
    });
    assert_eq!(escapes.packets(), 0, "a virtual IP left the node");
    scene.assert_no_leak();
}

#[test]
fn a_virtual_ip_outlasts_edits_and_restarts_and_never_leads_elsewhere() {
    const POOLS: [&str; 2] = ["10.200.0.0/28", "fd00:99::/124"];
    let (scene, spare, _server) = two_names_on_one_address();
    let escapes = count_escapes(&scene.lab, POOLS);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let corp = format!("{}, address: virtual", corp_route());
    let mut scene = scene
        .flags(&["--virtual-pool", POOLS[0], "--virtual-pool", POOLS[1]])
        .start(&[ONE, TWO, &corp]);
    let (pod, stub) = (scene.pod.clone(), scene.stub());
    let names = [
        "one.example.com",
        "two.example.com",
        "first.corp.example.com",
    ];
    let held = names.map(|name| stub.resolve(name));
    held.iter().for_each(|it| assert_in_pools(it, POOLS));
    let [one, two, first] = &held;

    let newcomer = "match: a.example.com, to: 100.64.0.7, address: virtual, via: tunnel";
    scene.byway.apply(&config(&[newcomer, &corp, TWO, ONE]));
    assert_eq!(names.map(|name| stub.resolve(name)), held);
    scene.byway.kill();
    scene.byway.start();
    // Before any query, which could bring a forgotten name back.
    assert_through(&scene.exit, &pod, first, OTHER);
    assert_through(&spare, &pod, two, PUBLIC);
    assert_eq!(names.map(|name| stub.resolve(name)), held);

    // The pod still holds the address of a name whose route goes, while new names drain the pool.
    scene.byway.apply(&config(&[&corp, TWO]));
    scene.byway.stop();
    scene.byway.start();
    let mut given: BTreeSet<IpAddr> = held.iter().flatten().copied().collect();
    let mut refused = 0;
    for number in 0..20 {
        let name = format!("n{number}.corp.example.com");
        if stub.code(&name) == ServFail {
            refused += 1;
            continue;
        }
        let found = stub.resolve(&name);
        assert_in_pools(&found, POOLS);
        assert!(found.is_disjoint(&given), "{name} got {found:?} second");
        assert_through(&scene.exit, &pod, &found, OTHER);
        given.extend(found);
    }
    assert!((4..20).contains(&refused), "{refused} of 20 were refused");
    for &address in one {
        if let Ok(connection) = pod.connect(Tcp, (address, PORT).into()) {
            assert_eq!(connection.seen.to.ip(), PUBLIC.of(Family::of(address)));
        }
    }

    scene.byway.apply(&config(&[ONE, &corp, TWO]));
    assert_eq!(names.map(|name| stub.resolve(name)), held);
    assert_through(&scene.exit, &pod, one, PUBLIC);
    assert_eq!(escapes.packets(), 0, "a virtual IP left the node");
    scene.assert_no_leak();
}

#[test]
fn a_pool_with_no_room_is_reported_and_shares_no_address() {
    const NO_ROOM: &str = "no virtual IP is free for three.example.com";
    let route = |names| {
        format!(
            "name: all, match: [{names}], to: {}, address: virtual, via: tunnel",
            PRIVATE.v4
        )
    };
    let scene = Scene::new()
        .flags(&["--virtual-pool", "198.18.0.0/30"])
        .start(&[&route("one.example.com, two.example.com")]);
    assert!(!scene.warns_of("no virtual IP"));

    let all = route("one.example.com, two.example.com, three.example.com");
    scene.byway.apply(&config(&[&all]));
    assert!(scene.warns_of(NO_ROOM));
    assert_eq!(scene.stub().code("three.example.com"), ServFail);
    let [one, two] = ["one.example.com", "two.example.com"].map(|name| scene.stub().resolve(name));
    assert_ne!(one, two);
    assert_through(&scene.exit, &scene.pod, &(&one | &two), PRIVATE);
}

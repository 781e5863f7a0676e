//! A slow or dead resolver harms only its own names.

use std::time::Duration;

use crate::scene::*;

const DEAD: &str = "dead.corp.example.com";

/// The agent asks the lab's server itself, so that CoreDNS's timeouts play no part.
fn asking_the_server_itself() -> Scene {
    let mut scene = Scene::new();
    scene.byway = scene
        .lab
        .byway(&["--resolver", &scene.lab.dns.address.to_string()]);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    scene
}

#[test]
fn a_resolver_that_takes_over_two_seconds_resolves_routed_names() {
    let scene = asking_the_server_itself();
    scene.lab.dns.set_delay(Duration::from_millis(2200));
    let scene = scene.start(&[&corp_route()]);
    for (name, server) in [(GIT, PRIVATE), ("new.corp.example.com", OTHER)] {
        let found = addresses_in(&insist(&scene.pod, name, A));
        assert_eq!(found, [server.of(V4)].into(), "{name}");
        assert_through(&scene.exit, &scene.pod, &found, server);
    }
    scene.assert_no_leak();
}

#[test]
fn a_new_name_does_not_wait_behind_those_of_a_dead_zone() {
    let scene = asking_the_server_itself().start(&[&corp_route()]);
    let (dns, flood) = (&scene.lab.dns, scene.stub());
    dns.silence(DEAD);
    let names: Vec<String> = (0..400).map(|it| format!("h{it}.{DEAD}")).collect();
    for name in &names {
        flood.send(&Question::new(name, A).encode());
    }
    let reply = insist(&scene.pod, "healthy.corp.example.com", A);
    assert_eq!(addresses_in(&reply), [OTHER.of(V4)].into());
    let asked = names.iter().filter(|it| dns.queries_for(it) > 0).count();
    assert!(
        (1..200).contains(&asked),
        "it came after {asked} dead names"
    );
}

#[test]
fn an_exact_name_is_refreshed_ahead_of_those_of_a_dead_zone() {
    let scene = asking_the_server_itself().start(&[&corp_route()]);
    scene.lab.dns.silence(DEAD);
    let names: Vec<String> = (0..600).map(|it| format!("h{it}.{DEAD}")).collect();
    let dead = format!("match: [{}], via: tunnel", names.join(", "));
    scene.byway.write_config(&config(&[&corp_route(), &dead]));
    let asked = || {
        names
            .iter()
            .filter(|it| scene.lab.dns.queries_for(it) > 0)
            .count()
    };
    wait_until("the dead names are being asked for", || asked() > 0);
    scene.lab.dns.set(GIT, &OTHER.both());
    wait_until("the name has moved", || {
        addresses_in(&insist(&scene.pod, GIT, A)) == [OTHER.of(V4)].into()
    });
    assert!(asked() < 300, "it came after {} dead names", asked());
}

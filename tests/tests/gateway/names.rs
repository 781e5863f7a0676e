//! Routes by exact name.

use crate::support::*;

const NAME: &str = "git.example.com";
const BY_NAME: &str = "match: git.example.com, via: tunnel";

/// With a server at `PUBLIC` behind the exit too, so that either path gives an answer.
fn scene_with_two_paths() -> (Scene, Server) {
    let scene = Scene::new(Routed, Ethernet);
    let server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    (scene, server)
}

#[track_caller]
fn wait_for_destination(scene: &Scene, address: Dual) {
    wait_until(&format!("{address:?} is routed"), || {
        let routes = scene.byway.routes();
        let destinations = &routes
            .iter()
            .find(|it| it.name == NAME)
            .unwrap()
            .destinations;
        address.both().iter().all(|address| {
            let is_it = |prefix: &String| prefix.split('/').next() == Some(&address.to_string());
            destinations.iter().any(is_it)
        })
    });
}

#[test]
fn a_names_addresses_are_routed_as_soon_as_the_agent_is_ready() {
    let (scene, _server) = scene_with_two_paths();
    scene.lab.dns.set(NAME, &PRIVATE.both());
    let scene = scene.start(&config(&[BY_NAME]));
    scene.assert_carries(&scene.pod);
    scene.assert_internet_works();
    scene.assert_no_leak();
}

#[test]
fn a_name_added_by_an_edit_is_routed_as_soon_as_the_edit_is() {
    let (scene, _server) = scene_with_two_paths();
    scene.lab.dns.set(NAME, &PRIVATE.both());
    let scene = scene.start(&config(&["match: 100.64.9.9, via: tunnel"]));
    scene.byway.apply(&config(&[BY_NAME]));
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn a_name_is_followed_as_it_appears_and_moves() {
    let (scene, _server) = scene_with_two_paths();
    let scene = scene.start(&config(&[
        BY_NAME,
        "name: other, match: 100.64.9.9, via: tunnel",
    ]));
    scene.assert_internet_works();

    scene.lab.dns.set(NAME, &PUBLIC.both());
    wait_for_destination(&scene, PUBLIC);
    let open = families_and_transports().map(|(family, transport)| {
        through(&scene.exit, &scene.pod, transport, PUBLIC.at(family, PORT))
    });

    scene
        .lab
        .dns
        .set(NAME, &[PUBLIC.both(), PRIVATE.both()].concat());
    wait_for_destination(&scene, PRIVATE);
    scene.assert_carries(&scene.pod);
    for connection in open {
        connection.echo(100).unwrap();
    }
    scene.assert_no_leak();
}

#[test]
fn addresses_stay_routed_while_the_resolver_fails_and_across_a_restart() {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.dns.set(NAME, &PRIVATE.both());
    let mut scene = scene.start(&config(&[BY_NAME]));
    scene.lab.dns.set_failing(true);
    let asked = scene.lab.dns.queries_for(NAME);
    wait_until("the agent has asked in vain, twice over", || {
        scene.lab.dns.queries_for(NAME) >= asked + 4
    });
    scene.assert_carries(&scene.pod);

    scene.byway.kill();
    scene.byway.start();
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn a_name_in_except_falls_out_of_a_range() {
    let (scene, _server) = scene_with_two_paths();
    scene.lab.dns.set(NAME, &PUBLIC.both());
    let route = format!("match: {EVERYTHING}, except: {NAME}, via: tunnel");
    let scene = scene.start(&config(&[&route]));
    scene.assert_internet_works();
    scene.assert_carries(&scene.pod);
}

#[test]
fn a_name_with_a_target_routes_both_addresses() {
    let (scene, _server) = scene_with_two_paths();
    scene.lab.dns.set(NAME, &PUBLIC.both());
    scene.lab.dns.set("mirror.example.com", &PRIVATE.both());
    let scene = scene.start(&config(&[&format!("{BY_NAME}, to: mirror.example.com")]));
    for family in Family::BOTH {
        let connection = through(&scene.exit, &scene.pod, Tcp, PUBLIC.at(family, PORT));
        assert_eq!(connection.seen.to, PRIVATE.at(family, PORT));
    }
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn without_the_flag_the_resolver_comes_from_resolv_conf() {
    let mut scene = Scene::new(Routed, Ethernet);
    let other = Dns::start(&scene.lab.internet, PUBLIC.sibling(54).at(V6, 53));
    other.set(NAME, &PRIVATE.both());
    scene
        .lab
        .node
        .set_resolv_conf(&format!("nameserver {}\n", other.address.ip()));
    scene.byway.flags.clear();
    let scene = scene.start(&config(&[BY_NAME]));
    scene.assert_carries(&scene.pod);
    assert_eq!(scene.lab.dns.queries_for(NAME), 0);
}

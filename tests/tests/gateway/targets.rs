//! `to`: the destination is translated.

use crate::support::*;

const DIALLED: Dual = PUBLIC.sibling(20);

#[test]
fn an_address_replaces_the_destination_and_keeps_the_port() {
    let routes = Family::BOTH.map(|family| {
        let (from, to) = (DIALLED.of(family), PRIVATE.of(family));
        format!(r#"match: "{from}", to: "{to}", via: tunnel"#)
    });
    let scene = Scene::new(Routed, WireGuard).start(&config(&[&routes[0], &routes[1]]));
    let direct = arrivals(&scene.lab.internet, DIALLED, "");
    for (family, transport) in families_and_transports() {
        let connection = through(&scene.exit, &scene.pod, transport, DIALLED.at(family, PORT));
        connection.echo(1000).unwrap();
        let flow = scene.flow_of(&connection);
        assert_eq!(flow.destination, DIALLED.at(family, PORT));
        assert_eq!(flow.translated_destination, PRIVATE.at(family, PORT));
    }
    for address in DIALLED.both() {
        scene.pod.ping(address).unwrap();
    }
    assert_eq!(direct.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn two_destinations_with_one_target_and_port_stay_apart() {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.dns.set("backend.example.com", &PRIVATE.both());
    let (v4, v6) = (DIALLED.v4, DIALLED.v6);
    let scene = scene.start(&config(&[&format!(
        r#"match: [{v4}/30, "{v6}/126"], to: "backend.example.com:{PORT}", via: tunnel"#
    )]));
    for (family, transport) in families_and_transports() {
        // From one source port, so that only the address dialled tells the two apart.
        let pair = [DIALLED, DIALLED.sibling(21)].map(|dialled| {
            let socket = scene.pod.socket(family, transport.socket_type(), None);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&ANY.at(family, 5000).into()).unwrap();
            Connection::open(socket, dialled.at(family, 443)).unwrap()
        });
        assert_ne!(pair[0].seen.from, pair[1].seen.from);
        for connection in &pair {
            assert_eq!(connection.seen.to, PRIVATE.at(family, PORT));
            connection.echo(100).unwrap();
        }
    }
    scene.assert_no_leak();
}

#[test]
fn a_target_with_no_address_in_the_family_is_refused() {
    let route = format!("match: {}, to: {}, via: tunnel", list(PUBLIC), PRIVATE.v4);
    let scene = Scene::new(Routed, Ethernet).start(&config(&[&route]));
    let direct = arrivals(&scene.lab.internet, PUBLIC, "");
    for transport in Transport::BOTH {
        through(&scene.exit, &scene.pod, transport, PUBLIC.at(V4, PORT));
        assert_refused(scene.pod.connect(transport, PUBLIC.at(V6, PORT)));
    }
    scene.wait_for_drop("no_target");
    assert_eq!(direct.packets(), 0);
}

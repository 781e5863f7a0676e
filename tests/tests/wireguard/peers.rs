//! A device with two peers.

use byway_tests::lab::{Dual, Family, Server, Transport, addresses::NODE, run, wait_until};

use crate::{
    files::key,
    scene::{ENDPOINT, FIRST_ENDPOINT, PORT, Scene},
};

const CALLER: Dual = Dual::new([172, 31, 0, 7], [0xfd00, 0x172, 0x31]);
const CALLERS_KEY: u8 = 50;
const LISTEN_PORT: u16 = 51999;

pub fn one_is_dialled_in_ipv6_and_another_dials_in(scene: &Scene) {
    let router = &scene.far.router;
    let public_key = |seed| run(router.command("wg").arg("pubkey"), &key(seed));
    let gateway = FIRST_ENDPOINT.sibling(1);
    router.ip(&format!("route add {} via {}", NODE.v6, gateway.v6));
    let in_ipv6 = format!("[{}]", FIRST_ENDPOINT.v6);
    let file = (scene.file().replace(ENDPOINT, &in_ipv6))
        .replace("DNS =", &format!("ListenPort = {LISTEN_PORT}\nDNS ="));
    scene.store(&format!(
        "{file}[Peer]\nPublicKey = {}AllowedIPs = {}\n",
        public_key(CALLERS_KEY),
        CALLER.v4
    ));
    let absence = "wireguard_endpoint_unresolved";
    scene.wait_for_warning(absence, "");
    scene.carries();
    assert!(scene.show("endpoints").contains(&in_ipv6));

    // A WireGuard device sends its transport from the host that made it.
    let caller = scene.lab.host("caller");
    let netns = caller.netns_path();
    router.ip(&format!("link add call netns {netns} type wireguard"));
    let config = format!(
        "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {}AllowedIPs = 0.0.0.0/0\n\
         Endpoint = {}:{LISTEN_PORT}\nPersistentKeepalive = 25\n",
        key(CALLERS_KEY),
        public_key(scene.key),
        NODE.v4
    );
    let setconf = ["setconf", "call", "/dev/stdin"];
    run(caller.command("wg").args(setconf), &config);
    caller.bring_up("call", CALLER);
    caller.ip("route add default dev call");
    let _server = Server::start(&caller, CALLER, PORT);
    wait_until("it has dialled in", || !scene.warns(absence));
    let connection = (scene.pod).connect(Transport::Tcp, CALLER.at(Family::V4, PORT));
    assert_eq!(connection.expect("the second peer").seen.host, "caller");

    scene.store(&scene.file());
    wait_until("only the first peer is left, at its name", || {
        let endpoints = scene.show("endpoints");
        endpoints.lines().count() == 1 && !endpoints.contains(&in_ipv6)
    });
}

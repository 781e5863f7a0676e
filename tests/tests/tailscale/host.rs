//! A tailscaled that is on the node already, with plain `interface:`.

use byway_tests::{
    lab::{ExitKind, Family, Lab, Server, Transport, addresses::PUBLIC, run, wait_until},
    step,
    tailscale::{DEVICE, Tailnet, Tailscaled},
};
use serde_json::{Value, json};

use crate::scene::{PORT, Scene, tailnet_exit, unix_now};

const USUAL_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
const DAY: u64 = 86_400;

#[test]
fn with_tailscales_default_firewall_and_across_a_restart() {
    let mut scene = Scene::new();
    let node = scene.lab.node.clone();
    let mut daemon = Tailscaled::start(&scene.lab, &node, USUAL_SOCKET);
    daemon.up("--accept-routes");
    let config = |exclusive: bool| {
        let exit =
            json!({"interface": DEVICE, "resolver": "100.100.100.100", "exclusive": exclusive});
        json!({"exits": {"tailnet": exit}, "routes": scene.routes(&["tailnet"])}).to_string()
    };
    let byway = scene.lab.agent(&config(false));
    let own = scene.wait_for_tunnel(&byway);
    let firewall = node.run("nft list ruleset") + &node.run("iptables-save");
    assert!(firewall.contains("ts-input"), "{firewall}");

    step("the clone, MagicDNS and the subnet");
    scene.assert_peer_is_reached(own);
    scene.assert_subnet_is_reached(own);
    scene.assert_nothing_strayed();

    step("by default both ways in are open, and `exclusive` closes the pods'");
    assert!(scene.lets_tailnet_in(own));
    assert!(scene.lets_unselected_in());
    byway.apply(&config(true));
    assert!(!scene.lets_unselected_in());
    scene.assert_peer_is_reached(own);

    step("a restart");
    daemon.stop();
    byway.wait_for_problem("interface tailscale0 does not exist");
    let refusal = scene
        .selected
        .connect(Transport::Tcp, scene.peer(Family::V4));
    let refusal = refusal.expect_err("no tunnel");
    assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused);
    scene.assert_nothing_strayed();
    daemon.resume();
    assert_eq!(scene.wait_for_tunnel(&byway), own);
    scene.assert_peer_is_reached(own);
    scene.assert_subnet_is_reached(own);

    step("the tunnel outlasts its coordination server");
    wait_until("the path to the peer is direct", || {
        daemon.cli("status").contains("direct 203.0.113.2")
    });
    scene.tailnet.stop_coordinator();
    wait_until("tailscaled has noticed", || {
        let status: Value = daemon.cli("status --json").parse().expect("JSON");
        status["Self"]["Online"] == false
    });
    let mut byway = byway;
    byway.stop();
    byway.start();
    assert_eq!(scene.wait_for_tunnel(&byway), own);
    scene.assert_peer_is_reached(own);
}

#[test]
fn login_state_and_key_expiry_are_shown_and_a_logout_fails_over() {
    let lab = Lab::default();
    let tailnet = Tailnet::start(&lab);
    let backup = lab.exit(ExitKind::Ethernet, "backup0");
    let _server = Server::start(&backup.servers, PUBLIC, PORT);
    let pod = lab.pod();
    let socket = "/run/elsewhere.sock";
    let daemon = Tailscaled::start(&lab, &lab.node, socket);
    let config = json!({
        "exits": {"tailnet": {"interface": DEVICE}, "backup": {"interface": "backup0"}},
        "routes": [{"match": PUBLIC.v4, "via": ["tailnet", "backup"]}],
    });
    let byway = lab.agent_with(&config.to_string(), &["--tailscale-socket", socket]);
    byway.wait_for_pod(&pod);
    let wait_for_exit = |up: bool, login: &str| {
        wait_until(&format!("the exit is up: {up}, and {login}"), || {
            let exit = tailnet_exit(&byway);
            exit["up"] == up && exit["login"] == login
        });
    };
    // Nobody in the tailnet has that address, so only the flow tells where a datagram went.
    let exit_taken = || {
        let socket = pod.socket(Family::V4, Transport::Udp.socket_type(), None);
        let to = PUBLIC.at(Family::V4, PORT).into();
        socket.send_to(b"which way?", &to).expect("a datagram");
        let port = socket.local_addr().expect("a port").as_socket();
        let port = port.expect("an IP socket").port();
        let flow = byway
            .flows()
            .into_iter()
            .find(|it| it.source.port() == port);
        flow.map(|flow| flow.exit).unwrap_or_default()
    };

    step("never logged in");
    wait_for_exit(false, "NeedsLogin");
    byway.wait_for_problem("Tailscale is not logged in; run `tailscale up`");

    step("logged in, with a key that does not expire");
    daemon.up("");
    wait_for_exit(true, "Running");
    assert_eq!(tailnet_exit(&byway)["key_expires_at"], Value::Null);
    wait_until("the tailnet is preferred", || exit_taken() == "tailnet");

    step("a key that expires in three days");
    let expiry = unix_now() + 3 * DAY;
    tailnet.set_key_expiry("node", expiry);
    byway.wait_for_problem("Tailscale key expires within 3 days");
    let exit = tailnet_exit(&byway);
    assert_eq!(exit["key_expires_at"], expiry, "{exit}");
    assert_eq!(exit["up"], true);
    let table = run(&mut byway.command("exits"), "");
    let row_of = |name| table.lines().find(|row| row.starts_with(name)).expect(name);
    assert!(row_of("tailnet").contains("Running"), "{table}");
    assert!(!row_of("backup").contains("Running"), "{table}");

    step("a logout");
    daemon.cli("logout");
    wait_for_exit(false, "NeedsLogin");
    let connection = pod.connect(Transport::Tcp, PUBLIC.at(Family::V4, PORT));
    assert_eq!(connection.expect("the backup").seen.host, "behind-backup0");

    step("a key that has expired");
    daemon.up("");
    wait_for_exit(true, "Running");
    tailnet.set_key_expiry("node", unix_now() - 60);
    byway.wait_for_problem("this node's Tailscale key has expired");
    wait_for_exit(false, "NeedsLogin");
    assert_eq!(exit_taken(), "backup");
}

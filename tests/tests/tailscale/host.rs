//! A tailscaled that is on the node already, with plain `interface:`.

use byway_tests::{
    lab::{Dual, ExitKind, Family, Lab, Server, Transport, addresses::PUBLIC, run, wait_until},
    step,
    tailscale::{DEVICE, OFFICE, OFFICE_NET, Tailnet, Tailscaled},
};
use serde_json::{Value, json};

use crate::scene::{PORT, Scene, gets_through, tailnet_exit, unix_now};

const USUAL_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
const DAY: u64 = 86_400;
const CGNAT_POD: Dual = Dual::new([100, 96, 1, 2], [0xfd00, 0x96, 1]);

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
fn pods_in_tailscales_own_range_get_past_its_firewall() {
    let scene = Scene::new();
    let node = &scene.lab.node;
    let [pod, unselected] = [CGNAT_POD, Dual::new([100, 96, 2, 2], [0xfd00, 0x96, 2])].map(|address| {
        let name = format!("cgnat{}", address.v4.octets()[2]);
        let (pod, gateway) = (scene.lab.host(&name), address.sibling(1).v4);
        node.wire(&name, &pod, "eth0");
        let address = address.v4;
        pod.ip(&format!(
            "address add {address}/24 dev eth0\nlink set eth0 up\nroute add default via {gateway}"
        ));
        node.ip(&format!(
            "address add {gateway}/32 dev {name}\nlink set {name} up\nroute add {address} dev {name}"
        ));
        pod
    });
    let daemon = Tailscaled::start(&scene.lab, node, USUAL_SOCKET);
    daemon.up("--accept-routes");
    let routing = || node.run("ip -4 rule") + &node.run("ip -4 route show table all");
    let (peer, office) = (scene.peer(Family::V4), OFFICE.at(Family::V4, PORT));
    wait_until("the node reaches the subnet", || gets_through(node, office));
    // As kube-proxy's, which comes first if it starts after tailscaled.
    node.run("iptables -I FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT");
    let firewall = || node.run("nft --stateless list ruleset");
    let before = (routing(), firewall());
    assert!(before.1.contains("ts-forward"), "{}", before.1);

    let from = json!({"cidrs": [CGNAT_POD.v4]});
    let config = json!({
        "cluster": ["100.96.0.0/11"],
        "exits": {"tailnet": {"interface": DEVICE}},
        "routes": [{"match": ["100.64.0.0/10", OFFICE_NET], "from": from, "via": "tailnet"}],
    });
    let mut byway = scene.lab.agent(&config.to_string());
    let own = scene.wait_for_tunnel(&byway);
    let is_diverted = || node.run("ip rule").contains("5261:");
    wait_until("first packets are diverted", is_diverted);
    assert_eq!(firewall(), before.1);

    step("a selected pod gets through with the agent dead, and so does the node");
    byway.kill();
    for server in [peer, office] {
        for transport in Transport::BOTH {
            let connection = pod.connect(transport, server).expect("a connection");
            assert_eq!(connection.seen.from.ip(), own.v4);
            connection.echo(1000).expect("an echo");
        }
        assert!(gets_through(node, server));
        assert!(!gets_through(&unselected, server));
    }

    step("the rest of the firewall still judges the first packet");
    let _denied = Server::start(&scene.tailnet.peer, scene.tailnet.peer_address, PORT + 1);
    let denied = scene.tailnet.peer_address.at(Family::V4, PORT + 1);
    let policy = format!("FORWARD -p tcp --dport {} -j REJECT", PORT + 1);
    node.run(&format!("iptables -A {policy}"));
    assert!(!gets_through(&pod, denied));
    node.run(&format!("iptables -D {policy}"));
    assert!(gets_through(&pod, denied));

    step("a pod's replies to the tailnet keep their path");
    node.nft(&format!(
        "table ip service {{ chain c {{ type nat hook prerouting priority dstnat; \
         iifname {DEVICE} meta l4proto {{ tcp, udp }} th dport 30007 dnat to {}:{PORT}; }}; }}",
        CGNAT_POD.v4
    ));
    pod.ip(&format!("address add {} dev eth0 nodad", CGNAT_POD.v6));
    let _server = Server::start(&pod, CGNAT_POD, PORT);
    for (transport, length) in [(Transport::Tcp, 300_000), (Transport::Udp, 1000)] {
        let connection = (scene.tailnet.peer).connect(transport, own.at(Family::V4, 30007));
        let connection = connection.expect("the NodePort");
        connection.echo(length).expect("an echo");
    }
    node.nft("delete table ip service");
    scene.assert_nothing_strayed();

    step("cleanup");
    byway.cleanup();
    assert_eq!(routing(), before.0);

    step("nothing is diverted while Tailscale has no firewall, of either kind");
    byway.start();
    wait_until("first packets are diverted", is_diverted);
    daemon.cli("set --netfilter-mode=off");
    wait_until("the fallback device is gone", || {
        !node.run("ip link").contains("byway0")
    });
    assert!(!is_diverted());
    assert!(gets_through(&pod, peer));
    node.run("iptables-legacy -N ts-forward");
    wait_until("first packets are diverted", is_diverted);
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

//! A tailscaled that is on the node already, with plain `interface:`.

use byway_tests::{
    dns::Client,
    lab::{
        Byway, Dual, Exit, ExitKind, Family, Host, Lab, Pod, Server, Transport, addresses::PUBLIC,
        run, wait_until,
    },
    scenarios,
    tailscale::{DEVICE, OFFICE, OFFICE_NET, PEER_NAME, Tailnet, Tailscaled},
};
use serde_json::{Value, json};

use crate::scene::{PORT, Scene, doctors_codes, gets_through, tailnet_exit, unix_now};

const USUAL_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
const DAY: u64 = 86_400;
const CGNAT_POD: Dual = Dual::new([100, 96, 1, 2], [0xfd00, 0x96, 1]);

scenarios! {
    with_the_default_firewall: in_turn(Joined::new) {
        the_clone_magicdns_and_the_subnet_work,
        explain_says_what_the_tailnet_has_no_route_to,
        the_doctor_finds_an_exit_node_that_was_set_by_hand,
        both_ways_in_are_open_until_exclusive_closes_the_pods,
        a_restart_refuses_connections_and_then_carries_them,
        going_down_takes_no_name_away_and_leaks_none,
        the_tunnel_outlasts_its_coordination_server,
    }

    with_pods_in_tailscales_range: in_turn(InRange::new) {
        a_selected_pod_and_the_node_get_through_with_the_agent_dead,
        the_rest_of_the_firewall_still_judges_the_first_packet,
        a_pods_replies_to_the_tailnet_keep_their_path,
        cleanup_restores_the_routing,
        nothing_is_diverted_while_tailscale_has_no_firewall_of_either_kind,
    }

    with_a_backup_exit: in_turn(WithBackup::new) {
        a_node_that_never_logged_in_is_reported,
        a_login_with_a_lasting_key_brings_the_exit_up,
        a_key_that_expires_in_three_days_is_reported after [a_login_with_a_lasting_key_brings_the_exit_up],
        a_logout_fails_over after [a_login_with_a_lasting_key_brings_the_exit_up],
        an_expired_key_fails_over,
    }
}

struct Joined {
    byway: Byway,
    daemon: Tailscaled,
    /// The node's addresses in the tailnet.
    own: Dual,
    scene: Scene,
}

impl Joined {
    fn new() -> Self {
        let scene = Scene::new();
        let node = &scene.lab.node;
        let daemon = Tailscaled::start(&scene.lab, node, USUAL_SOCKET);
        daemon.up("--accept-routes");
        let byway = scene.lab.agent(&config(&scene, false));
        let own = scene.wait_for_tunnel(&byway);
        let firewall = node.run("nft list ruleset") + &node.run("iptables-save");
        assert!(firewall.contains("ts-input"), "{firewall}");
        Self {
            byway,
            daemon,
            own,
            scene,
        }
    }
}

fn config(scene: &Scene, exclusive: bool) -> String {
    let exit = json!({"interface": DEVICE, "resolver": "100.100.100.100", "exclusive": exclusive});
    json!({"exits": {"tailnet": exit}, "routes": scene.routes(&["tailnet"])}).to_string()
}

fn the_clone_magicdns_and_the_subnet_work(it: &mut Joined) {
    let Joined { own, scene, .. } = it;
    scene.assert_peer_is_reached(*own);
    scene.assert_subnet_is_reached(*own);
    scene.assert_nothing_strayed();
}

fn both_ways_in_are_open_until_exclusive_closes_the_pods(it: &mut Joined) {
    let Joined {
        byway, own, scene, ..
    } = it;
    assert!(scene.lets_tailnet_in(*own));
    assert!(scene.lets_unselected_in());
    byway.apply(&config(scene, true));
    assert!(!scene.lets_unselected_in());
    scene.assert_peer_is_reached(*own);
}

fn a_restart_refuses_connections_and_then_carries_them(it: &mut Joined) {
    let Joined {
        byway,
        daemon,
        own,
        scene,
    } = it;
    daemon.stop();
    byway.wait_for_code("interface_missing");
    let refusal = scene
        .selected
        .connect(Transport::Tcp, scene.peer(Family::V4));
    let refusal = refusal.expect_err("no tunnel");
    assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused);
    scene.assert_nothing_strayed();
    daemon.resume();
    assert_eq!(scene.wait_for_tunnel(byway), *own);
    scene.assert_peer_is_reached(*own);
    scene.assert_subnet_is_reached(*own);
}

fn explain_says_what_the_tailnet_has_no_route_to(it: &mut Joined) {
    let Joined { byway, scene, .. } = it;
    byway.apply(&config(scene, false).replace(OFFICE_NET, r#"172.30.0.0/16","fd00:172::/32"#));
    for (server, cause) in [
        (OFFICE.v4.to_string(), "routed"),
        ("172.30.1.7".into(), "not_in_tailnet"),
        (OFFICE.v6.to_string(), "not_in_tailnet"),
    ] {
        let family = Family::of(server.parse().unwrap());
        let mut explain = byway.command("explain");
        explain.args([
            &scene.selected.address.of(family).to_string(),
            &server,
            "-o",
            "json",
        ]);
        let said: Value = serde_json::from_slice(&explain.output().unwrap().stdout).unwrap();
        assert_eq!(said["cause"], cause, "{said}");
    }
    byway.apply(&config(scene, false));
}

fn the_doctor_finds_an_exit_node_that_was_set_by_hand(it: &mut Joined) {
    let is_found = || doctors_codes(&it.byway).contains(&"exit_node_takes_all".to_owned());
    it.scene.assert_split_dns_applies();
    assert!(!is_found());
    it.daemon.cli("set --exit-node=git");
    wait_until("the doctor finds it", is_found);
    it.daemon.cli("set --exit-node=");
    wait_until("it is gone", || !is_found());
}

fn going_down_takes_no_name_away_and_leaks_none(it: &mut Joined) {
    let Joined {
        byway,
        daemon,
        own,
        scene,
    } = it;
    scene.assert_peer_is_reached(*own);
    let known = Client::Glibc.lookup(&scene.selected, PEER_NAME);
    daemon.cli("down");
    byway.wait_for_code("tailscale_logged_out");
    assert_eq!(Client::Glibc.lookup(&scene.selected, PEER_NAME), known);
    assert_eq!(
        Client::Glibc.lookup(&scene.selected, "new.lab.ts.net."),
        [].into()
    );
    daemon.up("--accept-routes");
    assert_eq!(scene.wait_for_tunnel(byway), *own);
    scene.assert_peer_is_reached(*own);
    for name in [PEER_NAME, "new.lab.ts.net"] {
        assert_eq!(scene.lab.dns.queries_for(name), 0, "{name}");
    }
}

fn the_tunnel_outlasts_its_coordination_server(it: &mut Joined) {
    let Joined {
        byway,
        daemon,
        own,
        scene,
    } = it;
    wait_until("the path to the peer is direct", || {
        daemon.cli("status").contains("direct 203.0.113.2")
    });
    scene.tailnet.stop_coordinator();
    wait_until("tailscaled has noticed", || {
        let status: Value = daemon.cli("status --json").parse().expect("JSON");
        status["Self"]["Online"] == false
    });
    byway.stop();
    byway.start();
    assert_eq!(scene.wait_for_tunnel(byway), *own);
    scene.assert_peer_is_reached(*own);
}

/// The agent has diverted first packets, and is dead.
struct InRange {
    byway: Byway,
    daemon: Tailscaled,
    own: Dual,
    routing_before: String,
    pod: Host,
    unselected: Host,
    scene: Scene,
}

impl InRange {
    fn new() -> Self {
        let scene = Scene::new();
        let node = &scene.lab.node;
        let [pod, unselected] = [CGNAT_POD, Dual::new([100, 96, 2, 2], [0xfd00, 0x96, 2])].map(|address| {
            let name = format!("cgnat{}", address.v4.octets()[2]);
            let (pod, gateway) = (scene.lab.host(&name), address.sibling(1).v4);
            node.wire(&name, &pod, "eth0");
            let address = address.v4;
            pod.ip(&format!("address add {address}/24 dev eth0\nlink set eth0 up\nroute add default via {gateway}"));
            node.ip(&format!("address add {gateway}/32 dev {name}\nlink set {name} up\nroute add {address} dev {name}"));
            pod
        });
        let daemon = Tailscaled::start(&scene.lab, node, USUAL_SOCKET);
        daemon.up("--accept-routes");
        let office = OFFICE.at(Family::V4, PORT);
        wait_until("the node reaches the subnet", || gets_through(node, office));
        // As kube-proxy's, which comes first if it starts after tailscaled.
        node.run("iptables -I FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT");
        let firewall = || node.run("nft --stateless list ruleset");
        let before = (routing(node), firewall());
        assert!(before.1.contains("ts-forward"), "{}", before.1);

        let from = json!({"cidrs": [CGNAT_POD.v4]});
        let config = json!({
            "cluster": ["100.96.0.0/11"],
            "exits": {"tailnet": {"interface": DEVICE}},
            "routes": [{"match": ["100.64.0.0/10", OFFICE_NET], "from": from, "via": "tailnet"}],
        });
        let mut byway = scene.lab.agent(&config.to_string());
        let own = scene.wait_for_tunnel(&byway);
        wait_until("first packets are diverted", || is_diverted(node));
        assert_eq!(firewall(), before.1);
        byway.kill();
        Self {
            byway,
            daemon,
            own,
            routing_before: before.0,
            pod,
            unselected,
            scene,
        }
    }
}

fn routing(node: &Host) -> String {
    node.run("ip -4 rule") + &node.run("ip -4 route show table all")
}

fn is_diverted(node: &Host) -> bool {
    node.run("ip rule").contains("5261:")
}

fn a_selected_pod_and_the_node_get_through_with_the_agent_dead(it: &mut InRange) {
    let InRange {
        own,
        pod,
        unselected,
        scene,
        ..
    } = it;
    let node = &scene.lab.node;
    for server in [scene.peer(Family::V4), OFFICE.at(Family::V4, PORT)] {
        for transport in Transport::BOTH {
            let connection = pod.connect(transport, server).expect("a connection");
            assert_eq!(connection.seen.from.ip(), own.v4);
            connection.echo(1000).expect("an echo");
        }
        assert!(gets_through(node, server));
        assert!(!gets_through(unselected, server));
    }
}

fn the_rest_of_the_firewall_still_judges_the_first_packet(it: &mut InRange) {
    let InRange { pod, scene, .. } = it;
    let node = &scene.lab.node;
    let _denied = Server::start(&scene.tailnet.peer, scene.tailnet.peer_address, PORT + 1);
    let denied = scene.tailnet.peer_address.at(Family::V4, PORT + 1);
    let policy = format!("FORWARD -p tcp --dport {} -j REJECT", PORT + 1);
    node.run(&format!("iptables -A {policy}"));
    assert!(!gets_through(pod, denied));
    node.run(&format!("iptables -D {policy}"));
    assert!(gets_through(pod, denied));
}

fn a_pods_replies_to_the_tailnet_keep_their_path(it: &mut InRange) {
    let InRange {
        own, pod, scene, ..
    } = it;
    let node = &scene.lab.node;
    node.nft(&format!(
        "table ip service {{ chain c {{ type nat hook prerouting priority dstnat; \
         iifname {DEVICE} meta l4proto {{ tcp, udp }} th dport 30007 dnat to {}:{PORT}; }}; }}",
        CGNAT_POD.v4
    ));
    pod.ip(&format!("address add {} dev eth0 nodad", CGNAT_POD.v6));
    let _server = Server::start(pod, CGNAT_POD, PORT);
    for (transport, length) in [(Transport::Tcp, 300_000), (Transport::Udp, 1000)] {
        let connection = (scene.tailnet.peer).connect(transport, own.at(Family::V4, 30007));
        let connection = connection.expect("the NodePort");
        connection.echo(length).expect("an echo");
    }
    node.nft("delete table ip service");
    scene.assert_nothing_strayed();
}

fn cleanup_restores_the_routing(it: &mut InRange) {
    let InRange {
        byway,
        routing_before,
        scene,
        ..
    } = it;
    byway.cleanup();
    assert_eq!(routing(&scene.lab.node), *routing_before);
}

fn nothing_is_diverted_while_tailscale_has_no_firewall_of_either_kind(it: &mut InRange) {
    let InRange {
        byway,
        daemon,
        pod,
        scene,
        ..
    } = it;
    let node = &scene.lab.node;
    byway.start();
    wait_until("first packets are diverted", || is_diverted(node));
    daemon.cli("set --netfilter-mode=off");
    wait_until("the fallback device is gone", || {
        !node.run("ip link").contains("byway0")
    });
    assert!(!is_diverted(node));
    assert!(gets_through(pod, scene.peer(Family::V4)));
    node.run("iptables-legacy -N ts-forward");
    wait_until("first packets are diverted", || is_diverted(node));
}

/// tailscaled has not logged in yet.
struct WithBackup {
    byway: Byway,
    daemon: Tailscaled,
    pod: Pod,
    _server: Server,
    _backup: Exit,
    tailnet: Tailnet,
    _lab: Lab,
}

impl WithBackup {
    fn new() -> Self {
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
        Self {
            byway,
            daemon,
            pod,
            _server,
            _backup: backup,
            tailnet,
            _lab: lab,
        }
    }

    #[track_caller]
    fn wait_for_exit(&self, up: bool, login: &str) {
        wait_until(&format!("the exit is up: {up}, and {login}"), || {
            let exit = tailnet_exit(&self.byway);
            exit["up"] == up && exit["login"] == login
        });
    }

    /// Nobody in the tailnet has that address, so only the flow tells where a datagram went.
    fn exit_taken(&self) -> String {
        let socket = self
            .pod
            .socket(Family::V4, Transport::Udp.socket_type(), None);
        let to = PUBLIC.at(Family::V4, PORT).into();
        socket.send_to(b"which way?", &to).expect("a datagram");
        let port = socket.local_addr().expect("a port").as_socket();
        let port = port.expect("an IP socket").port();
        let flow = self
            .byway
            .flows()
            .into_iter()
            .find(|it| it.source.port() == port);
        flow.map(|flow| flow.exit).unwrap_or_default()
    }
}

fn a_node_that_never_logged_in_is_reported(it: &WithBackup) {
    it.wait_for_exit(false, "NeedsLogin");
    it.byway
        .wait_for_code_with("tailscale_logged_out", "log in with `tailscale up`");
}

fn a_login_with_a_lasting_key_brings_the_exit_up(it: &WithBackup) {
    it.daemon.up("");
    it.wait_for_exit(true, "Running");
    assert_eq!(tailnet_exit(&it.byway)["key_expires_at"], Value::Null);
    wait_until("the tailnet is preferred", || it.exit_taken() == "tailnet");
}

fn a_key_that_expires_in_three_days_is_reported(it: &WithBackup) {
    let expiry = unix_now() + 3 * DAY;
    it.tailnet.set_key_expiry("node", expiry);
    it.byway
        .wait_for_code_with("tailscale_key_expiring", "3 days");
    let exit = tailnet_exit(&it.byway);
    assert_eq!(exit["key_expires_at"], expiry, "{exit}");
    assert_eq!(exit["up"], true);
    let table = run(&mut it.byway.command("exits"), "");
    let row_of = |name| table.lines().find(|row| row.starts_with(name)).expect(name);
    assert!(row_of("tailnet").contains("Running"), "{table}");
    assert!(!row_of("backup").contains("Running"), "{table}");
}

fn a_logout_fails_over(it: &WithBackup) {
    it.daemon.cli("logout");
    it.wait_for_exit(false, "NeedsLogin");
    let connection = it.pod.connect(Transport::Tcp, PUBLIC.at(Family::V4, PORT));
    assert_eq!(connection.expect("the backup").seen.host, "behind-backup0");
}

fn an_expired_key_fails_over(it: &WithBackup) {
    it.daemon.up("");
    it.wait_for_exit(true, "Running");
    it.tailnet.set_key_expiry("node", unix_now() - 60);
    it.byway.wait_for_code("tailscale_key_expired");
    it.wait_for_exit(false, "NeedsLogin");
    assert_eq!(it.exit_taken(), "backup");
}

//! The chart's pod, with the real containerboot and API server. `node.rs` adds kubelet.

use std::net::UdpSocket;

use byway_tests::{
    dns::Client,
    kube::NODE_NAME,
    lab::{
        Byway, Dual, Family, PATIENCE, Server, Transport, addresses::PUBLIC, all_that_shows,
        wait_for, wait_until,
    },
    scenarios,
    tailscale::{DEVICE, Device, EXIT_NODE, OFFICE, Tailnet, TailscalePod, Tailscaled},
};
use serde_json::{Value, json};

use crate::{
    release::{KEY, NEXT_KEY, Release, STATE_NAMESPACE},
    scene::{PORT, doctors_codes, gets_through, tailnet_exit, unix_now},
};

scenarios! {
    with_an_auth_key: in_turn(WithKey::new) {
        the_clone_the_subnet_and_both_kinds_of_dns_work,
        tailscaled_may_use_only_its_state_and_agents_not_even_that,
        more_udp_flows_than_tailscaled_remembers_get_their_replies,
        the_node_is_closed_again_after_its_firewall_is_flushed,
        a_pod_that_stops_takes_its_device_and_its_rules_along,
        a_new_pod_has_the_same_identity_and_the_changed_values
            after [a_pod_that_stops_takes_its_device_and_its_rules_along],
        the_identity_outlasts_a_power_cut
            after [a_new_pod_has_the_same_identity_and_the_changed_values],
        the_exit_is_exclusive,
        only_selected_pods_use_the_exit_node,
        cleanup_takes_the_alternative_name_back,
    }

    with_a_key_that_expires: in_turn(WithKey::new) {
        an_expired_key_asks_for_a_login_until_a_valid_auth_key_is_there,
    }

    with_a_key_for_each_node: in_turn(WithOauth::new) {
        only_the_controller_may_read_the_oauth_client,
        the_pod_waits_for_a_key_and_names_one_that_fails,
        the_pod_takes_the_next_key
            after [the_pod_waits_for_a_key_and_names_one_that_fails],
        a_new_pod_has_the_same_identity
            after [the_pod_takes_the_next_key],
        the_exit_node_may_be_given_by_its_address
            after [the_pod_takes_the_next_key],
    }

    beside_the_hosts_tailscaled: in_turn(BesideHost::new) {
        the_pod_stands_by_and_the_exit_is_the_hosts_device,
        the_pod_lets_the_hosts_tailscaled_restart
            after [the_pod_stands_by_and_the_exit_is_the_hosts_device],
        with_no_key_the_login_url_is_in_the_pods_log_and_not_in_byways,
        the_device_is_approved_once
            after [with_no_key_the_login_url_is_in_the_pods_log_and_not_in_byways],
    }
}

struct WithKey {
    byway: Byway,
    pod: TailscalePod,
    /// The node's addresses in the tailnet.
    own: Dual,
    /// Its devices there, when the first pod stopped.
    devices: Vec<Device>,
    untouched: String,
    rules: String,
    release: Release,
}

impl WithKey {
    fn new() -> Self {
        let release = Release::new();
        let (scene, node) = (&release.scene, &release.scene.lab.node);
        let untouched = release.dns_and_firewall();
        let rules = node.run("ip rule");
        release.set_secret("key", "authkey", &format!("{KEY}\n"));
        release.install(json!({"authKeySecret": "key", "tags": ["tag:k8s"]}));
        let pod = release.pod();
        let byway = release.agent();
        let own = scene.wait_for_tunnel(&byway);
        Self {
            byway,
            pod,
            own,
            devices: Vec::new(),
            untouched,
            rules,
            release,
        }
    }
}

fn the_clone_the_subnet_and_both_kinds_of_dns_work(it: &mut WithKey) {
    let WithKey {
        byway,
        pod,
        own,
        untouched,
        release,
        ..
    } = it;
    let (scene, node) = (&release.scene, &release.scene.lab.node);
    scene.assert_peer_is_reached(*own);
    scene.assert_subnet_is_reached(*own);
    scene.assert_split_dns_applies();
    assert_eq!(scene.lab.dns.queries_for("wiki.office.example"), 0);
    assert!(
        node.run(&format!("ip route get {}", OFFICE.v4))
            .contains(" dev eth0 ")
    );
    release.assert_node_is_undisturbed(untouched);
    release.assert_keys_are_hidden(pod, byway);
    assert!(pod.commands().contains(" up "), "{}", pod.commands());
    scene.assert_nothing_strayed();
}

fn tailscaled_may_use_only_its_state_and_agents_not_even_that(it: &mut WithKey) {
    let WithKey { release, .. } = it;
    let in_state = format!("get secret/{NODE_NAME} -n {STATE_NAMESPACE}");
    assert!(release.may("byway-tailscale", &in_state));
    assert!(!release.may("byway", &in_state));
    for account in ["byway", "byway-tailscale"] {
        assert!(!release.may(account, "get secret/key -n byway"));
        assert!(!release.may(account, "list secrets -n byway"));
    }
}

fn more_udp_flows_than_tailscaled_remembers_get_their_replies(it: &mut WithKey) {
    let scene = &it.release.scene;
    let to = scene.tailnet.peer_address.at(Family::V4, 7000);
    let server = scene
        .tailnet
        .peer
        .enter(|| UdpSocket::bind(to))
        .expect("a socket");
    server.set_read_timeout(Some(PATIENCE)).expect("a time-out");
    let ask = |_| {
        let client = UdpSocket::bind("0.0.0.0:0").expect("a socket");
        client.set_read_timeout(Some(PATIENCE)).expect("a time-out");
        client.send_to(b"?", to).expect("a question");
        (client, server.recv_from(&mut [0]).expect("the question").1)
    };
    for (client, seen_as) in scene.selected.enter(|| Vec::from_iter((0..700).map(ask))) {
        server.send_to(b"!", seen_as).expect("a reply");
        client.recv(&mut [0]).expect("the reply");
    }

    let listener = scene
        .lab
        .node
        .enter(|| UdpSocket::bind((it.own.v4, 7000)))
        .expect("a socket");
    let stranger = scene.tailnet.peer.enter(|| UdpSocket::bind("0.0.0.0:0"));
    stranger
        .and_then(|socket| socket.send_to(b"unasked", (it.own.v4, 7000)))
        .expect("a datagram");
    listener.send_to(b"?", to).expect("a question");
    server.recv(&mut [0]).expect("the question");
    server
        .send_to(b"reply", (it.own.v4, 7000))
        .expect("a reply");
    listener
        .set_read_timeout(Some(PATIENCE))
        .expect("a time-out");
    assert_eq!(
        listener.recv(&mut [0; 16]).expect("the reply"),
        b"reply".len()
    );
}

fn the_node_is_closed_again_after_its_firewall_is_flushed(it: &mut WithKey) {
    let node = &it.release.scene.lab.node;
    node.run("iptables-nft -t mangle -F");
    wait_until("the rule is back", || {
        node.run("iptables-nft -t mangle -S").contains(DEVICE)
    });
}

fn only_selected_pods_use_the_exit_node(it: &mut WithKey) {
    let values = json!({"authKeySecret": "key", "tags": ["tag:k8s"], "exitNode": "git"});
    assert_exit_node_serves(&it.release, &mut it.pod, &it.byway, values);
}

fn the_exit_node_may_be_given_by_its_address(it: &mut WithOauth) {
    let mut values = WithOauth::values();
    values["exitNode"] = json!(it.release.scene.tailnet.peer_address.v4);
    assert_exit_node_serves(&it.release, &mut it.pod, &it.byway, values);
}

fn assert_exit_node_serves(
    release: &Release,
    pod: &mut TailscalePod,
    byway: &Byway,
    values: Value,
) {
    let (scene, name) = (&release.scene, "only-there.example");
    let _server = Server::start(&scene.lab.internet, PUBLIC, PORT);
    scene.tailnet.office_dns.set(name, &PUBLIC.both());
    scene.tailnet.accept_only("");
    let mut routes = scene.routes(&["tailnet"]);
    routes[0]["match"] = json!(["0.0.0.0/0", "::/0", "*.office.example"]);
    // It stands for cluster DNS.
    routes[0]["except"] = json!(scene.lab.dns.address.ip());
    release.install_with(values, routes);
    pod.stop();
    *pod = release.pod();
    scene.wait_for_tunnel(byway);
    wait_until("the exit node is set", || {
        scene
            .lab
            .node
            .run("ip route show table 52")
            .contains("default")
    });
    for family in Family::BOTH {
        let to = PUBLIC.at(family, PORT);
        let seen = |host: &byway_tests::lab::Host| {
            host.connect(Transport::Tcp, to)
                .expect("a connection")
                .seen
                .from
                .ip()
        };
        assert_eq!(seen(&scene.selected), EXIT_NODE.of(family));
        for other in [&*scene.unselected, &scene.lab.node] {
            assert_eq!(seen(other), byway_tests::lab::addresses::NODE.of(family));
        }
    }
    wait_until("the exit node answers the pod's lookups", || {
        !Client::Glibc.lookup(&scene.selected, name).is_empty()
    });
    assert_eq!(scene.lab.dns.queries_for(name), 0);
    scene.assert_split_dns_applies();
    assert!(!doctors_codes(byway).contains(&"exit_node_takes_all".to_owned()));
}

fn an_expired_key_asks_for_a_login_until_a_valid_auth_key_is_there(it: &mut WithKey) {
    let WithKey {
        byway,
        pod,
        release,
        ..
    } = it;
    let scene = &release.scene;
    scene.tailnet.accept_only(NEXT_KEY);
    scene.tailnet.set_key_expiry(NODE_NAME, unix_now() - 60);
    pod.wait_for_end();
    pod.start_container();
    wait_until("the login has failed", || {
        pod.log().contains("invalid authkey")
    });
    wait_until("the exit says to log in", || {
        tailnet_exit(byway)["problem"]["fix"]
            .to_string()
            .contains("log in")
    });

    // A real server does this at the next login.
    scene.tailnet.set_key_expiry(NODE_NAME, unix_now() + 86_400);
    release.set_secret("key", "authkey", NEXT_KEY);
    pod.refresh_volumes(&release.cluster);
    wait_until("the exit is up", || tailnet_exit(byway)["up"] == true);
}

fn a_pod_that_stops_takes_its_device_and_its_rules_along(it: &mut WithKey) {
    let WithKey {
        pod,
        devices,
        rules,
        release,
        ..
    } = it;
    let (scene, node) = (&release.scene, &release.scene.lab.node);
    *devices = scene.tailnet.devices_of(NODE_NAME);
    assert_eq!(devices.len(), 1);
    assert_eq!(devices[0].tags, ["tag:k8s"]);
    pod.stop();
    assert!(!node.run("ip link").contains(DEVICE));
    assert_eq!(node.run("ip rule"), *rules);
    assert!(!node.run("nft list ruleset").contains(DEVICE));
}

fn a_new_pod_has_the_same_identity_and_the_changed_values(it: &mut WithKey) {
    let WithKey {
        byway,
        pod,
        own,
        release,
        ..
    } = it;
    let scene = &release.scene;
    // tailscaled resumes before `tailscale up` gives it the key, and the test server would ask even a known device for one.
    scene.tailnet.accept_only("");
    release.install(json!({"authKeySecret": "key", "tags": ["tag:k8s"], "acceptRoutes": true}));
    *pod = release.pod();
    assert_eq!(scene.wait_for_tunnel(byway), *own);
    wait_until("the node itself reaches the subnet", || {
        gets_through(&scene.lab.node, OFFICE.at(Family::V4, PORT))
    });
    scene.assert_subnet_is_reached(*own);
}

fn the_identity_outlasts_a_power_cut(it: &mut WithKey) {
    let WithKey {
        byway,
        pod,
        own,
        devices,
        release,
        ..
    } = it;
    let (scene, node) = (&release.scene, &release.scene.lab.node);
    // It leaves the old socket behind.
    pod.cut_power();
    wait_until("the device is gone", || {
        !node.run("ip link").contains(DEVICE)
    });
    *pod = release.pod();
    assert_eq!(scene.wait_for_tunnel(byway), *own);
    scene.assert_peer_is_reached(*own);
    assert_eq!(scene.tailnet.devices_of(NODE_NAME), *devices);
}

fn the_exit_is_exclusive(it: &mut WithKey) {
    let WithKey {
        byway,
        own,
        release,
        ..
    } = it;
    assert_eq!(release.scene.wait_for_tunnel(byway), *own);
    assert!(!release.scene.lets_unselected_in());
}

fn cleanup_takes_the_alternative_name_back(it: &mut WithKey) {
    let WithKey {
        byway,
        own,
        release,
        ..
    } = it;
    let node = &release.scene.lab.node;
    assert_eq!(release.scene.wait_for_tunnel(byway), *own);
    byway.stop();
    byway.cleanup();
    assert!(!node.run("ip link").contains(&format!("altname {DEVICE}")));
}

/// The scenarios write the keys, as the controller would.
struct WithOauth {
    byway: Byway,
    pod: TailscalePod,
    untouched: String,
    release: Release,
}

impl WithOauth {
    fn values() -> Value {
        json!({
            "oauthSecret": "client",
            "keys": {"apiUrl": Tailnet::login_server()},
            "tags": ["tag:k8s"],
            "acceptRoutes": true,
        })
    }

    fn new() -> Self {
        let release = Release::new();
        let untouched = release.dns_and_firewall();
        release.install(Self::values());
        let pod = release.pod();
        let byway = release.agent();
        Self {
            byway,
            pod,
            untouched,
            release,
        }
    }
}

fn issue(release: &Release, pod: &TailscalePod, key: &str) {
    release.set_secret("byway-tailscale-keys", NODE_NAME, key);
    pod.refresh_volumes(&release.cluster);
}

fn only_the_controller_may_read_the_oauth_client(it: &mut WithOauth) {
    let WithOauth { release, .. } = it;
    for account in ["byway", "byway-tailscale"] {
        assert!(!release.may(account, "get secret/client -n byway"));
    }
}

fn the_pod_waits_for_a_key_and_names_one_that_fails(it: &mut WithOauth) {
    let WithOauth {
        byway,
        pod,
        release,
        ..
    } = it;
    let scene = &release.scene;
    wait_until("the pod waits", || pod.log().contains("Waiting for byway"));
    scene.tailnet.accept_only(NEXT_KEY);
    issue(release, pod, KEY);
    wait_until("the pod asks for another key", || {
        release.state("reissue_authkey") == KEY
    });
    wait_until("the exit is down", || {
        tailnet_exit(byway)["problem"].is_object()
    });
}

fn the_pod_takes_the_next_key(it: &mut WithOauth) {
    let WithOauth {
        byway,
        pod,
        untouched,
        release,
    } = it;
    let scene = &release.scene;
    issue(release, pod, NEXT_KEY);
    pod.wait_for_end();
    assert_eq!(release.state("reissue_authkey"), "");
    pod.start_container();
    let own = scene.wait_for_tunnel(byway);
    scene.assert_peer_is_reached(own);
    scene.assert_subnet_is_reached(own);
    release.assert_node_is_undisturbed(untouched);
    release.assert_keys_are_hidden(pod, byway);
}

fn a_new_pod_has_the_same_identity(it: &mut WithOauth) {
    let WithOauth {
        byway,
        pod,
        release,
        ..
    } = it;
    let scene = &release.scene;
    let own = scene.wait_for_tunnel(byway);
    let id = wait_for("the device's id is stored", || {
        Some(release.state("device_id")).filter(|id| !id.is_empty())
    });
    pod.stop();
    *pod = release.pod();
    assert_eq!(scene.wait_for_tunnel(byway), own);
    let devices = scene.tailnet.devices_of(NODE_NAME);
    assert_eq!(Vec::from_iter(devices.iter().map(|it| &it.id)), [&id]);
}

struct BesideHost {
    byway: Byway,
    pod: TailscalePod,
    daemon: Tailscaled,
    /// The node's DNS, firewall and rules.
    before: String,
    release: Release,
}

impl BesideHost {
    fn new() -> Self {
        let release = Release::new();
        let (scene, node) = (&release.scene, &release.scene.lab.node);
        scene.tailnet.accept_only("");
        let daemon = Tailscaled::start(&scene.lab, node, "/run/tailscale/tailscaled.sock");
        daemon.up("");
        let before = release.dns_and_firewall() + &node.run("ip rule");
        release.install(json!({}));
        let pod = release.pod();
        let byway = release.agent();
        Self {
            byway,
            pod,
            daemon,
            before,
            release,
        }
    }
}

fn the_pod_stands_by_and_the_exit_is_the_hosts_device(it: &mut BesideHost) {
    let BesideHost {
        byway,
        pod,
        before,
        release,
        ..
    } = it;
    let (scene, node) = (&release.scene, &release.scene.lab.node);
    wait_until("the pod stands by", || pod.log().contains("Standing by"));
    let own = scene.wait_for_tunnel(byway);
    scene.assert_peer_is_reached(own);
    assert_eq!(release.dns_and_firewall() + &node.run("ip rule"), *before);
}

fn the_pod_lets_the_hosts_tailscaled_restart(it: &mut BesideHost) {
    let BesideHost {
        byway,
        pod,
        daemon,
        release,
        ..
    } = it;
    let scene = &release.scene;
    let own = scene.wait_for_tunnel(byway);
    daemon.stop();
    byway.wait_for_code("interface_missing");
    daemon.resume();
    assert_eq!(scene.wait_for_tunnel(byway), own);
    assert_eq!(pod.commands(), "");
}

fn with_no_key_the_login_url_is_in_the_pods_log_and_not_in_byways(it: &mut BesideHost) {
    let BesideHost {
        byway,
        pod,
        daemon,
        release,
        ..
    } = it;
    let (scene, node) = (&release.scene, &release.scene.lab.node);
    wait_until("the pod stands by", || pod.log().contains("Standing by"));
    pod.stop();
    daemon.stop();
    scene.tailnet.require_login_by_hand();
    *pod = release.pod();
    let url = wait_for("the pod prints the URL", || {
        let log = pod.log();
        let url = log.lines().map(str::trim).find(|it| it.starts_with("http"));
        url.map(str::to_owned)
    });
    byway.wait_for_code("tailscale_logged_out");
    assert_eq!(tailnet_exit(byway)["login"], "NeedsLogin");
    let (_, token) = url.rsplit_once('/').expect("a path");
    assert!(!all_that_shows(byway, node).contains(token));
    scene.tailnet.log_in_by_hand(&url);
}

fn the_device_is_approved_once(it: &mut BesideHost) {
    let BesideHost {
        byway,
        pod,
        release,
        ..
    } = it;
    let scene = &release.scene;
    byway.wait_for_code("tailscale_unapproved");
    scene.tailnet.approve(NODE_NAME);
    let own = scene.wait_for_tunnel(byway);
    pod.stop();
    *pod = release.pod();
    assert_eq!(scene.wait_for_tunnel(byway), own);
    let connection = (scene.selected).connect(Transport::Tcp, scene.peer(Family::V4));
    assert_eq!(connection.expect("the peer").seen.from.ip(), own.v4);
}

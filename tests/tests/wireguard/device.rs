//! The life of a device, in the guest. `main.rs` has the order.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::Duration,
};

use byway_tests::lab::{
    Counter, Dns, Dual, Family, Ping, Transport, Worker,
    addresses::{PRIVATE, PUBLIC},
    all_that_shows, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::{
    api::LEASES,
    files::{assert_no_key, key},
    scene::{ENDPOINT, FIRST_ENDPOINT, KEYS, PORT, PRESHARED, Scene},
};

const FROM_SECRET: &str = "wireguard: {secret: pool}";

fn routing(scene: &Scene) -> String {
    let listings = [
        "ip route",
        "ip -6 route",
        "ip rule",
        "ip -oneline address show scope global",
    ];
    let all = listings.map(|it| scene.lab.node.run(it)).concat();
    // Only what arrives by the device meets those rules.
    all.lines().filter(|it| !it.contains(" iif bywg")).collect()
}

pub fn a_file_carries_both_families_and_leaves_routing_alone(scene: &mut Scene) {
    for link in ["api", &scene.pod.interface] {
        scene.lab.node.wait_for_link(link);
    }
    let before = routing(scene);
    let path = scene.lab.dir().join("office.conf");
    // As MikroTik writes it.
    let dummy = format!(
        "[Peer]\nPublicKey = {}8=\nAllowedIPs = 0.0.0.0/32\nEndpoint = {ENDPOINT}:9\n",
        "/".repeat(42)
    );
    fs::write(&path, scene.file() + &dummy).expect("the file");
    let exit = format!("wireguard: {{file: {}}}", path.display());
    scene.byway.write_config(&scene.config(&exit));
    scene.byway.start();
    let first = scene.carries();
    wait_until("nothing is warned of", || {
        scene.status().problems.is_empty()
    });
    assert_eq!(first.mtu, Some(1420));
    assert_eq!(routing(scene), before);

    scene.wait_for_warning("wireguard_setting_ignored", "office.conf: ignored `PostUp`");
    scene.wait_for_warning(
        "wireguard_setting_ignored",
        &format!("`resolver: {}`", PRIVATE.v4),
    );
    assert!(!scene.trace_of_post_up().exists());

    scene.key = KEYS[1];
    fs::write(&path, scene.file()).expect("the file");
    assert_eq!(scene.carries().index, first.index);

    let outside_allowed_ips = Ping::new(&scene.pod, PUBLIC.v4.into());
    outside_allowed_ips.send(8).expect("a ping");
    scene.wait_for_warning("wireguard_allowed_ips", "");
}

pub fn the_agents_own_lookups_and_probes_go_through_it(scene: &Scene) {
    // An answer that comes after its lookup gave up draws an error from the node's own stack.
    scene.lab.node.nft(&format!(
        "table ip6 late {{ chain c {{ type filter hook output priority 0; ip6 daddr {} icmpv6 code port-unreachable icmpv6 type destination-unreachable drop; }}; }}",
        PRIVATE.v6
    ));
    let dns = Dns::start(&scene.far.servers, PRIVATE.at(Family::V6, 53));
    dns.set("git.example.com", &PRIVATE.both());
    let probe = format!("ip saddr {} icmp type echo-request", scene.address().v4);
    let probes = Counter::new(&scene.far.servers, &probe);
    let exit = format!(
        "{FROM_SECRET}, resolver: '{}', probe: {}",
        PRIVATE.v6, PRIVATE.v4
    );
    scene.configure(&(scene.config(&exit) + "- {match: git.example.com, via: office}"));
    wait_until("the name is resolved in IPv6", || {
        let names = scene.names();
        names
            .iter()
            .any(|name| name.addresses == PRIVATE.both().into())
    });
    wait_until("probes arrive in IPv4", || probes.packets() > 2);
    scene.carries();
    scene.configure(&scene.config(FROM_SECRET));
    scene.wait_for_warning("wireguard_setting_ignored", "`DNS`");
    scene.carries();
}

pub fn it_is_exclusive_by_default(scene: &Scene) {
    let (node, device) = (&scene.lab.node, scene.device().expect("the device"));
    let stranger = scene.lab.pod();
    scene.byway.wait_for_pod(&stranger);
    node.ip(&format!("route add {} dev {device}", PRIVATE.v4));
    node.nft(&format!("table ip into {{ chain c {{ type nat hook postrouting priority srcnat; oifname {device} masquerade; }}; }}"));
    let refused = stranger.connect(Transport::Tcp, PRIVATE.at(Family::V4, PORT));
    refused.expect_err("a pod that no route selects got in");
    wait_until("the refusal is counted", || {
        scene.status().drops.get("exclusive") > Some(&0)
    });
    node.ip(&format!("route delete {} dev {device}", PRIVATE.v4));
}

pub fn a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost(scene: &mut Scene) {
    scene.store(&scene.file().replace("PostUp", "PreUp"));
    scene.configure(&scene.config(FROM_SECRET));
    let identity = |scene: &Scene| {
        let index = scene
            .lab
            .node
            .index_of(&scene.device().expect("the device"));
        (index, scene.show("listen-port"))
    };
    let before = identity(scene);
    let initiations = Counter::new(&scene.far.router, "udp dport 51820 udp length 156");
    let connection = scene
        .pod
        .connect(Transport::Udp, PRIVATE.at(Family::V4, PORT));
    let (connection, echoes) = (connection.expect("a flow"), Arc::new(AtomicU32::new(0)));
    let counted = Arc::clone(&echoes);
    let traffic = Worker::repeat(move || {
        connection.echo(100).expect("an echo was lost");
        counted.fetch_add(1, Ordering::Relaxed);
        thread::sleep(Duration::from_millis(20));
    });
    let session = scene.show("latest-handshakes");
    scene.byway.kill();
    // As the first release left it: with the addresses on the device.
    let (device, Dual { v4, v6 }) = (scene.device().expect("the device"), scene.address());
    let node = scene.lab.node.clone();
    node.ip(&format!(
        "address add {v4} dev {device}\naddress add {v6} dev {device} nodad\n\
         address delete 127.183.185.1/32 dev {device}\nrule delete priority 7"
    ));
    node.run("ip -6 rule delete priority 7");
    scene.byway.flags.push("--kube".to_owned());
    scene.byway.start();
    // Only the new agent can say this, and only once it has been through the file.
    scene.wait_for_warning(
        "wireguard_setting_ignored",
        "node.conf in Secret pool: ignored `PreUp`",
    );
    let lease = wait_for("the key is claimed", || scene.leases().pop());
    assert_eq!(lease["spec"]["holderIdentity"], "node1");
    drop(traffic);
    assert!(echoes.load(Ordering::Relaxed) > 10);
    assert_eq!(identity(scene), before);
    assert_eq!(
        node.run(&format!("ip address show dev {device} scope global")),
        ""
    );
    // WireGuard itself makes a new session every two minutes.
    let seconds = |shown: &str| -> u64 {
        let at = shown
            .split_whitespace()
            .last()
            .and_then(|it| it.parse().ok());
        at.expect("a time")
    };
    let renewed_after = seconds(&scene.show("latest-handshakes")) - seconds(&session);
    assert!(
        initiations.packets() == 0 || renewed_after >= 119,
        "{renewed_after} s"
    );
}

pub fn a_rotation_applies_and_a_broken_one_does_not(scene: &mut Scene) {
    let old = scene.leases().remove(0);
    scene.key = KEYS[0];
    scene.store(&scene.file());
    wait_until(
        "only the new key has a Lease",
        || matches!(&scene.leases()[..], [new] if new["metadata"]["name"] != old["metadata"]["name"]),
    );
    assert_eq!(scene.show("private-key").trim(), key(scene.key));
    scene.carries();

    scene.store(&scene.file().replace("PrivateKey = ", "PrivateKey = \r\n"));
    scene.wait_for_warning("secret_outdated", "node.conf in Secret pool, line 2");
    scene.carries();
    scene.store(&scene.file());
}

pub fn the_endpoint_follows_its_name(scene: &Scene) {
    let (dns, moved) = (&scene.lab.dns, FIRST_ENDPOINT.sibling(3).v4);
    dns.set_failing(true);
    scene.wait_for_warning("wireguard_endpoint_unresolved", "cannot resolve");
    assert!(
        scene
            .show("endpoints")
            .contains(&format!("{}:", FIRST_ENDPOINT.v4))
    );

    scene
        .far
        .router
        .ip(&format!("address add {moved}/24 dev internet"));
    dns.set(ENDPOINT, &[moved.into()]);
    dns.set_failing(false);
    wait_until("the endpoint has moved", || {
        scene.show("endpoints").contains(&format!("{moved}:"))
    });
    let at_new_address = Counter::new(&scene.far.router, &format!("ip daddr {moved}"));
    scene.carries();
    assert!(at_new_address.packets() > 10);
}

pub fn a_dead_peer_takes_it_down_until_it_is_back(scene: &Scene) {
    let (router, port) = (&scene.far.router, scene.show("listen-port"));
    let port = port.split_whitespace().last().expect("a port");
    router.nft(
        "table inet dead { chain c { type filter hook input priority 0; udp dport 51820 drop; }; }",
    );
    let ping = Ping::new(&scene.pod, PRIVATE.v4.into());
    wait_until("the peer is missed", || {
        let _ = ping.send(56);
        scene.exit().is_some_and(|exit| !exit.up)
    });
    scene.wait_until_down("wireguard_no_handshake", "has stopped answering");
    let refused = scene
        .pod
        .connect(Transport::Tcp, PRIVATE.at(Family::V4, PORT));
    assert_eq!(
        refused.expect_err("refused").kind(),
        std::io::ErrorKind::ConnectionRefused
    );
    // It can only come back from another port.
    router.nft(&format!("table inet blocked {{ chain c {{ type filter hook input priority 0; udp sport {port} drop; }}; }}"));
    router.nft("delete table inet dead");
    scene.carries();
    router.nft("delete table inet blocked");
}

pub fn a_deleted_device_is_made_again(scene: &Scene) {
    let (node, device) = (&scene.lab.node, scene.device().expect("the device"));
    let old = node.index_of(&device);
    node.ip(&format!("link delete {device}"));
    wait_until("there is a new device", || {
        (scene.exit()).is_some_and(|it| it.up && it.index != Some(old))
    });
    scene.carries();
}

pub fn the_device_goes_when_its_lease_is_anothers(scene: &Scene) {
    let lease = scene.leases().remove(0);
    let path = format!(
        "{LEASES}/{}",
        lease["metadata"]["name"].as_str().expect("a name")
    );
    let taken = json!({
        "metadata": {"labels": {"byway/wireguard-node": "another"}},
        "spec": {"holderIdentity": "node2"},
    });
    scene.ask("PATCH", &path, &taken);
    scene.wait_until_down("wireguard_pool_exhausted", "");
    assert_eq!(scene.device(), None);
    scene.ask("DELETE", &path, &Value::Null);
    scene.carries();
}

pub fn the_device_and_the_lease_go_with_the_exit(scene: &Scene) {
    scene.configure("cluster: [10.244.0.0/16]");
    wait_until("the Lease is gone", || scene.leases().is_empty());
    assert_eq!(scene.device(), None);
    assert_no_rule(scene);
}

fn assert_no_rule(scene: &Scene) {
    let rules = scene.lab.node.run("ip rule") + &scene.lab.node.run("ip -6 rule");
    assert!(!rules.contains("bywg"), "{rules}");
}

pub fn no_key_shows_and_cleanup_leaves_nothing(scene: &mut Scene) {
    scene.configure(&scene.config(FROM_SECRET));
    assert_eq!(scene.carries().key_file.as_deref(), Some("node.conf"));
    let events = scene.ask("GET", "/api/v1/events", &Value::Null);
    let shown = events.to_string() + &all_that_shows(&scene.byway, &scene.lab.node);
    assert_no_key(&shown, KEYS.into_iter().chain([PRESHARED]));
    assert!(!scene.trace_of_post_up().exists());

    scene.byway.stop();
    assert!(scene.device().is_some());
    scene.byway.cleanup();
    assert_eq!(scene.device(), None);
    assert_no_rule(scene);
}

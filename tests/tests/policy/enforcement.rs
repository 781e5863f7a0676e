//! What kube-router denies stays denied, and what it allows works.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use byway_tests::{
    http,
    proxies::{API, Site},
    scenarios,
};
use serde_json::{Value, json};

use crate::{
    door::{self, DOOR_PORT},
    kube_router::{KubeRouter, allow},
    support::*,
};

const HTTPS: u16 = 443;
/// Routed to the proxy, by address.
const PROXIED: Dual = PRIVATE.sibling(9);
/// It is [`PUBLIC`]. Pods are told a virtual IP, and the route lists only [`HTTPS`].
const WEB: &str = "www.example.org";

struct Node {
    scene: Scene,
    firewall: KubeRouter,
    _servers: [Server; 4],
    _socks: Process,
    site: Site,
}

// Each has pods of its own.
scenarios! {
    kube_router_is_obeyed: in_turn(start) {
        a_tunnel,
        a_proxy_by_address,
        a_proxy_by_name,
        the_explicit_proxy,
        a_virtual_ip_that_goes_direct,
    }
}

fn start() -> Node {
    let scene = door::scene(Routed, Ethernet);
    let site = Site::new(&scene.lab, 1);
    let _socks = site.microsocks(None);
    let _servers = [
        (&scene.exit.servers, PRIVATE, HTTPS),
        (&site.host, PRIVATE, HTTPS),
        (&site.host, PROXIED, HTTPS),
        (&site.host, PROXIED, PORT),
    ]
    .map(|(host, address, port)| Server::start(host, address, port));
    scene.lab.dns.set(WEB, &PUBLIC.both());
    let firewall = KubeRouter::start(&scene.lab);
    let scene = scene.start(&format!(
        "exits: {{tunnel: {{interface: exit0}}, corp: {{proxy: '{}'}}}}
routes:
  - {{match: {}, via: tunnel, door: true}}
  - {{match: {}, via: corp}}
  - {{match: {API}, via: corp}}
  - {{match: {WEB}, ports: {HTTPS}, address: virtual, via: tunnel}}",
        site.socks_url(),
        list(PRIVATE),
        list(PROXIED),
    ));
    Node {
        scene,
        firewall,
        _servers,
        _socks,
        site,
    }
}

impl Node {
    #[track_caller]
    fn assert_no_leak_or_problem(&self) {
        self.scene.assert_no_leak();
        let problems = self.scene.byway.status().problems;
        assert!(problems.is_empty(), "{problems:?}");
    }

    fn pod_with_policy(&self, name: &str, egress: Value) -> Pod {
        let pod = self.scene.another_pod();
        self.firewall.add_pod(&pod);
        self.firewall.add_policy(name, &pod, egress);
        pod
    }

    #[track_caller]
    fn assert_proxied(&self, pod: &Pod, to: SocketAddr) {
        let connection = connected(pod, Tcp, to);
        assert_eq!(connection.seen.host, self.site.host.name());
        connection.echo(10_000).unwrap();
    }

    fn explain(&self, source: IpAddr, destination: &str, format: &str) -> String {
        let mut explain = self.scene.byway.command("explain");
        explain.args([&source.to_string(), destination, "-o", format]);
        run(&mut explain, "")
    }

    /// The pod is refused, and both `flows -f` and `explain` name `judged` as what to allow.
    #[track_caller]
    fn assert_blocked_as(&self, pod: &Pod, name: &str, dialled: SocketAddr, judged: IpAddr) {
        let (source, port) = (pod.address.of(Family::of(judged)), dialled.port());
        let rule = format!("allow TCP port {port} to {judged}");
        let follower = self.scene.byway.follow(&["--pod", &source.to_string()]);
        assert_refused(pod.connect(Tcp, dialled));
        let line = follower.line("blocked");
        assert!(line.contains(&rule) && line.contains(name), "{line}");

        let destination = format!("{name}:{port}");
        let text = self.explain(source, &destination, "text");
        assert!(text.contains(&rule), "{text}");
        let json: Value =
            serde_json::from_str(&self.explain(source, &destination, "json")).unwrap();
        assert_eq!(json["policy_address"], json!(judged));
    }
}

/// What the pod is told. byway answers it whatever its policy says of DNS.
fn resolve(pod: &Pod, name: &str) -> Dual {
    let found = pod.enter(|| (name, 0).to_socket_addrs()).unwrap();
    let mut addresses: Vec<IpAddr> = found.map(|it| it.ip()).collect();
    addresses.sort();
    match addresses[..] {
        [IpAddr::V4(v4), IpAddr::V6(v6)] => Dual { v4, v6 },
        _ => panic!("{name} is {addresses:?}"),
    }
}

fn a_tunnel(node: &Node) {
    let Node { scene, .. } = node;
    let pod = node.pod_with_policy("tunnel", json!([allow(PRIVATE, PORT)]));
    let denied = arrivals(&scene.exit.router, PRIVATE, &format!("th dport {HTTPS}"));
    for (family, transport) in families_and_transports() {
        let connection = through(&scene.exit, &pod, transport, PRIVATE.at(family, PORT));
        connection.echo(1000).unwrap();
        assert_eq!(scene.flow_of(&connection).path, "fast");
        assert_refused(pod.connect(transport, PRIVATE.at(family, HTTPS)));
    }
    assert_eq!(denied.packets(), 0);
    for address in PRIVATE.both() {
        assert_refused(pod.ping(address));
    }
    for (family, transport) in families_and_transports() {
        // No policy selects this pod.
        through(
            &scene.exit,
            &scene.pod,
            transport,
            PRIVATE.at(family, HTTPS),
        );
    }
    node.assert_no_leak_or_problem();
}

fn a_proxy_by_address(node: &Node) {
    let pod = node.pod_with_policy("proxy", json!([allow(PROXIED, HTTPS)]));
    for family in Family::BOTH {
        node.assert_proxied(&pod, PROXIED.at(family, HTTPS));
        assert_refused(pod.connect(Tcp, PROXIED.at(family, PORT)));
        node.assert_proxied(&node.scene.pod, PROXIED.at(family, PORT));
    }
    node.assert_no_leak_or_problem();
}

fn a_proxy_by_name(node: &Node) {
    // Neither the proxy's address nor the server's is the one that counts.
    let others = json!([allow(node.site.address, 1080), allow(PRIVATE, HTTPS)]);
    let pod = node.pod_with_policy("name", others);
    let virtual_ip = resolve(&pod, API);
    for family in Family::BOTH {
        let dialled = virtual_ip.at(family, HTTPS);
        node.assert_blocked_as(&pod, API, dialled, dialled.ip());
    }
    let advised = json!([allow(virtual_ip, HTTPS)]);
    node.firewall.add_policy("as-advised", &pod, advised);
    for family in Family::BOTH {
        node.assert_proxied(&pod, virtual_ip.at(family, HTTPS));
    }
    node.assert_no_leak_or_problem();
}

/// The policy judges the connection to the node, and never sees the destination.
fn the_explicit_proxy(node: &Node) {
    let to_node = node.pod_with_policy("to-node", json!([allow(NODE, DOOR_PORT)]));
    let to_server = node.pod_with_policy("to-server", json!([allow(PRIVATE, PORT)]));
    for family in Family::BOTH {
        let stream = http::connect(&to_node, door::door(family)).unwrap();
        let connection = door::socks_on(stream, &PRIVATE.v4.to_string(), PORT).unwrap();
        assert_eq!(connection.seen.host, node.scene.exit.servers.name());
        assert_refused(to_node.connect(Tcp, PRIVATE.at(family, PORT)));
        assert_refused(http::connect(&to_server, door::door(family)));
    }
    node.assert_no_leak_or_problem();
}

fn a_virtual_ip_that_goes_direct(node: &Node) {
    let all_but = json!([{"to": [
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": [format!("{}/32", PUBLIC.v4)]}},
        {"ipBlock": {"cidr": "::/0", "except": [format!("{}/128", PUBLIC.v6)]}},
    ]}]);
    let denied = node.pod_with_policy("all-but", all_but);
    let virtual_ip = resolve(&denied, WEB);
    assert_ne!(virtual_ip, PUBLIC);
    let arrived = arrivals(&node.scene.lab.internet, PUBLIC, "");
    for family in Family::BOTH {
        // The policy does allow the rest.
        through(&node.scene.exit, &denied, Tcp, PRIVATE.at(family, PORT));
        let dialled = virtual_ip.at(family, PORT);
        node.assert_blocked_as(&denied, WEB, dialled, PUBLIC.of(family));
        assert_refused(denied.connect(Udp, dialled));
    }
    assert_eq!(arrived.packets(), 0);

    let allowed = node.pod_with_policy("only", json!([allow(PUBLIC, PORT)]));
    for (family, transport) in families_and_transports() {
        let connection = direct(&allowed, transport, virtual_ip.at(family, PORT));
        assert_eq!(connection.seen.to, PUBLIC.at(family, PORT));
        connection.echo(1000).unwrap();
    }
    node.assert_no_leak_or_problem();
}

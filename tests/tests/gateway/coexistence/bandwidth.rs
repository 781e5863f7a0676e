//! Classic tc beside the limits on a pod's bandwidth. [`Limit`] makes Felix's own tc requests.

use std::{io::Read, net::ToSocketAddrs};

use crate::support::*;

const CALICO: &str = "cali0123456789a";
const NAME: &str = "git.example.com";

struct Limit {
    node: Host,
    interface: String,
    ifb: String,
}

impl Limit {
    fn of_felix(scene: &Scene, pod: &Pod) -> Self {
        let hash = run(&mut scene.lab.node.command("sha512sum"), &pod.interface);
        Self::new(scene, pod, &format!("bwcali{}", &hash[..9]))
    }

    fn new(scene: &Scene, pod: &Pod, ifb: &str) -> Self {
        Self {
            node: scene.lab.node.clone(),
            interface: pod.interface.clone(),
            ifb: ifb.to_owned(),
        }
    }

    /// Stops at the first request that fails, as Felix does.
    fn add(&self) -> Result<(), String> {
        let Self { interface, ifb, .. } = self;
        if !self.node.run("ip link").contains(ifb) {
            self.node
                .ip(&format!("link add {ifb} up mtu 1500 type ifb"));
        }
        if !self
            .tc(&format!("qdisc show dev {interface}"))?
            .contains("qdisc ingress")
        {
            self.tc(&format!(
                "qdisc replace dev {interface} handle ffff: ingress"
            ))?;
        }
        self.tc(&format!(
            "filter add dev {interface} parent ffff: prio 1 protocol all \
             u32 match u32 0 0 classid 1:1 action mirred egress redirect dev {ifb}"
        ))?;
        let bucket = "tbf rate 1gbit burst 1mb latency 25ms";
        self.tc(&format!("qdisc replace dev {ifb} root handle 1: {bucket}"))?;
        Ok(())
    }

    fn remove(&self) {
        self.node.ip(&format!("link delete {}", self.ifb));
        self.tc(&format!("qdisc delete dev {} ingress", self.interface))
            .unwrap();
    }

    fn tc(&self, line: &str) -> Result<String, String> {
        let mut tc = self.node.command("tc");
        let output = tc.args(line.split_whitespace()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() {
            Ok(text)
        } else {
            Err(format!("tc {line}: {text}"))
        }
    }

    fn filters(&self) -> String {
        let line = format!("filter show dev {} parent ffff:", self.interface);
        self.tc(&line).unwrap()
    }

    #[track_caller]
    fn wait_until_byway_is_first(&self) {
        wait_until("byway's filter is first", || {
            let filters = self.filters();
            (filters.lines().take(2)).any(|line| line.contains("byway_from_pod"))
        });
    }

    /// What no route matches goes through the token bucket.
    #[track_caller]
    fn assert_holds(&self, pod: &Pod) {
        const LENGTH: usize = 100_000;
        let passed = || -> usize {
            let path = format!("/sys/class/net/{}/statistics/rx_bytes", self.ifb);
            self.node.read(&path).parse().unwrap()
        };
        let before = passed();
        let connection = direct(pod, Tcp, PUBLIC.at(V4, PORT));
        connection.echo(LENGTH).unwrap();
        assert!(passed() - before > LENGTH);
    }
}

/// Only byway knows [`NAME`], and only an identified pod is selected.
fn scene_with(interface: &str) -> (Scene, Pod) {
    let scene = Scene::new(Routed, Ethernet).flags(&["--attach", "tc"]);
    scene.lab.dns.set("backend.example.com", &PRIVATE.both());
    let mut pod = scene.lab.unplugged_pod();
    pod.interface = interface.to_owned();
    pod.plug();
    (scene, pod)
}

fn start(scene: Scene, pod: &Pod) -> Scene {
    let from = format!("from: {{cidrs: {}}}", list(pod.address));
    scene.start(&format!(
        "exits: {{tunnel: {{interface: exit0}}}}
routes:
  - {{match: {PRIVATE_RANGES}, via: tunnel}}
  - {{match: {NAME}, to: backend.example.com, {from}, via: tunnel}}"
    ))
}

#[track_caller]
fn assert_fully_served(scene: &Scene, pod: &Pod) {
    scene.byway.wait_for_pod(pod);
    let answers = pod.enter(|| (NAME, PORT).to_socket_addrs()).unwrap();
    assert_eq!(answers.len(), 2);
    for to in answers {
        for transport in Transport::BOTH {
            let connection = through(&scene.exit, pod, transport, to);
            connection.echo(1000).unwrap();
            assert_eq!(scene.flow_of(&connection).path, "fast");
        }
    }
    scene.assert_no_leak();
    let problems = scene.byway.status().problems;
    assert!(problems.is_empty(), "{problems:?}");
}

#[test]
fn calico_may_add_and_remove_a_running_pods_limit() {
    let (scene, pod) = scene_with(CALICO);
    let scene = start(scene, &pod);
    let limit = Limit::of_felix(&scene, &pod);
    assert_fully_served(&scene, &pod);
    for _ in 0..2 {
        limit.add().unwrap();
        limit.wait_until_byway_is_first();
        limit.assert_holds(&pod);
        assert_fully_served(&scene, &pod);
        let doctor = scene.byway.command("doctor").output().unwrap();
        let doctor = String::from_utf8(doctor.stdout).unwrap();
        assert!(doctor.contains("byway runs first on all"), "{doctor}");

        limit.remove();
        limit.wait_until_byway_is_first();
        assert_fully_served(&scene, &pod);
    }
    let mut scene = scene;
    scene.byway.stop();
    scene.byway.cleanup();
    assert!(!scene.lab.node.run("tc qdisc").contains("ffff:"));
}

#[test]
fn calico_may_add_a_limit_while_no_agent_runs() {
    let (scene, pod) = scene_with(CALICO);
    let mut scene = start(scene, &pod);
    let limit = Limit::of_felix(&scene, &pod);
    let open = Family::BOTH.map(|it| through(&scene.exit, &pod, Tcp, PRIVATE.at(it, PORT)));
    scene.byway.kill();
    limit.add().unwrap();
    for connection in &open {
        connection.socket.send(b"secret").unwrap();
    }
    limit.assert_holds(&pod);
    // The limit's filter now hides the pod from its hook, so the uplink's has to do.
    let unselective = PRIVATE.sibling(8);
    let _server = Server::start(&scene.exit.servers, unselective, PORT);
    for (family, transport) in families_and_transports() {
        through(&scene.exit, &pod, transport, unselective.at(family, PORT));
    }
    knock(&pod, Udp, PRIVATE.at(V4, PORT));
    scene.wait_for_drop("unidentified_pod");

    scene.byway.start();
    assert_fully_served(&scene, &pod);
    limit.assert_holds(&pod);
    for connection in open {
        (&connection.socket).read_exact(&mut [0; 6]).unwrap();
    }
}

#[test]
fn a_limit_that_was_there_first_holds_and_is_put_back_by_cleanup() {
    let (scene, pod) = scene_with("veth0123");
    let limit = Limit::new(&scene, &pod, "bwp0123");
    limit.add().unwrap();
    let mut scene = start(scene, &pod);
    assert_fully_served(&scene, &pod);
    limit.assert_holds(&pod);

    scene.byway.stop();
    scene.byway.cleanup();
    limit.assert_holds(&pod);
    let filters = limit.filters();
    let mut heads = filters.lines().filter(|line| line.starts_with("filter"));
    assert!(heads.all(|line| line.contains("pref 1 u32")), "{filters}");
}

/// As on EKS and AKS, where Calico only enforces policy.
#[test]
fn a_pod_that_is_not_known_as_calicos_is_given_room_once_felix_has_tried() {
    let (scene, pod) = scene_with("eni0123456789a");
    let mut scene = start(scene, &pod);
    let limit = Limit::of_felix(&scene, &pod);
    scene.byway.process().freeze();
    limit.add().unwrap_err();
    scene.byway.process().thaw();
    wait_until("the qdisc is changed", || {
        scene.lab.node.run("tc qdisc").contains("qdisc ingress")
    });
    limit.add().unwrap();
    limit.wait_until_byway_is_first();
    limit.assert_holds(&pod);
    assert_fully_served(&scene, &pod);
}

#[test]
fn calicos_ebpf_mode_finds_the_clsact_qdisc_that_it_needs() {
    let (scene, pod) = scene_with(CALICO);
    let node = scene.lab.node.clone();
    node.ip("link add bpfin.cali type veth peer name bpfout.cali");
    let _scene = start(scene, &pod);
    let qdiscs = node.run(&format!("tc qdisc show dev {CALICO}"));
    assert!(qdiscs.contains("clsact"), "{qdiscs}");
}

#[test]
fn a_limited_pods_older_and_inbound_connections_keep_their_path() {
    let (scene, pod) = scene_with(CALICO);
    Limit::of_felix(&scene, &pod).add().unwrap();
    let older = Family::BOTH.map(|family| direct(&pod, Tcp, PUBLIC.at(family, PORT)));
    let scene = scene.start(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
    let (internet, DualNet { v4, v6 }) = (&scene.lab.internet, POD_NET);
    internet.ip(&format!(
        "route add {v4} via {}\nroute add {v6} via {}",
        NODE.v4, NODE.v6
    ));
    let _server = Server::start(&pod, pod.address, PORT);
    for (family, transport) in families_and_transports() {
        let client = bind(internet, transport.socket_type(), PUBLIC.at(family, 0));
        let connection = Connection::open(client, pod.address.at(family, PORT)).unwrap();
        connection.echo(1000).unwrap();
    }
    scene.lab.node.nft(&format!(
        "table inet host_ports {{ chain prerouting {{
            type nat hook prerouting priority dstnat
            meta nfproto ipv4 udp dport 30080 dnat ip to {}:{PORT}
            meta nfproto ipv6 udp dport 30080 dnat ip6 to [{}]:{PORT}
        }}; }}",
        pod.address.v4, pod.address.v6
    ));
    for family in Family::BOTH {
        let client = bind(internet, Type::DGRAM, PUBLIC.at(family, 0));
        let connection = Connection::open(client, NODE.at(family, 30080)).unwrap();
        connection.echo(1000).unwrap();
    }
    for connection in older {
        connection.echo(100_000).unwrap();
    }
}

#[test]
fn a_pod_with_no_egress_hook_gets_what_fits_of_a_long_answer() {
    let (scene, pod) = scene_with(CALICO);
    let many: Vec<_> = (1..=200).map(|it| PRIVATE.sibling(it).of(V4)).collect();
    scene.lab.dns.set("backend.example.com", &many);
    let _scene = start(scene, &pod);
    let answers: Vec<_> = pod
        .enter(|| (NAME, PORT).to_socket_addrs())
        .unwrap()
        .collect();
    assert!(answers.iter().all(|it| many.contains(&it.ip())));
}

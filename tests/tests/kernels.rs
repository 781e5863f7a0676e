//! The programs load and carry traffic on older kernels, whose verifiers are stricter.

use std::fs;

use byway_tests::lab::addresses::{POD_GATEWAY, PRIVATE, PRIVATE_NET, PUBLIC};
use byway_tests::lab::{
    Byway, Counter, Dual, Exit, ExitKind, Family, Lab, Pod, Server, Transport, bpf,
};
use byway_tests::vm::{self, Kernel};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

const PORT: u16 = 7;
const BEHIND_IPSEC: Dual = PRIVATE.sibling(9);
const VERIFIER_BUDGET: u64 = 1_000_000;
/// CAP_NET_ADMIN, CAP_PERFMON and CAP_BPF.
const CAPABILITIES: u64 = 1 << 12 | 1 << 38 | 1 << 39;

#[test]
fn linux_6_1_carries_traffic_with_classic_tc() {
    vm::test_on(Kernel::Linux6_1, || carries_traffic("tc"));
}

#[test]
fn linux_6_12_carries_traffic_with_tcx() {
    vm::test_on(Kernel::Linux6_12, || carries_traffic("tcx"));
}

#[test]
#[ignore = "needs `cargo xtask setup old-kernel`"]
fn linux_5_10_is_told_what_it_lacks() {
    vm::test_on(Kernel::Linux5_10, || {
        let dir = tempfile::tempdir().expect("a folder");
        fs::write(dir.path().join("routes.yaml"), "routes: []").expect("a file");
        for subcommand in ["agent", "doctor"] {
            let mut byway = std::process::Command::new(byway_tests::lab::binary());
            let output = byway
                .args([subcommand, "--config=routes.yaml"])
                .current_dir(&dir)
                .output()
                .expect("byway");
            let said = String::from_utf8([output.stdout, output.stderr].concat()).expect("text");
            assert_eq!(output.status.code(), Some(1), "{said}");
            assert!(
                said.contains("bpf_check_mtu") && said.contains("bpf_loop"),
                "{said}"
            );
            assert!(
                said.contains("6.1 or later") && !said.contains("bpf_redirect_peer"),
                "{said}"
            );
        }
    });
}

#[test]
#[ignore = "a guest with so many processors takes minutes"]
fn an_lru_map_holds_its_entries_with_many_processors() {
    if !vm::is_guest() {
        return vm::rerun_test(Kernel::Linux6_12, None, &[(vm::CPUS, "24")]);
    }
    const ENTRIES: usize = 4096;
    let lab = Lab::default();
    let byway = lab.agent("routes: []");
    let map = bpf::PinnedMap::open(&lab.node, &byway.pin_dir.join("kept-1/FRAGMENTS"));
    for number in 0..ENTRIES {
        // Each takes its reserve of free entries, and all but the last leave it unused.
        let mut cpus = CpuSet::new();
        cpus.set(number.min(23)).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
        map.set(&number.to_ne_bytes().repeat(5), &[0; 16]);
    }
    assert_eq!(map.keys().len(), ENTRIES);
}

fn carries_traffic(attach: &str) {
    let lab = Lab::default();
    let pod = lab.pod();
    let tunnel = lab.exit(ExitKind::KernelWireGuard, "wg0");
    let wire = lab.exit(ExitKind::Ethernet, "wire0");
    let ipsec = lab.exit(ExitKind::Ipsec, "xfrm0");
    let _servers = [
        Server::start(&ipsec.servers, BEHIND_IPSEC, PORT),
        Server::start(&tunnel.servers, PRIVATE, PORT),
        Server::start(&wire.servers, PUBLIC, PORT),
        Server::start(&lab.internet, PUBLIC, PORT),
    ];

    let mut byway = lab.byway(&[]);
    byway.write_config(&format!(
        "exits: {{tunnel: {{interface: wg0}}, wire: {{interface: wire0}}, ipsec: {{interface: xfrm0}}}}\n\
         routes:\n\
         - {{name: tunnel, match: [{}, '{}'], via: tunnel}}\n\
         - {{name: wire, match: [{}, '{}'], via: wire}}\n\
         - {{name: ipsec, match: [{}, '{}'], from: {{host: true}}, via: ipsec}}\n",
        PRIVATE_NET.v4, PRIVATE_NET.v6, PUBLIC.v4, PUBLIC.v6, BEHIND_IPSEC.v4, BEHIND_IPSEC.v6
    ));
    start_with_least_privilege(&mut byway);
    assert_eq!(byway.status().attach.as_deref(), Some(attach));
    let walked = bpf::verified_instructions(byway.process().id());
    println!("the verifier walked {walked:?} instructions");
    assert_eq!(walked.len(), 5);
    assert!(
        walked
            .iter()
            .all(|it| (1..VERIFIER_BUDGET / 2).contains(it))
    );
    byway.wait_for_pod(&pod);

    for (exit, server) in [(&tunnel, PRIVATE), (&wire, PUBLIC), (&ipsec, BEHIND_IPSEC)] {
        byway.wait_for_exit(exit);
        for family in Family::BOTH {
            exchange(&byway, &pod, exit, server, family);
        }
    }
    for family in Family::BOTH {
        let to = BEHIND_IPSEC.at(family, PORT);
        let own = lab
            .node
            .connect(Transport::Tcp, to)
            .expect("the node's own");
        assert_eq!(own.seen.from.ip(), ipsec.address.of(family));
    }
    big_tcp_passes_a_smaller_mtu(&byway, &pod, &tunnel);
    lab.assert_no_leak();

    byway.stop();
    byway.cleanup();
    assert!(!lab.node.enter(|| byway.pin_dir.exists()), "pins are left");
    for family in Family::BOTH {
        let connection = pod.connect(Transport::Tcp, PUBLIC.at(family, PORT));
        assert_eq!(
            connection.expect("a direct connection").seen.host,
            "internet"
        );
    }
}

/// Its packets are longer than an IPv6 header can say, and have one more header for their length.
fn big_tcp_passes_a_smaller_mtu(byway: &Byway, pod: &Pod, exit: &Exit) {
    pod.nft("table ip6 sizes { chain sent { type filter hook output priority 0; meta length > 66000 counter; }; }");
    pod.ip("link set eth0 gso_max_size 185000");
    // An emulated sender is too slow to fill such packets by itself.
    pod.sysctl("ipv4/tcp_min_tso_segs", "140");
    pod.sysctl("ipv4/tcp_wmem", "4096 2000000 4000000");
    exit.servers.sysctl("ipv4/tcp_rmem", "4096 4000000 8000000");
    let gateway = POD_GATEWAY.v6;
    pod.ip(&format!("route replace ::/0 via {gateway} initcwnd 300"));
    let server = PRIVATE.sibling(10);
    let _server = Server::start(&exit.servers, server, PORT);
    let connection = pod.connect(Transport::Tcp, server.at(Family::V6, PORT));
    let before = byway.drops("too_big");
    connection
        .expect("a connection")
        .echo(2_000_000)
        .expect("the echo");
    assert_eq!(byway.drops("too_big"), before);
    let counted = pod.run("nft list table ip6 sizes");
    assert!(
        !counted.contains("packets 0 "),
        "none was that long: {counted}"
    );
}

fn start_with_least_privilege(byway: &mut Byway) {
    let launcher = [
        "setpriv",
        "--inh-caps=-all",
        "--bounding-set=-all,+net_admin,+perfmon,+bpf",
    ];
    byway.launcher = launcher.map(String::from).into();
    let agent = byway.spawn_agent();
    let process = format!("/proc/{}/status", agent.id());
    byway.adopt(agent);
    let process = fs::read_to_string(process).expect("the agent's process");
    assert!(
        process.contains(&format!("CapPrm:\t{CAPABILITIES:016x}")),
        "{process}"
    );
}

fn exchange(byway: &Byway, pod: &Pod, exit: &Exit, server: Dual, family: Family) {
    let case = format!("{family:?} through {}", exit.interface);
    // UDP first: it is sent once, and must wait for the exit's neighbour without going astray.
    for (transport, length) in [(Transport::Udp, 1_000), (Transport::Tcp, 200_000)] {
        let case = format!("{transport:?} over {case}");
        let connection = pod
            .connect(transport, server.at(family, PORT))
            .expect(&case);
        assert_eq!(connection.seen.host, exit.servers.name(), "{case}");
        assert_eq!(connection.seen.from.ip(), exit.address.of(family), "{case}");
        connection.echo(length).expect(&case);
        let flows = byway.flows();
        let flow = flows.iter().find(|flow| flow.source == connection.local());
        assert_eq!(flow.expect(&case).path, "fast", "{case}");
    }

    // The internet answers for one of the servers' addresses too, so see where the ping went.
    let pings = Counter::new(
        &exit.servers,
        "icmp type echo-request; icmpv6 type echo-request",
    );
    pod.ping(server.of(family)).expect(&case);
    assert_eq!(pings.packets(), 1, "ping over {case}");
}

//! The NRI plugin under the real containerd and kubelet, on a node with no API server.

use std::{env, fs, process::Command};

use byway_tests::{
    lab::{
        ExitKind, Lab, Server,
        addresses::{NODE, PRIVATE, PUBLIC},
        run,
    },
    node::{
        Node,
        boot::{PLAN, PLUGIN, PORT, eager_pod, first_connection},
    },
    vm::{self, Kernel},
};

/// An agent that runs from a file leaves its routes and its plugin on the node's disk.
fn leave_routes(lab: &Lab, node: &Node) {
    let routes = format!(
        "exits: {{tailnet: {{interface: tailscale0}}}}\nroutes: {{match: {}, via: tailnet}}",
        PRIVATE.v4
    );
    fs::write(node.machine.path("/opt/routes.yaml"), routes).expect("the routes");
    node.machine.run("sync /opt/routes.yaml /opt");
    let mut agent = node.machine.command(byway_tests::lab::binary());
    agent.args(["agent", "--config=/opt/routes.yaml", "--nri-dir=/opt/nri"]);
    let mut agent = lab.node.spawn("byway", agent);
    node.wait_until("the routes are on the disk", || {
        assert_eq!(agent.exit_status(), None, "{}", agent.log());
        ["last-good.json", "standby.json"]
            .iter()
            .all(|it| node.machine.path(&format!("/var/lib/byway/{it}")).exists())
    });
}

#[test]
fn a_standby_that_cannot_start_keeps_no_pod_back() {
    let lab = Lab::default();
    let _public = Server::start(&lab.internet, PUBLIC, PORT);
    let mut node = Node::standalone(&lab, &PLAN);
    node.machine.run("mkdir -p /opt/nri/plugins /var/lib/byway");
    fs::copy(byway_tests::lab::binary(), node.machine.path(PLUGIN)).expect("the plugin");
    for (file, text) in [
        (
            "standby.json",
            r#"{"arguments": ["agent", "--no-such-flag"]}"#,
        ),
        ("last-good.json", "{"),
    ] {
        fs::write(node.machine.path(&format!("/var/lib/byway/{file}")), text).expect(file);
    }
    node.run_static_pod(&eager_pod("web", "bystander", &PUBLIC.v4.to_string()));
    assert_eq!(first_connection(&node, "bystander"), NODE.v4.to_string());
    let log =
        fs::read_to_string(node.machine.path("/run/byway/standby.log")).expect("the standby's log");
    assert!(log.contains("--no-such-flag"), "{log}");
}

#[test]
#[ignore = "kubelet takes minutes in an emulated guest"]
fn a_guest_that_lost_power_routes_its_first_pod() {
    const BOOT: &str = "BYWAY_BOOT";
    let line = |line: &str| run(Command::new("sh").args(["-ec", line]), "");
    if !vm::is_guest() {
        let disk = tempfile::NamedTempFile::new().expect("a disk");
        let disk = disk.path().to_str().expect("a path");
        line(&format!("/usr/sbin/mkfs.ext4 -qF {disk} 2G"));
        for boot in ["first", "second"] {
            vm::rerun_test(Kernel::Linux6_12, None, &[(vm::DISK, disk), (BOOT, boot)]);
        }
        return;
    }
    line(
        "/usr/sbin/modprobe -a virtio_blk ext4; mount /dev/vda /mnt; mkdir -p /mnt/opt /mnt/data; mount -t cgroup2 none /sys/fs/cgroup",
    );
    let lab = Lab::default();
    let tunnel = lab.exit(ExitKind::KernelWireGuard, "tailscale0");
    let _server = Server::start(&tunnel.servers, PRIVATE, PORT);
    let mut node = Node::standalone(&lab, &PLAN);
    node.machine.mount_bpffs();
    node.machine.run("mount --bind /mnt/opt /opt");
    node.machine
        .run("mount --bind --mkdir /mnt/data /var/lib/byway");
    if env::var(BOOT).expect(BOOT) == "first" {
        return leave_routes(&lab, &node);
    }
    node.run_static_pod(&eager_pod("ci", "first", &PRIVATE.v4.to_string()));
    assert_eq!(
        first_connection(&node, "first"),
        tunnel.address.v4.to_string()
    );
    lab.assert_no_leak();
}

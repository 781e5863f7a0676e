//! A real Open vSwitch on the node, with the kernel's datapath.

use std::process::Command;

use crate::lab::{Host, Process, addresses::POD_GATEWAY, find_program, run, wait_until};

const SWITCH: &str = "br-int";
const GATEWAY: &str = "antrea-gw0";
/// In the lab's own `/run`.
const FOLDER: &str = "/run/openvswitch";

pub fn start(node: &Host) -> Vec<Process> {
    run(Command::new("modprobe").arg("openvswitch"), "");
    let schema =
        find_program("ovsdb-tool").with_file_name("../share/openvswitch/vswitch.ovsschema");
    node.run(&format!("mkdir {FOLDER}"));
    node.run(&format!(
        "ovsdb-tool create {FOLDER}/db {}",
        schema.display()
    ));
    let mut database = node.command("ovsdb-server");
    database.arg(format!("--remote=punix:{FOLDER}/db.sock"));
    database.arg(format!("{FOLDER}/db"));
    let database = node.spawn("ovsdb-server", database);
    wait_until("Open vSwitch's database listens", || {
        node.run(&format!("ls {FOLDER}")).contains("db.sock")
    });
    let switch = node.spawn("ovs-vswitchd", node.command("ovs-vswitchd"));
    node.run(&format!("ovs-vsctl add-br {SWITCH} -- add-port {SWITCH} {GATEWAY} -- set interface {GATEWAY} type=internal"));
    // Antrea tracks every connection in the switch.
    for protocol in ["ip", "ipv6"] {
        node.run(&format!(
            "ovs-ofctl add-flow {SWITCH} {protocol},actions=ct(commit,zone=65520),normal"
        ));
    }
    node.bring_up(GATEWAY, POD_GATEWAY);
    vec![switch, database]
}

pub fn add_port(node: &Host, interface: &str) {
    node.run(&format!("ovs-vsctl add-port {SWITCH} {interface}"));
    node.ip(&format!("link set {interface} up"));
    node.wait_for_link(interface);
}

//! What is particular to Open vSwitch.

use super::*;

/// As in OVN-Kubernetes, an uplink is a port of the switch. The Node says whether pods use it directly.
pub fn traffic_that_never_leaves_the_switch_is_dropped_and_reported(nodes: &mut Nodes) {
    let Node {
        scene, selected, ..
    } = nodes.on(Antrea);
    let set_mode = |mode: &str| {
        let config = json!({"default": {"mode": mode}}).to_string();
        scene.patch_node(
            json!({"metadata": {"annotations": {"k8s.ovn.org/l3-gateway-config": config}}}),
        );
    };
    set_mode("shared");
    scene.lab.node.wire("eth1", &scene.lab.internet, "node1");
    scene.lab.node.run("ovs-vsctl add-port br-int eth1");
    wait_until("the agent says why it is not ready", || {
        scene.byway.status().is_blocked_by("node_bypassed", "eth1")
    });
    assert!(!scene.byway.is_ready());
    scene.assert_dropped("uplink_unhooked", 1, || {
        knock(selected, Udp, PRIVATE.at(V4, 82))
    });
    let mut explain = scene.byway.command("explain");
    explain.args([selected.address.v4, PRIVATE.v4].map(|it| it.to_string()));
    let said = String::from_utf8(explain.output().unwrap().stdout).unwrap();
    assert!(said.contains("refused: pods' traffic leaves"), "{said}");

    set_mode("local");
    wait_until("the agent is ready", || scene.byway.is_ready());
    scene.assert_routed(selected, PRIVATE);
    scene.assert_no_leak();
}

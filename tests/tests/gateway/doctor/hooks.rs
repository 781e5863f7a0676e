//! Programs that run before byway's, and hooks that are gone.

use super::*;
use crate::support::tcx::{Direction, Hook, Verdict};

#[test]
fn tcx_hooks_are_read_from_the_kernel_and_not_from_the_agents_word() {
    let mut scene = Scene::new(Routed, Ethernet).start(&sound_config());
    let hook = |device, direction| Hook::new(&scene.lab.node, device, direction);
    let (uplink, pod) = (
        hook("eth0", Direction::Egress),
        hook("pod2", Direction::Ingress),
    );
    // A frozen agent fixes nothing, and still says that it is ready.
    scene.byway.process().freeze();
    let _other = uplink.attach_first(Verdict::Pass);
    pod.detach_links();
    let id = uplink.programs().unwrap()[0].program;
    let behind = format!("eth0 egress (id {id})");
    Diagnosis::of(&scene.byway).assert_is(&[
        ("error hooks", "hook_not_first", &behind),
        ("warning hooks", "hook_missing", "missing on pod2 ingress"),
    ]);
    scene.byway.process().thaw();
    wait_for_diagnosis(&scene.byway, &[]);
}

#[test]
fn what_outranks_classic_filters_is_named() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--attach", "tc"]);
    let node = scene.lab.node.clone();
    node.run("tc qdisc add dev eth0 clsact");
    // Of another protocol, so byway's filter cannot share its priority.
    let mut filter = node.command("tc");
    filter.args("filter add dev eth0 egress protocol arp pref 1 bpf bytecode".split(' '));
    run(filter.arg("1,6 0 0 0"), "");
    let scene = scene.start(&sound_config());
    let _other = Hook::new(&node, "exit0", Direction::Ingress).attach_first(Verdict::Pass);
    node.ip("link add cilium_host type veth peer name cilium_net");
    wait_for_diagnosis(
        &scene.byway,
        &[
            ("error hooks", "hook_not_first", "eth0 egress (priority 1)"),
            ("error hooks", "hook_not_first", "leave out `--attach tc`"),
            ("warning hooks", "tc_conflict", ""),
            ("warning agent", "hook_outranked", "on eth0 has priority 1"),
        ],
    );
}

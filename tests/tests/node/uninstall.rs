//! Uninstalling.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};

use byway_tests::lab::binary;
use byway_tests::node::outcome;
use serde_json::json;

use crate::privilege::{descriptors, number};
use crate::scene::{AGENT_PODS, Scene};

const BPF_PROG_GET_FD_BY_ID: i32 = 13;
const BPF_MAP_GET_FD_BY_ID: i32 = 14;
const KINDS: &str = "daemonsets,jobs,serviceaccounts,roles,rolebindings,clusterroles,\
                     clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings";

/// The node before byway came, one line for each fact.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Untouched(BTreeSet<String>);

impl Untouched {
    pub fn note(scene: &Scene) -> Self {
        let machine = &scene.node.machine;
        let mut facts = BTreeSet::new();
        for command in [
            "ls /sys/class/net",
            "ip -4 rule",
            "ip -6 rule",
            "ip -4 route show table all",
            "ip -6 route show default table all",
            "tc qdisc",
            "sysctl --all --pattern ^net.*rp_filter",
        ] {
            let lines = machine.run(command);
            facts.extend(lines.lines().map(|line| format!("{command}: {line}")));
        }
        for folder in ["/sys/fs/bpf", "/run/byway", "/var/lib/byway", "/opt"] {
            let entries = fs::read_dir(machine.path(folder)).into_iter().flatten();
            let names = entries.flatten().map(|entry| entry.file_name());
            // The kernel itself may put `maps.debug` and `progs.debug` in a new BPF filesystem.
            let names = names.filter(|name| !name.to_string_lossy().ends_with(".debug"));
            facts.extend(names.map(|name| format!("{folder}/{}", name.display())));
        }
        Self(facts)
    }
}

pub fn helm_leaves_nothing(scene: &Scene) {
    nothing_is_left_after(scene, || {
        scene.helm("uninstall", &[]).expect("helm uninstall");
    });
}

pub fn helm_leaves_nothing_after_a_crash_and_a_narrowed_selector(scene: &Scene) {
    let node = &scene.node;
    nothing_is_left_after(scene, || {
        // Had the init container mounted anew, the pins would now be out of the clean-up's reach.
        let broken = ["--set=mountBpffs=true", "--set=extraArgs={--no-such-flag}"];
        scene.helm("upgrade", &broken).expect("helm upgrade");
        node.wait_until("the agent crashes", || {
            scene.agent_pod()["status"]
                .to_string()
                .contains("unexpected argument")
        });
        scene
            .helm("upgrade", &["--set=nodeSelector.pool=none"])
            .expect("helm upgrade");
        node.wait_until("the agent's pod is gone", || scene.agent_pod().is_null());
        assert!(scene.is_routed(&scene.selected));
        scene.helm("uninstall", &[]).expect("helm uninstall");
    });
}

pub fn plain_manifests_leave_nothing(scene: &Scene) {
    let node = &scene.node;
    nothing_is_left_after(scene, || {
        // An uninstall names a node that is down, and cleans the others.
        node.apply(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "down", "labels": {"kubernetes.io/os": "linux"}},
        }));
        let report = node.wait_for("the node that is up is clean", || {
            let mut byway = node.client(binary());
            byway.args(["uninstall", "--namespace=byway", "--timeout=3"]);
            let report = outcome(&mut byway).expect_err("an unfinished uninstall");
            report.contains("nodes cleaned: 1 of 2").then_some(report)
        });
        assert!(report.starts_with("down: "), "{report}");
        // This leaves the DaemonSet's count of nodes stale, unless something else stirs its controller.
        node.kubectl("delete node down");

        // The manifests' job finishes it, and leaves nothing.
        scene.kubectl_file("apply", "manifests/uninstall");
        node.kubectl("-n byway wait --for=condition=Complete job/byway-uninstall --timeout=180s");
        // No controller here finishes deleting a namespace.
        scene.kubectl_file("delete --recursive --wait=false", "manifests");
    });
}

pub fn nothing_is_left_after(scene: &Scene, uninstall: impl FnOnce()) {
    let (node, untouched) = (&scene.node, &scene.untouched);
    let objects = kernel_objects(scene);
    assert!(
        objects
            .iter()
            .any(|(kind, _)| *kind == BPF_PROG_GET_FD_BY_ID)
    );
    assert!(objects.iter().all(exists));
    assert_ne!(&Untouched::note(scene), untouched);

    uninstall();

    let now = Untouched::note(scene);
    let changes: Vec<_> = now.0.symmetric_difference(&untouched.0).collect();
    assert!(changes.is_empty(), "{changes:#?}");
    node.wait_until("the kernel frees the programs and maps", || {
        !objects.iter().any(exists)
    });
    let leaked = scene.lab.leaked();
    assert!(!scene.is_routed(&scene.selected));
    assert!(scene.lab.leaked() > leaked, "the pod does not go direct");
    let left = node.kubectl(&format!(
        "get {KINDS} --all-namespaces --selector=app.kubernetes.io/name=byway -o name"
    ));
    assert_eq!(left, "");
    node.wait_until("the clean-up's pod is gone", || {
        let pods = node.kubectl(&format!("-n byway get pods {AGENT_PODS} -o name"));
        pods.is_empty()
    });
}

/// The agent's programs and maps, each as the `bpf` command that opens its kind, and its id.
fn kernel_objects(scene: &Scene) -> BTreeSet<(i32, u64)> {
    let kinds = [
        (BPF_PROG_GET_FD_BY_ID, "prog_id:"),
        (BPF_MAP_GET_FD_BY_ID, "map_id:"),
    ];
    descriptors(&scene.agent_process().expect("an agent"))
        .flat_map(|info| kinds.map(|(kind, field)| Some((kind, number(&info, field)?))))
        .flatten()
        .collect()
}

fn exists(&(kind, id): &(i32, u64)) -> bool {
    let attributes = [u32::try_from(id).expect("an id"), 0, 0];
    // SAFETY: the kernel reads only as many bytes as it is told, and `attributes` has that many.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            kind,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if fd < 0 {
        let error = std::io::Error::last_os_error();
        assert_eq!(error.raw_os_error(), Some(libc::ENOENT), "{error}");
        return false;
    }
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    drop(unsafe { OwnedFd::from_raw_fd(fd as i32) });
    true
}

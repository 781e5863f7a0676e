//! The kernel, capabilities, bpffs and the agent.

use std::{fs, io, os::unix::process::CommandExt};

use super::*;
use crate::support::snapshot::Snapshot;

const LEAST: &str = "setpriv --inh-caps=-all --bounding-set=-all,+net_admin,+perfmon,+bpf";

#[test]
fn a_sound_node_passes_before_and_after_installation_and_is_left_as_it_was() {
    let mut scene = Scene::new(Bridged, WireGuard);
    launch_by(&mut scene.byway, LEAST);
    let config = sound_config();
    let before = Snapshot::of_node(&scene);
    Diagnosis::of_config(&scene.byway, &config)
        .assert_is(&[])
        .assert_says("ok kernel", "accepts the programs, and has tcx")
        .assert_says("ok cni", "pods on cni0: 1; uplinks: eth0")
        .assert_says("ok mtu", "eth0 1500, exit0 1280, pods 1500")
        .assert_says("ok exits", "up: tunnel")
        .assert_says("skipped agent", "none has run");
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before), [""; 0]);
    assert!(!scene.byway.state_dir.exists());

    let mut scene = scene.start(&config);
    let before = Snapshot::of_node(&scene);
    let text = run(&mut scene.byway.command("doctor"), "");
    assert!(text.contains("ok       hooks         byway runs first on all 3 interfaces, by tcx"));
    assert!(
        !text.contains("skipped") && text.ends_with("\nfound no problem\n"),
        "{text}"
    );
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before), [""; 0]);

    scene.byway.kill();
    let stopped = ("error agent", "agent_stopped", "the kernel carries on");
    Diagnosis::of(&scene.byway).assert_is(&[stopped]);
    scene.assert_carries(&scene.pod);

    fs::write(scene.byway.state_dir.join("cluster.json"), "{").unwrap();
    scene.byway.pin_dir.set_file_name("elsewhere");
    Diagnosis::of(&scene.byway).assert_is(&[
        ("error bpffs", "pin_dir_mismatch", ""),
        ("error agent", "state_damaged", "cluster.json is damaged"),
        ("error agent", "agent_stopped", "nothing is captured"),
    ]);
}

#[test]
fn what_keeps_the_agent_from_starting_is_named() {
    let lab = Lab::default();
    let mut byway = lab.byway(&[]);
    launch_by(
        &mut byway,
        "setpriv --inh-caps=-all --bounding-set=-all,+net_admin",
    );
    let lacking = "lacks CAP_BPF, CAP_PERFMON";
    Diagnosis::of(&byway)
        .assert_is(&[("error capabilities", "capabilities_missing", lacking)])
        .assert_says("skipped kernel", "without the capabilities");

    launch_by(&mut byway, "unshare --user --map-root-user");
    Diagnosis::of(&byway).assert_is(&[("error capabilities", "user_namespace", "")]);

    // From here on the kernel also calls itself 2.6.
    launch_by(&mut byway, "setarch --uname-2.6");
    let kernel = [
        ("warning kernel", "kernel_too_old", ""),
        (
            "error kernel",
            "programs_refused",
            "Function not implemented",
        ),
    ];
    let bpffs = lab.bpffs().display();
    lab.node.run(&format!("mount -o remount,bind,ro {bpffs}"));
    let read_only = ("error bpffs", "bpffs_read_only", "");
    Diagnosis::by(without_bpf(byway.command("doctor")))
        .assert_is(&[kernel[0], kernel[1], read_only]);

    byway.pin_dir = lab.dir().join("\u{1b}[2J");
    let output = without_bpf(byway.command("doctor")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let finding =
        "\\u{1b}[2J is not on a BPF filesystem\n                       fix: run `mount -t bpf";
    assert!(text.contains(finding) && !text.contains('\u{1b}'), "{text}");
    assert!(text.starts_with("error ") && text.ends_with("\nfound 3 problems\n"));
    assert_eq!(output.status.code(), Some(1));
}

/// As under a container's seccomp profile that does not allow the call.
fn without_bpf(mut command: Command) -> Command {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_bpf as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | ENOSYS as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let confine = move || {
        let program = sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        // SAFETY: the kernel only reads `program` and its steps, which outlive the call.
        match unsafe { prctl(PR_SET_SECCOMP, c_ulong::from(SECCOMP_MODE_FILTER), &program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: `confine` makes one system call, takes no lock and allocates nothing.
    unsafe { command.pre_exec(confine) };
    command
}

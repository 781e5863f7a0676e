//! `cargo xtask test --vm`: this suite's tests of the datapath, in guests, with the kernel's WireGuard.

use std::{
    env,
    io::{self, Write},
    process::Command,
};

use byway_tests::vm::{self, Kernel};

use crate::support::KERNEL_WIREGUARD;

/// Those that hold the programs to their work on packets. The rest is the agent's, on any kernel.
const DATAPATH: &str = "carrying:: fragments:: icmp_errors:: sizes:: source_ports:: flows:: senders:: \
                        hooks:: promises::no_harm:: promises::no_leak:: promises::no_way_round_the_firewall::";

const FORWARDING: &str = "carrying:: fragments:: icmp_errors:: sizes:: short_path::";

#[test]
#[ignore = "emulated, and so slow: run `cargo xtask test --vm`"]
fn linux_6_1_with_classic_tc() {
    run_suite(Kernel::Linux6_1, DATAPATH, "hooks::tcx::");
}

#[test]
#[ignore = "emulated, and so slow: run `cargo xtask test --vm`"]
fn linux_6_12_with_tcx() {
    run_suite(Kernel::Linux6_12, DATAPATH, "hooks::classic::");
}

#[test]
#[ignore = "emulated, and so slow: run `cargo xtask test --arm64`"]
fn arm64() {
    run_suite(Kernel::Arm64, FORWARDING, "hooks::classic::");
}

fn run_suite(kernel: Kernel, tests: &str, other_way_to_attach: &str) {
    let chosen = env::var("BYWAY_VM_TESTS").unwrap_or_else(|_| tests.to_owned());
    let mut suite = Command::new("sh");
    let mut program = env::current_exe().unwrap();
    if let Kernel::Arm64 = kernel {
        let built = byway_tests::dist::target().join("aarch64-unknown-linux-gnu/debug");
        suite
            .env("BYWAY_BIN", built.join("byway"))
            .env("PATH", "/usr/sbin:/usr/bin");
        program = built.join("gateway-suite");
    }
    // A Kubernetes node loads this module at boot, and Linux never does on demand.
    suite
        .args(["-c", r#"modprobe br_netfilter && exec "$@""#, "sh"])
        .arg(program)
        .args(chosen.split_whitespace())
        .env(KERNEL_WIREGUARD, "1");
    suite.args([
        "--skip",
        other_way_to_attach,
        "--skip",
        "doctor::",
        "--skip",
        "during_500_edits",
        "--test-threads=1",
        "--color=never",
    ]);
    // Unlike `eprintln!`, this is not held back until the test ends.
    let show = |line: &str| {
        let line = line.replace("test result:", "in all:");
        let line = format!("{kernel:?}: {line}\n");
        io::stderr().write_all(line.as_bytes()).unwrap();
    };
    let outcome = vm::run(kernel, &suite, show).unwrap();
    assert_eq!(outcome.exit_code, 0, "tests failed on {kernel:?}");
    assert!(!outcome.console.contains(" 0 passed;"), "no test ran");
}

//! The demo and the benchmark, run as their users run them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use byway_tests::git;
use byway_tests::lab::{binary, eventually};

#[test]
fn the_demo_fails_then_clones_and_leaves_nothing() {
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_demo"), &[], &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    let mut rest = &*text;
    for expected in [
        "ssh: connect to host git.example.com",
        "byway agent",
        git::README,
        "byway routes",
        git::NAME,
        "byway flows",
        ":22",
    ] {
        let found = rest.split_once(expected);
        rest = found
            .unwrap_or_else(|| panic!("{expected:?} is not where it belongs in\n{text}"))
            .1;
    }
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    // Interrupts the demo when it asks for the flows, with everything running.
    let folder = tempfile::tempdir().unwrap();
    let product = folder.path().join("byway");
    let script = format!(
        "#!/bin/sh\n[ \"$1\" != flows ] || kill -INT $PPID\nexec '{}' \"$@\"\n",
        binary().display()
    );
    fs::write(&product, script).unwrap();
    fs::set_permissions(&product, Permissions::from_mode(0o755)).unwrap();

    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_demo"), &[], &product);
    assert_eq!(output.status.signal(), Some(libc::SIGINT), "{output:?}");
}

#[test]
fn the_benchmark_measures_every_path() {
    let chart = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!(
        "--rounds 1 --milliseconds 20 --shrink 100 --chart {}",
        chart.path().display()
    );
    let arguments: Vec<_> = arguments.split(' ').collect();
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_bench"), &arguments, &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    for (path, measures) in [
        ("bare wire", 5),
        ("the floor", 5),
        ("byway", 5),
        ("iptables masquerade", 5),
        ("proxy pod with DNAT", 5),
        ("SOCKS5 sidecar", 3),
        ("the floor, IPv6", 4),
        ("iptables masquerade, IPv6", 4),
        ("byway's scaling against the floor's", 3),
        ("1,024 at once", 3),
        ("the floor there", 4),
        ("wireguard-go", 4),
        ("Tailscale", 4),
        ("one route", 4),
        ("a proxy route", 4),
        ("an exit on the uplink", 4),
        ("no programs", 4),
        ("`from_pod`, routed", 4),
        ("`to_pod`, unrouted", 4),
        ("1,000 destinations, 2 pods, 2,500 flows", 5),
        ("10 × 100, 10", 8),
        ("1,000 routes", 5),
        ("350 at once", 3),
        ("5,000 in a row", 3),
        ("1000 routes", 2),
        ("routed, 32 at a time", 3),
        ("routed, a socket each", 3),
        ("unrouted, 32 at a time", 3),
        ("unrouted, a socket each", 3),
    ] {
        let (_, from_paths) = text.split_once("| Path |").unwrap();
        let table = if from_paths.contains(&format!("| {path} |")) {
            from_paths
        } else {
            &text
        };
        assert_eq!(figures(table, path).len(), measures, "{path} in\n{text}");
    }
    let chart = fs::read_to_string(chart).unwrap();
    assert!(
        chart.contains("iptables masquerade") && chart.contains("UDP packets/s"),
        "{chart}"
    );
}

#[test]
fn the_benchmark_measures_new_names() {
    let arguments = ["--new-names", "--shrink", "100"];
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_bench"), &arguments, &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    assert_eq!(text.matches(" ms").count(), 4 * 3 + 1, "{text}");
    assert!(text.contains("With 40 exact names"), "{text}");
}

#[test]
fn the_benchmark_measures_gateways() {
    let arguments = ["--gateways", "--rounds", "1", "--milliseconds", "20"];
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_bench"), &arguments, &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    for (row, count) in [
        ("byway", 4),
        ("VXLAN and SNAT", 4),
        ("The holder loses power", 1),
    ] {
        assert_eq!(figures(&text, row).len(), count, "{row} in\n{text}");
    }
}

#[test]
fn the_benchmark_measures_the_flow_log() {
    let arguments = ["--flow-log", "--rounds", "1", "--milliseconds", "50"];
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_bench"), &arguments, &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        figures(&text, "no log").len() == 1 && text.contains("events lost"),
        "{text}"
    );
}

#[test]
fn the_benchmark_measures_every_relay() {
    let arguments: Vec<_> = "--proxy --rounds 1 --milliseconds 20 --idle 50"
        .split(' ')
        .collect();
    let output = run_leaving_nothing(env!("CARGO_BIN_EXE_bench"), &arguments, &binary());
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    for proxy in ["Squid", "Dante"] {
        for relay in ["byway", "redsocks"] {
            let row = format!("{proxy} | {relay}");
            assert_eq!(figures(&text, &row).len(), 3, "{row} in\n{text}");
        }
    }
    let (_, memory) = text.split_once("idle connections").unwrap();
    for (row, pipes) in [
        ("Squid | byway", 0.0),
        ("Squid over TLS | byway", 0.0),
        ("Squid | redsocks", 2.0),
    ] {
        assert_eq!(figures(memory, row)[..2], [2.0, pipes], "{row} in\n{text}");
    }
}

/// The number that begins each cell, in the first row with this label.
fn figures(text: &str, label: &str) -> Vec<f64> {
    let start = format!("| {label} |");
    let row = text.lines().find_map(|line| line.strip_prefix(&start));
    let cells = row
        .unwrap_or_else(|| panic!("no {label} in\n{text}"))
        .split('|');
    let words = cells.filter_map(|cell| cell.split_whitespace().next());
    words
        .filter_map(|word| word.replace(',', "").parse().ok())
        .collect()
}

/// Runs `program`, and checks that none of its processes or temporary files remain.
fn run_leaving_nothing(program: &str, arguments: &[&str], product: &Path) -> Output {
    let temporary = tempfile::tempdir().unwrap();
    let shared_memory = labs_in(Path::new("/dev/shm"));
    // A shell makes its background jobs ignore SIGINT, and their children inherit that.
    let child = Command::new("env")
        .args(["--default-signal=INT", program])
        .args(arguments)
        .env("BYWAY_BIN", product)
        .env("TMPDIR", temporary.path())
        .process_group(0)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let group = child.id().to_string();
    let output = child.wait_with_output().unwrap();

    let survivors = || {
        let mut pgrep = Command::new("pgrep");
        pgrep.args(["--list-full", "--runstates", "D,R,S,T", "--pgroup", &group]);
        String::from_utf8(pgrep.output().unwrap().stdout).unwrap()
    };
    eventually(|| survivors().is_empty().then_some(()));
    assert_eq!(survivors(), "");
    assert_eq!(labs_in(temporary.path()), 0);
    assert_eq!(labs_in(Path::new("/dev/shm")), shared_memory);
    output
}

fn labs_in(folder: &Path) -> usize {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    names
        .filter(|name| name.to_string_lossy().starts_with("byway-"))
        .count()
}

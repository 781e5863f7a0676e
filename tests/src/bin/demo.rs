//! `cargo xtask demo`: a git clone that fails, then works through a tunnel because of one route.

use std::process::ExitCode;

use byway_tests::git::{self, GitClient, GitServer};
use byway_tests::lab::{Byway, ExitKind, Lab, run};
use byway_tests::scratch;

const CONFIG: &str = "\
exits:
  tunnel: {interface: wg0}
routes:
  - match: git.example.com
    via: tunnel
";

const LAB: &str = "\
pod ── node ── internet
        └─ wg0 ══ WireGuard ══ git.example.com (sshd)";

fn main() -> ExitCode {
    scratch::keep_in_memory();
    step("A lab of network namespaces, with no way out of this machine");
    show(LAB);
    let lab = Lab::default();
    let pod = lab.pod();
    let tunnel = lab.exit(ExitKind::WireGuard, "wg0");
    let server = GitServer::start(&lab, &tunnel);
    let client = server.admit(&pod);

    step("Without byway, the pod cannot reach the server");
    if clone(&client) {
        eprintln!("error: the clone worked without byway");
        return ExitCode::FAILURE;
    }

    step("Start byway on the node, with one route");
    show("node$ cat routes.yaml");
    show(CONFIG);
    show("node$ byway agent --config routes.yaml &");
    let mut byway = lab.agent(CONFIG);
    byway.wait_for_pod(&pod);

    step("The same command in the same pod");
    if !clone(&client) {
        eprintln!("error: the clone failed. The agent's log:\n{}", byway.log());
        return ExitCode::FAILURE;
    }

    step("What the kernel did");
    report(&byway, "routes");
    report(&byway, "flows");

    byway.stop();
    byway.cleanup();
    step("Done. The lab ends with this program, and leaves nothing behind");
    ExitCode::SUCCESS
}

fn clone(client: &GitClient) -> bool {
    show(&format!("pod$ git clone {}", git::URL));
    let outcome = client.clone_repository();
    match &outcome {
        Ok(readme) => show(&format!("pod$ cat repo/README\n{readme}")),
        // The rest is git's general advice.
        Err(complaint) => show(complaint.split("\n\n").next().unwrap_or_default()),
    }
    outcome.is_ok()
}

fn report(byway: &Byway, subcommand: &str) {
    show(&format!("node$ byway {subcommand}"));
    show(&run(&mut byway.command(subcommand), ""));
}

fn step(title: &str) {
    println!("\n==> {title}");
}

fn show(text: &str) {
    for line in text.lines() {
        println!("    {line}");
    }
}

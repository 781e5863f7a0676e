//! Completions, man pages and `--help`.

use std::process::Command;
use std::{env, fs};

use byway_tests::lab::{binary, run};
use byway_tests::plugin;

fn kubectl(words: &[&str]) -> String {
    let dir = tempfile::tempdir().expect("a folder");
    let mut kubectl = Command::new("kubectl");
    kubectl.env("PATH", env::var_os("PATH").expect("a PATH"));
    plugin::install(dir.path(), kubectl.env("KUBECONFIG", "/dev/null"));
    run(kubectl.args(words), "")
}

#[test]
fn kubectl_completes_the_plugins_commands_flags_and_values() {
    for (words, wanted) in [
        (&["e"][..], &["exits", "explain", ":4"][..]),
        (&["-n", "ui", "cleanup", "--a"], &["--all-nodes", ":4"]),
        (&["status", "--no"], &["--node", ":4"]),
        (&["status", "-o", ""], &["text", "json", ":4"]),
        (&["flows", "--verdict=ref"], &["refused", ":4"]),
        (&["completion", "z"], &["zsh", ":4"]),
        (&["--kubeconfig", ""], &[":0"]),
    ] {
        let printed = kubectl(&[&["__complete", "byway"], words].concat());
        let offers = printed.lines().flat_map(|line| line.split('\t').next());
        assert_eq!(offers.collect::<Vec<_>>(), wanted, "{words:?}");
    }
}

#[test]
fn bash_completes_both_programs() {
    let own = run(Command::new(binary()).args(["completion", "bash"]), "");
    let plugins = kubectl(&["byway", "completion", "bash"]);
    for (script, program, command, start, wanted) in [
        (own, "byway", "agent", "--max-f", "--max-flows"),
        (plugins, "kubectl-byway", "cleanup", "--al", "--all-nodes"),
    ] {
        let press_tab = format!(
            "{script}
            COMP_WORDS=({program} {command} {start}) COMP_CWORD=2
            $(complete -p {program} | sed 's/.*-F //; s/ .*//') {program} {start} {command}
            echo \"${{COMPREPLY[@]}}\""
        );
        assert_eq!(run(&mut Command::new("bash"), &press_tab).trim(), wanted);
    }
}

#[test]
fn help_and_man_pages_have_the_examples() {
    let help = kubectl(&["byway", "cleanup", "--help"]);
    assert!(help.contains("Usage: kubectl byway cleanup"), "{help}");
    assert!(
        help.contains("\n  kubectl byway cleanup --node worker-1\n"),
        "{help}"
    );
    let help = run(Command::new(binary()).args(["check", "--help"]), "");
    assert!(
        help.contains("\n  byway check routes.yaml teams/\n"),
        "{help}"
    );

    let dir = tempfile::tempdir().expect("a folder");
    run(Command::new(binary()).arg("man").arg(dir.path()), "");
    for command in ["byway", "byway agent", "kubectl byway", "kubectl byway ui"] {
        let file = format!("{}.1", command.replace(' ', "-"));
        let page = fs::read_to_string(dir.path().join(&file)).expect(&file);
        let (_, examples) = page.split_once(".SH EXAMPLES").expect(&page);
        assert!(examples.contains(&format!("\\fB{command} ")), "{examples}");
    }
    assert!(!dir.path().join("byway-idle.1").exists());
}

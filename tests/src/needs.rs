//! Holds each test to its lines in `needs.txt`, even on a machine that has every tool.

use std::{env, ffi::OsStr, sync::LazyLock, thread};

use crate::lab::find_program;

const DECLARED: &str = include_str!("../needs.txt");

/// A suite is `deps/NAME-HASH`. The demo and the benchmark are elsewhere, and declare nothing.
static SUITE: LazyLock<Option<String>> = LazyLock::new(|| {
    let own = env::current_exe().expect("this program's path");
    let (name, _hash) = own.file_name()?.to_str()?.rsplit_once('-')?;
    own.parent()?.ends_with("deps").then(|| name.to_owned())
});

/// The groups that have `program`, smallest first.
fn groups_with(program: &str) -> &'static [&'static str] {
    match program {
        "ip" | "nft" | "curl" | "openssl" => &["lab"],
        "coredns" => &["coredns", "dns", "node"],
        "ahost" | "dig" | "lookup-go" | "lookup-musl" => &["dns"],
        "microsocks" => &["microsocks", "proxies"],
        "danted" | "redsocks" | "squid" => &["proxies"],
        "etcd" | "kube-apiserver" | "kubectl" | "tinyproxy" => &["kube"],
        "kube-apiserver-1.30" => &["oldest-kube"],
        "helm" => &["helm"],
        "containerd" | "docker-registry" | "skopeo" => &["node"],
        "chromium" | "prometheus" | "promtool" => &["monitoring"],
        "qemu-system-x86_64" | "ovsdb-tool" => &["vm"],
        "kube-router" => &["policy"],
        "containerboot" | "coordinator" | "tailscale" | "tailscaled" => &["tailscale"],
        _ => &[],
    }
}

/// Panics if set-up provides `program`, and the calling test has not declared it or the machine lacks it.
pub fn require(program: impl AsRef<OsStr>) {
    let program = program.as_ref().to_string_lossy();
    require_declared(&program);
    // The lab's own tools may be in an `sbin` that only its hosts search.
    if !matches!(groups_with(&program), [] | ["lab"]) {
        find_program(&program);
    }
}

pub(crate) fn require_declared(program: &str) {
    let (Some(suite), groups @ [smallest, ..]) = (&*SUITE, groups_with(program)) else {
        return;
    };
    let thread = thread::current();
    assert!(
        declared(DECLARED, suite, thread.name()).any(|need| groups.contains(&need)),
        "{suite}::{} runs {program}: add `{smallest}` to its line in tests/needs.txt",
        thread.name().unwrap_or("*")
    );
}

/// A thread with no name could belong to any test of the suite.
fn declared<'a>(table: &'a str, suite: &str, test: Option<&str>) -> impl Iterator<Item = &'a str> {
    let lines = table.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        let key = words.next()?;
        let (its_suite, prefix) = key.split_once("::").unwrap_or((key, ""));
        (its_suite == suite && test.is_none_or(|it| it.starts_with(prefix))).then_some(words)
    });
    lines.flatten()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_test_has_the_needs_of_the_lines_that_fit_it() {
        let table = "# kube vm\nkube lab\nkube::slow vm\nkubelet node\n";
        let needs = |suite, test| Vec::from_iter(super::declared(table, suite, test));
        assert_eq!(needs("kube", Some("quick::a")), ["lab"]);
        assert_eq!(needs("kube", Some("slow::a")), ["lab", "vm"]);
        assert_eq!(needs("kube", None), ["lab", "vm"]);
        assert_eq!(needs("new", Some("a")), [""; 0]);
    }

    #[test]
    #[should_panic(expected = "runs helm: add `helm` to its line in tests/needs.txt")]
    fn an_undeclared_program_is_refused() {
        super::require("helm");
    }
}

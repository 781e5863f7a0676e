//! `byway check`, and with it the reading of files and directories.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

const GOOD: &str =
    "exits:\n  t: {interface: tun0}\nroutes:\n  - match: git.example.com\n    via: t\n";

struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// The exit code and the standard output.
    fn check(&self, args: &[&str], input: &str) -> (i32, String) {
        let mut child = Command::new(env!("CARGO_BIN_EXE_byway"))
            .arg("check")
            .args(args)
            .current_dir(&self.0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
        )
    }

    fn verdict(&self, path: &str) -> Value {
        serde_json::from_str(&self.check(&["-o", "json", path], "").1).unwrap()
    }
}

#[test]
fn a_good_configuration_passes_from_a_file_or_a_pipe() {
    let directory = Directory::new();
    directory.write("routes", GOOD);
    let passed = (0, "ok: 1 valid route, 1 exit\n".to_owned());
    assert_eq!(directory.check(&["routes", "routes"], ""), passed);
    assert_eq!(directory.check(&["-"], GOOD), passed);
    assert_eq!(directory.check(&["/dev/stdin"], GOOD), passed);
}

#[test]
fn an_error_exits_1_and_names_its_place() {
    let directory = Directory::new();
    directory.write(
        "r.yaml",
        format!("{GOOD}  - mtach: a.example\n    via: t\n"),
    );
    let message = "unknown field `mtach`, did you mean `match`?";
    let printed =
        format!("error: r.yaml, line 6: {message}\nfailed: 1 valid route, 1 exit, 1 error\n");
    assert_eq!(directory.check(&["r.yaml"], ""), (1, printed));

    let verdict = directory.verdict("r.yaml");
    assert_eq!(verdict["ok"], false);
    assert_eq!(verdict["routes"][0]["id"], "r.yaml/git.example.com");
    assert_eq!(verdict["exits"]["t"]["interface"], "tun0");
    assert_eq!(
        verdict["problems"],
        json!([{
            "severity": "error", "code": "unknown_field", "file": "r.yaml", "line": 6,
            "message": message, "fix": null,
        }])
    );
}

#[test]
fn warnings_exit_0_and_a_wrong_call_2() {
    let directory = Directory::new();
    let (code, printed) = directory.check(&["-"], "kind: ConfigMap\nmetadata: {name: git}");
    assert_eq!(code, 0);
    assert!(
        printed.contains("lacks the label") && printed.contains("found no routes"),
        "{printed}"
    );
    assert_eq!(directory.check(&[], "").0, 2);
}

#[test]
fn a_directory_is_read_as_kubelet_and_editors_leave_it() {
    let directory = Directory::new();
    directory.write("..2026_01_01/a.yaml", GOOD);
    symlink("..2026_01_01", directory.path("..data")).unwrap();
    symlink("..data/a.yaml", directory.path("a.yaml")).unwrap();
    symlink("nobody@host.1", directory.path(".#a.yaml")).unwrap();
    directory.write("b.YML", "routes: {match: b.example, via: t}");
    directory.write(
        "c.json",
        r#"{"routes": {"match": "c.example", "via": "t"}}"#,
    );
    for ignored in [
        "a.yaml~",
        ".a.yaml.swp",
        "a.yaml.bak",
        "#a.yaml#",
        "README.md",
        "old.yaml/a.yaml",
    ] {
        directory.write(ignored, "[");
    }
    assert_eq!(
        directory.check(&["."], ""),
        (0, "ok: 3 valid routes, 1 exit\n".to_owned())
    );
}

#[test]
fn utf16_is_decoded() {
    let directory = Directory::new();
    directory.write("r.yaml", GOOD);
    let expected = directory.verdict("r.yaml");
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = format!("\u{feff}{GOOD}")
            .encode_utf16()
            .flat_map(encode)
            .collect();
        directory.write("r.yaml", bytes);
        assert_eq!(directory.verdict("r.yaml"), expected);
    }
}

#[test]
fn what_cannot_be_read_is_an_error_that_spares_the_rest() {
    let directory = Directory::new();
    directory.write("good.yaml", GOOD);
    directory.write("latin1.yaml", b"routes:\n# caf\xe9\n");
    directory.write("\x1b[2J.yaml", "[");
    File::create(directory.path("huge.yaml"))
        .unwrap()
        .set_len(1 << 30)
        .unwrap();
    symlink("nowhere", directory.path("link.yaml")).unwrap();
    assert!(
        Command::new("mkfifo")
            .arg(directory.path("fifo.yaml"))
            .status()
            .unwrap()
            .success()
    );

    let (code, printed) = directory.check(&[".", "missing"], "");
    assert_eq!(code, 1);
    for part in [
        "latin1.yaml: line 2 is not UTF-8",
        "\\u{1b}[2J.yaml, line 1",
        "huge.yaml: larger than the limit",
        "link.yaml: no such file",
        "fifo.yaml: not a regular file",
        "missing: no such file",
        "failed: 1 valid route, 1 exit, 6 errors",
    ] {
        assert!(printed.contains(part), "no {part:?} in {printed}");
    }
}

#[test]
fn with_a_namespace_the_configmaps_of_others_are_teams() {
    let configmap = |namespace: &str, text: &str| {
        format!(
            "---\nkind: ConfigMap\nmetadata: {{name: c, namespace: {namespace}, labels: {{byway/routes: 'true'}}}}\n\
             data:\n  k: |\n    {text}\n"
        )
    };
    let manifests = |destination: &str| {
        configmap(
            "byway",
            "exits: {t: {interface: tun0, delegateTo: a, allow: 192.0.2.0/24}}",
        ) + &configmap("a", &format!("routes: {{match: {destination}, via: t}}"))
    };
    let directory = Directory::new();
    let as_cluster = ["--namespace", "byway", "-"];
    assert_eq!(
        directory.check(&as_cluster, &manifests("192.0.2.7")),
        (0, "ok: 1 valid route, 1 exit\n".to_owned())
    );

    let (code, printed) = directory.check(&as_cluster, &manifests("198.51.100.7"));
    assert_eq!(code, 1);
    let error = "stdin, ConfigMap a/c, key k, line 12: `198.51.100.7` is outside what namespace `a` may reach";
    assert!(printed.contains(error), "{printed}");

    let (code, printed) = directory.check(&["-"], &manifests("198.51.100.7"));
    assert_eq!(code, 0);
    assert!(printed.contains("are in 2 namespaces"), "{printed}");
    assert_eq!(directory.check(&["--namespace", "By Way", "-"], "").0, 2);
}

#[test]
fn many_routes_within_many_others_are_refused_and_many_within_a_few_are_not() {
    let directory = Directory::new();
    let verdict = |inner: u32, outer: u32| {
        let host = |n: u32| {
            format!(
                "- {{match: 10.1.{}.{}, ports: 65000, via: t}}\n",
                n / 256,
                n % 256
            )
        };
        let range = |n: u32| format!("- {{match: 10.1.0.0/16, ports: {}, via: t}}\n", 2 * n + 1);
        let routes: String = (0..inner).map(host).chain((0..outer).map(range)).collect();
        directory.write(
            "routes",
            format!("exits: {{t: {{interface: tun0}}}}\nroutes:\n{routes}"),
        );
        directory.verdict("routes")
    };
    let refused = verdict(600, 600);
    assert_eq!(refused["ok"], false);
    assert_eq!(refused["problems"][0]["code"], "too_much_overlap");
    assert_eq!(verdict(3000, 4)["ok"], true);
    assert_eq!(verdict(100, 100)["ok"], true);
}

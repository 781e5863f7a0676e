//! The binary as users get it.

use std::fs;
use std::path::Path;
use std::process::Command;

use byway_tests::dist::{self, as_builder, checkout};
use byway_tests::git::{self, GitServer};
use byway_tests::lab::{ExitKind, Lab, run, wait_for, wait_until};
use byway_tests::vm::{self, Kernel};
use serde_json::Value;

const CONFIG: &str = "\
exits: {tunnel: {interface: wg0}}
routes: [{match: git.example.com, via: tunnel}]
";

#[test]
fn the_tarballs_binary_does_the_job_and_needs_no_library() {
    let (tarball, dir) = (dist::tarball(), tempfile::tempdir().expect("a folder"));
    let folder = tarball.with_file_name("");
    run(
        Command::new("sha256sum")
            .args(["--check", "SHA256SUMS"])
            .current_dir(folder),
        "",
    );
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]);
    run(tar.arg(tarball).current_dir(&dir), "");

    let mut alone = Command::new("chroot");
    let version = run(alone.arg(dir.path()).args(["/byway", "--version"]), "");
    assert_eq!(version.trim(), concat!("byway ", env!("CARGO_PKG_VERSION")));
    for (link, word, printed) in [
        ("kubectl-byway", "--help", "Usage: kubectl byway"),
        ("kubectl_complete-byway", "cle", "cleanup\t"),
    ] {
        let output = run(Command::new(dir.path().join(link)).arg(word), "");
        assert!(output.contains(printed), "{output}");
    }
    for (file, word) in [
        ("man/man1/byway-agent.1", "EXAMPLES"),
        ("man/man1/kubectl-byway-ui.1", "browser"),
        ("bash-completion/completions/byway", "--max-flows"),
        ("fish/vendor_completions.d/byway.fish", "max-flows"),
        ("zsh/site-functions/_kubectl-byway", "--all-nodes"),
    ] {
        let text = fs::read_to_string(dir.path().join("share").join(file)).expect(file);
        assert!(text.contains(word), "{file}");
    }
    clones_through_a_tunnel(&dir.path().join("byway"));
}

#[test]
fn the_binary_from_cargo_install_does_the_job() {
    // Both builds leave a `debug/byway`, so they must not overlap.
    dist::tarball();
    // A commit of the files as they are now. The same files make the same commit, which cargo has built.
    let script = r#"
        work=$CARGO_TARGET_DIR/tmp/install
        rm -rf "$work"
        git init --quiet --bare "$work/byway.git"
        (
            export GIT_DIR=$work/byway.git GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null
            export GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'
            git add Cargo.toml Cargo.lock gateway gateway-ebpf tests xtask
            git -c user.name=Test -c user.email=test@example.com commit --quiet --message=Snapshot
        )
        cd /
        # A profile of its own would compile every dependency again, so it shares the tests' folder.
        cargo install --debug --locked --git "file://$work/byway.git" --root "$work" byway
    "#;
    run(as_builder("sh").arg("-e"), script);
    let dir = tempfile::tempdir().expect("a folder");
    let installed = dist::target().join("tmp/install/bin/byway");
    fs::copy(installed, dir.path().join("byway")).expect("the installed binary");
    clones_through_a_tunnel(&dir.path().join("byway"));
}

/// skopeo reads these two formats with the library that Podman and CRI-O use, and checks the digests.
#[test]
fn the_image_is_both_an_oci_and_a_docker_archive() {
    for format in ["oci-archive", "docker-archive"] {
        let copy = tempfile::tempdir().expect("a folder");
        let source = format!("{format}:{}", dist::image().display());
        let copied = format!("dir:{}", copy.path().display());
        run(
            Command::new("skopeo").args(["--insecure-policy", "copy", &source, &copied]),
            "",
        );
        let config = run(
            Command::new("skopeo").args(["inspect", "--config", &copied]),
            "",
        );
        let config: Value = serde_json::from_str(&config).expect(&config);
        assert_eq!(config["config"]["Entrypoint"][0], "byway");
    }
}

#[test]
fn the_packaged_chart_renders_as_its_source_does() {
    let render = |chart| {
        byway_tests::chart::render_one(chart, "daemonset.yaml", &Value::Null).expect("a chart")
    };
    let (packaged, source) = (dist::chart(), byway_tests::chart::folder());
    assert_eq!(render(&packaged), render(&source));
}

/// On the oldest kernel, since newer ones ask for less. `kernels.rs` shows that they are enough.
#[test]
fn each_of_the_charts_capabilities_is_needed() {
    vm::test_on(Kernel::Linux6_1, || {
        let manifest = fs::read_to_string(checkout("deploy/manifests/byway.yaml")).expect("a file");
        let listed = manifest
            .lines()
            .find_map(|it| it.trim().strip_prefix("add: ["));
        let listed = listed
            .expect("capabilities")
            .trim_end_matches(']')
            .to_lowercase();
        let all = format!("--bounding-set=-all,+{}", listed.replace(", ", ",+"));
        let lab = Lab::default();
        // `gateway/failover.rs` shows what needs this one.
        for missing in listed.split(", ").filter(|it| *it != "net_raw") {
            let mut byway = lab.byway(&["--max-flows=100"]);
            byway.write_config(CONFIG);
            let fewer = format!("{all},-{missing}");
            byway.launcher = ["setpriv", "--inh-caps=-all", &fewer]
                .map(String::from)
                .into();
            let earlier = byway.log().len();
            let mut agent = byway.spawn_agent();
            let status = wait_for("the agent gives up", || agent.exit_status());
            assert_eq!(status.code(), Some(1));
            let named = format!("CAP_{}", missing.to_uppercase());
            assert!(byway.log()[earlier..].contains(&named), "{named}");
        }
    });
}

fn clones_through_a_tunnel(binary: &Path) {
    let lab = Lab::default();
    let (pod, tunnel) = (lab.pod(), lab.exit(ExitKind::WireGuard, "wg0"));
    let server = GitServer::start(&lab, &tunnel);
    let client = server.admit(&pod);
    client.clone_repository().expect_err("no way to the server");

    let config = lab.dir().join("routes.yaml");
    fs::write(&config, CONFIG).expect("a configuration");
    // With the checkout and the build out of sight, and with the default folders.
    for folder in [dist::target(), checkout(""), "/var/lib".into()] {
        run(
            lab.node
                .command("mount")
                .args(["-t", "tmpfs", "empty"])
                .arg(folder),
            "",
        );
    }
    lab.node.run("mount -t bpf bpf /sys/fs/bpf");
    let mut agent = lab.node.command(binary);
    agent.env_clear().args(["agent", "--config"]).arg(config);
    let mut agent = lab.node.spawn("byway", agent);
    wait_until("the agent is ready", || {
        assert_eq!(agent.exit_status(), None, "{}", agent.log());
        let status = lab.node.command(binary).env_clear().arg("status").output();
        status.expect("running byway").status.success()
    });
    assert_eq!(client.clone_repository().as_deref(), Ok(git::README));
}

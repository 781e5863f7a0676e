//! Tailscale's own programs and a coordination server, built from the Go module in `tests/tailnet`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::Result;

use super::conda;
use crate::process::{Run, announce, find_program};
use crate::tools::{Tools, remove_folder};

const SOURCES: [(&str, &str); 3] = [
    ("go.mod", include_str!("../../../tests/tailnet/go.mod")),
    ("go.sum", include_str!("../../../tests/tailnet/go.sum")),
    (
        "coordinator/main.go",
        include_str!("../../../tests/tailnet/coordinator/main.go"),
    ),
];
const GO: &str = "go-nocgo>=1.26.6";

/// Features that the tests have no use for. Some would also look beyond the lab: for a cloud's
/// metadata, a captive portal, or the machine's D-Bus.
const OMITTED: &str = "ace appconnectors aws bakedroots bird captiveportal capture cliconndiag \
    clientupdate cloud colorable completion completion_scripts conn25 dbus debugeventbus \
    debugportmapper desktop_sessions doctor drive flashappliance identityfederation linkspeed netlog \
    networkmanager oauthkey outboundproxy portlist portmapper posture qrcodes relayserver remoteconfig \
    resolved routecheck runtimemetrics sdnotify serviceclientprefs ssh synology syslog syspolicy systray \
    taildrop tap tpm tundevstats wakeonlan webbrowser webclient";
/// containerboot imports this file's package and calls nothing in the file, which alone would have
/// all of Kubernetes' API compiled.
const UNUSED_FILE: &str = "k8s-operator/conditions.go";
/// Unoptimised, since compiling takes far longer than the tests run.
const FLAGS: [&str; 4] = [
    "-trimpath",
    "-buildvcs=false",
    "-gcflags=all=-N -l -dwarf=false",
    "-ldflags=-s -w",
];

pub fn provide(tools: &Tools) -> Result<()> {
    let sources = SOURCES.map(|(_, text)| text).concat();
    let recipe = [OMITTED, UNUSED_FILE, &FLAGS.join(" "), &sources].join("\n");
    tools.install_once("tailscale", &recipe, |folder| {
        fs::create_dir_all(folder.join("coordinator"))?;
        for (name, text) in SOURCES {
            fs::write(folder.join(name), text)?;
        }
        let go = match own_go(folder) {
            Some(go) => go,
            None => {
                conda::provide(tools, "go", &[GO], conda::Dependencies::Include)?.join("bin/go")
            }
        };
        announce("Building tailscaled, tailscale, containerboot and a coordination server");
        use_copy_without_unused_file(&go, folder)?;
        let tags = OMITTED.split(' ').map(|name| format!("ts_omit_{name}"));
        Command::new(go)
            .args(["build", "-tags", &tags.collect::<Vec<_>>().join(",")])
            .args(FLAGS)
            .arg(format!("-p={}", thread::available_parallelism()?))
            .args(["-o", "bin/", "tool", "./coordinator"])
            .env("CGO_ENABLED", "0")
            // Compilers with one thread each, which seldom collect garbage, do the least work.
            .envs([("GOMAXPROCS", "1"), ("GOGC", "off"), ("GOMEMLIMIT", "1GiB")])
            .current_dir(folder)
            .run()?;
        remove_folder(&folder.join("source"))?;
        remove_folder(&tools.join("go"))
    })?;
    Ok(())
}

/// Go lets nothing in its module cache be changed.
fn use_copy_without_unused_file(go: &Path, folder: &Path) -> Result<()> {
    let go = |line: &str| {
        let mut go = Command::new(go);
        go.args(line.split(' ')).current_dir(folder).read()
    };
    go("mod download tailscale.com")?;
    let original = go("list -m -f {{.Dir}} tailscale.com")?;
    let copy = folder.join("source");
    Command::new("cp")
        .args(["--recursive", "--no-preserve=mode", original.trim()])
        .arg(&copy)
        .run()?;
    fs::remove_file(copy.join(UNUSED_FILE))?;
    go("mod edit -replace tailscale.com=./source").map(drop)
}

/// The Go on `PATH`, unless it is too old for the module in `folder`.
fn own_go(folder: &Path) -> Option<PathBuf> {
    let go = find_program("go")?;
    let mut check = Command::new(&go);
    check.args(["list", "-m"]).env("GOTOOLCHAIN", "local");
    check.current_dir(folder).succeeds().then_some(go)
}

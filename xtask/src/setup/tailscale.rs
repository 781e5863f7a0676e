//! Tailscale's own programs and a coordination server, built from the Go module in `tests/tailnet`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::go;
use crate::process::{Run, announce};
use crate::tools::{Tools, remove_folder};

const SOURCES: [(&str, &str); 3] = [
    ("go.mod", include_str!("../../../tests/tailnet/go.mod")),
    ("go.sum", include_str!("../../../tests/tailnet/go.sum")),
    (
        "coordinator/main.go",
        include_str!("../../../tests/tailnet/coordinator/main.go"),
    ),
];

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

pub fn provide(tools: &Tools) -> Result<()> {
    let sources = SOURCES.map(|(_, text)| text).concat();
    let recipe = [OMITTED, UNUSED_FILE, &go::FLAGS.join(" "), &sources].join("\n");
    tools.install_once("tailscale", &recipe, |folder| {
        let module = go::Module::write(tools, folder, &SOURCES)?;
        announce("Building tailscaled, tailscale, containerboot and a coordination server");
        use_copy_without_unused_file(&module, folder)?;
        let tags = OMITTED.split(' ').map(|name| format!("ts_omit_{name}"));
        let tags = tags.collect::<Vec<_>>().join(",");
        module.build(&["-tags", &tags, "tool", "./coordinator"])?;
        remove_folder(&folder.join("source"))
    })?;
    Ok(())
}

/// Go lets nothing in its module cache be changed.
fn use_copy_without_unused_file(module: &go::Module, folder: &Path) -> Result<()> {
    module.go("mod download tailscale.com")?;
    let original = module.go("list -m -f {{.Dir}} tailscale.com")?;
    let copy = folder.join("source");
    Command::new("cp")
        .args(["--recursive", "--no-preserve=mode", original.trim()])
        .arg(&copy)
        .run()?;
    fs::remove_file(copy.join(UNUSED_FILE))?;
    module
        .go("mod edit -replace tailscale.com=./source")
        .map(drop)
}

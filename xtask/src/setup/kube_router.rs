//! kube-router's NetworkPolicy controller, built from the Go module in `tests/kube-router`.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{apt, go};
use crate::process::announce;
use crate::tools::{Tools, remove_folder};

const SOURCES: [(&str, &str); 3] = [
    ("go.mod", include_str!("../../../tests/kube-router/go.mod")),
    ("go.sum", include_str!("../../../tests/kube-router/go.sum")),
    (
        "main.go",
        include_str!("../../../tests/kube-router/main.go"),
    ),
];
const CLIENTSET: &str = include_str!("../../../tests/kube-router/clientset/clientset.go");
const RULES: &str =
    "vendor/github.com/cloudnativelabs/kube-router/v2/pkg/controllers/netpol/policy.go";
/// This release prefixes the names of its IPv6 sets, but not in the rules that use them, and so
/// enforces no policy in IPv6. Each is the text in [`RULES`], and what takes its place.
const SET_NAMES: [[&str; 2]; 2] = [
    [
        r#""--match-set", srcIPSetName"#,
        r#""--match-set", npc.ipSetHandlers[ipFamily].Name(srcIPSetName)"#,
    ],
    [
        r#""--match-set", dstIPSetName"#,
        r#""--match-set", npc.ipSetHandlers[ipFamily].Name(dstIPSetName)"#,
    ],
];

pub fn provide(tools: &Tools) -> Result<()> {
    apt::install(&["ipset"])?;
    let sources = SOURCES.map(|(_, text)| text).concat();
    let patch = SET_NAMES.concat().concat();
    let recipe = [&go::FLAGS.join(" "), &sources, CLIENTSET, &patch].join("\n");
    tools.install_once("kube-router", &recipe, |folder| {
        let module = go::Module::write(tools, folder, &SOURCES)?;
        announce("Building kube-router's firewall");
        // Go lets nothing in its module cache be changed.
        module.go("mod vendor")?;
        let clientset = folder.join("vendor/k8s.io/client-go/kubernetes");
        remove_folder(&clientset)?;
        fs::create_dir(&clientset)?;
        fs::write(clientset.join("clientset.go"), CLIENTSET)?;
        correct_set_names(&folder.join(RULES))?;
        module.build(&["-mod=vendor", "."])?;
        remove_folder(&folder.join("vendor"))
    })?;
    Ok(())
}

fn correct_set_names(file: &Path) -> Result<()> {
    let mut text = fs::read_to_string(file)?;
    for [wrong, right] in SET_NAMES {
        ensure!(text.contains(wrong), "{} has no `{wrong}`", file.display());
        text = text.replace(wrong, right);
    }
    Ok(fs::write(file, text)?)
}

//! `cargo xtask manifests`: the chart with its default values, for clusters without Helm.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::setup::{Need, provide};
use crate::tasks::workspace;
use crate::tools::Tools;

const HEADER: &str =
    "# Written by `cargo xtask manifests` from deploy/helm/byway. Edit the chart instead.\n";

const NAMESPACE: &str = "\
---
apiVersion: v1
kind: Namespace
metadata:
  name: byway
  labels:
    pod-security.kubernetes.io/enforce: privileged
";

pub fn write(tools: &Tools) -> Result<()> {
    for (name, text) in render(tools)? {
        let path = workspace().join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, text)?;
    }
    Ok(())
}

pub fn check(tools: &Tools) -> Result<()> {
    for (name, text) in render(tools)? {
        ensure!(
            fs::read_to_string(workspace().join(name)).is_ok_and(|present| present == text),
            "{name} differs from the chart: run `cargo xtask manifests`"
        );
    }
    Ok(())
}

fn render(tools: &Tools) -> Result<[(&'static str, String); 2]> {
    provide(tools, &[Need::Helm])?;
    let template = |selection: &str| {
        Command::new(tools.join("helm/bin/helm"))
            .args(["template", "byway", "deploy/helm/byway"])
            .args([
                "--namespace=byway",
                "--set=uninstall.renderHook=true",
                selection,
            ])
            .current_dir(workspace())
            .read()
            .map(|text| format!("{}\n", text.trim_end()))
    };
    let install = template("--no-hooks")?;
    let uninstall = template("--show-only=templates/uninstall.yaml")?;
    Ok([
        (
            "deploy/manifests/byway.yaml",
            format!("{HEADER}{NAMESPACE}{install}"),
        ),
        // One folder down, so that applying the whole of deploy/manifests does not start it.
        (
            "deploy/manifests/uninstall/job.yaml",
            format!("{HEADER}{uninstall}"),
        ),
    ])
}

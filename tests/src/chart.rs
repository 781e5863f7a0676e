//! The chart, rendered by Helm with no cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::dist::checkout;
use crate::node::outcome;

pub fn folder() -> PathBuf {
    checkout("deploy/helm/byway")
}

pub fn helm(verb: &str) -> Command {
    helm_on(&folder(), verb)
}

/// The release `byway`. The error is Helm's own.
pub fn render(values: Value) -> Result<String, String> {
    render_with(helm("template"), &values)
}

/// The same for one template of the chart in the folder `chart`.
pub fn render_one(chart: &Path, template: &str, values: &Value) -> Result<String, String> {
    let mut helm = helm_on(chart, "template");
    helm.arg(format!("--show-only=templates/{template}"));
    render_with(helm, values)
}

fn helm_on(chart: &Path, verb: &str) -> Command {
    crate::needs::require("helm");
    let mut helm = Command::new("helm");
    helm.arg(verb).arg(chart);
    helm.arg("--namespace=byway").env("KUBECONFIG", "/dev/null");
    helm
}

fn render_with(mut template: Command, values: &Value) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    fs::write(&file, values.to_string()).expect("a file of values");
    template.arg("--name-template=byway");
    outcome(template.arg("--values").arg(file.path()))
}

//! The chart, rendered by Helm with no cluster.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::dist::checkout;
use crate::node::outcome;

pub fn helm(verb: &str) -> Command {
    let mut helm = Command::new("helm");
    helm.arg(verb).arg(checkout("deploy/helm/byway"));
    helm.arg("--namespace=byway").env("KUBECONFIG", "/dev/null");
    helm
}

/// The release `byway`. The error is Helm's own.
pub fn render(values: Value) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    fs::write(&file, values.to_string()).expect("a file of values");
    let mut template = helm("template");
    template.arg("--name-template=byway");
    outcome(template.arg("--values").arg(file.path()))
}

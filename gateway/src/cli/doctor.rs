//! `byway doctor`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use byway_agent::{doctor, views::Node};
use byway_api::{
    basis::Bounds,
    doctor::{Diagnosis, Finding, Grade},
};
use byway_config::problem::Problem;
use byway_kube::{client, unlabelled};
use tokio::time::timeout;

use super::{
    block_on,
    output::{self, Format},
};

const API_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Judge the routes and exits of this file or directory against the node [default: the agent's]
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args, node: &Node, format: Format) -> Result<ExitCode> {
    let facts = block_on(async { Ok(doctor::gather(node, args.config.as_deref()).await) })?;
    let mut findings = doctor::diagnose(&facts).findings;
    if let Ok(Bounds {
        namespace: Some(namespace),
        ..
    }) = node.state.read()
    {
        findings.extend(label_findings(block_on(async {
            let find = async { unlabelled::find(client::connect().await?, &namespace).await };
            timeout(API_PATIENCE, find)
                .await
                .context("the API server does not answer")?
        })));
    }
    let diagnosis = Diagnosis::of(findings);
    output::show(format, &diagnosis, &diagnosis.to_string())?;
    Ok(output::exit_code(diagnosis.ok))
}

pub fn label_findings(unlabelled: Result<Vec<Problem>>) -> Vec<Finding> {
    const CHECK: &str = "configmaps";
    match unlabelled {
        Ok(hints) => Vec::from_iter(hints.into_iter().map(|it| Finding::of(CHECK, it, ""))),
        Err(error) => {
            let why = format!("cannot look for ConfigMaps that lack the label: {error:#}");
            vec![Finding::note(CHECK, Grade::Skipped, why)]
        }
    }
}

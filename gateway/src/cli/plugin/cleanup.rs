//! `kubectl byway cleanup`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use byway_kube::agents_client::PAUSED;
use clap::value_parser;

use super::replies::Cluster;
use crate::cli::{
    output::{self, plain},
    uninstall,
};

#[derive(clap::Args)]
pub struct Args {
    /// Clean every node, instead of those given with --node
    #[arg(long)]
    pub all_nodes: bool,
    /// The image to clean with, if the agents' own cannot run or their DaemonSet is gone
    #[arg(long)]
    image: Option<String>,
    /// How long to wait for the nodes
    #[arg(long, value_name = "SECONDS", default_value_t = 240, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<ExitCode> {
    let only = &cluster.only;
    let timeout = Duration::from_secs(args.timeout.into());
    let (outcome, is_paused) = cluster.client.pause(only, args.image, timeout).await?;
    uninstall::print(&outcome, cluster.format)?;
    let nodes = if args.all_nodes {
        "--all".to_owned()
    } else {
        plain(&only.join(" "))
    };
    output::warn(
        "routed traffic now goes direct, and no exit is exclusive: every pod there can enter a tunnel that is up",
    );
    if is_paused {
        eprintln!("byway stays off until you run: kubectl label node {nodes} {PAUSED}-");
    }
    if outcome.finished {
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("error: not every node is clean; run this again once they are back, or reboot them");
    Ok(ExitCode::FAILURE)
}

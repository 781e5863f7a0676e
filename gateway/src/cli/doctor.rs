//! `byway doctor`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use byway_agent::{doctor, views::Node};

use super::{
    block_on,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// Judge the routes and exits of this file or directory against the node [default: the agent's]
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args, node: &Node, format: Format) -> Result<ExitCode> {
    let facts = block_on(async { Ok(doctor::gather(node, args.config.as_deref()).await) })?;
    let diagnosis = doctor::diagnose(&facts);
    output::show(format, &diagnosis, &diagnosis.to_string())?;
    Ok(output::exit_code(diagnosis.ok))
}

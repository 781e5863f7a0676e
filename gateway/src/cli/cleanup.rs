//! `byway cleanup`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use byway_agent::{admin::Listen, run, views::Node};
use byway_api::stored::Standby;
use byway_io::data::DataDir;

use super::{
    block_on,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where the agent installed its NRI plugin; by default /opt/nri, if the data directory tells of one
    #[arg(long, env = "BYWAY_NRI_DIR", value_name = "PATH")]
    nri_dir: Option<PathBuf>,
    /// Then answer a readiness probe there, until SIGTERM
    #[arg(long, hide = true)]
    then_serve: Option<Listen>,
}

pub fn run(args: Args, node: Node, data: &DataDir, format: Format) -> Result<ExitCode> {
    // Otherwise a plugin there would be that of an agent with other directories.
    let has_plugin = data
        .read::<Standby>()
        .map_or(true, |it| !it.arguments.is_empty());
    let usual = has_plugin.then_some("/opt/nri".as_ref());
    let nri_dir = args.nri_dir.as_deref().or(usual);
    block_on(run::cleanup(&node.state, &node.pins, data, nri_dir))?;
    let clean = serde_json::json!({"clean": true});
    output::show(format, &clean, "nothing of byway is left on this node")?;
    if let Some(listen) = args.then_serve {
        block_on(run::report_ready(listen, node))?;
    }
    Ok(ExitCode::SUCCESS)
}

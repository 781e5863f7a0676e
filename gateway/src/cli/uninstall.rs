//! `byway uninstall`, and the hidden command that replaces a shell in the chart's pods.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use byway_datapath::{Pins, is_on_bpffs, recover_pins};
use byway_kube::uninstall::{Nodes, Outcome, clean_nodes};
use clap::value_parser;
use rustix::mount::{MountFlags, mount};

use super::{
    block_on,
    output::{self, Format, plain},
};

#[derive(clap::Args)]
pub struct Args {
    /// The agents' namespace [default: the pod's or the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The agents' DaemonSet
    #[arg(long, value_name = "NAME", default_value = "byway")]
    daemonset: String,
    /// Leave out the nodes that the DaemonSet does not select now
    #[arg(long)]
    selected_nodes: bool,
    /// How long to wait for the nodes
    #[arg(long, value_name = "SECONDS", default_value_t = 240, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

pub fn run(args: Args, format: Format) -> Result<ExitCode> {
    let nodes = if args.selected_nodes {
        Nodes::Selected
    } else {
        Nodes::All
    };
    let timeout = Duration::from_secs(args.timeout.into());
    let namespace = args.namespace.as_deref();
    let outcome = block_on(clean_nodes(namespace, &args.daemonset, nodes, timeout))?;
    print(&outcome, format)?;
    if outcome.finished {
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!(
        "error: not every node finished in {} s; uninstall again once they are back, or run `byway cleanup` on them, or reboot them",
        args.timeout
    );
    Ok(ExitCode::FAILURE)
}

pub fn print(outcome: &Outcome, format: Format) -> Result<()> {
    if format == Format::Json {
        return output::print_json(outcome);
    }
    for warning in &outcome.warnings {
        output::warn(warning);
    }
    for late in &outcome.unfinished {
        output::print(&plain(&format!("{}: {}", late.node, late.reason)))?;
    }
    let (cleaned, nodes) = (outcome.cleaned, outcome.nodes);
    output::print(&format!("nodes cleaned: {cleaned} of {nodes}"))
}

/// A second mount would hide the pins of the first.
pub fn mount_bpffs(at: &Path) -> Result<ExitCode> {
    if !is_on_bpffs(at) {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("bpf", at, "bpf", flags, c"mode=700").with_context(|| {
            format!(
                "cannot mount a BPF filesystem at {}; this needs a privileged container",
                at.display()
            )
        })?;
    }
    // The agent lacks the privilege for this.
    let pins = Pins::new(&at.join("byway"));
    pins.prepare()?;
    recover_pins(&pins)?;
    Ok(ExitCode::SUCCESS)
}

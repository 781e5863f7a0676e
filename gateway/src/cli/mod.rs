//! The command line.

mod agent;
mod check;
mod exits;
mod flows;
mod names;
mod output;
mod routes;
mod status;
mod uninstall;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use output::Format;

use crate::{datapath::Pins, state::StateDir};

/// A transparent egress gateway for Kubernetes.
#[derive(Parser)]
#[command(name = "byway", version)]
struct Cli {
    /// How to print
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    output: Format,
    /// Where the agent keeps its files
    #[arg(
        long,
        global = true,
        env = "BYWAY_STATE_DIR",
        default_value = "/run/byway",
        value_name = "PATH"
    )]
    state_dir: PathBuf,
    /// Where the agent pins its maps and links, on a BPF filesystem
    #[arg(
        long,
        global = true,
        env = "BYWAY_PIN_DIR",
        default_value = "/sys/fs/bpf/byway",
        value_name = "PATH"
    )]
    pin_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Keep this node's datapath in line with the configuration
    Agent(Box<agent::Args>),
    /// Validate configuration offline
    Check(check::Args),
    /// Show health, problems first; exits 0 only when the agent is ready
    Status,
    /// Show the routes in the kernel, with their counters
    Routes,
    /// Show the exits, and which of them the kernel can use
    Exits,
    /// Show the names that the kernel answers
    Names,
    /// Show the open flows
    Flows,
    /// Remove all that byway put on this node, and reset the flows
    Cleanup,
    /// Stop a cluster's agents, and run `cleanup` on every node
    Uninstall(uninstall::Args),
    /// Do nothing until SIGTERM
    #[command(hide = true)]
    Idle,
    /// Mount a BPF filesystem, unless one is there
    #[command(hide = true)]
    MountBpffs { at: PathBuf },
}

/// The two folders that tie a command to one agent.
struct Node {
    state: StateDir,
    pins: Pins,
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    let node = Node {
        state: StateDir::new(&cli.state_dir),
        pins: Pins::new(&cli.pin_dir),
    };
    let outcome = match cli.command {
        Command::Agent(args) => agent::run(*args, node),
        Command::Check(args) => check::run(&args, cli.output),
        Command::Status => status::run(&node, cli.output),
        Command::Routes => routes::run(&node, cli.output),
        Command::Exits => exits::run(&node, cli.output),
        Command::Names => names::run(&node, cli.output),
        Command::Flows => flows::run(&node, cli.output),
        Command::Cleanup => cleanup(&node, cli.output),
        Command::Uninstall(args) => uninstall::run(args, cli.output),
        Command::Idle => uninstall::idle(),
        Command::MountBpffs { at } => uninstall::mount_bpffs(&at),
    };
    outcome.unwrap_or_else(|error| {
        // By line, since the verifier's log may be in it.
        let lines: Vec<String> = format!("{error:#}").lines().map(output::plain).collect();
        eprintln!("error: {}", lines.join("\n  "));
        ExitCode::FAILURE
    })
}

fn cleanup(node: &Node, format: Format) -> Result<ExitCode> {
    block_on(crate::agent::cleanup(&node.state, &node.pins))?;
    match format {
        Format::Json => output::print_json(&serde_json::json!({"clean": true}))?,
        Format::Text => output::print("nothing of byway is left on this node")?,
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A lookup of the API server's name may still be waiting for its time-out.
    runtime.shutdown_background();
    outcome
}

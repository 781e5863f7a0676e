//! The command line.

mod agent;
mod bugreport;
mod check;
mod cleanup;
mod completion;
mod doctor;
mod examples;
mod explain;
mod flows;
mod keys;
mod manual;
mod output;
mod plugin;
mod programs;
mod serving;
mod status;
mod tables;
mod uninstall;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use byway_agent::views::{self, Node};
use byway_datapath::Pins;
use byway_io::{data::DataDir, runtime, state::StateDir};
use clap::{CommandFactory, Parser};
use output::Format;

const STATE_DIR: &str = "/run/byway";
const PIN_DIR: &str = "/sys/fs/bpf/byway";
const DATA_DIR: &str = "/var/lib/byway";

/// A transparent egress gateway for Kubernetes.
#[derive(Parser)]
#[command(name = "byway", version)]
struct Cli {
    /// The output format
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    output: Format,
    /// Where the agent keeps its files
    #[arg(
        long,
        global = true,
        env = "BYWAY_STATE_DIR",
        default_value = STATE_DIR,
        value_name = "PATH"
    )]
    state_dir: PathBuf,
    /// Where the agent pins its maps and links, on a BPF filesystem
    #[arg(
        long,
        global = true,
        env = "BYWAY_PIN_DIR",
        default_value = PIN_DIR,
        value_name = "PATH"
    )]
    pin_dir: PathBuf,
    /// Where the agent keeps what must outlast a reboot; by default /var/lib/byway, or with another --state-dir a
    /// directory inside that
    #[arg(long, global = true, env = "BYWAY_DATA_DIR", value_name = "PATH")]
    data_dir: Option<PathBuf>,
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
    /// Show the routes in the kernel, with their prefixes and counters
    Routes,
    /// Show each exit's health, and the source addresses of its flows
    Exits,
    /// Show the names that the kernel answers
    Names,
    /// Show the open flows, or follow them as they open, close and are refused
    Flows(flows::Args),
    /// Show which route and exit a connection would get, and why
    Explain(Box<explain::Args>),
    /// Examine this node, with or without an agent, and give the fix for each problem
    Doctor(doctor::Args),
    /// Write one archive for a bug report, with no secrets
    Bugreport(bugreport::Args),
    /// Remove everything that byway put on this node, and reset its connections
    Cleanup(cleanup::Args),
    /// Stop a cluster's agents, and run `cleanup` on every node
    Uninstall(uninstall::Args),
    /// Issue each node its own Tailscale key, from an OAuth client
    Keys(Box<keys::Args>),
    /// Print a shell's completions
    Completion {
        /// The shell to print them for
        shell: clap_complete::Shell,
    },
    /// Write the man pages for byway and the kubectl plugin into a directory
    Man {
        /// Where to write them
        directory: PathBuf,
    },

    /// Mount a BPF filesystem, unless one is there
    #[command(hide = true)]
    MountBpffs { at: PathBuf },
}

pub fn run() -> ExitCode {
    programs::run().unwrap_or_else(|error| {
        // By line, since the verifier's log may be in it.
        let lines: Vec<String> = format!("{error:#}").lines().map(output::plain).collect();
        eprintln!("error: {}", lines.join("\n  "));
        ExitCode::FAILURE
    })
}

fn run_byway(cli: Cli) -> Result<ExitCode> {
    let node = Node::new(StateDir::new(&cli.state_dir), Pins::new(&cli.pin_dir));
    let data_dir = cli
        .data_dir
        .unwrap_or_else(|| default_data_dir(&cli.state_dir));
    let (format, data) = (cli.output, DataDir::new(&data_dir));
    match cli.command {
        Command::Agent(args) => agent::run(*args, node, data),
        Command::Check(args) => check::run(&args, format),
        Command::Status => status::run(&node, format),
        Command::Routes => tables::print(&views::routes(&node)?, format),
        Command::Exits => tables::print(&block_on(views::exits(&node))?, format),
        Command::Names => tables::print(&views::names(&node)?, format),
        Command::Flows(args) => flows::run(&node, &args, format),
        Command::Explain(args) => explain::run(*args, &node, format),
        Command::Doctor(args) => doctor::run(&args, &node, format),
        Command::Bugreport(args) => bugreport::run(args, &node, format),
        Command::Cleanup(args) => cleanup::run(args, node, &data, format),
        Command::Keys(args) => keys::run(*args),
        Command::Uninstall(args) => uninstall::run(args, format),
        Command::Completion { shell } => completion::print(shell, Cli::command()),
        Command::Man { directory } => manual::write(&directory, programs::all()),

        Command::MountBpffs { at } => uninstall::mount_bpffs(&at),
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime::for_one_thread()?;
    let outcome = runtime.block_on(work);
    // A lookup of the API server's name may still be waiting for its time-out.
    runtime.shutdown_background();
    outcome
}

/// Agents with different state directories must not restore each other's routes.
fn default_data_dir(state_dir: &Path) -> PathBuf {
    let mut directory = PathBuf::from(DATA_DIR);
    if state_dir != Path::new(STATE_DIR) {
        directory.push(format!(
            "for-{}",
            state_dir.to_string_lossy().replace('/', "-")
        ));
    }
    directory
}

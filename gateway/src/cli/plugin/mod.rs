//! `kubectl byway`: the commands that read a node, for a whole cluster.

mod cleanup;
mod compare;
mod doctor;
mod explain;
mod flows;
mod replies;
mod status;
mod tables;
mod ui;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use byway_api::views::{ExitRow, NameRow, RouteRow};
use byway_kube::agents_client::{AgentsClient, Choice};
use clap::{CommandFactory, error::ErrorKind};
use clap_complete::Shell;

use self::replies::Cluster;
use super::{block_on, completion, output::Format};

/// The name under which kubectl looks for it.
pub const NAME: &str = "kubectl-byway";

/// See and steer byway on all of a cluster's nodes.
#[derive(clap::Parser)]
#[command(name = NAME, bin_name = "kubectl byway", version)]
pub struct Cli {
    /// The output format
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    output: Format,
    /// Only this node; may be repeated
    #[arg(
        long = "node",
        global = true,
        value_name = "NAME",
        value_delimiter = ','
    )]
    nodes: Vec<String>,
    /// The namespace that byway runs in [default: wherever it is found]
    #[arg(short, long, global = true, value_parser = byway_config::parse_namespace)]
    namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig to use [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,
    /// How long to wait for the API server, and for each node
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s", value_parser = parse_timeout)]
    request_timeout: Duration,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each node's health, problems first; exits 0 only when all are ready and none is degraded
    Status,
    /// Run `byway doctor` on every node, and check the cluster as a whole
    Doctor,
    /// Show the routes with their summed counters, and where nodes disagree
    Routes,
    /// Show the exits, and where nodes disagree
    Exits,
    /// Show the names that the nodes answer, and where they disagree
    Names,
    /// Show the open flows, or follow them as they open, close and are refused
    Flows(super::flows::Args),
    /// Show which route and exit a connection would get on its pod's node, and why
    Explain(explain::Args),
    /// Open a node's status page, through a port on this machine's loopback
    Ui(ui::Args),
    /// Take byway off nodes and keep it off, even while its agents are crashing
    Cleanup(cleanup::Args),
    /// Print a shell's completions for `kubectl-byway`
    Completion {
        /// The shell to print them for
        shell: Shell,
    },
}

pub fn run(cli: Cli) -> Result<ExitCode> {
    let (only, format) = (cli.nodes, cli.output);
    // clap cannot tie a global flag to those of a subcommand.
    let mistake = match &cli.command {
        Command::Cleanup(args) if args.all_nodes != only.is_empty() => {
            Some("give either --node NAME or --all-nodes")
        }
        Command::Ui(_) if only.len() > 1 => Some("a page shows one node; give one --node"),
        _ => None,
    };
    if let Some(mistake) = mistake {
        Cli::command()
            .error(ErrorKind::ArgumentConflict, mistake)
            .exit();
    }
    let choice = Choice {
        kubeconfig: cli.kubeconfig,
        context: cli.context,
    };
    let connect = AgentsClient::connect(&choice, cli.namespace, cli.request_timeout);
    let cluster = async {
        let client = connect.await?;
        anyhow::Ok(Cluster {
            client,
            only,
            format,
        })
    };
    block_on(async {
        match cli.command {
            Command::Status => status::run(&cluster.await?).await,
            Command::Doctor => doctor::run(&cluster.await?).await,
            Command::Routes => tables::run::<RouteRow>(&cluster.await?, "/v1/routes").await,
            Command::Exits => tables::run::<ExitRow>(&cluster.await?, "/v1/exits").await,
            Command::Names => tables::run::<NameRow>(&cluster.await?, "/v1/names").await,
            Command::Flows(args) => flows::run(&cluster.await?, &args).await,
            Command::Explain(args) => explain::run(cluster.await?, args).await,
            Command::Ui(args) => ui::run(&cluster.await?, &args).await,
            Command::Cleanup(args) => cleanup::run(&cluster.await?, args).await,
            Command::Completion { shell } => completion::print(shell, Cli::command()),
        }
    })
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let (number, unit) = match text.strip_suffix('m') {
        Some(minutes) => (minutes, 60),
        None => (text.strip_suffix('s').unwrap_or(text), 1),
    };
    let number = number.parse::<u16>().ok().filter(|it| *it > 0);
    number
        .map(|it| Duration::from_secs(u64::from(it) * unit))
        .ok_or("give whole seconds or minutes, such as 30s or 2m")
}

//! The command line.

mod check;
mod output;

use std::process::ExitCode;

use clap::Parser;
use output::Format;

/// A transparent egress gateway for Kubernetes.
#[derive(Parser)]
#[command(name = "byway", version)]
struct Cli {
    /// How to print
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    output: Format,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Validate configuration offline
    Check(check::Args),
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match &cli.command {
        Command::Check(args) => check::run(args, cli.output),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", output::plain(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

//! The command line.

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
}

pub fn run() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}

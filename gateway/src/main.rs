//! The `byway` binary. Imports point one way: `cli`, `agent`, the adapters, `byway_core`.

mod admin;
mod agent;
mod cli;
mod clock;
mod cni;
mod datapath;
mod dns;
mod file_watch;
mod files;
mod kube;
mod net;
mod report;
mod state;
mod text;

fn main() -> std::process::ExitCode {
    cli::run()
}

//! The `byway` binary. Imports point one way: `cli`, `agent`, the adapters, `byway_core`.

mod cli;
mod files;

fn main() -> std::process::ExitCode {
    cli::run()
}

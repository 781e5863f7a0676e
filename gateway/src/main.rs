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
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod nss;
mod report;
mod state;
mod text;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    nss::use_built_in_services();
    cli::run()
}

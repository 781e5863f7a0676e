//! The `byway` binary. Imports point one way: `cli`, `agent`, the adapters, `byway_core`.

mod admin;
mod agent;
mod bugreport;
mod cli;
mod clock;
mod cni;
mod datapath;
mod dns;
mod doctor;
mod exits;
mod file_watch;
mod files;
mod heap;
mod keys;
mod kube;
mod net;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod nss;
mod proxy;
mod report;
mod runtime;
mod secrets;
mod state;
mod tailscale_api;
mod text;
mod tls;
mod views;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    nss::use_built_in_services();
    cli::run()
}

//! The `byway` binary. Imports point one way: `cli`, `agent`, the adapters, `byway_core`.

mod cli;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod nss;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    nss::use_built_in_services();
    cli::run()
}

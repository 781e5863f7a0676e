//! The `byway` binary. It parses the command line and prints; the other crates do the work.

mod cli;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod nss;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    nss::use_built_in_services();
    byway_io::runtime::exit_on_any_panic();
    cli::run()
}

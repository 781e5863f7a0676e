//! The one entry point for work on byway. Each task installs what it needs first.

mod dist;
mod manifests;
mod process;
mod setup;
mod tasks;
mod test;
mod tools;

use std::process::ExitCode;

use anyhow::Result;

use setup::Need;
use tools::Tools;

const USAGE: &str = "\
Usage: cargo xtask TASK

  setup [NEED...]   install tools for: build (the default), lint, lab, coredns, dns, microsocks,
                    proxies, kube, oldest-kube, helm, node, vm, old-kernel, arm64, tailscale,
                    policy, monitoring, all
  lint              rustfmt, clippy and shellcheck, with warnings denied
  test [ARG...]     every test, or those that these arguments of `cargo test` choose
  test --vm         the datapath's tests on Linux 6.1 and 6.12, in qemu
  test --arm64      the main ones on arm64, in qemu
  demo              a git clone through a tunnel, in a throwaway lab
  bench [ARG...]    byway beside its alternatives; see `bench --help`
  dist [--debug] [--native]
                    tarballs and an image for x86-64 and arm64, and the chart, in target/dist
  manifests [--check]
                    write deploy/manifests from the chart, or only compare

Tools are kept in $BYWAY_TOOLS, else $XDG_CACHE_HOME/byway, else ~/.cache/byway.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments.as_slice() {
        ["setup"] => run(|tools| setup::provide(tools, &[Need::Build])),
        ["setup", names @ ..] => match Need::named(names) {
            Some(needs) => run(|tools| setup::provide(tools, &needs)),
            None => wrong_call(),
        },
        ["lint"] => run(tasks::lint),
        ["test", "--vm"] => run(test::run_in_guests),
        ["test", "--arm64"] => run(test::run_on_arm64),
        ["test", rest @ ..] => run(|tools| test::run(tools, rest)),
        ["demo"] => run(tasks::demo),
        ["bench", rest @ ..] => run(|tools| tasks::bench(tools, rest)),
        ["dist", flags @ ..] => match dist::Options::parse(flags) {
            Some(options) => run(|tools| dist::build(tools, options)),
            None => wrong_call(),
        },
        ["manifests"] => run(manifests::write),
        ["manifests", "--check"] => run(manifests::check),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            ExitCode::SUCCESS
        }
        _ => wrong_call(),
    }
}

fn run(task: impl FnOnce(&Tools) -> Result<()>) -> ExitCode {
    let tools = setup::use_pinned_rust().and_then(|()| Tools::locate());
    match tools.and_then(|tools| task(&tools)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn wrong_call() -> ExitCode {
    eprintln!("{USAGE}");
    ExitCode::from(2)
}

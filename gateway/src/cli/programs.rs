//! The binary is three programs, told apart by the name that it is called by.

use std::{env, path::Path, process::ExitCode};

use anyhow::Result;
use clap::{Command, CommandFactory, Parser};

use super::{Cli, completion, examples, plugin, run_byway};

/// Those that people call.
pub fn all() -> [Command; 2] {
    [Cli::command(), plugin::Cli::command()]
}

pub fn run() -> Result<ExitCode> {
    let mut words = env::args_os();
    let called = words.next().unwrap_or_default();
    match Path::new(&called).file_name().and_then(|it| it.to_str()) {
        Some(plugin::NAME) => plugin::run(parse()),
        Some(completion::KUBECTL_HELPER) => {
            let words: Vec<_> = words.map(|it| it.to_string_lossy().into_owned()).collect();
            completion::answer_kubectl(plugin::Cli::command(), &words)
        }
        _ => run_byway(parse()),
    }
}

fn parse<T: Parser>() -> T {
    let matches = examples::add_to(T::command()).get_matches();
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

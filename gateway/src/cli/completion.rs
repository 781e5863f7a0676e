//! Completions: a script for each shell, and answers to kubectl's questions about the plugin.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, Command, ValueHint, builder::StyledStr};
use clap_complete::Shell;

use super::output;

/// kubectl runs the program of this name with the words so far, the last of which may be empty.
pub const KUBECTL_HELPER: &str = "kubectl_complete-byway";
/// The last line of an answer is one of cobra's directives.
const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";

pub fn print(shell: Shell, mut command: Command) -> Result<ExitCode> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, &name, &mut script);
    // For bash, clap_complete 4.6 spells a name that has a `-` in two ways, which then never match.
    let (wrong, right) = (name.replace('-', "__subcmd__"), name.replace('-', "__"));
    let script = String::from_utf8_lossy(&script).replace(&wrong, &right);
    output::print(script.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

pub fn answer_kubectl(mut root: Command, words: &[String]) -> Result<ExitCode> {
    root.build();
    let (word, before) = words.split_last().map_or(("", words), |(a, b)| (a, b));
    let (mut command, mut awaited) = (&root, None);
    for earlier in before {
        if awaited.take().is_none() {
            awaited = taking_value(command, earlier);
            command = command.find_subcommand(earlier).unwrap_or(command);
        }
    }
    // After `--flag=`, the shell wants the values alone.
    let (awaited, word) = match word.split_once('=') {
        Some((flag, value)) => (taking_value(command, flag), value),
        None => (awaited, word),
    };
    let offer = |name: String, help: Option<&StyledStr>| match help {
        Some(help) => format!("{name}\t{help}"),
        None => name,
    };
    let values = |arg: &Arg| {
        let values = arg.get_possible_values().into_iter();
        values.map(|it| it.get_name().to_owned())
    };
    let mut offers: Vec<String> = match awaited {
        Some(arg) => values(arg).collect(),
        None if word.starts_with('-') => (command.get_arguments())
            .filter_map(|arg| Some(offer(format!("--{}", arg.get_long()?), arg.get_help())))
            .collect(),
        None => (command.get_subcommands())
            .map(|it| offer(it.get_name().to_owned(), it.get_about()))
            .chain(command.get_positionals().flat_map(values))
            .collect(),
    };
    offers.retain(|offer| offer.starts_with(word));
    let is_path = awaited.is_some_and(|arg| arg.get_value_hint() == ValueHint::AnyPath);
    offers.push(if is_path { OFFER_FILES } else { OFFER_NO_FILES }.to_owned());
    output::print(&offers.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn taking_value<'a>(command: &'a Command, flag: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| {
        let long = arg.get_long().map(|it| format!("--{it}"));
        let short = arg.get_short().map(|it| format!("-{it}"));
        arg.get_action().takes_values() && long.into_iter().chain(short).any(|it| it == flag)
    })
}

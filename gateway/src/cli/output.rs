//! Printing: data to stdout, with other people's text kept from driving the terminal.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use anyhow::Result;
use byway_core::problem::{Problem, Severity};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Prints one line. A reader that has gone, as `head` does, is no error.
pub fn print(line: &str) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}

/// Escapes control characters, and those that reorder text.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

pub fn problem_line(problem: &Problem) -> String {
    let line = plain(&problem.to_string());
    let colour = match problem.severity {
        Severity::Error => 31,
        Severity::Warning => 33,
    };
    match line.split_once(':') {
        Some((label, rest)) if colours_wanted() => format!("\x1b[1;{colour}m{label}\x1b[0m:{rest}"),
        _ => line,
    }
}

fn colours_wanted() -> bool {
    env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && io::stdout().is_terminal()
        && io::stderr().is_terminal()
}

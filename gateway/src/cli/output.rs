//! Printing: data to stdout, with other people's text kept from driving the terminal.

use std::{
    env,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::Result;
pub use byway_api::text::{plain, plain_json, size, some_of};
use byway_config::problem::{Problem, Severity};
use comfy_table::{Table, presets};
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
    print(&plain_json(&serde_json::to_string_pretty(value)?))
}

/// Prints `value` as JSON, or else its text.
pub fn show(format: Format, value: &impl Serialize, text: &str) -> Result<()> {
    match format {
        Format::Json => print_json(value),
        Format::Text => print(text),
    }
}

pub fn exit_code(is_ok: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_ok))
}

/// A diagnostic.
pub fn warn(text: &str) {
    warn_after("", text);
}

/// The same, among lines that each begin with their node.
pub fn warn_after(prefix: &str, text: &str) {
    let _ = writeln!(io::stderr(), "{}warning: {}", plain(prefix), plain(text));
}

pub fn print_table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.to_vec());
    for row in rows {
        table.add_row(row.into_iter().map(|cell| plain(&cell)).collect::<Vec<_>>());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    print(&table.trim_fmt())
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

//! Printing: data to stdout, with other people's text kept from driving the terminal.

use std::{
    env,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::Result;
use byway_core::problem::{Problem, Severity};
use comfy_table::{Table, presets};
use serde::Serialize;

pub use crate::text::plain;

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

/// Prints `rows` as JSON, or as a table with one line for each.
pub fn print_rows<T: Serialize, const COLUMNS: usize>(
    format: Format,
    rows: &[T],
    header: [&str; COLUMNS],
    cells: impl Fn(&T) -> [String; COLUMNS],
) -> Result<ExitCode> {
    match format {
        Format::Json => print_json(&rows)?,
        Format::Text => {
            let mut table = Table::new();
            table.load_style(presets::NOTHING).set_header(header);
            table.add_rows(rows.iter().map(|row| cells(row).map(|cell| plain(&cell))));
            for column in table.column_iter_mut() {
                column.set_padding((0, 3));
            }
            print(&table.trim_fmt())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The first few, so that a route with thousands of destinations stays one line.
pub fn some_of<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 4;
    let mut words: Vec<String> = items.iter().take(SHOWN).map(T::to_string).collect();
    match items.len() {
        0 => words.push("-".to_owned()),
        1..=SHOWN => {}
        len => words.push(format!("+{}", len - SHOWN)),
    }
    words.join(",")
}

pub fn size(bytes: u64) -> String {
    match bytes.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{bytes}B"),
        power => format!(
            "{:.1}{}iB",
            bytes as f64 / (1u64 << (10 * power)) as f64,
            char::from(b"KMGTPE"[power as usize - 1])
        ),
    }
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

//! `byway flows`.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Result;
use byway_agent::views::{
    Node,
    flows::{Row, gather},
};

use super::{
    follow::{self, Args},
    output::{Format, print_rows, size},
};

pub const HEADER: [&str; 11] = [
    "PROTOCOL",
    "SOURCE",
    "DESTINATION",
    "LEAVES AS",
    "ROUTE",
    "EXIT",
    "STATE",
    "PATH",
    "AGE",
    "OUT",
    "IN",
];

pub fn run(node: &Node, args: &Args, format: Format) -> Result<ExitCode> {
    if args.follow {
        return follow::run(node, args, format);
    }
    let mut rows = gather(node)?;
    rows.retain(|row| args.shows_flow(row));
    print_rows(format, &rows, HEADER, cells)
}

pub fn cells(row: &Row) -> [String; HEADER.len()] {
    let to = if let Some(target) = &row.target {
        format!(" to {target}")
    } else if row.translated_destination == row.destination {
        String::new()
    } else {
        format!(" to {}", row.translated_destination)
    };
    [
        row.protocol.to_string(),
        named(row.source, row.pod.as_deref()),
        named(row.destination, row.host.as_deref()),
        format!("{}{to}", row.translated_source),
        row.route.clone(),
        row.exit.clone(),
        match &row.failure {
            Some(failure) => format!("{}: {}", row.state, failure.headline()),
            None => row.state.clone(),
        },
        row.path.clone(),
        format!("{}s", row.age_seconds),
        size(row.volume.bytes_out),
        size(row.volume.bytes_in),
    ]
}

fn named(end: SocketAddr, name: Option<&str>) -> String {
    name.map_or_else(|| end.to_string(), |name| format!("{end} ({name})"))
}

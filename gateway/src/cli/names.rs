//! `byway names`.

use std::process::ExitCode;

use anyhow::Result;
use byway_agent::views::{
    Node,
    names::{Row, gather},
};

use super::output::{Format, print_rows, some_of};

pub const HEADER: [&str; 7] = [
    "NAME",
    "ADDRESSES",
    "LEADS TO",
    "RETIRED",
    "ROUTE",
    "EXPIRES",
    "ORIGIN",
];

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    print_rows(format, &gather(node)?, HEADER, cells)
}

pub fn cells(row: &Row) -> [String; HEADER.len()] {
    [
        row.name.clone(),
        some_of(&row.addresses),
        some_of(if row.is_virtual { &row.targets } else { &[] }),
        some_of(&row.retired),
        row.route.clone(),
        row.expires_in_seconds
            .map_or("never".to_owned(), |seconds| format!("{seconds}s")),
        row.resolver.as_ref().map_or(row.origin.clone(), |exit| {
            format!("{}, by {exit}", row.origin)
        }),
    ]
}

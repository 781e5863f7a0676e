//! `byway routes`.

use std::process::ExitCode;

use anyhow::Result;
use byway_agent::views::{
    Node,
    routes::{Row, gather},
};
use byway_config::{Mode, Standing};

use super::output::{Format, print_rows, size, some_of};

pub const HEADER: [&str; 9] = [
    "ROUTE",
    "MATCH",
    "IN THE KERNEL",
    "PORTS",
    "VIA",
    "FLOWS",
    "REFUSED",
    "OUT",
    "IN",
];

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    print_rows(format, &gather(node)?, HEADER, cells)
}

pub fn cells(row: &Row) -> [String; HEADER.len()] {
    let label = &row.label;
    let to = label
        .to
        .as_ref()
        .map(|to| format!(" to {to}"))
        .unwrap_or_default();
    let via = match label.standing {
        _ if label.mode == Mode::Observe => format!("(observes) {}{to}", some_of(&label.via)),
        Standing::Current => some_of(&label.via) + &to,
        Standing::LastGood => format!("{}{to} (last good)", some_of(&label.via)),
        Standing::Broken => "(broken: rejects)".to_owned(),
    };
    [
        label.id.clone(),
        some_of(&label.matches),
        some_of(&row.destinations),
        if label.ports.is_empty() {
            "all".to_owned()
        } else {
            some_of(&label.ports)
        },
        via,
        row.flows.to_string(),
        row.refused.to_string(),
        size(row.volume.bytes_out),
        size(row.volume.bytes_in),
    ]
}

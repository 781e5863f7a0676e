//! `byway exits`.

use std::process::ExitCode;

use anyhow::Result;
use byway_agent::views::{
    Node,
    exits::{Row, gather},
};
use byway_io::clock;
use jiff::Timestamp;

use super::{
    block_on,
    output::{Format, print_rows, some_of},
};

pub const HEADER: [&str; 7] = [
    "EXIT",
    "INTERFACE",
    "STATE",
    "ADDRESSES",
    "MTU",
    "FLOWS",
    "DETAIL",
];

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    print_rows(format, &block_on(gather(node))?, HEADER, cells)
}

pub fn cells(row: &Row) -> [String; HEADER.len()] {
    [
        row.name.clone(),
        row.way().to_owned(),
        row.state().to_owned(),
        some_of(&row.addresses),
        some_of(row.mtu.as_slice()),
        row.flows.to_string(),
        detail(row),
    ]
}

fn detail(row: &Row) -> String {
    let facts = &row.facts;
    let now = clock::unix_seconds().cast_signed();
    let expiry = |at: i64| {
        let time = Timestamp::from_second(at)
            .ok()?
            .strftime("%Y-%m-%d %H:%M UTC");
        Some(format!(
            "key {} {time}",
            if at > now { "expires" } else { "expired" }
        ))
    };
    let parts = [
        facts.login.as_ref().map(|login| format!("login {login}")),
        facts.key_expires_at.and_then(expiry),
        facts.key_file.as_ref().map(|file| format!("key {file}")),
        (facts.last_handshake_at)
            .map(|at| format!("handshake {} s ago", now.saturating_sub(at).max(0))),
        row.why_down.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

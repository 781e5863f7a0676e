//! The tables of `routes`, `exits`, `names` and `flows`.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Result;
use byway_api::views::{ExitRow, FlowRow, NameRow, RouteRow};
use byway_config::{Mode, Standing};
use byway_io::clock;
use jiff::Timestamp;
use serde::Serialize;

use super::output::{self, Format, size, some_of};

pub trait Row: Serialize {
    const HEADER: &[&str];
    fn cells(&self) -> Vec<String>;
}

pub fn print<T: Row>(rows: &[T], format: Format) -> Result<ExitCode> {
    match format {
        Format::Json => output::print_json(&rows)?,
        Format::Text => output::print_table(T::HEADER, rows.iter().map(T::cells))?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Row for RouteRow {
    const HEADER: &[&str] = &[
        "ROUTE",
        "MATCH",
        "IN THE KERNEL",
        "PORTS",
        "FROM",
        "PODS",
        "VIA",
        "FLOWS",
        "REFUSED",
        "OUT",
        "IN",
    ];

    fn cells(&self) -> Vec<String> {
        let label = &self.label;
        let to = (label.to.as_ref()).map_or(String::new(), |to| format!(" to {to}"));
        let via = match label.standing {
            _ if label.mode == Mode::Observe => format!("(observes) {}{to}", some_of(&label.via)),
            Standing::Current => some_of(&label.via) + &to,
            Standing::LastGood => format!("{}{to} (last good)", some_of(&label.via)),
            Standing::Broken => "(broken: rejects)".to_owned(),
        };
        vec![
            label.id.clone(),
            some_of(&label.matches),
            some_of(&self.destinations),
            match &label.ports[..] {
                [] => "all".to_owned(),
                ports => some_of(ports),
            },
            label.from.to_string(),
            match self.selects_no_pod() {
                true => "0 (selects none)".to_owned(),
                false => some_of(self.pods.as_slice()),
            },
            via,
            self.flows.to_string(),
            self.refused.to_string(),
            size(self.volume.bytes_out),
            size(self.volume.bytes_in),
        ]
    }
}

impl Row for ExitRow {
    const HEADER: &[&str] = &[
        "EXIT",
        "INTERFACE",
        "STATE",
        "ADDRESSES",
        "MTU",
        "FLOWS",
        "DETAIL",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.way(),
            self.state().to_owned(),
            some_of(&self.addresses),
            some_of(self.mtu.as_slice()),
            self.flows.to_string(),
            detail(self),
        ]
    }
}

impl Row for NameRow {
    const HEADER: &[&str] = &[
        "NAME",
        "ADDRESSES",
        "LEADS TO",
        "RETIRED",
        "ROUTE",
        "EXPIRES",
        "ORIGIN",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            some_of(&self.addresses),
            some_of(if self.is_virtual { &self.targets } else { &[] }),
            some_of(&self.retired),
            self.route.clone(),
            self.expires_in_seconds
                .map_or("never".to_owned(), |seconds| format!("{seconds}s")),
            self.resolver.as_ref().map_or(self.origin.clone(), |exit| {
                format!("{}, by {exit}", self.origin)
            }),
        ]
    }
}

impl Row for FlowRow {
    const HEADER: &[&str] = &[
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

    fn cells(&self) -> Vec<String> {
        let to = if let Some(target) = &self.target {
            format!(" to {target}")
        } else if self.translated_destination == self.destination {
            String::new()
        } else {
            format!(" to {}", self.translated_destination)
        };
        vec![
            self.protocol.to_string(),
            named(self.source, self.pod.as_deref()),
            named(self.destination, self.host.as_deref()),
            format!("{}{to}", self.translated_source),
            self.route.clone(),
            self.gateway
                .as_ref()
                .map_or(self.exit.clone(), |it| format!("{} at {it}", self.exit)),
            match &self.failure {
                Some(failure) => format!("{}: {}", self.state, failure.headline()),
                None => self.state.clone(),
            },
            self.path.clone(),
            format!("{}s", self.age_seconds),
            size(self.volume.bytes_out),
            size(self.volume.bytes_in),
        ]
    }
}

fn detail(row: &ExitRow) -> String {
    let facts = &row.facts;
    let now = clock::unix_seconds().cast_signed();
    let expiry = |at: i64| {
        let time = Timestamp::from_second(at).ok()?;
        let verb = if at > now { "expires" } else { "expired" };
        Some(format!("key {verb} {} UTC", time.strftime("%F %R")))
    };
    let parts = [
        facts.login.as_ref().map(|login| format!("login {login}")),
        facts.key_expires_at.and_then(expiry),
        facts.key_file.as_ref().map(|file| format!("key {file}")),
        (facts.last_handshake_at)
            .map(|at| format!("handshake {} s ago", now.saturating_sub(at).max(0))),
        row.forwarded.map(|count| format!("forwards {count} flows")),
        row.why_down.clone(),
    ];
    let gateways = facts.gateway.iter().flat_map(|it| &it.gateways);
    let gateways = gateways.map(|it| format!("{} {}", it.member.node, it.state));
    gateways
        .chain(parts.into_iter().flatten())
        .collect::<Vec<_>>()
        .join(", ")
}

fn named(end: SocketAddr, name: Option<&str>) -> String {
    name.map_or_else(|| end.to_string(), |name| format!("{end} ({name})"))
}

//! `byway flows`, with and without `-f`.

use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use byway_agent::views::{self, Node, events};
use byway_api::{
    events::{Batch, EventRow, Verdict},
    views::FlowRow,
};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{
    output::{self, Format, plain, plain_json, size},
    tables,
};

const BETWEEN_READS: Duration = Duration::from_millis(100);

#[derive(Clone, clap::Args)]
pub struct Args {
    /// Keep showing flows as they open, close and are refused
    #[arg(short, long)]
    pub follow: bool,
    /// Only this sender: NAMESPACE/POD, the start of one, or an address
    #[arg(long)]
    pod: Option<String>,
    /// Only this route, by its name or id
    #[arg(long)]
    route: Option<String>,
    /// With -f: only these verdicts
    #[arg(long, requires = "follow", value_delimiter = ',', value_parser = verdict_parser())]
    verdict: Vec<Verdict>,
}

fn verdict_parser() -> impl TypedValueParser<Value = Verdict> {
    PossibleValuesParser::new(Verdict::ALL.map(Verdict::name)).try_map(|word| {
        let verdict = Verdict::ALL.into_iter().find(|it| it.name() == word);
        verdict.ok_or("no such verdict")
    })
}

impl Args {
    pub fn shows_flow(&self, row: &FlowRow) -> bool {
        self.shows(row.pod.as_deref(), row.source, &row.route)
    }

    fn shows_event(&self, row: &EventRow) -> bool {
        (self.verdict.is_empty() || self.verdict.contains(&row.verdict))
            && self.shows(row.pod.as_deref(), row.source, &row.route)
    }

    fn shows(&self, pod: Option<&str>, source: SocketAddr, route: &str) -> bool {
        let is_sender = |wanted: &String| match wanted.parse::<IpAddr>() {
            Ok(address) => address == source.ip(),
            Err(_) => pod.is_some_and(|pod| {
                let name = pod.split_once('/').map_or(pod, |(_, name)| name);
                pod.starts_with(wanted) || name.starts_with(wanted)
            }),
        };
        let is_route = |wanted: &String| {
            let file = route.strip_suffix(wanted);
            file.is_some_and(|file| file.is_empty() || file.ends_with('/'))
        };
        self.pod.iter().all(is_sender) && self.route.iter().all(is_route)
    }
}

pub fn run(node: &Node, args: &Args, format: Format) -> Result<ExitCode> {
    if !args.follow {
        let mut rows = views::flows(node)?;
        rows.retain(|row| args.shows_flow(row));
        return tables::print(&rows, format);
    }
    let mut batch = events::follow(node, None)?;
    eprintln!("following; stop with Ctrl-C");
    loop {
        thread::sleep(BETWEEN_READS);
        let after = batch.next.parse().map_err(|why: &str| anyhow!(why))?;
        batch = events::follow(node, Some(after))?;
        if !show(&batch, args, None, format)? {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Prints a line for each event, under the name of its `node`. False once the reader has gone.
pub fn show(batch: &Batch, args: &Args, node: Option<&str>, format: Format) -> Result<bool> {
    let prefix = node.map(|node| format!("{node}  ")).unwrap_or_default();
    if batch.interrupted {
        output::warn_after(&prefix, "the watch was interrupted, so events may be lost");
    }
    if batch.lost > 0 {
        output::warn_after(&prefix, &format!("{} events were lost", batch.lost));
    }
    let mut text = String::new();
    for row in batch.events.iter().filter(|row| args.shows_event(row)) {
        text += &match format {
            Format::Text => plain(&(prefix.clone() + &line_of(row))),
            Format::Json => plain_json(&serde_json::to_string(&Tagged { node, row })?),
        };
        text.push('\n');
    }
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

#[derive(serde::Serialize)]
struct Tagged<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<&'a str>,
    #[serde(flatten)]
    row: &'a EventRow,
}

fn line_of(row: &EventRow) -> String {
    let mut parts = vec![
        row.time.strftime("%H:%M:%SZ").to_string(),
        format!("{:7}", row.verdict.name()),
        format!("{} {} -> {}", row.protocol, row.sender(), row.receiver()),
    ];
    parts.extend(match (row.route.as_str(), row.exit.as_str()) {
        ("", _) => None,
        (route, "") => Some(route.to_owned()),
        (route, exit) => Some(format!("{route} via {exit}")),
    });
    parts.extend(row.totals.map(|totals| {
        let (out, back) = (size(totals.bytes_out), size(totals.bytes_in));
        format!("{:.1}s, {out} out, {back} in", totals.seconds)
    }));
    if !row.reason.is_empty() {
        parts.push(format!("{}: {}", row.reason, row.message));
    }
    parts.join("  ")
}

//! `byway status`.

use std::process::ExitCode;

use anyhow::Result;
use byway_agent::views::{self, Node};
use byway_api::{relay::FailureCount, views::Status};
use byway_core::endpoints::devices::{Attach, Role};
use byway_ebpf::reason::Reason;
use byway_io::clock;

use super::output::{self, Format, plain};

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let status = views::status(node)?;
    output::show(format, &status, &text(&status))?;
    Ok(output::exit_code(status.ready))
}

pub fn text(status: &Status) -> String {
    let report = &status.report;
    let blockers = report.blockers.iter();
    let mut lines = Vec::from_iter(blockers.map(|it| format!("not ready: {}", plain(it))));
    lines.extend(report.problems.iter().map(output::problem_line));
    let notes = report.notes.iter();
    lines.extend(notes.map(|it| plain(&format!("note: {}: {}", it.place, it.text()))));
    if status.ready {
        lines.push(match &report.degraded_by[..] {
            [] => "ready".to_owned(),
            [only] => format!("ready, but degraded: {}", plain(&only.message)),
            [first, more @ ..] => format!(
                "ready, but degraded: {} (and {} more)",
                plain(&first.message),
                more.len()
            ),
        });
    }
    if let Some(age) = status.last_sync_age_seconds {
        lines.push(format!("synced   {age} s ago"));
    }
    if !status.in_force {
        return lines.join("\n");
    }
    let names = |role| plain(&output::some_of(&status.interfaces(role)));
    let hooks = match report.attach {
        Some(Attach::Tc) => "classic tc",
        _ => "tcx",
    };
    lines.push(format!("pods     {}", status.interfaces(Role::Pod).len()));
    lines.push(format!("uplinks  {}", names(Role::Uplink)));
    lines.push(format!("exits    {}", names(Role::Exit)));
    lines.push(format!("hooks    {hooks}"));
    lines.push(format!("flows    {} of {}", status.flows, status.max_flows));
    if status.relayed > 0 || !status.relay_failures.is_empty() {
        let (open, limit) = (status.relayed, status.max_relayed);
        lines.push(format!("relayed  {open} of {limit}"));
    }
    for (exit, by_cause) in &status.relay_failures {
        for FailureCount { count, last, .. } in by_cause.values() {
            let target = &last.attempt.target;
            let age = clock::unix_seconds().saturating_sub(last.at);
            lines.push(plain(&format!(
                "failed   {count} via {exit}, last to {target} {age} s ago: {}",
                last.failure
            )));
        }
    }
    for (reason, count) in &status.door_refusals {
        lines.push(format!("door     refused {count}: {}", plain(reason)));
    }
    for reason in Reason::ALL {
        if let Some(count @ 1..) = status.drops.get(reason.name()) {
            let (name, meaning) = (reason.name(), reason.meaning());
            lines.push(format!("dropped  {count} {name}: {meaning}"));
        }
    }
    lines.join("\n")
}

//! `byway status`.

use std::process::ExitCode;

use anyhow::Result;
use byway_agent::views::{
    Node,
    status::{Status, gather},
};
use byway_api::relay::Tally;
use byway_core::endpoints::devices::{Attach, Role};
use byway_ebpf::reason::Reason;
use byway_io::clock;

use super::output::{self, Format, plain};

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let status = gather(node)?;
    match format {
        Format::Json => output::print_json(&status)?,
        Format::Text => output::print(&lines(&status).join("\n"))?,
    }
    Ok(if status.ready {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

pub fn lines(status: &Status) -> Vec<String> {
    let report = &status.report;
    let mut lines: Vec<String> = report
        .blockers
        .iter()
        .map(|blocker| format!("not ready: {}", plain(blocker)))
        .collect();
    lines.extend(report.problems.iter().map(output::problem_line));
    if status.ready {
        lines.push("ready".to_owned());
    }
    if let Some(age) = status.last_sync_age_seconds {
        lines.push(format!("synced   {age} s ago"));
    }
    if !status.in_force {
        return lines;
    }
    let names = |role: Role| {
        report
            .interfaces
            .iter()
            .filter(|interface| interface.role == role)
            .map(|interface| plain(&interface.name))
            .collect::<Vec<_>>()
    };
    lines.push(format!("pods     {}", names(Role::Pod).len()));
    lines.push(format!(
        "uplinks  {}",
        output::some_of(&names(Role::Uplink))
    ));
    lines.push(format!("exits    {}", output::some_of(&names(Role::Exit))));
    lines.push(format!(
        "hooks    {}",
        if report.attach == Some(Attach::Tc) {
            "classic tc"
        } else {
            "tcx"
        }
    ));
    lines.push(format!("flows    {} of {}", status.flows, status.max_flows));
    if status.relayed > 0 || !status.relay_failures.is_empty() {
        lines.push(format!(
            "relayed  {} of {}",
            status.relayed, status.max_relayed
        ));
    }
    for (exit, tallies) in &status.relay_failures {
        for Tally { count, last, .. } in tallies.values() {
            let (target, age) = (
                &last.attempt.target,
                clock::unix_seconds().saturating_sub(last.at),
            );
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
            lines.push(format!(
                "dropped  {count} {}: {}",
                reason.name(),
                reason.meaning()
            ));
        }
    }
    lines
}

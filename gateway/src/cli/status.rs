//! `byway status`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use byway_core::layout::Role;
use byway_ebpf::reason::Reason;
use serde::Serialize;

use super::{
    Node,
    output::{self, Format, plain},
};
use crate::{
    clock,
    datapath::{Attach, Inspector, has_expired},
    report::Report,
};

#[derive(Serialize)]
struct Status {
    running: bool,
    ready: bool,
    /// Whether the kernel holds a datapath, with or without an agent.
    in_force: bool,
    #[serde(flatten)]
    report: Report,
    last_sync_age_seconds: Option<u64>,
    drops: BTreeMap<&'static str, u64>,
    flows: u64,
    max_flows: u32,
}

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

fn gather(node: &Node) -> Result<Status> {
    let (running, in_force) = (node.state.is_agent_running(), node.pins.are_in_use()?);
    let mut report: Report = node.state.read()?;
    if !running {
        let effect = if in_force {
            "the kernel carries on with its last routes"
        } else {
            "nothing is captured"
        };
        report.blockers = vec![format!(
            "no agent is running with {}; {effect}",
            node.state.path().display()
        )];
    } else if !in_force && report.blockers.is_empty() {
        report.blockers = vec![format!(
            "nothing is pinned in {}; give the --pin-dir that the agent uses",
            node.pins.root().display()
        )];
    }
    let ready = report.blockers.is_empty();
    let mut status = Status {
        running,
        ready,
        in_force,
        last_sync_age_seconds: report
            .last_sync_at
            .map(|at| clock::unix_seconds().saturating_sub(at)),
        report,
        drops: BTreeMap::new(),
        flows: 0,
        max_flows: 0,
    };
    if in_force {
        let kernel = Inspector::open(&node.pins)?;
        let (flows, now) = (kernel.flows()?, clock::now());
        flows.for_each(|_, flow| status.flows += u64::from(!has_expired(flow, now)))?;
        status.max_flows = flows.header()?.max_flows;
        status.drops = kernel
            .drops()?
            .into_iter()
            .map(|(reason, count)| (reason.name(), count))
            .collect();
    }
    Ok(status)
}

fn lines(status: &Status) -> Vec<String> {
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

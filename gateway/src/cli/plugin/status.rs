//! `kubectl byway status`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use byway_agent::views::status::Status;
use byway_config::problem::Problem;
use byway_core::endpoints::devices::Role;
use byway_kube::agents_client::AgentsClient;

use super::poll::{Answer, Poll, grouped};
use crate::{
    cli,
    cli::{
        output,
        output::{Format, plain},
    },
};

const HEADER: [&str; 8] = [
    "NODE", "STATE", "PODS", "FLOWS", "DROPPED", "SYNCED", "AGENT", "IMAGE",
];

pub async fn run(
    agents_client: &AgentsClient,
    only: &[String],
    format: Format,
) -> Result<ExitCode> {
    let poll = Poll::<Status>::take(agents_client, only, "/v1/status").await?;
    let ready = poll.nodes.iter().filter(|it| it.answer.ready).count();
    let all = poll.nodes.len() + poll.unanswered.len();
    match (format, &poll.nodes[..]) {
        (Format::Json, _) => output::print_json(&poll)?,
        (Format::Text, [node]) if only.len() == 1 => {
            output::print(&cli::status::lines(&node.answer).join("\n"))?;
        }
        (Format::Text, nodes) => {
            for line in troubles(&poll) {
                output::print(&line)?;
            }
            if !nodes.is_empty() {
                output::print_table(HEADER, nodes.iter().map(cells))?;
            }
            output::print(&format!("nodes ready: {ready} of {all}"))?;
        }
    }
    Ok(if ready == all {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Each once, with the nodes that have it.
fn troubles(poll: &Poll<Status>) -> Vec<String> {
    let mut lines: Vec<_> = poll.silences().iter().map(|it| plain(it)).collect();
    let reports = poll.nodes.iter().map(|it| (&*it.node, &it.answer.report));
    let blockers = (reports.clone())
        .flat_map(|(node, report)| report.blockers.iter().map(move |it| (it, node)));
    for (blocker, nodes) in grouped(blockers) {
        let nodes = poll.describe(&nodes);
        lines.push(plain(&format!("not ready: {blocker} (on {nodes})")));
    }
    let mut problems: BTreeMap<&Problem, Vec<&str>> = BTreeMap::new();
    for (node, report) in reports {
        for problem in &report.problems {
            problems.entry(problem).or_default().push(node);
        }
    }
    for (problem, nodes) in problems {
        let (line, nodes) = (output::problem_line(problem), poll.describe(&nodes));
        lines.push(format!("{line} (on {})", plain(&nodes)));
    }
    lines
}

fn cells(node: &Answer<Status>) -> [String; HEADER.len()] {
    let status = &node.answer;
    let interfaces = status.report.interfaces.iter();
    let dropped = status.drops.values().copied().fold(0, u64::saturating_add);
    [
        node.node.clone(),
        if status.ready { "ready" } else { "not ready" }.to_owned(),
        (interfaces.filter(|it| it.role == Role::Pod).count()).to_string(),
        format!("{} of {}", status.flows, status.max_flows),
        dropped.to_string(),
        (status.last_sync_age_seconds).map_or("-".to_owned(), |age| format!("{age}s ago")),
        node.agent.clone(),
        node.image.clone(),
    ]
}

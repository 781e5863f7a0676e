//! `kubectl byway status`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use byway_api::views::Status;
use byway_config::problem::Problem;
use byway_core::endpoints::devices::Role;

use super::replies::{Answer, Cluster, Replies, grouped};
use crate::cli::{
    self,
    output::{self, Format, plain},
};

const HEADER: [&str; 8] = [
    "NODE", "STATE", "PODS", "FLOWS", "DROPPED", "SYNCED", "AGENT", "IMAGE",
];

pub async fn run(cluster: &Cluster) -> Result<ExitCode> {
    let replies = cluster.ask_all::<Status>("/v1/status").await?;
    let ready = replies.nodes.iter().filter(|it| it.answer.ready).count();
    let degraded = replies.nodes.iter().filter(|it| it.answer.degraded).count();
    let all = replies.nodes.len() + replies.unanswered.len();
    match (cluster.format, &replies.nodes[..]) {
        (Format::Json, _) => output::print_json(&replies)?,
        (Format::Text, [node]) if cluster.only.len() == 1 => {
            output::print(&cli::status::text(&node.answer))?;
        }
        (Format::Text, nodes) => {
            for line in problems_of(&replies) {
                output::print(&line)?;
            }
            if !nodes.is_empty() {
                output::print_table(&HEADER, nodes.iter().map(cells))?;
            }
            output::print(&format!("nodes ready: {ready} of {all}"))?;
            if degraded > 0 {
                output::print(&format!("nodes degraded: {degraded}"))?;
            }
        }
    }
    Ok(output::exit_code(ready == all && degraded == 0))
}

/// Each once, with the nodes that have it.
fn problems_of(replies: &Replies<Status>) -> Vec<String> {
    let mut lines = Vec::from_iter(replies.unanswered_lines().iter().map(|it| plain(it)));
    let nodes = replies.nodes.iter();
    let reports = nodes.map(|it| (&*it.node, &it.answer.report));
    let blockers = (reports.clone())
        .flat_map(|(node, report)| report.blockers.iter().map(move |it| (it, node)));
    for (blocker, nodes) in grouped(blockers) {
        let nodes = replies.describe(&nodes);
        lines.push(plain(&format!("not ready: {blocker} (on {nodes})")));
    }
    let mut problems: BTreeMap<&Problem, Vec<&str>> = BTreeMap::new();
    for (node, report) in reports {
        for problem in &report.problems {
            problems.entry(problem).or_default().push(node);
        }
    }
    for (problem, nodes) in problems {
        let (line, nodes) = (output::problem_line(problem), replies.describe(&nodes));
        lines.push(format!("{line} (on {})", plain(&nodes)));
    }
    lines
}

fn cells(node: &Answer<Status>) -> Vec<String> {
    let status = &node.answer;
    let dropped = status.drops.values().copied().fold(0, u64::saturating_add);
    vec![
        node.node.clone(),
        status.state().to_owned(),
        status.interfaces(Role::Pod).len().to_string(),
        format!("{} of {}", status.flows, status.max_flows),
        dropped.to_string(),
        (status.last_sync_age_seconds).map_or("-".to_owned(), |age| format!("{age}s ago")),
        node.agent.clone(),
        node.image.clone(),
    ]
}

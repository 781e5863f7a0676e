//! `kubectl byway doctor`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use byway_api::{
    doctor::{Diagnosis, Finding},
    views::RouteRow,
};
use byway_config::problem::Problem;
use byway_core::codes;
use serde_json::json;

use super::replies::Cluster;
use crate::cli::{doctor::label_findings, output};

pub async fn run(cluster: &Cluster) -> Result<ExitCode> {
    let replies = cluster.ask_all::<Diagnosis>("/v1/doctor").await?;
    let silent = replies.unanswered_lines().into_iter().map(|line| {
        let problem = codes::error(codes::AGENT_UNREACHABLE, line);
        Finding::of("agents", problem, "look at that node's agent pod")
    });
    let mut of_cluster = Vec::from_iter(silent);
    of_cluster.extend(label_findings(cluster.client.unlabelled_configmaps().await));
    // The pods of a route may all be on the nodes that were not heard.
    if cluster.only.is_empty() && replies.unanswered.iter().all(|it| it.agent.is_none()) {
        of_cluster.extend(idle_routes(cluster).await?);
    }

    let mut nodes_by_problem = BTreeMap::<_, Vec<_>>::new();
    for node in &replies.nodes {
        for finding in node
            .answer
            .findings
            .iter()
            .filter(|it| it.grade.is_problem())
        {
            nodes_by_problem
                .entry(finding)
                .or_default()
                .push(&*node.node);
        }
    }
    let of_nodes = nodes_by_problem
        .into_iter()
        .map(|(finding, nodes)| Finding {
            message: format!("{} (on {})", finding.message, replies.describe(&nodes)),
            ..finding.clone()
        });
    let all = Diagnosis::of(of_nodes.chain(of_cluster).collect());
    let mut json = json!(replies);
    (json["ok"], json["findings"]) = (json!(all.ok), json!(all.findings));
    output::show(cluster.format, &json, &all.to_string())?;
    Ok(output::exit_code(all.ok))
}

async fn idle_routes(cluster: &Cluster) -> Result<Vec<Finding>> {
    let replies = cluster.ask_all::<Vec<RouteRow>>("/v1/routes").await?;
    let mut routes = BTreeMap::new();
    for row in replies.nodes.into_iter().flat_map(|it| it.answer) {
        let (is_idle, _) = routes
            .entry(row.label.id.clone())
            .or_insert((true, row.label.place.clone()));
        *is_idle &= row.selects_no_pod();
    }
    let idle = routes.into_iter().filter(|(_, (is_idle, _))| *is_idle);
    let finding = |(id, (_, place))| {
        let problem = Problem::warning(
            codes::ROUTE_SELECTS_NO_POD,
            place,
            format!("route `{id}` selects no pod"),
        );
        Finding::of(
            "selectors",
            problem,
            "check its `from`, unless its pods are yet to come",
        )
    };
    Ok(idle.map(finding).collect())
}

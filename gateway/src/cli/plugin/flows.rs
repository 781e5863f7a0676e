//! `kubectl byway flows`, and `flows -f`.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use byway_api::{events::Batch, views::FlowRow};
use byway_kube::agents_client::{AT_ONCE, Member};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, time::sleep};

use super::replies::Cluster;
use crate::cli::{
    flows::{Args, show},
    output::{self, Format, plain},
    tables::Row,
};

const BETWEEN_READS: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// New nodes and replaced pods are found this often.
const BETWEEN_NODE_LISTS: Duration = Duration::from_secs(5);

pub async fn run(cluster: &Cluster, args: &Args) -> Result<ExitCode> {
    if args.follow {
        return follow(cluster, args).await;
    }
    let mut replies = cluster.ask_all::<Vec<FlowRow>>("/v1/flows").await?;
    for node in &mut replies.nodes {
        node.answer.retain(|row| args.shows_flow(row));
    }
    if cluster.format == Format::Json {
        output::print_json(&replies)?;
    } else if !replies.nodes.is_empty() {
        let rows = replies.nodes.iter().flat_map(|node| {
            let cells = |row: &FlowRow| [vec![node.node.clone()], row.cells()].concat();
            node.answer.iter().map(cells)
        });
        output::print_table(&[&["NODE"], FlowRow::HEADER].concat(), rows)?;
    }
    Ok(replies.conclude())
}

/// Where the reading of one node stands.
struct Watch {
    member: Member,
    /// It outlasts the agent, as the events do.
    cursor: Option<String>,
    is_silent: bool,
}

async fn follow(cluster: &Cluster, args: &Args) -> Result<ExitCode> {
    // Silent nodes take turns among themselves, so that they hold up no other.
    let turns = &[Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE)];
    let read = |watch: Watch| async move {
        if watch.is_silent {
            sleep(AFTER_FAILURE).await;
        } else if watch.cursor.is_some() {
            sleep(BETWEEN_READS).await;
        }
        let _turn = turns[usize::from(watch.is_silent)].acquire().await;
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(watch.cursor.iter().map(|cursor| ("after", cursor)))
            .finish();
        let path = format!("/v1/events?{query}");
        let reply = cluster.ask::<Batch>(&watch.member, &path).await;
        (watch, reply)
    };
    let next_node_list = || {
        Box::pin(async {
            sleep(BETWEEN_NODE_LISTS).await;
            cluster.client.node_list(&cluster.only).await
        })
    };
    let (mut node_list, mut renewal) = (Some(cluster.members().await?), next_node_list());
    // `None` for a node that has gone, until its last read ends.
    let mut members: BTreeMap<String, Option<Member>> = BTreeMap::new();
    let mut reads = FuturesUnordered::new();
    loop {
        if let Some(now) = node_list.take() {
            members.values_mut().for_each(|member| *member = None);
            for member in now {
                if (members.insert(member.node.clone(), Some(member.clone()))).is_none() {
                    reads.push(read(Watch {
                        member,
                        cursor: None,
                        is_silent: false,
                    }));
                }
            }
        }
        let (mut watch, reply) = tokio::select! {
            Some(done) = reads.next() => done,
            renewed = &mut renewal => {
                // If the API server is in trouble, the reads say so.
                (node_list, renewal) = (renewed.ok().map(|it| it.members), next_node_list());
                continue;
            }
        };
        let node = watch.member.node.clone();
        match reply {
            Ok(batch) => {
                if watch.cursor.is_none() || watch.is_silent {
                    eprintln!("following {}", plain(&node));
                }
                if !show(&batch, args, Some(&node), cluster.format)? {
                    return Ok(ExitCode::SUCCESS);
                }
                (watch.cursor, watch.is_silent) = (Some(batch.next), false);
            }
            Err(failure) if failure.is_forbidden() => bail!("{failure}"),
            Err(failure) => {
                if !watch.is_silent {
                    output::warn(&format!("no answer from {node}: {failure}"));
                }
                watch.is_silent = true;
            }
        }
        match members.get(&node).cloned().flatten() {
            Some(member) => reads.push(read(Watch { member, ..watch })),
            None => drop(members.remove(&node)),
        }
    }
}

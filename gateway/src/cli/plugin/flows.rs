//! `kubectl byway flows`, and `flows -f`.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use byway_agent::views::{events::Batch, flows::Row};
use byway_kube::agents_client::{AT_ONCE, AgentsClient, Member, NodeList};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, time::sleep};

use super::poll::{Poll, ask};
use crate::{
    cli,
    cli::{
        follow::{Args, show},
        output,
        output::{Format, plain},
    },
};

const BETWEEN_READS: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// New nodes and replaced pods are found this often.
const BETWEEN_NODE_LISTS: Duration = Duration::from_secs(5);

pub async fn run(
    agents_client: &AgentsClient,
    only: &[String],
    args: &Args,
    format: Format,
) -> Result<ExitCode> {
    if args.follow {
        return follow(agents_client, only, args, format).await;
    }
    let mut poll = Poll::<Vec<Row>>::take(agents_client, only, "/v1/flows").await?;
    for node in &mut poll.nodes {
        node.answer.retain(|row| args.shows_flow(row));
    }
    if format == Format::Json {
        output::print_json(&poll)?;
    } else if !poll.nodes.is_empty() {
        let rows = poll.nodes.iter().flat_map(|node| {
            let cells = |row| {
                [node.node.clone()]
                    .into_iter()
                    .chain(cli::flows::cells(row))
            };
            node.answer.iter().map(cells)
        });
        output::print_table(["NODE"].into_iter().chain(cli::flows::HEADER), rows)?;
    }
    Ok(poll.conclude())
}

/// Where the reading of one node stands.
struct Watch {
    member: Member,
    /// It outlasts the agent, as the events do.
    cursor: Option<String>,
    is_silent: bool,
}

async fn follow(
    agents_client: &AgentsClient,
    only: &[String],
    args: &Args,
    format: Format,
) -> Result<ExitCode> {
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
        let reply =
            ask::<Batch>(agents_client, &watch.member, &format!("/v1/events?{query}")).await;
        (watch, reply)
    };
    let next_node_list = || {
        Box::pin(async {
            sleep(BETWEEN_NODE_LISTS).await;
            agents_client.node_list(only).await
        })
    };
    let first = agents_client.node_list(only).await?;
    if let Some(gap) = &first.gap {
        output::warn(gap);
    }
    let (mut node_list, mut renewal) = (Some(first), next_node_list());
    // `None` for a node that has gone, until its last read ends.
    let mut members: BTreeMap<String, Option<Member>> = BTreeMap::new();
    let mut reads = FuturesUnordered::new();
    loop {
        if let Some(NodeList { members: now, .. }) = node_list.take() {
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
                (node_list, renewal) = (renewed.ok(), next_node_list());
                continue;
            }
        };
        let node = watch.member.node.clone();
        match reply {
            Ok(batch) => {
                if watch.cursor.is_none() || watch.is_silent {
                    eprintln!("following {}", plain(&node));
                }
                if !show(&batch, args, Some(&node), format)? {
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

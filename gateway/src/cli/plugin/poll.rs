//! One question, put to many nodes.

use std::process::ExitCode;

use anyhow::{Result, bail};
use byway_kube::agents_client::{AT_ONCE, AgentsClient, Failure, Member};
use futures::{StreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};

use crate::cli::{output, output::some_of};

/// This is the JSON that users see.
#[derive(Serialize)]
pub struct Poll<T> {
    pub nodes: Vec<Answer<T>>,
    pub unanswered: Vec<Silence>,
}

#[derive(Serialize)]
pub struct Answer<T> {
    pub node: String,
    pub agent: String,
    pub image: String,
    pub answer: T,
}

#[derive(Serialize)]
pub struct Silence {
    pub node: String,
    /// Its pod, if it has one.
    pub agent: Option<String>,
    pub reason: String,
}

pub async fn ask<T: DeserializeOwned>(
    agents_client: &AgentsClient,
    member: &Member,
    path: &str,
) -> Result<T, Failure> {
    let agent = member.agent.as_ref().map_err(Failure::other)?;
    agents_client.ask(agent, path).await
}

impl<T: DeserializeOwned> Poll<T> {
    /// Of the nodes in `only`, or else of all.
    pub async fn take(agents_client: &AgentsClient, only: &[String], path: &str) -> Result<Self> {
        let node_list = agents_client.node_list(only).await?;
        if let Some(gap) = &node_list.gap {
            output::warn(gap);
        }
        let mut poll = Self {
            nodes: Vec::new(),
            unanswered: Vec::new(),
        };
        // Unordered, so that a slow node holds only its own place.
        let mut replies = stream::iter(node_list.members)
            .map(|member| async { (ask(agents_client, &member, path).await, member) })
            .buffer_unordered(AT_ONCE);
        while let Some((reply, Member { node, agent })) = replies.next().await {
            let (agent, image) = agent.map(|it| (it.pod, it.image)).ok().unzip();
            match reply {
                Ok(answer) => poll.nodes.push(Answer {
                    node,
                    agent: agent.unwrap_or_default(),
                    image: image.unwrap_or_default(),
                    answer,
                }),
                Err(failure) if failure.is_forbidden() => bail!("{failure}"),
                Err(failure) => poll.unanswered.push(Silence {
                    node,
                    agent,
                    reason: failure.message,
                }),
            }
        }
        poll.nodes.sort_by(|a, b| a.node.cmp(&b.node));
        poll.unanswered.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(poll)
    }
}

impl<T> Poll<T> {
    /// A line for each reason.
    pub fn silences(&self) -> Vec<String> {
        let reasons = self.unanswered.iter().map(|it| (&it.reason, &*it.node));
        let line =
            |(reason, nodes): (_, Vec<_>)| format!("no answer from {}: {reason}", nodes.join(","));
        grouped(reasons).into_iter().map(line).collect()
    }

    /// Names the silent nodes. Fails if an agent's part is missing, or if there is no part at all.
    pub fn conclude(&self) -> ExitCode {
        for line in self.silences() {
            output::warn(&line);
        }
        if self.nodes.is_empty() || self.unanswered.iter().any(|it| it.agent.is_some()) {
            return ExitCode::FAILURE;
        }
        ExitCode::SUCCESS
    }

    /// For a table's cell.
    pub fn describe(&self, nodes: &[&str]) -> String {
        match nodes.len() {
            count @ 2.. if count == self.nodes.len() => format!("all {count}"),
            _ => some_of(nodes),
        }
    }
}

/// The values of each key, in the order in which they came.
pub fn grouped<K: PartialEq, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

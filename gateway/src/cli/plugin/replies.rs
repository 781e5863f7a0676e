//! Asking the agents of many nodes one question.

use std::process::ExitCode;

use anyhow::{Result, bail};
use byway_kube::agents_client::{AT_ONCE, AgentsClient, Failure, Member};
use futures::{StreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};

use crate::cli::output::{self, Format, some_of};

/// What the global flags give every command.
pub struct Cluster {
    pub client: AgentsClient,
    /// The nodes of `--node`. Empty: all.
    pub only: Vec<String>,
    pub format: Format,
}

/// This is the JSON that users see.
#[derive(Serialize)]
pub struct Replies<T> {
    pub nodes: Vec<Answer<T>>,
    pub unanswered: Vec<Unanswered>,
}

#[derive(Serialize)]
pub struct Answer<T> {
    pub node: String,
    pub agent: String,
    pub image: String,
    pub answer: T,
}

#[derive(Serialize)]
pub struct Unanswered {
    pub node: String,
    /// Its pod, if it has one.
    pub agent: Option<String>,
    pub reason: String,
}

impl Cluster {
    pub async fn members(&self) -> Result<Vec<Member>> {
        let node_list = self.client.node_list(&self.only).await?;
        for warning in node_list.gap.iter().chain(&node_list.failed_successors) {
            output::warn(warning);
        }
        Ok(node_list.members)
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        member: &Member,
        path: &str,
    ) -> Result<T, Failure> {
        let agent = member.agent.as_ref().map_err(Failure::other)?;
        self.client.ask(agent, path).await
    }

    pub async fn ask_all<T: DeserializeOwned>(&self, path: &str) -> Result<Replies<T>> {
        let mut replies = Replies {
            nodes: Vec::new(),
            unanswered: Vec::new(),
        };
        // Unordered, so that a slow node holds only its own place.
        let mut pending = stream::iter(self.members().await?)
            .map(|member| async { (self.ask(&member, path).await, member) })
            .buffer_unordered(AT_ONCE);
        while let Some((reply, Member { node, agent })) = pending.next().await {
            let (agent, image) = agent.map(|it| (it.pod, it.image)).ok().unzip();
            match reply {
                Ok(answer) => replies.nodes.push(Answer {
                    node,
                    agent: agent.unwrap_or_default(),
                    image: image.unwrap_or_default(),
                    answer,
                }),
                Err(failure) if failure.is_forbidden() => bail!("{failure}"),
                Err(failure) => replies.unanswered.push(Unanswered {
                    node,
                    agent,
                    reason: failure.message,
                }),
            }
        }
        replies.nodes.sort_by(|a, b| a.node.cmp(&b.node));
        replies.unanswered.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(replies)
    }
}

impl<T> Replies<T> {
    /// A line for each reason.
    pub fn unanswered_lines(&self) -> Vec<String> {
        let reasons = self.unanswered.iter().map(|it| (&it.reason, &*it.node));
        let line =
            |(reason, nodes): (_, Vec<_>)| format!("no answer from {}: {reason}", nodes.join(","));
        grouped(reasons).into_iter().map(line).collect()
    }

    /// Names the silent nodes. Fails if an agent's part is missing, or if there is no part at all.
    pub fn conclude(&self) -> ExitCode {
        for line in self.unanswered_lines() {
            output::warn(&line);
        }
        let is_partial = self.unanswered.iter().any(|it| it.agent.is_some());
        output::exit_code(!self.nodes.is_empty() && !is_partial)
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

//! `kubectl byway routes`, `exits` and `names`: a row for each version that some node has.

use std::{collections::BTreeSet, mem, process::ExitCode};

use anyhow::Result;
use byway_api::views::{ExitRow, NameRow, RouteRow};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    compare::{Comparable, fold},
    replies::Cluster,
};
use crate::cli::{
    output::{self, Format, plain},
    tables::Row,
};

pub async fn run<T: Comparable + Row + DeserializeOwned>(
    cluster: &Cluster,
    path: &str,
) -> Result<ExitCode> {
    let mut replies = cluster.ask_all::<Vec<T>>(path).await?;
    let json = (cluster.format == Format::Json).then(|| json!(replies));
    let answers = replies.nodes.iter_mut().map(|it| mem::take(&mut it.answer));
    let answers: Vec<_> = answers.collect();
    let folded = fold((replies.nodes.iter().map(|it| &*it.node).zip(answers)).collect());
    if let Some(mut json) = json {
        json["disagreements"] = json!(folded.disagreements);
        output::print_json(&json)?;
    } else if !replies.nodes.is_empty() {
        let rows = folded.rows.iter().map(|(row, nodes)| {
            let mut cells = row.cells();
            cells.insert(1, replies.describe(nodes));
            cells
        });
        let mut header = T::HEADER.to_vec();
        header.insert(1, "NODES");
        output::print_table(&header, rows)?;
        for disagreement in &folded.disagreements {
            output::print(&plain(&format!("nodes disagree on {disagreement}")))?;
        }
    }
    Ok(replies.conclude())
}

impl Comparable for RouteRow {
    fn subject(&self) -> String {
        format!("route {}", self.label.id)
    }

    /// Not the prefixes in the kernel: each node spares its own addresses, and learns its own names.
    fn common(&self) -> Value {
        let mut label = json!(self.label);
        // A route that has only moved is the same, and `to` has the server in it.
        (label["place"], label["to_server"]) = (Value::Null, Value::Null);
        label
    }

    fn merge(&mut self, other: Self) {
        unite(&mut self.destinations, other.destinations);
        self.pods = self.pods.zip(other.pods).map(|(a, b)| a.saturating_add(b));
        for (sum, more) in [
            (&mut self.flows, other.flows),
            (&mut self.refused, other.refused),
            (&mut self.volume.bytes_out, other.volume.bytes_out),
            (&mut self.volume.bytes_in, other.volume.bytes_in),
        ] {
            *sum = sum.saturating_add(more);
        }
    }

    fn is_expected_everywhere(&self) -> bool {
        self.label.nodes == Default::default()
    }
}

impl Comparable for ExitRow {
    fn subject(&self) -> String {
        format!("exit {}", self.name)
    }

    fn common(&self) -> Value {
        json!({
            "state": self.state(),
            "why_down": self.why_down,
            "interface": self.interface,
            "proxy": self.proxy,
            "exclusive": self.exclusive,
            "mtu": self.mtu,
            "login": self.facts.login,
        "gateways": self.facts.gateway.as_ref().map(|it| Vec::from_iter(it.gateways.iter().map(|it| (&it.member.node, it.state)))),
        })
    }

    /// Of the times, the earliest is kept: that is the one to worry about.
    fn merge(&mut self, other: Self) {
        unite(&mut self.addresses, other.addresses);
        self.flows = self.flows.saturating_add(other.flows);
        self.forwarded = self
            .forwarded
            .into_iter()
            .chain(other.forwarded)
            .reduce(u64::saturating_add);
        let (own, other) = (&mut self.facts, other.facts);
        if let Some((own, other)) = own.gateway.as_mut().zip(other.gateway) {
            unite(&mut own.addresses, other.addresses);
        }
        let earlier = |a: Option<i64>, b| a.into_iter().chain(b).min();
        own.key_expires_at = earlier(own.key_expires_at, other.key_expires_at);
        own.last_handshake_at = earlier(own.last_handshake_at, other.last_handshake_at);
        own.key_file
            .take_if(|it| Some(&*it) != other.key_file.as_ref());
    }
}

impl Comparable for NameRow {
    fn subject(&self) -> String {
        match self.route.as_str() {
            "" => format!("name {}", self.name),
            route => format!("name {} of route {route}", self.name),
        }
    }

    /// A virtual IP means something only on its own node.
    fn common(&self) -> Value {
        let addresses = if self.is_virtual {
            &self.targets
        } else {
            &self.addresses
        };
        let addresses = BTreeSet::from_iter(addresses);
        json!({"addresses": addresses, "virtual": self.is_virtual, "resolver": self.resolver})
    }

    fn merge(&mut self, other: Self) {
        unite(&mut self.addresses, other.addresses);
        unite(&mut self.retired, other.retired);
        self.expires_in_seconds = self.expires_in_seconds.max(other.expires_in_seconds);
    }

    /// A name under a wildcard is known only where a pod has asked for it.
    fn is_expected_everywhere(&self) -> bool {
        self.expires_in_seconds.is_none() && self.nodes.is_empty()
    }
}

fn unite<T: Ord>(items: &mut Vec<T>, more: Vec<T>) {
    items.extend(more);
    items.sort();
    items.dedup();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded<T: Comparable + DeserializeOwned>(nodes: [Value; 2]) -> (Vec<T>, Vec<String>) {
        let rows = nodes.map(|rows| serde_json::from_value(rows).unwrap());
        let folded = fold(["a", "b"].into_iter().zip(rows).collect());
        let lines = folded.disagreements.iter().map(ToString::to_string);
        let rows = folded.rows.into_iter().map(|(row, _)| row);
        (rows.collect(), lines.collect())
    }

    #[test]
    fn learned_names_virtual_ips_and_order_are_no_disagreement() {
        let virtual_ip = |address| json!({"name": "v", "virtual": true, "addresses": [address], "targets": ["10.0.0.1"]});
        let (rows, lines) = folded::<NameRow>([
            json!([
                {"name": "learned", "expires_in_seconds": 5},
                {"name": "on-some", "nodes": "pool=ci"},
                {"name": "two", "addresses": ["10.0.0.1", "10.0.0.2"]},
                {"name": "moved", "addresses": ["10.0.0.1"]},
                virtual_ip("198.18.0.1"),
            ]),
            json!([
                {"name": "two", "addresses": ["10.0.0.2", "10.0.0.1"]},
                {"name": "moved", "addresses": ["10.0.0.9"]},
                virtual_ip("198.18.0.2"),
            ]),
        ]);
        assert_eq!(rows.len(), 6);
        assert_eq!(
            lines,
            ["name moved: addresses 10.0.0.1 on a; addresses 10.0.0.9 on b"]
        );
    }

    #[test]
    fn an_exit_keeps_its_earliest_expiry_and_no_count_overflows() {
        let exit = |expiry, file| json!([{"name": "t", "flows": u64::MAX, "key_expires_at": expiry, "key_file": file}]);
        let (rows, lines) = folded::<ExitRow>([exit(9, "a.conf"), exit(4, "b.conf")]);
        assert_eq!((rows.len(), lines.len()), (1, 0));
        let (facts, flows) = (&rows[0].facts, rows[0].flows);
        assert_eq!(
            (facts.key_expires_at, &facts.key_file, flows),
            (Some(4), &None, u64::MAX)
        );
    }
}

//! The flow log's metrics, and those by namespace.

use std::collections::BTreeMap;

use anyhow::Result;
use byway_api::flow_log::{Progress, bounded};
use byway_core::endpoints::identity::Identities;

use super::sheet::Sheet;
use crate::views::Node;

pub fn add(sheet: &mut Sheet, node: &Node) -> Result<()> {
    let (identities, progress): (Identities, Progress) = (node.state.read()?, node.state.read()?);
    let mut open = BTreeMap::<String, u64>::new();
    // Traffic alone adds no series.
    for namespace in identities.namespaces().chain([""]) {
        bounded(&mut open, namespace);
    }
    for (generation, count) in &node.flow_stats()?.open_by_sender {
        let namespace = identities.pod_of(*generation).map(|it| &*it.namespace);
        *bounded(&mut open, namespace.unwrap_or_default()) += count;
    }
    for (namespace, count) in &open {
        sheet
            .gauge(
                "namespace_open_flows",
                "Flows that are open now, by the pod's `namespace`.",
            )
            .set(&[("namespace", namespace)], *count);
    }
    if progress.cursor.is_empty() {
        return Ok(());
    }
    sheet
        .counter("flow_log_records", "Records written to the flow log.")
        .set(&[], progress.written);
    sheet
        .counter(
            "flow_log_lost",
            "Events that the flow log missed, and records that it could not write.",
        )
        .set(&[], progress.lost);
    for (namespace, usage) in &progress.namespaces {
        let namespace = ("namespace", &**namespace);
        for (verdict, count) in &usage.flows {
            sheet
                .counter(
                    "namespace_flows",
                    "With the flow log: flows that have ended, by `namespace` and `verdict`.",
                )
                .set(&[namespace, ("verdict", verdict)], *count);
        }
        sheet
            .counter(
                "namespace_bytes",
                "With the flow log: the bytes of those flows, by `namespace` and `direction`.",
            )
            .set(&[namespace, ("direction", "out")], usage.bytes_out)
            .set(&[namespace, ("direction", "in")], usage.bytes_in);
    }
    Ok(())
}

//! `/metrics`. No label names a pod, an address or a DNS name that traffic brought.

mod counters;
mod namespaces;
mod sheet;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use byway_api::{
    basis::Definitions,
    views::{ExitRow, Status},
};
use byway_config::{Standing, ids::id_of, problem::Severity};
use byway_core::{
    endpoints::devices::Role,
    exits::{Facts, gateway::State},
};
use hyper::body::Bytes;
use tokio::sync::Mutex;

pub use self::sheet::CONTENT_TYPE;
use self::{counters::Counters, sheet::Sheet};
use crate::views::{self, Cached, Node};

#[derive(Default)]
pub struct Metrics {
    counters: Mutex<Counters>,
    text: Cached<Bytes>,
}

impl Metrics {
    pub async fn scrape(&self, node: &Node) -> Result<Bytes> {
        let text = self.text.get_or_await(async {
            let (mut sheet, status) = (Sheet::default(), views::status(node)?);
            of_agent(&mut sheet, &status);
            if status.in_force {
                of_datapath(&mut sheet, &status);
                of_relay(&mut sheet, &status);
                of_routes(&mut sheet, node, &mut *self.counters.lock().await)?;
                namespaces::add(&mut sheet, node)?;
                of_exits(&mut sheet, &views::exits(node).await?);
            }
            Ok(sheet.into_text()?.into())
        });
        text.await.map(Arc::unwrap_or_clone)
    }
}

fn of_agent(sheet: &mut Sheet, status: &Status) {
    let report = &status.report;
    sheet
        .gauge("build_info", "Always 1, with the agent's `version`.")
        .set(&[("version", env!("CARGO_PKG_VERSION"))], true);
    sheet
        .gauge("ready", "1 if the agent is ready, otherwise 0.")
        .set(&[], status.ready);
    sheet
        .gauge(
            "degraded",
            "1 if a route is broken or has no exit up, or a proxy refuses byway, otherwise 0.",
        )
        .set(&[], status.degraded);
    for (severity, word) in [(Severity::Error, "error"), (Severity::Warning, "warning")] {
        let problems = report.problems.iter().filter(|it| it.severity == severity);
        sheet
            .gauge("problems", "Problems in `byway status`, by `severity`.")
            .set(&[("severity", word)], problems.count() as u64);
    }
    sheet
        .gauge(
            "config_revision",
            "Increases each time that an edit reaches the kernel.",
        )
        .set(&[], report.revision);
    sheet
        .counter(
            "virtual_ip_refusals",
            "DNS queries for which no virtual IP was free.",
        )
        .set(&[], report.virtual_ip_refusals);
    let last_sync = sheet.gauge(
        "last_sync_timestamp_seconds",
        "When the agent was last in sync with the API server.",
    );
    if let Some(at) = report.last_sync_at {
        last_sync.set(&[], at);
    }
}

fn of_datapath(sheet: &mut Sheet, status: &Status) {
    let interfaces = status.report.interfaces.iter();
    sheet.gauge("pods", "Pod interfaces that have hooks.").set(
        &[],
        interfaces.filter(|it| it.role == Role::Pod).count() as u64,
    );
    sheet
        .gauge("open_flows", "Flows that are open now.")
        .set(&[], status.flows);
    sheet
        .gauge("max_flows", "The size of the flow table.")
        .set(&[], status.max_flows);
    for (reason, count) in &status.drops {
        sheet
            .counter("drops", "Packets dropped or refused, by `reason`.")
            .set(&[("reason", reason)], *count);
    }
}

fn of_relay(sheet: &mut Sheet, status: &Status) {
    sheet
        .gauge("relay_connections", "Proxied connections open now.")
        .set(&[], status.relayed);
    sheet
        .gauge(
            "relay_max_connections",
            "The most proxied connections that can be open at once.",
        )
        .set(&[], status.max_relayed);
    for (reason, count) in &status.door_refusals {
        sheet
            .counter(
                "door_refusals",
                "Connections that the explicit proxy refused, by `reason`.",
            )
            .set(&[("reason", reason)], *count);
    }
    for (exit, counts) in &status.relay_failures {
        for (cause, stats) in counts {
            sheet
                .counter(
                    "relay_failures",
                    "Proxied connections that failed, by `exit` and `cause`.",
                )
                .set(
                    &[("exit", exit), ("cause", &cause.to_string())],
                    stats.count,
                );
        }
    }
}

fn of_routes(sheet: &mut Sheet, node: &Node, counters: &mut Counters) -> Result<()> {
    let (defined, flow_stats): (Definitions, _) = (node.state.read()?, node.flow_stats()?);
    for (standing, word) in [
        (Standing::Current, "current"),
        (Standing::LastGood, "last_good"),
        (Standing::Broken, "broken"),
    ] {
        let routes = defined.routes.iter().filter(|it| it.standing == standing);
        sheet
            .gauge(
                "routes",
                "Routes, by `standing`: current, last_good or broken.",
            )
            .set(&[("standing", word)], routes.count() as u64);
    }
    let counts: BTreeMap<_, _> = (defined.routes.iter())
        .filter_map(|route| Some((&*route.id, flow_stats.routes.get(&id_of(&route.id))?)))
        .collect();
    for line in counters.update(&counts) {
        let [flows, refused, packets_out, bytes_out, packets_in, bytes_in] = line.counts;
        let route = ("route", line.route);
        let (out, back) = ([route, ("direction", "out")], [route, ("direction", "in")]);
        sheet
            .gauge("route_open_flows", "Flows that are open now, by `route`.")
            .set(&[route], line.open);
        sheet
            .counter("route_flows", "Flows opened, by `route`.")
            .set(&[route], flows);
        sheet
            .counter("route_refused", "Packets refused, by `route`.")
            .set(&[route], refused);
        sheet
            .counter(
                "route_packets",
                "Packets forwarded, by `route` and `direction`: out or in.",
            )
            .set(&out, packets_out)
            .set(&back, packets_in);
        sheet
            .counter(
                "route_bytes",
                "Bytes forwarded, with IP headers, by `route` and `direction`: out or in.",
            )
            .set(&out, bytes_out)
            .set(&back, bytes_in);
    }
    Ok(())
}

fn of_exits(sheet: &mut Sheet, rows: &[ExitRow]) {
    for row in rows {
        let exit = [("exit", &*row.name)];
        sheet
            .gauge("exit_up", "1 if the `exit` is up, otherwise 0.")
            .set(&exit, row.up);
        sheet
            .gauge("exit_open_flows", "Flows that are open now, by `exit`.")
            .set(&exit, row.flows);
    }
    let gateways = || {
        rows.iter().flat_map(|row| {
            row.facts
                .gateway
                .iter()
                .flat_map(|it| &it.gateways)
                .map(move |it| (&*row.name, it))
        })
    };
    let metric = sheet.gauge(
        "gateway_up",
        "1 if the `gateway` of the `exit` answers this node and is ready, otherwise 0.",
    );
    for (exit, it) in gateways() {
        metric.set(
            &[("exit", exit), ("gateway", &it.member.node)],
            !matches!(it.state, State::Silent | State::Unready),
        );
    }
    let metric = sheet.gauge("gateway_address_info", "Always 1. Servers see the `address` for this node's flows through that `gateway` of the `exit`.");
    for (exit, it) in gateways() {
        for address in &it.addresses {
            metric.set(
                &[
                    ("exit", exit),
                    ("gateway", &it.member.node),
                    ("address", &address.to_string()),
                ],
                true,
            );
        }
    }
    let metric = sheet.gauge(
        "gateway_forwarded_flows",
        "Flows that this node forwards as a gateway now, by `exit`.",
    );
    for row in rows.iter().filter(|it| it.facts.gateway.is_some()) {
        metric.set(&[("exit", &row.name)], row.forwarded.unwrap_or(0));
    }
    let mut times = |name, help, time: fn(&Facts) -> Option<i64>| {
        let metric = sheet.gauge(name, help);
        for row in rows {
            if let Some(at) = time(&row.facts).and_then(|at| u64::try_from(at).ok()) {
                metric.set(&[("exit", &row.name)], at);
            }
        }
    };
    times(
        "exit_key_expiry_timestamp_seconds",
        "When the Tailscale key of the `exit` expires, if it does.",
        |it| it.key_expires_at,
    );
    times(
        "exit_last_handshake_timestamp_seconds",
        "When the WireGuard `exit` last completed a handshake.",
        |it| it.last_handshake_at,
    );
}

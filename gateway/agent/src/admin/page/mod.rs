//! The status page. Every link in it is relative, so it works under any prefix.

mod format;
mod graph;
mod nodes;
mod picture;
mod sections;

use std::sync::Arc;

use anyhow::Result;
use byway_api::{
    basis::Definitions,
    text::plain,
    views::{RouteLabel, Status},
};
use byway_config::problem::{Place, Severity};
use hyper::http::request::Parts;
use maud::{DOCTYPE, Markup, html};
use tokio::sync::Mutex;

use self::{
    graph::Graph,
    nodes::{Nodes, Proxied},
};
use super::Shared;
use crate::views::{self, Cached, Node, events, flows::Meter};

/// The type and the content.
pub fn asset(file: &str) -> Option<(&'static str, &'static str)> {
    Some(match file {
        "page.css" => ("text/css; charset=utf-8", include_str!("page.css")),
        "page.js" => ("text/javascript; charset=utf-8", include_str!("page.js")),
        "icon.svg" => ("image/svg+xml", include_str!("icon.svg")),
        _ => return None,
    })
}

#[derive(Default)]
pub struct Page {
    meter: Mutex<Meter>,
    live: Cached<Live>,
    nodes: Nodes,
}

/// The parts that the script renews.
struct Live {
    summary: Markup,
    overview: Markup,
    details: Markup,
}

pub async fn render(request: &Parts, shared: &Arc<Shared>) -> Result<String> {
    let own = Arc::clone(shared);
    let job = async move { own.page.live.get_or_await(own.page.gather(&own.node)).await };
    let live = shared.worker.run(job).await?;
    let forwarded_uri = request.headers.get("x-forwarded-uri");
    let proxied = forwarded_uri.and_then(|uri| Proxied::parse(uri.to_str().ok()?));
    let menu = match proxied.zip(shared.namespace.get()) {
        Some((here, namespace)) => shared.page.nodes.menu(namespace, &here).await,
        None => Markup::default(),
    };
    let explain_box = sections::explain_box(&request.uri, shared).await;
    let name = plain(&shared.node_name);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "byway on " (name) }
                link rel="icon" href="icon.svg";
                link rel="stylesheet" href="page.css";
                script type="module" src="page.js" {}
            }
            body {
                header {
                    img src="icon.svg" alt="" width="28" height="28";
                    h1 { "byway " span .quiet { "on " (name) } }
                    div #summary data-live { (live.summary) }
                }
                (menu)
                main {
                    div { p #silence .problem.bad role="alert" {
                        b { "No answer from the agent." } " This is its last state; still trying."
                    } }
                    div #overview data-live { (live.overview) }
                    (explain_box)
                    div #details data-live { (live.details) }
                }
            }
        }
    };
    Ok(page.into_string())
}

impl Page {
    async fn gather(&self, node: &Node) -> Result<Live> {
        let status = views::status(node)?;
        let mut live = Live {
            summary: summary(&status),
            overview: problems(&status),
            details: Markup::default(),
        };
        if !status.in_force {
            return Ok(live);
        }
        let Definitions { routes, .. } = node.state.read()?;
        let routes: Vec<_> = routes.iter().map(RouteLabel::from).collect();
        let exits = views::exits(node).await?;
        let traffic = self.meter.lock().await.read(node)?;
        let refusals = events::recent_refusals(node)?;
        let interfaces = &status.report.interfaces;
        let graph = Graph::of(interfaces, &routes, &exits, &traffic, &refusals);
        live.overview = html! {
            (live.overview)
            section { (picture::draw(&graph, traffic.span)) }
        };
        live.details = html! {
            (sections::refusals(&status, &refusals))
            (sections::routes(&routes, &*node.flow_stats()?))
        };
        Ok(live)
    }
}

fn summary(status: &Status) -> Markup {
    html! {
        span .badge.bad[!status.ready || status.degraded] { (status.state()) }
        span .quiet {
            @if status.in_force { (status.flows) " of " (status.max_flows) " flows · " }
            @if let Some(age) = status.last_sync_age_seconds { "synced " (age) " s ago · " }
            "version " (env!("CARGO_PKG_VERSION"))
        }
    }
}

fn problems(status: &Status) -> Markup {
    const SHOWN: usize = 20;
    let report = &status.report;
    html! {
        @for blocker in &report.blockers {
            p .problem.bad { b { "Not ready: " } (format::message(blocker)) }
        }
        @for problem in report.problems.iter().take(SHOWN) {
            @let is_error = problem.severity == Severity::Error;
            p .problem.bad[is_error].doubtful[!is_error] {
                b { @if is_error { "Error: " } @else { "Warning: " } }
                (format::message(&problem.text()))
                @if problem.place != Place::default() {
                    " " span .quiet { "(" (plain(&problem.place.to_string())) ")" }
                }
            }
        }
        @if report.problems.len() > SHOWN {
            p .problem.doubtful { (report.problems.len() - SHOWN) " more: see " code { "byway status" } }
        }
    }
}

//! The explain box and the tables below the picture.

use byway_api::{
    events::EventRow,
    text::{plain, size},
    views::{RouteLabel, Status},
};
use byway_config::ids::id_of;
use byway_ebpf::reason::Reason;
use hyper::Uri;
use jiff::Timestamp;
use maud::{Markup, html};

use super::format;
use crate::{
    admin::{Shared, explain::Question},
    views::flows::FlowStats,
};

const MAX_ROUTES: usize = 100;
const MAX_REFUSALS: usize = 12;

pub fn refusals(status: &Status, recent: &[EventRow]) -> Markup {
    let now = Timestamp::now();
    let drops: Vec<_> = (Reason::ALL.iter())
        .filter_map(|reason| Some((reason, *status.drops.get(reason.name())?)))
        .filter(|(_, count)| *count > 0)
        .collect();
    html! {
        section #refusals {
            h2 { "Recent refusals" }
            @if !recent.is_empty() {
                table {
                    tr { @for title in ["When", "Pod", "Destination", "Route", "Reason"] { th { (title) } } }
                    @for refusal in recent.iter().take(MAX_REFUSALS) {
                        tr {
                            td { (format::ago(now.duration_since(refusal.time))) }
                            td { (plain(&refusal.sender())) }
                            td { (plain(&refusal.receiver())) }
                            td { (plain(&refusal.route)) }
                            td { code { (plain(&refusal.reason)) } " " (format::message(&refusal.message)) }
                        }
                    }
                }
            } @else {
                p .quiet { "None." }
            }
            @if recent.len() > MAX_REFUSALS {
                p .quiet { (recent.len() - MAX_REFUSALS) " more: watch with " code { "byway flows -f" } }
            }
            @if !drops.is_empty() {
                p .totals.quiet {
                    "Packets dropped in all:"
                    @for (reason, count) in drops {
                        " " span title=(reason.meaning()) { code { (reason.name()) } "\u{a0}" (count) }
                    }
                }
            }
        }
    }
}

pub fn routes(routes: &[RouteLabel], flow_stats: &FlowStats) -> Markup {
    let counted = routes
        .iter()
        .filter_map(|route| Some((route, flow_stats.routes.get(&id_of(&route.id))?)));
    html! {
        section #routes {
            h2 { "Totals by route" }
            table {
                tr {
                    @for title in ["Route", "Match", "Ports", "Via"] { th { (title) } }
                    @for title in ["Flows", "Refused", "Out", "In"] { th .number { (title) } }
                }
                @for (route, stats) in counted.take(MAX_ROUTES) {
                    tr {
                        td title=(plain(&route.place.to_string())) { (plain(&route.id)) }
                        td { (format::list(&route.matches)) }
                        td { @if route.ports.is_empty() { "all" } @else { (format::list(&route.ports)) } }
                        td { (format::list(&route.via)) }
                        td .number { (stats.counters.flows) }
                        td .number { (stats.counters.refused) }
                        td .number { (size(stats.volume.bytes_out)) }
                        td .number { (size(stats.volume.bytes_in)) }
                    }
                }
            }
            @if routes.len() > MAX_ROUTES {
                p .quiet { (routes.len() - MAX_ROUTES) " more: see " code { "byway routes" } }
            }
        }
    }
}

/// The form has no `action`, so it comes back to the page under any prefix.
pub async fn explain_box(uri: &Uri, shared: &Shared) -> Markup {
    let question = Question::of(uri);
    let answer = if question.is_blank() {
        None
    } else {
        Some(question.answer(shared).await)
    };
    html! {
        section #explain {
            h2 { "Explain a connection" }
            form {
                label {
                    "From a pod, its address, or host"
                    input name="source" value=(plain(&question.source)) placeholder="argocd/repo-server" spellcheck="false" required;
                }
                label {
                    "To a name or an address"
                    input name="destination" value=(plain(&question.destination)) placeholder="git.example.com:22" spellcheck="false" required;
                }
                // The browser scrolls to what has the focus.
                button autofocus[answer.is_some()] { "Explain" }
            }
            @match &answer {
                Some(Ok(explanation)) => pre { (explanation) },
                Some(Err((_, why))) => p .problem.bad { (format::message(why)) },
                None => {},
            }
        }
    }
}

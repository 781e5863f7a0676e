//! `kubectl byway explain`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use byway_agent::views::explain::{Destination, Source};
use byway_api::explain::Explanation;

use super::replies::{Cluster, Replies, grouped};
use crate::cli::output::{self, Format, plain};

#[derive(clap::Args)]
pub struct Args {
    /// NAMESPACE/POD, a pod's address, or `host` for the nodes themselves
    source: Source,
    /// A name or an address; end it with /udp or /ping for other than TCP
    #[arg(value_name = "DEST[:PORT]", value_parser = check_destination)]
    destination: String,
}

fn check_destination(text: &str) -> Result<String, String> {
    text.parse::<Destination>().map(|_| text.to_owned())
}

pub async fn run(mut cluster: Cluster, args: Args) -> Result<ExitCode> {
    let source = match &args.source {
        Source::Host => "host".to_owned(),
        Source::Address(address) => address.to_string(),
        // The agent knows its own pods, so this needs no RBAC permission to read them.
        Source::Pod { namespace, name } if !cluster.only.is_empty() => {
            format!("{namespace}/{name}")
        }
        Source::Pod { namespace, name } => {
            let placed = cluster.client.place_of(namespace, name).await?;
            cluster.only.push(placed.node);
            if placed.is_on_host_network {
                "host".to_owned()
            } else {
                format!("{namespace}/{}", placed.pod)
            }
        }
    };
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair("source", &source)
        .append_pair("destination", &args.destination)
        .finish();
    let path = format!("/v1/explain?{query}");
    let mut replies = cluster.ask_all::<Explanation>(&path).await?;
    // A pod or an address is on one node, and the others have said so.
    if args.source != Source::Host && !replies.nodes.is_empty() {
        replies.unanswered.clear();
    }
    if cluster.format == Format::Json {
        output::print_json(&replies)?;
    } else {
        print(&replies)?;
    }
    let outcome = replies.conclude();
    ensure!(!replies.nodes.is_empty(), "no node could explain it");
    let passes = replies.nodes.iter().all(|it| it.answer.passes());
    Ok(if passes { outcome } else { ExitCode::FAILURE })
}

/// Once for each different outcome, in the words of the first node that has it.
fn print(replies: &Replies<Explanation>) -> Result<()> {
    let outcomes = replies.nodes.iter().map(|node| {
        let it = &node.answer;
        ((&it.summary, it.route.as_ref().map(|it| &it.id)), node)
    });
    for (_, alike) in grouped(outcomes) {
        output::print(&alike[0].answer.to_string())?;
        let others: Vec<&str> = alike[1..].iter().map(|it| &*it.node).collect();
        let mut line = format!("  node    {}", alike[0].node);
        if !others.is_empty() {
            line += &format!(", with the same outcome on {}", output::some_of(&others));
        }
        output::print(&plain(&line))?;
    }
    Ok(())
}

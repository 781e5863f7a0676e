//! `byway explain`.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use byway_agent::views::{
    Node, explain,
    explain::{Assumptions, Destination, Source},
};
use byway_api::explain::Explanation;

use super::{
    block_on, check,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// NAMESPACE/POD, a pod's address, or `host` for the node itself
    source: Source,
    /// A name or an address; end it with /udp or /ping for other than TCP
    #[arg(value_name = "DEST[:PORT]")]
    destination: Destination,
    /// Also try the connection through the exit, from the node; needs root
    #[arg(long, conflicts_with = "config")]
    probe: bool,
    /// Answer from files, directories or manifests, and not from this node's kernel
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    /// The pod's labels
    #[arg(long, requires = "config", value_name = "KEY=VALUE,...", value_parser = parse_labels)]
    labels: Option<Labels>,
    /// The labels of the pod's namespace, written as for --labels
    #[arg(long, requires = "config", value_name = "LABELS", value_parser = parse_labels)]
    namespace_labels: Option<Labels>,
    /// The pod's service account, with --config
    #[arg(long, value_name = "NAME", default_value = "default")]
    service_account: String,
    /// The pod's address, for routes with `from.cidrs`
    #[arg(long, requires = "config", value_name = "ADDR")]
    pod_address: Option<IpAddr>,
    /// The node's labels [default: every route applies]
    #[arg(long, requires = "config", value_name = "KEY=VALUE,...", value_parser = parse_labels)]
    node_labels: Option<Labels>,
    /// The name's address, since nothing is resolved with --config
    #[arg(long, requires = "config", value_name = "ADDR")]
    resolves_to: Option<IpAddr>,
    /// The namespace that byway runs in; ConfigMaps of other namespaces then count as teams'
    #[arg(short, long, requires = "config", value_parser = byway_config::parse_namespace)]
    namespace: Option<String>,
    /// The cluster's DNS domain, with --config
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = byway_config::parse_name)]
    cluster_domain: String,
}

type Labels = BTreeMap<String, String>;

pub fn run(args: Args, node: &Node, format: Format) -> Result<ExitCode> {
    let explanation = if args.config.is_empty() {
        let is_root = rustix::process::geteuid().is_root();
        ensure!(is_root || !args.probe, "--probe is for root on the node");
        block_on(async {
            let mut explanation = explain::gather(node, &args.source, &args.destination).await?;
            if args.probe {
                explanation.probe = explain::probe(node, &explanation).await?;
                if explanation.probe.is_none() {
                    let note = "nothing was probed: only TCP that an exit carries is";
                    explanation.notes.push(note.to_owned());
                }
            }
            Ok(explanation)
        })?
    } else {
        from_files(args)?
    };
    output::show(format, &explanation, &explanation.to_string())?;
    Ok(output::exit_code(explanation.passes()))
}

fn from_files(args: Args) -> Result<Explanation> {
    let loaded = check::gather(&args.config).load_afresh(args.namespace.as_deref());
    let errors = loaded.problems.iter().filter(|it| it.is_error());
    for error in errors.clone() {
        eprintln!("{}", output::problem_line(error));
    }
    let has_errors = errors.count() > 0;
    ensure!(
        !has_errors || !loaded.config.routes.is_empty(),
        "no route could be read"
    );
    let given = Assumptions {
        labels: args.labels.unwrap_or_default(),
        namespace_labels: args.namespace_labels.unwrap_or_default(),
        service_account: args.service_account,
        pod_address: args.pod_address,
        node_labels: args.node_labels,
        resolves_to: args.resolves_to,
        cluster_domain: args.cluster_domain,
    };
    let mut explanation = explain::suppose(&loaded.config, &args.source, &args.destination, &given);
    if has_errors {
        let note = "the configuration has errors; an agent may hold last good versions";
        explanation.notes.push(note.to_owned());
    }
    Ok(explanation)
}

fn parse_labels(text: &str) -> Result<Labels, &'static str> {
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        let is_plain = !key.trim().is_empty() && !key.ends_with('!') && !value.contains('=');
        is_plain.then(|| (key.trim().to_owned(), value.trim().to_owned()))
    };
    let labels: Option<Labels> = text.split_terminator(',').map(pair).collect();
    labels.ok_or("give the labels themselves, as in app=web,tier=prod")
}

//! `byway keys`.

use std::{io, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use byway_keys::{
    cluster::{Places, choose_proxy, own_namespace},
    controller,
    decisions::Rules,
    tailscale_api::{Api, Settings},
};
use clap::value_parser;
use hyper::Uri;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::block_on;

/// Tailscale's limit.
const MAX_LIFETIME: i64 = 90 * 86_400;

#[derive(clap::Args)]
pub struct Args {
    /// A directory with the OAuth client, in the files client_id and client_secret
    #[arg(long, value_name = "PATH")]
    oauth_dir: PathBuf,
    /// A tag for the nodes' devices, such as tag:k8s; may be repeated
    #[arg(long = "tag", value_name = "TAG", required = true, value_parser = parse_tag)]
    tags: Vec<String>,
    /// Where the keys' Secret and the tailscaled pods are [default: the pod's or the context's]
    #[arg(short, long, value_parser = byway_config::parse_namespace)]
    namespace: Option<String>,
    /// The Secret that holds each node's key; it must exist
    #[arg(long, value_name = "NAME", default_value = "byway-tailscale-keys", value_parser = byway_config::parse_secret_name)]
    secret: String,
    /// Where the nodes' state Secrets are
    #[arg(long, value_name = "NAME", default_value = "byway-tailscale", value_parser = byway_config::parse_namespace)]
    state_namespace: String,
    /// The labels of the tailscaled pods; only their nodes get keys
    #[arg(
        long,
        value_name = "LABELS",
        default_value = "app.kubernetes.io/name=byway,app.kubernetes.io/component=tailscale",
        value_parser = clap::builder::NonEmptyStringValueParser::new()
    )]
    selector: String,
    /// Tailscale's HTTP API
    #[arg(long, value_name = "URL", default_value = "https://api.tailscale.com", value_parser = parse_url)]
    api_url: Uri,
    /// How long an unused key is valid
    #[arg(long, value_name = "SECONDS", default_value_t = 3600, value_parser = value_parser!(u32).range(1..=MAX_LIFETIME))]
    key_lifetime: u32,
    /// The least time between replacement keys; a request times out after a third of it
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(3..=3600))]
    interval: u32,
    /// The log level: error, warn, info or debug; debug also logs repeated messages
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: Level,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // Libraries stay quiet: their debug lines may hold secrets.
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(io::stderr).with_target(false))
        .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), args.log))
        .init();
    tracing::info!("byway keys {} is starting", env!("CARGO_PKG_VERSION"));
    if args.api_url.scheme_str() == Some("http") {
        tracing::warn!(
            "--api-url is not https, so the OAuth client and the keys travel unencrypted"
        );
    }
    let rules = Rules {
        interval: Duration::from_secs(args.interval.into()),
        key_lifetime: Duration::from_secs(args.key_lifetime.into()),
        tags: args.tags,
    };
    let api = Api::new(Settings {
        proxy: choose_proxy(None, &args.api_url)?,
        url: args.api_url,
        oauth_dir: args.oauth_dir,
        timeout: rules.request_timeout(),
    })?;
    block_on(async {
        let own = own_namespace().await?;
        let places = Places {
            namespace: args.namespace.unwrap_or(own),
            secret: args.secret,
            pod_selector: args.selector,
            state_namespace: args.state_namespace,
        };
        controller::run(rules, places, api).await
    })?;
    Ok(ExitCode::SUCCESS)
}

fn parse_tag(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &&str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || it == '-')
    };
    (text.strip_prefix("tag:").filter(is_name))
        .map(|_| text.to_owned())
        .ok_or("give `tag:` and a letter, then letters, digits or dashes, such as tag:k8s")
}

fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let is_fit = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && !text.contains(['@', '?', '#'])
    };
    (text.parse().ok().filter(is_fit))
        .ok_or("give a URL with no user and no query, such as https://api.tailscale.com")
}

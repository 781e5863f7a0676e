//! `kubectl byway ui`.

use std::{
    cell::RefCell,
    env,
    net::Ipv4Addr,
    process::{Command, ExitCode, Stdio},
    slice, thread,
};

use anyhow::{Context, Result, anyhow};
use byway_kube::agents_client::{AT_ONCE, Agent, AgentsClient};
use futures::{TryStreamExt, stream};
use serde::de::IgnoredAny;
use tokio::net::{TcpListener, TcpStream};

use super::replies::Cluster;
use crate::cli::output::{self, plain};

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1 [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the URL
    #[arg(long)]
    no_browser: bool,
}

pub async fn run(cluster: &Cluster, args: &Args) -> Result<ExitCode> {
    let members = cluster.client.node_list(&cluster.only).await?.members;
    let chosen = members
        .into_iter()
        .min_by_key(|member| match &member.agent {
            Ok(agent) => u8::from(!agent.is_ready),
            Err(_) => 2,
        });
    let chosen = chosen.context("the cluster has no node")?;
    // A browser would show a failure as a blank page.
    let trial = cluster.ask::<IgnoredAny>(&chosen, "/v1/status").await;
    let node = chosen.node;
    trial.map_err(|why| anyhow!("no answer from {node}: {why}"))?;
    let agent = RefCell::new(chosen.agent.map_err(anyhow::Error::msg)?);

    let port = args.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on port {port}; give another --port"))?;
    let url = format!("http://{}/", listener.local_addr()?);
    let shown = serde_json::json!({"node": node, "url": url});
    output::show(cluster.format, &shown, &url)?;
    eprintln!("this is the page of {}; stop with Ctrl-C", plain(&node));
    if !args.no_browser {
        open_browser(&url);
    }
    let (node, agent) = (&node, &agent);
    let connections = stream::try_unfold(&listener, |listener| async move {
        (listener.accept().await).map(|(browser, _)| Some((browser, listener)))
    });
    let serve = |browser| async move {
        if let Err(why) = relay(&cluster.client, node, agent, browser).await {
            output::warn(&format!("no answer from {node}: {why:#}"));
        }
        Ok(())
    };
    connections.try_for_each_concurrent(AT_ONCE, serve).await?;
    Ok(ExitCode::SUCCESS)
}

async fn relay(
    agents_client: &AgentsClient,
    node: &String,
    agent: &RefCell<Agent>,
    mut browser: TcpStream,
) -> Result<()> {
    let known = agent.borrow().clone();
    if agents_client.relay(&known, &mut browser).await.is_ok() {
        return Ok(());
    }
    // The page stays open through a rollout.
    let mut node_list = agents_client.node_list(slice::from_ref(node)).await?;
    let member = node_list.members.pop();
    let successor = (member.context("it has gone")?.agent).map_err(anyhow::Error::msg)?;
    agent.replace(successor.clone());
    let relayed = agents_client.relay(&successor, &mut browser).await;
    relayed.map_err(anyhow::Error::msg)
}

/// With no display, `xdg-open` would start a text browser in this terminal.
fn open_browser(url: &str) {
    let variable = |name| env::var(name).ok().filter(|it| !it.is_empty());
    let display = variable("DISPLAY").or(variable("WAYLAND_DISPLAY"));
    let Some(browsers) = variable("BROWSER").or(display.map(|_| "xdg-open".to_owned())) else {
        return;
    };
    let started = browsers.split(':').find_map(|browser| {
        let mut command = Command::new(browser);
        command.arg(url).stdin(Stdio::null()).stdout(Stdio::null());
        command.spawn().ok()
    });
    match started {
        Some(mut browser) => drop(thread::spawn(move || browser.wait())),
        None => output::warn(&format!("cannot start {browsers}; open the URL yourself")),
    }
}

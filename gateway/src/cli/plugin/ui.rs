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

use super::poll::ask;
use crate::cli::{
    output,
    output::{Format, plain},
};

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1 [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the URL
    #[arg(long)]
    no_browser: bool,
}

pub async fn run(
    agents_client: &AgentsClient,
    only: &[String],
    args: &Args,
    format: Format,
) -> Result<ExitCode> {
    let members = agents_client.node_list(only).await?.members;
    let chosen = members
        .into_iter()
        .min_by_key(|member| match &member.agent {
            Ok(agent) => u8::from(!agent.is_ready),
            Err(_) => 2,
        });
    let chosen = chosen.context("the cluster has no node")?;
    // A browser would show a failure as a blank page.
    let trial = ask::<IgnoredAny>(agents_client, &chosen, "/v1/status").await;
    let node = chosen.node;
    trial.map_err(|why| anyhow!("no answer from {node}: {why}"))?;
    let agent = RefCell::new(chosen.agent.map_err(anyhow::Error::msg)?);

    let port = args.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on port {port}; give another --port"))?;
    let url = format!("http://{}/", listener.local_addr()?);
    match format {
        Format::Json => output::print_json(&serde_json::json!({"node": node, "url": url}))?,
        Format::Text => output::print(&url)?,
    }
    eprintln!("this is the page of {}; stop with Ctrl-C", plain(&node));
    if !args.no_browser {
        open_browser(&url);
    }
    let (node, agent) = (&node, &agent);
    let visits = stream::try_unfold(&listener, |listener| async move {
        (listener.accept().await).map(|(visitor, _)| Some((visitor, listener)))
    });
    let serve = |visitor| async move {
        if let Err(why) = relay(agents_client, node, agent, visitor).await {
            output::warn(&format!("no answer from {node}: {why:#}"));
        }
        Ok(())
    };
    visits.try_for_each_concurrent(AT_ONCE, serve).await?;
    Ok(ExitCode::SUCCESS)
}

async fn relay(
    agents_client: &AgentsClient,
    node: &String,
    agent: &RefCell<Agent>,
    mut visitor: TcpStream,
) -> Result<()> {
    let known = agent.borrow().clone();
    if agents_client.relay(&known, &mut visitor).await.is_ok() {
        return Ok(());
    }
    // The page stays open through a rollout.
    let member = agents_client
        .node_list(slice::from_ref(node))
        .await?
        .members
        .pop();
    let successor = (member.context("it has gone")?.agent).map_err(anyhow::Error::msg)?;
    agent.replace(successor.clone());
    let relayed = agents_client.relay(&successor, &mut visitor).await;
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

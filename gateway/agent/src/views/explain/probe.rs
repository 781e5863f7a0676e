//! Trying the connection that an explanation describes, from the node and through the exit.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use anyhow::{Context as _, Result};
use byway_api::{
    basis::{Bounds, Definitions},
    explain::{Explanation, Probe},
};
use byway_config::{Config, Exit, Protocol, Server, Target};
use byway_datapath::{Inspector, OwnSockets};
use byway_proxy::{Endpoint, Node as _, Relay};
use tokio::sync::watch;

use crate::{
    exits::{Context, proxy::Sockets},
    sources::secrets::Secrets,
    views::Node,
};

/// `None` if no exit would take the connection, or it is not TCP.
pub async fn probe(node: &Node, it: &Explanation) -> Result<Option<Probe>> {
    let (Some(name), Some(server), Some(Protocol::Tcp)) = (&it.exit, &it.server, it.protocol)
    else {
        return Ok(None);
    };
    let exits = node.state.read::<Definitions>()?.exits;
    let exit = exits.get(name).context("the exit has just been removed")?;
    let Target { server: host, port } =
        byway_config::parse_target(server).map_err(anyhow::Error::msg)?;
    let port = port.unwrap_or(it.port);
    let own_sockets = Inspector::open(&node.pins)?.own_sockets()?;
    let began = Instant::now();
    let outcome = match host {
        Server::Address(address) if exit.device().is_some() => {
            let sockets = Sockets(own_sockets);
            let connected = sockets.connect(exit.device(), (address, port).into());
            connected.await.map(drop).map_err(|error| error.to_string())
        }
        host => by_proxy(node.state.read()?, name, exit, host, port, own_sockets).await?,
    };
    let milliseconds = began.elapsed().as_millis();
    let result = match &outcome {
        Ok(()) => format!("connected to {server} in {milliseconds} ms"),
        Err(why) => format!("cannot connect to {server} through exit {name}: {why}"),
    };
    let ok = outcome.is_ok();
    Ok(Some(Probe { ok, result }))
}

/// With a relay of its own, which reads the exit's secrets as the agent's does.
async fn by_proxy(
    bounds: Bounds,
    name: &str,
    exit: &Exit,
    host: Server,
    port: u16,
    own_sockets: OwnSockets,
) -> Result<Result<(), String>> {
    let relay = Relay::start(Arc::new(Sockets(own_sockets.clone())))?;
    relay.follow(&Config::default(), &[], bounds.resolvers);
    let context = Context {
        exits: watch::channel(Some(BTreeMap::new())).1,
        own_sockets,
        secrets: Secrets::spawn(bounds.namespace)?,
        relay: relay.clone(),
        tailscale_sockets: Vec::new(),
        deliver: Arc::new(drop),
    };
    let opened = async { relay.open(name, &Endpoint::new(host, port)?).await };
    Ok(tokio::select! {
        () = context.check(name, exit) => Err("it is no proxy".to_owned()),
        opened = opened => opened.map(drop).map_err(|failure| failure.message),
    })
}

//! Keeping each kind of exit working, and checking its health.
//!
//! None of it runs on the loop's thread, so that a busy loop cannot make an exit look dead.

#![allow(clippy::result_large_err, reason = "an exit seldom fails")]

pub mod gateway;
mod interface;
mod probe;
pub mod proxy;
pub mod wireguard;

use std::{collections::BTreeMap, path::PathBuf, pin::pin, sync::Arc};

use anyhow::Result;
use byway_config::{Exit, ExitKind};
use byway_core::exits::{CheckReport, CheckResult, Health, HealthCheck};
use byway_datapath::OwnSockets;
use byway_io::runtime::Thread;
use byway_proxy::Relay;
use futures::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use tokio::sync::watch;

use crate::sources::secrets::Secrets;

/// What every health check is given.
#[derive(Clone)]
pub struct Context {
    /// `None` until the configuration is loaded.
    pub exits: watch::Receiver<Option<BTreeMap<String, Exit>>>,
    pub own_sockets: OwnSockets,
    pub secrets: Secrets,
    pub relay: Relay,
    /// Beside the usual one.
    pub tailscale_sockets: Vec<PathBuf>,
    pub deliver: Arc<dyn Fn(CheckReport) + Send + Sync>,
}

/// `earlier` is what the last agent knew.
pub fn spawn(
    context: Context,
    tunnels: wireguard::Settings,
    gateways: gateway::Setup,
    earlier: Health,
) -> Result<()> {
    let (gateways, of_devices) = gateway::Gateways::new(&context, tunnels.home.clone(), gateways);
    wireguard::spawn(of_devices.clone(), tunnels, earlier.clone())?;
    Ok(Thread::Checks.run(async move || {
        tokio::join!(
            context.check_each_exit(),
            interface::watch(&of_devices),
            gateways.keep(&context, &earlier)
        );
    })?)
}

impl Context {
    /// Replaces this health check's last result for the exit. Call it at the start, and at each change.
    pub fn report(&self, name: &str, exit: &Exit, check: HealthCheck, result: CheckResult) {
        (self.deliver)(CheckReport {
            exit: name.to_owned(),
            about: exit.clone(),
            check,
            result,
        });
    }

    pub async fn check(&self, name: &str, exit: &Exit) {
        match &exit.kind {
            ExitKind::Interface(device) | ExitKind::WireGuard { device, .. } => {
                probe::watch(self, name, exit, device).await
            }
            ExitKind::Proxy(proxy) => proxy::keep(self, name, exit, proxy).await,
            // All of them are kept together.
            ExitKind::Gateway(_) => {}
        }
    }

    /// A check is dropped when its exit goes, and started anew when that changes.
    async fn check_each_exit(&self) {
        let mut exits = self.exits.clone();
        let mut running: BTreeMap<String, (Exit, AbortHandle)> = BTreeMap::new();
        let mut tasks = pin!(FuturesUnordered::new());
        loop {
            let wanted = exits.borrow_and_update().clone().unwrap_or_default();
            let is_outdated = |name: &String, (exit, _): &mut (Exit, AbortHandle)| {
                wanted.get(name).is_none_or(|it| !it.is_same_way(exit))
            };
            for (_, (_, task)) in running.extract_if(.., is_outdated) {
                task.abort();
            }
            for (name, exit) in wanted {
                running.entry(name.clone()).or_insert_with(|| {
                    let definition = exit.clone();
                    let (task, handle) = abortable(async move { self.check(&name, &exit).await });
                    tasks.push(task);
                    (definition, handle)
                });
            }
            loop {
                tokio::select! {
                    Some(_) = tasks.next() => {}
                    changed = exits.changed() => if changed.is_ok() { break } else { return },
                }
            }
        }
    }
}

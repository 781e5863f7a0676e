//! `interface:` exits. If the device is a tailscaled's, its login state and key expiry count too.

mod tailscale;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result};
use byway_config::ExitKind;
use byway_core::{
    endpoints::network::Link,
    exits::{CHART_TAILSCALE_DEVICE, CheckResult, HealthCheck, TAILSCALE_DEVICE, TailscaleStatus},
};
use byway_datapath::net::Netlink;
use byway_io::clock;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::Context;

const USUAL_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
/// Failover does not wait for this: a tailscaled that is logged out takes its addresses off at once.
const INTERVAL: Duration = Duration::from_secs(2);
/// Most nodes have no tailscaled, and should not be woken for one.
const INTERVAL_WITH_NONE: Duration = Duration::from_secs(15);
const TIMEOUT: Duration = Duration::from_secs(5);
/// A device's addresses lag behind the status, so a change is followed by a few looks at the network.
const LOOKS_PER_CHANGE: u8 = 4;

#[derive(Default)]
struct Daemon {
    socket: PathBuf,
    /// `None` while it does not answer.
    status: Option<TailscaleStatus>,
    device: Option<Link>,
    last_device: Option<String>,
    looks_left: u8,
}

pub async fn watch(context: &Context) {
    let sockets = context.tailscale_sockets.iter().cloned();
    let mut daemons: Vec<_> = (sockets.chain([USUAL_SOCKET.into()]))
        .map(|socket| Daemon {
            socket,
            ..Daemon::default()
        })
        .collect();
    let mut watched = context.exits.clone();
    let mut is_expected = !context.tailscale_sockets.is_empty();
    loop {
        let mut exits = watched.borrow_and_update().clone().unwrap_or_default();
        exits.retain(|_, exit| matches!(exit.kind, ExitKind::Interface(_)));
        let mut reported = BTreeMap::new();
        loop {
            if !exits.is_empty() {
                join_all(daemons.iter_mut().map(Daemon::refresh)).await;
            }
            for (name, exit) in &exits {
                let result = result_for(exit.device().unwrap_or_default(), &daemons);
                if reported.get(name) != Some(&result) {
                    context.report(name, exit, HealthCheck::Tailscale, result.clone());
                    reported.insert(name, result);
                }
            }
            is_expected |= daemons.iter().any(|daemon| daemon.socket.exists());

            tokio::select! {
                () = sleep(if is_expected { INTERVAL } else { INTERVAL_WITH_NONE }), if !exits.is_empty() => {}
                changed = watched.changed() => if changed.is_ok() { break } else { return },
            }
        }
    }
}

fn result_for(device: &str, daemons: &[Daemon]) -> CheckResult {
    // The chart's device may have been seen before it had its alternative name.
    let is_meant = |link: &Link| {
        link.is_named(device) || (link.name == CHART_TAILSCALE_DEVICE && device == TAILSCALE_DEVICE)
    };
    let is_owner = |daemon: &&Daemon| daemon.device.as_ref().is_some_and(is_meant);
    let mut owners = daemons.iter().filter(is_owner);
    let status = owners.find_map(|daemon| daemon.status.as_ref());
    let now = clock::unix_seconds().cast_signed();
    status.map(|it| it.result(now)).unwrap_or_default()
}

impl Daemon {
    async fn refresh(&mut self) {
        let answer = timeout(TIMEOUT, tailscale::status(&self.socket)).await;
        let status = answer.context("it does not answer").flatten();
        if let (Err(error), Some(_)) = (&status, &self.status) {
            let socket = self.socket.display();
            tracing::info!("tailscaled's login state is not known for now: {socket}: {error:#}");
        }
        let status = status.ok();
        if status != self.status {
            (self.status, self.looks_left) = (status, LOOKS_PER_CHANGE);
        }
        if self.looks_left > 0 && self.find_device().await.is_ok() {
            self.looks_left -= 1;
        }
    }

    async fn find_device(&mut self) -> Result<()> {
        if let Some(status) = &self.status {
            let network = Netlink::connect()?.network().await?;
            let device = status.device(&network, self.last_device.as_deref());
            self.device = device.cloned();
            self.last_device = device.map(|it| it.name.clone()).or(self.last_device.take());
        }
        Ok(())
    }
}

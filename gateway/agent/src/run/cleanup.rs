//! Taking off the node all that an agent put on it.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use byway_api::stored::NodeChanges;
use byway_core::{
    endpoints::network::RELAY,
    exits::{CHART_TAILSCALE_DEVICE, TAILSCALE_DEVICE},
};
use byway_datapath::{
    Control, FlowTable, PinLock, Pins, net,
    net::{Fallback, Netlink, WireGuardLinks},
    recover_pins, remove_hooks,
};
use byway_io::{data::DataDir, state::StateDir};
use tokio::time::{Instant, sleep};

use super::handover::{self, STANDBY_GENERATION};
use crate::nri;

const STANDBY_STOPS_WITHIN: Duration = Duration::from_secs(10);

pub async fn cleanup(
    state: &StateDir,
    pins: &Pins,
    data: &DataDir,
    nri_dir: Option<&Path>,
) -> Result<()> {
    let mut ownership = state.try_own()?;
    // Only a standby is older than this.
    if ownership.is_none()
        && let Some(_standby) = handover::request(state, STANDBY_GENERATION + 1).await
    {
        let deadline = Instant::now() + STANDBY_STOPS_WITHIN;
        while ownership.is_none() && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
            ownership = state.try_own()?;
        }
    }
    let _ownership = ownership.with_context(|| {
        format!(
            "an agent is running with {}; stop it first, or it would put everything back",
            state.path().display()
        )
    })?;
    if let Some(used) = state.read_or_set_aside::<NodeChanges>().pin_dir {
        let is_in_reach =
            pins.are_in_use()? || (pins.root() == used && pins.check_filesystem().is_ok());
        ensure!(
            is_in_reach,
            "the agent's hooks are pinned in {}: give that --pin-dir, with the node's BPF filesystem mounted",
            used.display()
        );
    }
    let mut pin_lock = PinLock::new(pins);
    if pins.check_filesystem().is_ok() {
        ensure!(
            pin_lock.try_take()?,
            "an agent is running with {}; stop it first, or it would put everything back",
            pins.root().display()
        );
        recover_pins(pins)?;
    }
    // First, so that no new pod brings the routes back.
    if let Some(directory) = nri_dir {
        nri::remove(directory)?;
    }
    data.remove_all()?;
    let netlink = Netlink::connect()?;
    let network = netlink.network().await?;
    Fallback(&netlink)
        .remove(&network)
        .await
        .context("cannot change the node's network; run this as root")?;
    // Twice: the first pass still has hooks to keep the reset connections from leaking, and the
    // second ends those that opened meanwhile.
    reset_flows(pins);
    remove_hooks(pins, &network, &netlink, state).await?;
    reset_flows(pins);
    netlink.remove_pair(&network, RELAY).await?;
    for link in network
        .links
        .values()
        .filter(|it| it.gateway_exit().is_some())
    {
        netlink.remove_gateway(link).await?;
    }
    net::loosen_only(&BTreeSet::new(), &network, &netlink, state).await?;
    if let Some(device) = network.link_named(CHART_TAILSCALE_DEVICE)
        && device.is_named(TAILSCALE_DEVICE)
    {
        netlink
            .set_alt_name(device, TAILSCALE_DEVICE, false)
            .await?;
    }
    WireGuardLinks(netlink).keep_only(&BTreeSet::new()).await?;
    pins.remove_all()?;
    state.remove_all()
}

/// Their senders would hang otherwise. Flows of a format that this release cannot read are just removed.
fn reset_flows(pins: &Pins) {
    if let (Ok(flows), Ok(control)) = (FlowTable::open(pins), Control::from_pin(pins)) {
        let _ = flows.for_each(|slot, flow| drop(control.forget(slot, flow)));
    }
}

//! Taking off the node all that an agent put on it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use crate::{
    datapath::{Control, FlowTable, Pins, remove_hooks},
    net::{self, LastResort, Netlink},
    state::StateDir,
};

pub async fn cleanup(state: &StateDir, pins: &Pins) -> Result<()> {
    let _ownership = state.try_own()?.with_context(|| {
        format!(
            "an agent is running with {}; stop it first, or it would put everything back",
            state.path().display()
        )
    })?;
    let netlink = Netlink::connect()?;
    let network = netlink.network().await?;
    LastResort(&netlink).remove(&network).await?;
    // Twice: the first pass still has hooks to keep the reset connections from leaking, and the
    // second ends those that opened meanwhile.
    reset_flows(pins);
    remove_hooks(pins, &network, &netlink, state).await?;
    reset_flows(pins);
    net::loosen_only(&BTreeSet::new(), &network, &netlink, state).await?;
    pins.remove_all()?;
    state.remove_all()
}

/// Their senders would hang otherwise. Flows of a format that this release cannot read are just removed.
fn reset_flows(pins: &Pins) {
    if let (Ok(flows), Ok(control)) = (FlowTable::open(pins), Control::from_pin(pins)) {
        let _ = flows.for_each(|slot, flow| drop(control.end(slot, flow)));
    }
}

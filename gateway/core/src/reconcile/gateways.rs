//! The loop's part in gateway exits: their devices, and what their health checks must know.

use std::collections::BTreeMap;

use byway_config::{Host, Route};

use super::{Effect, Reconciler};
use crate::exits::gateway::Surroundings;

/// Until a gateway has answered. No flow uses the device before then.
const FIRST_MTU: u32 = 1280;

/// Each gateway exit's device, and the MTU that it should have.
fn devices(state: &Reconciler) -> BTreeMap<String, u32> {
    let mtus = BTreeMap::from_iter(
        state
            .health
            .gateways()
            .map(|(name, facts)| (name, facts.mtu)),
    );
    let exits = state.configuration.config.exits.iter();
    let device = |(name, exit): (_, &byway_config::Exit)| {
        let mtu = mtus.get(name).copied().flatten().unwrap_or(FIRST_MTU);
        Some((exit.gateway()?.device.clone(), mtu))
    };
    exits.filter_map(device).collect()
}

pub fn provide(state: &Reconciler) -> Option<Effect> {
    let devices = Some(devices(state)).filter(|it| !it.is_empty())?;
    Some(Effect::ProvideGateways(
        state.endpoints.network.clone(),
        devices,
    ))
}

pub fn retire(state: &Reconciler) -> Option<Effect> {
    let (wanted, links) = (devices(state), state.endpoints.network.links.values());
    let unwanted = Vec::from_iter(
        links
            .filter(|it| it.gateway_exit().is_some() && !wanted.contains_key(&it.name))
            .cloned(),
    );
    (!unwanted.is_empty()).then_some(Effect::RetireGateways(unwanted))
}

pub fn inform(state: &Reconciler) -> Option<Effect> {
    let (configuration, endpoints) = (&state.configuration, &state.endpoints);
    let is_gateway = |name: &&String| {
        configuration
            .config
            .exits
            .get(*name)
            .is_some_and(|it| it.gateway().is_some())
    };
    let has_any = configuration.config.exits.keys().any(|it| is_gateway(&it));
    let sources = if has_any {
        endpoints.sources()
    } else {
        Vec::new()
    };
    // The API server knows of a pod before it can send.
    let is_used = |Route { from, .. }: &Route| {
        from.host != Host::No
            || sources
                .iter()
                .any(|it| from.selects(&it.sender) == Some(true))
            || state
                .cluster
                .pods()
                .iter()
                .any(|pod| from.may_select(&pod.namespace, &pod.labels))
    };
    let routes = configuration
        .routes
        .iter()
        .filter(|it| it.exits().iter().any(|it| is_gateway(&it)) && is_used(it));
    let hooked = &state.kernel.hooks.as_ref()?.complete;
    Some(Effect::InformGateways(Surroundings {
        network: endpoints.network.clone(),
        prepared: endpoints.serving.intersection(hooked).copied().collect(),
        busy: routes
            .flat_map(Route::exits)
            .filter(is_gateway)
            .cloned()
            .collect(),
    }))
}

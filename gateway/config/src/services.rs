//! ExternalName Services, whose annotations each stand for one route.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::problem::Place;

pub(super) const PREFIX: &str = "byway/";
pub(super) const TO: &str = "byway/to";
pub(super) const VIA: &str = "byway/via";
pub(super) const PORTS: &str = "byway/ports";
pub(super) const TAILNET_FQDN: &str = "tailscale.com/tailnet-fqdn";
/// The Tailscale operator takes the first that is set.
pub(super) const TAILNET_IP: [&str; 2] = [
    "tailscale.com/tailnet-ip",
    "tailscale.com/ts-tailnet-target-ip",
];

/// Stands in a route's id where a ConfigMap's name would, and no ConfigMap's has a capital.
pub(super) const OWNER: &str = "Service";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Services {
    /// Those of the administrator's namespace.
    pub own: Vec<Service>,
    pub teams: Vec<Service>,
    pub settings: ServiceSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceSettings {
    pub cluster_domain: String,
    /// Without it, the Tailscale operator's annotations are left to that operator.
    pub tailnet_exit: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// Those that pass [`Service::reads`].
    pub annotations: BTreeMap<String, String>,
}

impl Service {
    /// Whether byway may have a use for this annotation.
    pub fn reads(annotation: &str) -> bool {
        annotation.starts_with(PREFIX)
            || annotation == TAILNET_FQDN
            || TAILNET_IP.contains(&annotation)
    }

    /// As [`Place::service`] names it.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn asks_for_route(&self, settings: &ServiceSettings) -> bool {
        self.annotations.keys().any(|key| key.starts_with(PREFIX))
            || (settings.tailnet_exit.is_some() && self.tailnet_targets().next().is_some())
    }

    /// The annotations that name a tailnet target. To the Tailscale operator, empty is absent.
    pub(super) fn tailnet_targets(&self) -> impl Iterator<Item = &'static str> {
        let is_set = |key: &&str| self.annotations.get(*key).is_some_and(|it| !it.is_empty());
        let by_address = TAILNET_IP.into_iter().find(is_set);
        [TAILNET_FQDN].into_iter().filter(is_set).chain(by_address)
    }

    pub(super) fn place(&self) -> Place {
        Place {
            service: Some(self.id()),
            ..Place::default()
        }
    }
}

impl Services {
    /// Those of `services` that ask for a route, by name.
    pub(super) fn asking<'a>(&self, services: &'a [Service]) -> Vec<&'a Service> {
        let mut asking = Vec::from_iter(services);
        asking.retain(|service| service.asks_for_route(&self.settings));
        asking.sort_by_key(|service| (&service.namespace, &service.name));
        asking
    }
}

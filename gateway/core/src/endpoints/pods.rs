//! The node's pods, as the API server describes them.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

/// A pod on the pod network that has not finished.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    /// As the container runtime knows it, which for a static pod is not its mirror's uid.
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Known only while some route selects by them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_labels: Option<BTreeMap<String, String>>,
    /// The container runtime does not tell it.
    pub service_account: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// When `PodReadyToStartContainers` turned true, in Unix seconds.
    pub network_ready_at: Option<i64>,
    pub is_terminating: bool,
}

impl Pod {
    /// `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

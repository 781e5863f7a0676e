//! The key controller's objects, as the values that `decisions` takes.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
};

use crate::decisions::{AuthKey, History, State};

/// No node's name has an underscore.
pub const RECORDS: &str = "_records";
/// The fields that containerboot writes.
pub const MARKER: &str = "reissue_authkey";
const DEVICE: &str = "device_id";

/// A pod that runs tailscaled, or is about to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TailscaledPod {
    pub node: String,
    pub name: String,
    pub uid: String,
}

pub fn pod(pod: Pod) -> Option<TailscaledPod> {
    let phase = pod.status.and_then(|status| status.phase);
    let has_ended = matches!(phase.as_deref(), Some("Failed" | "Succeeded"));
    if has_ended || pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    Some(TailscaledPod {
        node: pod.spec?.node_name.filter(|name| !name.is_empty())?,
        name: pod.metadata.name?,
        uid: pod.metadata.uid?,
    })
}

pub fn state(secret: &Secret) -> State {
    let field = |name| Some(text(secret.data.as_ref()?.get(name)?));
    State {
        marker: field(MARKER).map(|key| AuthKey::new(&key)),
        device: field(DEVICE).and_then(|id| id.try_into().ok()),
    }
}

/// `None` if the records cannot be read.
pub fn history(secret: &Secret) -> Option<History> {
    let mut data = secret.data.clone().unwrap_or_default();
    let mut history: History = match data.remove(RECORDS) {
        Some(records) => serde_json::from_slice(&records.0).ok()?,
        None => History::default(),
    };
    history.keys = (data.into_iter())
        .map(|(node, key)| (node, AuthKey::new(&text(&key))))
        .collect();
    Some(history)
}

/// Entries other than `node`'s stay as they are.
pub fn write_history(secret: &mut Secret, history: &History, node: &str) -> serde_json::Result<()> {
    let data = secret.data.get_or_insert_with(BTreeMap::new);
    data.insert(RECORDS.to_owned(), ByteString(serde_json::to_vec(history)?));
    match history.keys.get(node) {
        Some(key) => data.insert(node.to_owned(), ByteString(key.expose().into())),
        None => data.remove(node),
    };
    Ok(())
}

fn text(bytes: &ByteString) -> String {
    String::from_utf8_lossy(&bytes.0).into_owned()
}

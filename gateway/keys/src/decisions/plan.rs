//! What is done for a node, and in which order.

use super::{DeviceId, Edit};

/// Why a node gets a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    NewNode,
    /// Its device can no longer log in.
    LoggedOut,
    /// Its key failed, and never led to a device.
    NeverLoggedIn,
    Expired,
    /// Its key was taken out of the Secret before it was used.
    Lost,
}

impl Cause {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::LoggedOut | Self::NeverLoggedIn)
    }
}

/// `revoke` is a key's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// To be followed by a new decision on the same facts.
    LookUp(DeviceId),
    /// Record that the device is the node's.
    Bind {
        device: DeviceId,
        revoke: Option<String>,
    },
    Issue {
        cause: Cause,
        revoke: Option<String>,
        delete: Option<DeviceId>,
    },
    Remove {
        revoke: Option<String>,
        delete: Option<DeviceId>,
    },
    WithdrawMarker,
    /// A pod waits for its node's entry, even if it needs no key.
    Unblock,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    LookUp(DeviceId),
    /// Fails if the node's record is not as this plan last saw it.
    Store(Edit),
    RevokeKey(String),
    DeleteDevice(DeviceId),
    /// Create a key, and store it with [`Edit::Deliver`]. Revoke it if that fails.
    CreateAndDeliver,
    DeleteState,
    WithdrawMarker,
}

impl Plan {
    /// The record changes last, so that it still names whatever is left to undo.
    pub fn steps(&self) -> Vec<Step> {
        let revoking = |key: &Option<String>| key.clone().map(Step::RevokeKey);
        let deleting = |device: &Option<DeviceId>| device.clone().map(Step::DeleteDevice);
        let store = |edit| Some(Step::Store(edit));
        let steps = match self {
            Self::LookUp(device) => vec![Some(Step::LookUp(device.clone()))],
            Self::Bind { device, revoke } => {
                vec![revoking(revoke), store(Edit::Bind(device.clone()))]
            }
            Self::Issue {
                cause,
                revoke,
                delete,
            } => vec![
                store(Edit::Claim(*cause)),
                revoking(revoke),
                deleting(delete),
                Some(Step::CreateAndDeliver),
            ],
            Self::Remove { revoke, delete } => vec![
                revoking(revoke),
                deleting(delete),
                Some(Step::DeleteState),
                store(Edit::Forget),
            ],
            Self::WithdrawMarker => vec![Some(Step::WithdrawMarker)],
            Self::Unblock => vec![store(Edit::Unblock)],
        };
        steps.into_iter().flatten().collect()
    }
}

//! What the key controller tells the administrator, in its log and in Events.

use crate::{
    decisions::{Cause, DeviceId, Mismatch, Plan},
    tailscale_api::{Failure, FailureKind},
};

/// Why a plan stopped.
pub enum Error {
    /// Another controller was first.
    Overtaken,
    Cluster(anyhow::Error),
    /// With what was being done.
    Tailscale(&'static str, Failure),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Cluster(error)
    }
}

pub fn failing(action: &'static str) -> impl FnOnce(Failure) -> Error {
    move |failure| Error::Tailscale(action, failure)
}

pub struct Notice {
    pub reason: &'static str,
    pub is_warning: bool,
    /// `None` if it would be the same for every node.
    pub node: Option<String>,
    pub message: String,
}

impl Notice {
    fn normal(node: &str, reason: &'static str, message: &str) -> Self {
        Self {
            reason,
            is_warning: false,
            node: Some(node.to_owned()),
            message: format!("node {node}: {message}"),
        }
    }

    fn warning(node: &str, reason: &'static str, message: &str) -> Self {
        Self {
            is_warning: true,
            ..Self::normal(node, reason, message)
        }
    }

    pub fn general(reason: &'static str, message: String) -> Self {
        Self {
            reason,
            is_warning: true,
            node: None,
            message,
        }
    }

    pub fn of_finished(node: &str, plan: &Plan) -> Option<Self> {
        let deleted = |device: &Option<DeviceId>| match device {
            Some(device) => format!("deleted its device {device}"),
            None => "no device is known to have come of its key".to_owned(),
        };
        let normal = |reason, message: &str| Self::normal(node, reason, message);
        Some(match plan {
            Plan::LookUp(_) | Plan::Unblock => return None,
            Plan::Bind { device, .. } => normal("LoggedIn", &format!("its device is {device}")),
            Plan::Issue { cause, delete, .. } => match cause {
                Cause::NewNode => normal("KeyIssued", "issued its first key"),
                Cause::Expired => normal("KeyReplaced", "its key expired unused; issued a new one"),
                Cause::Lost => normal("KeyReplaced", "its key was removed; issued a new one"),
                Cause::LoggedOut => {
                    let done = deleted(delete);
                    let message = format!("it could not log in; {done}, and issued a new key");
                    normal("KeyReissued", &message)
                }
                Cause::NeverLoggedIn => Self::warning(
                    node,
                    "LoginFailed",
                    "it could not log in with its key, and got a new one; if this goes on, see its \
                     tailscaled's log, and check that it reaches the coordination server",
                ),
            },
            Plan::Remove { delete, .. } => {
                normal("NodeRemoved", &format!("it is gone; {}", deleted(delete)))
            }
            Plan::WithdrawMarker => normal(
                "RequestWithdrawn",
                "it asked for a new key, but its device is connected; withdrew the request",
            ),
        })
    }

    pub fn of_foreign_device(node: &str, device: &DeviceId, mismatch: Mismatch) -> Self {
        let message = format!(
            "its state Secret names the device {device}, but {mismatch}; byway will never delete that \
             device, so remove it in the admin console once it is unused"
        );
        Self::warning(node, "ForeignDevice", &message)
    }

    pub fn of_error(node: Option<&str>, error: &Error) -> Option<Self> {
        let (reason, message, is_general) = match error {
            Error::Overtaken => return None,
            Error::Cluster(error) => ("ClusterFailed", format!("{error:#}"), false),
            Error::Tailscale(action, failure) => {
                let reason = match failure.kind {
                    FailureKind::Credentials => "OAuthFailed",
                    FailureKind::Refused => "TailscaleRefused",
                    FailureKind::RateLimited => "RateLimited",
                    FailureKind::Unavailable => "TailscaleUnavailable",
                };
                let message = format!("cannot {action}: {}", failure.message);
                (reason, message, failure.kind != FailureKind::Refused)
            }
        };
        Some(match node.filter(|_| !is_general) {
            Some(node) => Self::warning(node, reason, &message),
            None => Self::general(reason, message),
        })
    }
}

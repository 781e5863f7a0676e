//! What the key controller tells the administrator, in its log and in Events.

use crate::{
    decisions::{Cause, DeviceId, Doubt, Plan},
    tailscale_api::{Failure, Trouble},
};

/// Why a plan stopped.
pub enum Setback {
    /// Another controller was first.
    Overtaken,
    Cluster(anyhow::Error),
    /// With what was being done.
    Tailscale(&'static str, Failure),
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Self::Cluster(error)
    }
}

pub fn failing(action: &'static str) -> impl FnOnce(Failure) -> Setback {
    move |failure| Setback::Tailscale(action, failure)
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

    pub fn of_stranger(node: &str, device: &DeviceId, doubt: Doubt) -> Self {
        let message = format!(
            "its state Secret names the device {device}, but {doubt}; byway will never delete that \
             device, so remove it in the admin console once it is unused"
        );
        Self::warning(node, "ForeignDevice", &message)
    }

    pub fn of_setback(node: Option<&str>, setback: &Setback) -> Option<Self> {
        let (reason, message, is_general) = match setback {
            Setback::Overtaken => return None,
            Setback::Cluster(error) => ("ClusterFailed", format!("{error:#}"), false),
            Setback::Tailscale(action, failure) => {
                let reason = match failure.trouble {
                    Trouble::Credentials => "OAuthFailed",
                    Trouble::Refused => "TailscaleRefused",
                    Trouble::RateLimited => "RateLimited",
                    Trouble::Unavailable => "TailscaleUnavailable",
                };
                let message = format!("cannot {action}: {}", failure.message);
                (reason, message, failure.trouble != Trouble::Refused)
            }
        };
        Some(match node.filter(|_| !is_general) {
            Some(node) => Self::warning(node, reason, &message),
            None => Self::general(reason, message),
        })
    }
}

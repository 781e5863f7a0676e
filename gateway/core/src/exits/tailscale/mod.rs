//! What a tailscaled's status means for the exit on its device.

pub mod cgnat;
pub mod split_dns;

use std::net::IpAddr;

use super::{CheckResult, Facts};
use crate::{
    codes::{self, warning},
    endpoints::network::{Link, Network, is_link_local},
};

pub const TAILSCALE_DEVICE: &str = "tailscale0";
/// Calico and Cilium pass over a device whose name starts with `cni`. The agent gives it the usual
/// name as an alternative one.
pub const CHART_TAILSCALE_DEVICE: &str = "cni-tailscale0";
const DAY: i64 = 24 * 60 * 60;
const NOTICE: i64 = 14 * DAY;
/// Any other word is not repeated, since it would be stored, shown and used as a metric's label.
const STATES: [&str; 7] = [
    "NoState",
    "InUseOtherUser",
    "NeedsLogin",
    "NeedsMachineAuth",
    "Stopped",
    "Starting",
    "Running",
];
const HOW_TO_LOG_IN: &str = "log in with `tailscale up` on the node; with the chart, store a valid \
    auth key, or see the log of the node's tailscale pod";
const HOW_TO_RENEW: &str = "disable key expiry for its device in the tailnet's admin console, or \
    renew the key with `tailscale up --force-reauth`";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TailscaleStatus {
    pub state: String,
    /// False in userspace mode.
    pub has_device: bool,
    /// Empty until it has logged in.
    pub addresses: Vec<IpAddr>,
    /// In Unix seconds. `None` if the key never expires.
    pub key_expires_at: Option<i64>,
    pub split_dns: split_dns::Domains,
}

impl TailscaleStatus {
    /// tailscaled does not name its device, so that is known by its addresses. While it has none, it
    /// is taken to be the `last` one, or the usual one, unless something else has addresses there.
    pub fn device<'a>(&self, network: &'a Network, last: Option<&str>) -> Option<&'a Link> {
        if !self.has_device {
            return None;
        }
        let is_own = |link: &&Link| addresses_of(link).any(|it| self.addresses.contains(&it));
        network.links.values().find(is_own).or_else(|| {
            let usual = [TAILSCALE_DEVICE, CHART_TAILSCALE_DEVICE];
            let names = last.as_ref().map_or(&usual[..], std::slice::from_ref);
            let guess = names.iter().find_map(|name| network.link_named(name));
            guess.filter(|link| addresses_of(link).next().is_none())
        })
    }

    /// A tailscaled that is starting, or cannot reach its coordination server, is no failure: its
    /// device tells whether the tunnel is there.
    pub fn result(&self, unix_now: i64) -> CheckResult {
        let left = (self.key_expires_at).map(|at| at.saturating_sub(unix_now));
        let trouble = match self.state.as_str() {
            _ if left.is_some_and(|left| left <= 0) => Some((
                codes::TAILSCALE_KEY_EXPIRED,
                "this node's Tailscale key has expired",
                HOW_TO_LOG_IN,
            )),
            "NeedsLogin" => Some((
                codes::TAILSCALE_LOGGED_OUT,
                "Tailscale is not logged in",
                HOW_TO_LOG_IN,
            )),
            "NeedsMachineAuth" => Some((
                codes::TAILSCALE_UNAPPROVED,
                "this node awaits approval",
                "approve its device in the tailnet's admin console",
            )),
            "Stopped" => Some((
                codes::TAILSCALE_LOGGED_OUT,
                "Tailscale is stopped",
                "run `tailscale up` on the node",
            )),
            _ => None,
        };
        let expiry = left.filter(|left| (1..=NOTICE).contains(left)).map(|left| {
            let within = match (left + DAY - 1) / DAY {
                1 => "a day".to_owned(),
                days => format!("{days} days"),
            };
            let message = format!("this node's Tailscale key expires within {within}");
            warning(codes::TAILSCALE_KEY_EXPIRING, message).with_fix(HOW_TO_RENEW)
        });
        let login = STATES.into_iter().find(|known| *known == self.state);
        CheckResult {
            trouble: trouble.map(|(code, message, fix)| warning(code, message).with_fix(fix)),
            warnings: Vec::from_iter(expiry),
            facts: Facts {
                login: Some(login.unwrap_or("Unknown").to_owned()),
                key_expires_at: self.key_expires_at,
                split_dns: self.split_dns.clone(),
                ..Facts::default()
            },
            ..CheckResult::default()
        }
    }
}

fn addresses_of(link: &Link) -> impl Iterator<Item = IpAddr> {
    let all = link.addresses.iter().map(|address| address.net.addr());
    all.filter(|address| !is_link_local(*address))
}

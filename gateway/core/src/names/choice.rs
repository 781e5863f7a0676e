//! Which resolver is asked for a name.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use byway_config::{
    Destination, Exit, Route,
    matching::{Rank, is_below, split_key},
};
use serde::{Deserialize, Serialize};

use crate::exits::tailscale::split_dns::{SplitDns, Zones};

/// Unless tailscaled manages the node's DNS, these know only the tailnet's own names.
const MAGIC_DNS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 100)),
    IpAddr::V6(Ipv6Addr::new(0xfd7a, 0x115c, 0xa1e0, 0, 0, 0, 0, 0x53)),
];

const TAILNETS: &str = "ts.net";

/// Routes, each with the exit whose resolver is asked for it. It is empty while none has failed over.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedOver(pub Vec<(Route, String)>);

impl FailedOver {
    /// The resolver of the key's exit, asked through it, or else the agent's `own`.
    pub fn upstream(
        &self,
        key: &str,
        exits: &BTreeMap<String, Exit>,
        own: impl FnOnce() -> Vec<SocketAddr>,
    ) -> Upstream {
        let (asked, exit) = split_key(key);
        let sharing = self.0.iter().filter(|it| it.0.resolver.as_deref() == exit);
        let claims = sharing.filter_map(|(route, serving)| {
            let covers = |it: &&Destination| it.covers(asked) && !route.excepts(asked);
            let covering = route.matches.iter().filter(covers);
            let rank = covering.map(|it| Rank::of(route, it)).max();
            let is_spelt_out = route.keys().any(|it| it == key);
            (is_spelt_out || rank.is_some()).then_some((is_spelt_out, rank, serving.as_str()))
        });
        let Some(name) = claims.max().map(|(.., serving)| serving).or(exit) else {
            return Upstream::plain(own());
        };
        let exit = exits.get(name);
        let resolver = exit.and_then(|exit| exit.resolver);
        let mut upstream = Upstream {
            interface: exit.and_then(Exit::device).map(str::to_owned),
            ..Upstream::plain(resolver.into_iter().collect())
        };
        if upstream.is_magic_dns() {
            upstream.for_other_names = own();
        }
        upstream
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    /// Asked in turn, until one answers.
    pub servers: Vec<SocketAddr>,
    /// The only interface by which they may be asked.
    pub interface: Option<String>,
    /// Asked, by any interface, for a name that those say is none of their business.
    pub for_other_names: Vec<SocketAddr>,
    /// They may be starting, so that a name is not gone when they deny it.
    pub may_not_know_yet: bool,
    /// Domains for which others are asked instead.
    pub zones: Zones,
}

impl Upstream {
    fn is_magic_dns(&self) -> bool {
        self.servers.iter().any(|it| MAGIC_DNS.contains(&it.ip()))
    }

    /// Only an exit whose resolver is MagicDNS gets it.
    pub fn with_split_dns(mut self, split_dns: &SplitDns) -> Self {
        let device = self.interface.as_ref().filter(|_| self.is_magic_dns());
        self.zones = device
            .and_then(|it| split_dns.of(it))
            .cloned()
            .unwrap_or_default();
        self
    }

    pub fn may_ask_others(&self, name: &str) -> bool {
        !self.for_other_names.is_empty() && outside_tailnets(name).is_some()
    }

    /// The servers that the tailnet's split DNS names for `name`.
    pub fn of_zone(&self, name: &str) -> Option<Self> {
        let zone = self.zones.of(&outside_tailnets(name)?)?;
        Some(Self {
            interface: self.interface.clone().filter(|_| zone.is_in_tailnet),
            ..Self::plain(zone.servers.clone())
        })
    }

    pub fn plain(servers: Vec<SocketAddr>) -> Self {
        Self {
            servers,
            interface: None,
            for_other_names: Vec::new(),
            may_not_know_yet: false,
            zones: Zones::default(),
        }
    }
}

/// The name in its plain form. Those of a tailnet's machines are never anybody's business but MagicDNS's.
fn outside_tailnets(name: &str) -> Option<String> {
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    (!is_below(&name, TAILNETS)).then_some(name)
}

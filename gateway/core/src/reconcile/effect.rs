//! What goes into the loop, and what comes out of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use byway_config::{Config, Diagnostic, Exit, LastGood, Origin, Route, Source, problem::Problem};
use ipnet::IpNet;

use super::{Bounds, Report};
use crate::{
    cluster::{Announced, ClusterView, Update, Verdict},
    endpoints::{
        devices::{HookState, Role},
        identity::{Attachment, Identities},
        network::{Link, Network, Peer},
        source_verification::Claims,
    },
    exits::{CheckReport, Health, gateway::Surroundings},
    names::{Record, Reply, Resolution, Upstream},
    policy::{
        door::{NameUpdate, Policy},
        plan::Plan,
        revalidate::Revalidation,
        tables::Write,
    },
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// The clock that the eBPF programs use too.
    pub monotonic: Duration,
    pub unix_seconds: u64,
}

pub enum Event {
    /// And those that cannot be read, each with the reason.
    Files(Vec<Source>, Vec<(Origin, Diagnostic)>),
    Cluster(Update),
    Attachments(Vec<Attachment>),
    Asked(Query),
    Resolved(String, Resolution),
    Checked(Box<CheckReport>),
    /// What is wrong with the HTTP server.
    Serving(Vec<Problem>),
    /// What keeps the routes from outlasting a reboot.
    Persistence(Vec<Problem>),
    NetworkChanged,
}

/// A DNS query that the kernel could not answer.
#[derive(Clone, Debug)]
pub struct Query {
    /// The agent's number for it.
    pub id: u64,
    pub name: String,
    /// For addresses, or for records whose hints could stand in for them.
    pub wants_addresses: bool,
    /// The sender's generation.
    pub asker: u32,
    pub view: View,
    /// If a server has answered it already.
    pub heard: Option<Heard>,
}

#[derive(Clone, Debug, Default)]
pub struct Heard {
    /// The names to which the response's CNAME records lead, in order.
    pub aliases: Vec<String>,
    /// Empty unless the server is the agent's own resolver.
    pub addresses: Vec<IpAddr>,
    pub ttl: u32,
}

/// Whose answer a query gets.
#[derive(Clone, Copy, Debug)]
pub enum View {
    Route(u64),
    /// That of the sender with this address, for which the kernel has not chosen.
    Of(IpAddr),
    ClusterDns,
}

/// Whose lookups share a queue, so that nobody's slow names hold up another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Administrator,
    /// Names that only teams spell out, and that a wildcard of the administrator's covers.
    Shared,
    Teams,
    /// By generation.
    Asker(u32),
}

pub enum Lookup {
    /// Of a name's key. [`Event::Resolved`] brings the result.
    Resolve(String, Lane, Upstream),
    /// The upstream's response goes back to the query's sender as it is.
    Forward(u64, Upstream),
    /// The same, for a query that no route wants and that came to the agent all the same.
    Unrouted(u64, Upstream),
}

/// Each is answered with [`Output::Done`], unless it names another.
pub enum Effect {
    WatchExits(BTreeMap<String, Exit>),
    /// [`Output::Resolvers`].
    ReadResolvers,
    /// [`Output::Network`].
    ReadNetwork,
    /// [`Output::Relay`] or [`Output::NetworkChanged`].
    ProvideRelay(Arc<Network>),
    RetireRelay(Arc<Network>),
    /// Gateway exits' own devices, each with its MTU. [`Output::NetworkChanged`] if one was not so.
    ProvideGateways(Arc<Network>, BTreeMap<String, u32>),
    RetireGateways(Vec<Link>),
    InformGateways(Surroundings),
    /// For the IP families that pods have. [`Output::BlockedFamilies`].
    CheckRelayInput(Arc<Network>, BTreeSet<u8>),
    InformRelay {
        config: Arc<Config>,
        routes: Arc<[Route]>,
        outgoing: Vec<Route>,
        resolvers: Vec<SocketAddr>,
        names: NameUpdate,
    },
    InformOfNames(NameUpdate),
    InformDoor(Box<Policy>),
    /// Of the far ends of these pods' interfaces. [`Output::Addresses`].
    ReadAddresses(Vec<(u32, Peer)>),
    /// From now on, follow the addresses of its pods.
    WatchClusterDns,
    /// From now on, follow their labels.
    WatchNamespaces,
    /// [`Output::SecurityIdentities`], of these pods.
    ReadCilium(Vec<IpAddr>),
    /// For each address, whether another pod has it already.
    DeleteConntrack(BTreeMap<IpAddr, bool>, Arc<Plan>),
    LookUp(Vec<Lookup>),
    Respond(Vec<(u64, Reply)>),
    CountRoutes(BTreeSet<u64>),
    /// In this order. After a failure, the rest are to go before those of the next such effect.
    Write(Vec<Write>),
    /// Those writes, a heartbeat, and keeping the earlier agent's flows in the prefilter.
    TakeOver(Vec<Write>),
    /// Pins the maps again whose pins someone has removed.
    RestorePins,
    /// [`Output::Answer`]: whether a hook needs repair.
    CheckHooks,
    /// [`Output::Hooks`].
    Hook {
        roles: BTreeMap<u32, Role>,
        /// The pods whose CNI has finished.
        recorded: BTreeSet<u32>,
        network: Arc<Network>,
    },
    /// Makes these tables the ones that the CLI reads.
    Publish,
    Revalidate(Revalidation),
    /// Those that went direct after a boot, before the routes were in force.
    EndEarlyConnections(Revalidation),
    /// [`Output::NetworkChanged`], which not every kernel announces.
    AddAltName(Box<Link>, &'static str),
    /// [`Output::Answer`]: whether the node's firewall has this chain.
    ReadFirewall(&'static str),
    /// On these interfaces and no other.
    LoosenRpFilter(BTreeSet<u32>, Arc<Network>),
    /// [`Output::NetworkChanged`].
    AddFallback,
    RouteFallback(Arc<Network>, FallbackPrefixes),
    RemoveFallback(Arc<Network>),
    /// Frees expired flows.
    Sweep,
    /// [`Output::Usage`], with the last use of these addresses.
    ReadUsage(BTreeSet<IpAddr>),
    Heartbeat,
    Store(Document),
    Announce(Vec<Verdict>),
    Report(Report),
}

/// Those that are routed to the fallback device.
pub struct FallbackPrefixes {
    /// The node has no route for these.
    pub unroutable: BTreeSet<IpNet>,
    /// Tailscale's firewall would drop these.
    pub diverted: BTreeSet<IpNet>,
    /// They come on top of those that are routed there already.
    pub are_additions: bool,
}

pub enum Document {
    Configuration(LastGood, Arc<Config>),
    /// Added to what is stored.
    Names(Vec<Record>),
    Identities(Identities),
    Cluster(Box<ClusterView>, Option<Announced>),
    Health(Health),
    Bounds(Bounds),
    Report(Report),
}

pub enum Output {
    Done,
    Answer(bool),
    Resolvers(Vec<SocketAddr>),
    Network(Network),
    /// The effect has changed the network, which must be read before its step goes on.
    NetworkChanged,
    /// Where it listens.
    Relay(u16),
    BlockedFamilies(Vec<u8>),
    Addresses(Claims),
    SecurityIdentities(BTreeMap<IpAddr, u32>),
    Hooks(HookState),
    Usage(Usage),
}

#[derive(Default)]
pub struct Usage {
    /// The destinations of the open flows.
    pub dialled: BTreeSet<IpAddr>,
    pub last_used: BTreeMap<IpAddr, Duration>,
}

//! Where the explicit proxy may connect for a pod, and by which exit.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use byway_config::{
    Destination, Exit, Mode, OnFailure, Protocol, Route, Server, Via,
    matching::{Answers, Sender, is_below, ports_cover},
};
use byway_ebpf::address::Address;
use ipnet::IpNet;

use super::evaluate::{Attempt, Dialled, World, names_at};
use crate::{
    exits::tailscale::split_dns::SplitDns,
    exits::{Exits, best_exit},
    names::{FailedOver, Scope},
};

/// A DNS answer must not decide how much work one request is.
const MAX_ADDRESSES_PER_FAMILY: usize = 8;

/// All that decides whether a connection may be opened, or stay open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// This node's.
    pub routes: Vec<Route>,
    pub exits: BTreeMap<String, Exit>,
    pub usable: Exits,
    pub scope: Scope,
    pub never_captured: Vec<IpNet>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub sender: Sender,
    /// From [`server_named`] or [`server_at`]. For a virtual IP, its name.
    pub server: Server,
    pub port: u16,
    /// What the agent knew, when the request came, of the names that have its addresses.
    pub names: Answers,
    /// By [`Request::learn`].
    pub resolved: BTreeMap<String, Vec<IpAddr>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way {
    pub route: String,
    /// `None`: direct.
    pub exit: Option<String>,
    /// The exit's, unless that is a proxy.
    pub interface: Option<String>,
    /// A name only for a proxy.
    pub server: Server,
    pub port: u16,
    /// The address by which the route was chosen.
    judged: Option<IpAddr>,
    /// A connection does not outlive the device that it was made on, or that device's address.
    device: Option<(u32, Address)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// Look this [key](byway_config::matching::key) up, and ask again.
    Resolve(String),
    Refuse(Refusal),
}

/// Of several, the greatest is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    /// It does not say why, or a pod could learn of other pods' routes and names.
    NoRoute,
    NoAddress,
    ExitDown,
    UnidentifiedPod,
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refuse(refusal)
    }
}

pub fn server_at(address: IpAddr) -> Server {
    Server::Address(address.to_canonical())
}

/// A host as a client wrote it. `None` unless it is a plain address or a plain name: some resolver
/// or proxy further on would read `2130706433` or `127.0.0.0x1` as an address that nobody checked.
pub fn server_named(text: &str) -> Option<Server> {
    let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    if let Ok(address) = inner.unwrap_or(text).parse() {
        return Some(server_at(address));
    }
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=63).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    let last = name.rsplit('.').next()?;
    let is_number = match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    };
    (name.len() <= 253 && name.split('.').all(is_label) && !is_number).then_some(Server::Name(name))
}

impl Request {
    /// Takes in what [`Halt::Resolve`] asked for: nothing, if the lookup failed.
    pub fn learn(&mut self, key: String, found: Vec<IpAddr>, routed: &Answers) {
        let of_family = |is_ipv4: bool| {
            let plain = found.iter().map(IpAddr::to_canonical);
            plain
                .filter(move |it| it.is_ipv4() == is_ipv4)
                .take(MAX_ADDRESSES_PER_FAMILY)
        };
        let addresses: Vec<IpAddr> = of_family(true).chain(of_family(false)).collect();
        for (key, held) in addresses.iter().flat_map(|it| names_at(*it, routed)) {
            self.names.entry(key).or_default().extend(held);
        }
        self.resolved.insert(key, addresses);
    }

    fn addresses(&self, key: String) -> Result<Vec<IpAddr>, Halt> {
        self.resolved.get(&key).cloned().ok_or(Halt::Resolve(key))
    }
}

impl Rules {
    /// The ways to try, in order. There is at least one.
    pub fn ways(&self, request: &Request) -> Result<Vec<Way>, Halt> {
        let (addresses, mut refusal) = match &request.server {
            Server::Address(address) => (vec![*address], Refusal::NoRoute),
            Server::Name(name) => {
                if !self.may_serve(request, name) {
                    return Err(Refusal::NoRoute.into());
                }
                let named = self.winner(&request.sender, request, None)?;
                let open = named.filter(|route| route.door);
                if let Some(way) = open.and_then(|route| self.way_by_name(request, route, None)) {
                    return Ok(vec![way]);
                }
                let addresses = match named {
                    Some(route) if self.has_exit(route) => match &route.to {
                        Some(to) => addresses_of(&to.server, route, request)?,
                        None => request.addresses(route.key_of(name))?,
                    },
                    Some(route) if route.door && !goes_direct(route) => {
                        return Err(Refusal::ExitDown.into());
                    }
                    _ => request.addresses(name.clone())?,
                };
                match open {
                    Some(_) if addresses.is_empty() => (addresses, Refusal::NoAddress),
                    _ => (addresses, Refusal::NoRoute),
                }
            }
        };
        let mut ways: Vec<Way> = Vec::new();
        for address in addresses {
            match self.ways_to(request, address) {
                Ok(found) => {
                    for way in found {
                        if ways.iter().all(|it| it.server != way.server) {
                            ways.push(way);
                        }
                    }
                }
                Err(Halt::Refuse(why)) => refusal = refusal.max(why),
                Err(halt) => return Err(halt),
            }
        }

        if ways.is_empty() {
            return Err(refusal.into());
        }
        // An address that only goes direct must not get ahead of one that an exit forwards.
        if ways.iter().any(|way| way.exit.is_some()) {
            ways.retain(|way| way.exit.is_some());
        }
        Ok(ways)
    }

    /// Whether an open connection may go on. Like a flow, it keeps its exit when a better one returns.
    pub fn still_allows(&self, sender: &Sender, request: &Request, way: &Way) -> bool {
        let Ok(Some(route)) = self.winner(sender, request, way.judged) else {
            return false;
        };
        let address = way.server.address();
        let is_permitted = address.map_or(route.team.is_none(), |it| self.permits(route, it));
        let leads_there = match &way.exit {
            Some(exit) => route.exits().contains(exit) && self.device(exit, address) == way.device,
            None => goes_direct(route),
        };
        route.door && is_permitted && leads_there
    }

    /// Otherwise the name is not even looked up, which would itself be a way round NetworkPolicy.
    fn may_serve(&self, request: &Request, name: &str) -> bool {
        let may_cover = |it: &Destination| !it.is_name() || it.covers(name);
        let is_loopback = name == "localhost" || is_below(name, "localhost");
        !is_loopback
            && self.routes.iter().any(|route| {
                route.door
                    && route.mode == Mode::Enforce
                    && route.from.selects(&request.sender) != Some(false)
                    && ports_cover(&route.ports, Protocol::Tcp, request.port)
                    && route.matches.iter().any(may_cover)
            })
    }

    fn world(&self) -> World<'_> {
        World {
            routes: &self.routes,
            node_labels: None,
            scope: &self.scope,
            never_captured: &self.never_captured,
        }
    }

    fn winner(
        &self,
        sender: &Sender,
        request: &Request,
        address: Option<IpAddr>,
    ) -> Result<Option<&Route>, Halt> {
        let dialled = match &request.server {
            Server::Address(address) => Dialled::Address(*address),
            Server::Name(name) => Dialled::Name(name, address),
        };
        let names = address.map(|it| names_at(it, &request.names));
        let evaluation = self.world().evaluate(&Attempt {
            sender,
            dialled,
            names: &names.unwrap_or_default(),
            protocol: Protocol::Tcp,
            port: request.port,
        });
        if evaluation.is_undecided {
            return Err(Refusal::UnidentifiedPod.into());
        }
        Ok(evaluation.winner())
    }

    /// A proxy is given the name, unless it is a team's, whose addresses must be held against `allow`.
    fn way_by_name(&self, request: &Request, route: &Route, judged: Option<IpAddr>) -> Option<Way> {
        let exit = self.exit_for(route, None)?;
        let server = route.to_server().unwrap_or(&request.server);
        let is_proxy = self.exits.get(exit)?.proxy().is_some();
        let is_unchecked = route.team.is_none() && matches!(server, Server::Name(_));
        (is_proxy && is_unchecked)
            .then(|| self.way(request, route, Some(exit), server.clone(), judged))
    }

    fn ways_to(&self, request: &Request, address: IpAddr) -> Result<Vec<Way>, Halt> {
        let winner = self.winner(&request.sender, request, Some(address))?;
        let route = winner.filter(|route| route.door).ok_or(Refusal::NoRoute)?;
        let by = |exit, to| self.way(request, route, exit, Server::Address(to), Some(address));
        let mut targets = vec![address];
        if let Some(to) = route.to.as_ref().filter(|_| self.has_exit(route)) {
            if let Some(way) = self.way_by_name(request, route, Some(address)) {
                return Ok(vec![way]);
            }
            targets = addresses_of(&to.server, route, request)?;
            if targets.is_empty() {
                return Err(Refusal::NoAddress.into());
            }
        }
        targets.retain(|target| self.permits(route, *target));
        if targets.is_empty() {
            return Err(Refusal::NoRoute.into());
        }
        let carried = targets
            .into_iter()
            .filter_map(|it| Some(by(Some(self.exit_for(route, Some(it))?), it)));
        match carried.collect::<Vec<_>>() {
            ways if !ways.is_empty() => Ok(ways),
            _ if goes_direct(route) && self.permits(route, address) => Ok(vec![by(None, address)]),
            _ => Err(Refusal::ExitDown.into()),
        }
    }

    fn way(
        &self,
        request: &Request,
        route: &Route,
        exit: Option<&String>,
        server: Server,
        judged: Option<IpAddr>,
    ) -> Way {
        let port = route.to_port().filter(|_| exit.is_some());
        let device = exit.and_then(|it| self.exits.get(it)?.device());
        let address = server.address();
        Way {
            route: route.id.clone(),
            exit: exit.cloned(),
            interface: device.map(str::to_owned),
            server,
            port: port.unwrap_or(request.port),
            judged,
            device: exit.and_then(|it| self.device(it, address)),
        }
    }

    fn device(&self, exit: &str, address: Option<IpAddr>) -> Option<(u32, Address)> {
        let exit = self.usable.get(exit, address)?;
        Some((exit.ifindex, exit.address))
    }

    fn permits(&self, route: &Route, address: IpAddr) -> bool {
        !self.world().never_captures(address) && route.allows(address.into())
    }

    fn has_exit(&self, route: &Route) -> bool {
        self.exit_for(route, None).is_some()
    }

    fn exit_for<'r>(&self, route: &'r Route, address: Option<IpAddr>) -> Option<&'r String> {
        let exits = route.exits().iter();
        let up = exits.filter_map(|name| Some((name, self.usable.get(name, address)?)));
        Some(best_exit(up)?.0)
    }
}

fn goes_direct(route: &Route) -> bool {
    route.via == Via::Direct || route.on_failure == OnFailure::Direct
}

fn addresses_of(server: &Server, route: &Route, request: &Request) -> Result<Vec<IpAddr>, Halt> {
    match server {
        Server::Address(address) => Ok(vec![*address]),
        Server::Name(name) => request.addresses(route.key_of(name)),
    }
}

/// Each change of this has the open connections revalidated.
#[derive(Clone, Default, PartialEq)]
pub struct Policy {
    pub rules: Rules,
    /// By generation.
    pub senders: BTreeMap<u32, Sender>,
    /// The agent's own.
    pub resolvers: Vec<SocketAddr>,
    pub failed_over: FailedOver,
    pub split_dns: SplitDns,
}

#[derive(Default)]
pub struct KnownNames {
    pub routed: Answers,
    /// Those that the agent keeps fresh. Any other name is looked up for each connection.
    pub fresh: Answers,
    pub virtual_ips: BTreeMap<IpAddr, String>,
}

/// What has changed of names, for both proxies.
#[derive(Default)]
pub struct NameUpdate {
    /// Empty if there is no explicit proxy.
    pub names: Vec<ChangedName>,
    pub virtual_ips: Vec<(IpAddr, Option<String>)>,
}

pub struct ChangedName {
    pub key: String,
    /// Whether it has each of these now.
    pub addresses: Vec<(IpAddr, bool)>,
    /// Its current addresses, if the agent keeps them fresh.
    pub fresh: Option<BTreeSet<IpAddr>>,
}

impl NameUpdate {
    pub(super) fn apply_to(&self, virtual_ips: &mut BTreeMap<IpAddr, String>) {
        for (address, name) in &self.virtual_ips {
            virtual_ips.remove(address);
            virtual_ips.extend(name.clone().map(|name| (*address, name)));
        }
    }
}

impl KnownNames {
    pub fn follow(&mut self, update: NameUpdate) {
        update.apply_to(&mut self.virtual_ips);
        for ChangedName {
            key,
            addresses,
            fresh,
        } in update.names
        {
            let mut routed = self.routed.remove(&key).unwrap_or_default();
            for (address, has_it) in addresses {
                let _ = if has_it {
                    routed.insert(address)
                } else {
                    routed.remove(&address)
                };
            }
            self.routed
                .extend((!routed.is_empty()).then(|| (key.clone(), routed)));
            self.fresh.remove(&key);
            self.fresh.extend(fresh.map(|it| (key, it)));
        }
    }
}

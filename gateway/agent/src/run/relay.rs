//! The loop's steps for proxies: the relay's device, its listener, and what it must know.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use byway_api::relay::Stats;
use byway_core::{
    endpoints::network::RELAY,
    exits::Exits,
    policy::relay::{Directory, Relayed},
};
use byway_datapath::{FlowTable, Pins};
use byway_ebpf::{
    address::family,
    flow::delivery,
    relay::{self, host},
};
use byway_io::state::StateDir;
use byway_proxy::{Acceptor, Input, InputCheck, Relay};
use socket2::{Domain, Socket, Type};
use tokio::{sync::watch, task::JoinHandle, time::sleep};

use super::reconcile::Agent;

/// A flood of failures must not become a flood of writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(100);

pub struct Proxying {
    pub relay: Relay,
    listener: Option<Listener>,
    directory: watch::Sender<Directory>,
    arrivals: Arrivals,
}

/// Dropping it closes the port, and leaves the connections open.
struct Listener {
    /// The index of the device that it is bound to.
    device: u32,
    port: u16,
    task: JoinHandle<()>,
    /// By IP family.
    checks: BTreeMap<u8, InputCheck>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Says what an accepted connection is.
#[derive(Clone)]
struct Arrivals {
    flows: Arc<FlowTable>,
    directory: watch::Receiver<Directory>,
}

impl Arrivals {
    fn connection(&self, peer: SocketAddr, local: SocketAddr) -> Option<Relayed> {
        let flow = self.flows.arriving(peer, local)?;
        self.directory.borrow().connection(&flow)
    }

    async fn serve(self, listener: TcpListener, relay: Relay) {
        let mut acceptor = match Acceptor::new(listener) {
            Ok(acceptor) => acceptor,
            Err(error) => return tracing::error!("the relay cannot listen: {error}"),
        };
        loop {
            let (client, peer) = acceptor.next().await;
            let local = client.tcp().local_addr().ok();
            if let Some(relayed) = local.and_then(|local| self.connection(peer, local)) {
                byway_proxy::admit(&relay, client, relayed);
            }
        }
    }
}

impl Proxying {
    pub fn new(pins: &Pins, relay: Relay) -> Result<Self> {
        let directory = watch::Sender::new(Directory::default());
        Ok(Self {
            relay,
            listener: None,
            arrivals: Arrivals {
                flows: Arc::new(FlowTable::open(pins)?),
                directory: directory.subscribe(),
            },
            directory,
        })
    }

    /// Takes out the proxies' entries for an IP family that the node's firewall keeps from the relay.
    pub fn withhold_blocked_families(&self, exits: &mut Exits) {
        let checks = self.listener.iter().flat_map(|it| &it.checks);
        for (family, _) in checks.filter(|(_, check)| check.is_blocked()) {
            exits.up.retain(|key, exit| {
                exit.delivery != delivery::RELAY || key.family != u64::from(*family)
            });
        }
    }

    pub fn port(&self) -> Option<u16> {
        Some(self.listener.as_ref()?.port)
    }
}

/// Keeps the relay's stats in the state directory, which the caller must own meanwhile. Never returns.
pub fn store_stats(relay: Relay, state: StateDir) -> impl Future<Output = ()> {
    let mut stored: Stats = state.read_or_set_aside();
    relay.resume(stored.clone());
    async move {
        loop {
            let stats = relay.stats();
            if stats != stored {
                if state.write(&stats).is_ok() {
                    stored = stats;
                }
                sleep(BETWEEN_WRITES).await;
            }
            relay.stats_is_due().await;
        }
    }
}

impl Agent {
    /// Call it before the tables are written, so that the relay knows each route that the kernel does.
    pub(super) fn inform_relay(&mut self) {
        let routes = self
            .configuration
            .outgoing
            .iter()
            .chain(&self.configuration.routes);
        let directory = Directory::new(routes, &self.naming.leases);
        self.proxying.directory.send_replace(directory);
        let (config, routes) = (&self.configuration.config, &self.configuration.routes);
        self.proxying
            .relay
            .follow(config, routes, self.lookups.own_servers());
    }

    fn has_proxies(&self) -> bool {
        let mut exits = self.configuration.config.exits.values();
        exits.any(|exit| exit.proxy().is_some())
    }

    /// Reads the node's network again after each change that it makes.
    pub(super) async fn provide_relay(&mut self) -> Result<()> {
        if !self.has_proxies() {
            return Ok(());
        }
        let (netlink, network) = (&self.netlink, &mut self.topology.network);
        if network.own_pair(RELAY).is_none() {
            netlink.add_pair(RELAY).await?;
            *network = netlink.network().await?;
        }
        let ends = network
            .own_pair(RELAY)
            .context("the relay's device has gone")?;
        let far = ends[1].index;
        let is_raised = ends.iter().all(|end| end.is_up);
        netlink.bring_up(network, RELAY).await?;
        if netlink.address_relay(ends).await? || !is_raised {
            *network = netlink.network().await?;
        }
        if self
            .proxying
            .listener
            .as_ref()
            .is_none_or(|listener| listener.device != far)
        {
            let listener = listen().context("cannot open the relay's port")?;
            let Proxying {
                relay, arrivals, ..
            } = &self.proxying;
            self.proxying.listener = Some(Listener {
                device: far,
                port: listener.local_addr()?.port(),
                task: relay.spawn(arrivals.clone().serve(listener, relay.clone())),
                checks: BTreeMap::new(),
            });
        }
        Ok(())
    }

    /// Call it once a second. A family that no pod has is left out: its firewall may drop everything.
    pub(super) fn check_relay_input(&mut self) {
        let pair = self.topology.network.own_pair(RELAY);
        let pair = pair.filter(|ends| ends.iter().all(|end| end.is_up));
        let (Some([_, far]), Some(listener)) = (pair, &mut self.proxying.listener) else {
            return self.proxying.relay.set_input(Input::default());
        };
        let pods = self.topology.owners.iter();
        let of_pods: BTreeSet<u8> = pods.map(|(address, _)| family::of(address)).collect();
        let mut input = Input::default();
        for family in [family::V4, family::V6] {
            let address = relay::address(family, host::RELAY).to_ip(family);
            let is_used = far.addresses.iter().any(|it| it.net.addr() == address)
                && (of_pods.is_empty() || of_pods.contains(&family));
            if !is_used {
                listener.checks.remove(&family);
                continue;
            }
            let check = match listener.checks.entry(family) {
                Entry::Occupied(entry) => Ok(entry.into_mut()),
                Entry::Vacant(entry) => InputCheck::open(family).map(|it| entry.insert(it)),
            };
            let send = |frame: &[u8]| self.datapath.control.deliver(frame, far.index, true);
            // A check that cannot be made says nothing of the firewall, and the last result stands.
            if let Err(error) = check.map_err(Into::into).and_then(|it| it.advance(send)) {
                tracing::debug!("cannot check the way into the relay: {error:#}");
            }
            if (listener.checks.get(&family)).is_some_and(InputCheck::is_blocked) {
                input.blocked.push(family);
            } else {
                input.has_open_family = true;
            }
        }
        self.proxying.relay.set_input(input);
    }

    /// Call it once the last proxy's flows are ended, since their resets go by the device.
    pub(super) async fn retire_relay(&mut self) -> Result<()> {
        if self.has_proxies() {
            return Ok(());
        }
        self.proxying.listener = None;
        self.netlink
            .remove_pair(&self.topology.network, RELAY)
            .await
    }
}

/// Bound to the device, it cannot be dialled from anywhere else.
fn listen() -> io::Result<TcpListener> {
    // The acceptor needs a port that was asked for by its number.
    let port = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?
        .local_addr()?
        .port();
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
        }
        Err(_) => (
            Socket::new(Domain::IPV4, Type::STREAM, None)?,
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ),
    };
    socket.bind_device(Some(RELAY.far.as_bytes()))?;
    socket.set_reuse_address(true)?;
    socket.bind(&any.into())?;
    socket.listen(i32::MAX)?;
    byway_proxy::tune(&(&socket).into())?;
    Ok(socket.into())
}

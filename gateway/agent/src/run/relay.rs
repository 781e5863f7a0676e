//! The agent's side of the proxies: the relay's device and listener, and what both proxies must know.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use byway_api::relay::Stats;
use byway_config::Route;
use byway_core::{
    endpoints::network::{Network, RELAY},
    policy::{
        door::{NameUpdate, Policy},
        relay::{Directory, Relayed},
    },
    reconcile::{Output, update},
};
use byway_datapath::{Control, Datapath, FlowTable, net::Netlink};
use byway_ebpf::{
    address::family,
    relay::{self, host},
};
use byway_io::state::StateDir;
use byway_proxy::{Acceptor, Input, InputCheck, Relay, door::Door};
use tokio::{sync::watch, task::JoinHandle, time::sleep};

use crate::{
    admin::{Listen, listen_everywhere},
    exits::proxy::Sockets,
};

/// A flood of failures must not become a flood of writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(100);

pub struct Proxies {
    pub relay: Relay,
    door: Option<Arc<Door>>,
    /// For the next agent.
    pub door_listener: Option<TcpListener>,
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

impl Proxies {
    /// `inherited` is the last agent's listener for the explicit proxy.
    pub fn start(
        door: Option<Listen>,
        mut inherited: Option<TcpListener>,
        datapath: &Datapath,
    ) -> Result<Self> {
        let mut door_listener = None;
        let relay = Relay::start(Arc::new(Sockets(datapath.own_sockets.clone())))?;

        let mut open = |listen: Listen| {
            ensure!(
                listen.port() != 0,
                "pods could not know its port; give one, such as 1055"
            );
            let listener = match inherited.take().filter(|it| listen.is_that_of(it)) {
                Some(listener) => listener,
                None => listen
                    .bind()?
                    .context("another process holds that port; stop it, or give another")?,
            };
            door_listener = Some(listener.try_clone()?);
            let records = datapath.syn_records.clone();
            let pod_of = Box::new(move |peer, sequence| records.who(peer, sequence));
            Ok(Door::open(listener, relay.clone(), pod_of)?)
        };
        let door =
            door.map(|it| open(it).with_context(|| format!("cannot serve --proxy-listen {it}")));
        let directory = watch::Sender::new(Directory::default());
        let arrivals = Arrivals {
            flows: Arc::new(FlowTable::open(&datapath.pins)?),
            directory: directory.subscribe(),
        };
        Ok(Self {
            door: door.transpose()?,
            door_listener,
            relay,
            listener: None,
            arrivals,
            directory,
        })
    }

    /// Of two routes with one id, the later counts.
    pub fn follow_routes<'a>(&self, routes: impl IntoIterator<Item = &'a Route>) {
        self.directory.send_modify(|it| it.follow_routes(routes));
    }

    pub fn follow_names(&self, update: NameUpdate) {
        self.directory.send_modify(|it| it.follow_names(&update));
        if let Some(door) = &self.door {
            door.names.send_modify(|it| it.follow(update));
        }
    }

    pub fn inform_door(&self, policy: Policy) {
        if let Some(door) = &self.door {
            door.policy.send_if_modified(|old| update(old, policy));
        }
    }

    pub async fn provide(&mut self, netlink: &Netlink, network: &Network) -> Result<Output> {
        let Some(ends @ [_, far]) = network.own_pair(RELAY) else {
            netlink.add_pair(RELAY).await?;
            return Ok(Output::NetworkChanged);
        };
        netlink.bring_up(network, RELAY).await?;
        if netlink.address_relay(ends).await? || ends.iter().any(|end| !end.is_up) {
            return Ok(Output::NetworkChanged);
        }
        if let Some(listener) = self.listener.as_ref().filter(|it| it.device == far.index) {
            return Ok(Output::Relay(listener.port));
        }
        let listener = listen().context("cannot open the relay's port")?;
        let port = listener.local_addr()?.port();
        let task = self
            .relay
            .spawn(self.arrivals.clone().serve(listener, self.relay.clone()));
        self.listener = Some(Listener {
            device: far.index,
            port,
            task,
            checks: BTreeMap::new(),
        });
        Ok(Output::Relay(port))
    }

    /// Gives the blocked families. One that no pod has is left out, since its firewall may drop everything.
    pub fn check_input(
        &mut self,
        network: &Network,
        of_pods: &BTreeSet<u8>,
        control: &Control,
    ) -> Vec<u8> {
        self.relay.ask_for_stats();
        let pair = (self.listener.as_ref())
            .and_then(|_| network.own_pair(RELAY))
            .filter(|ends| ends.iter().all(|end| end.is_up));
        let (Some([_, far]), Some(listener)) = (pair, &mut self.listener) else {
            self.relay.set_input(Input::default());
            return Vec::new();
        };
        let mut input = Input::default();
        for family in [family::V4, family::V6] {
            let address = relay::address(family, host::RELAY).to_ip(family);
            let is_used =
                far.has_address(address) && (of_pods.is_empty() || of_pods.contains(&family));
            if !is_used {
                listener.checks.remove(&family);
                continue;
            }
            let check = match listener.checks.entry(family) {
                Entry::Occupied(entry) => Ok(entry.into_mut()),
                Entry::Vacant(entry) => InputCheck::open(family).map(|it| entry.insert(it)),
            };
            let send = |frame: &[u8]| control.receive(frame, far.index);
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
        self.relay.set_input(input.clone());
        input.blocked
    }

    pub async fn retire(&mut self, netlink: &Netlink, network: &Network) -> Result<()> {
        self.listener = None;
        netlink.remove_pair(network, RELAY).await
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

/// Bound to the device, it cannot be dialled from anywhere else.
fn listen() -> io::Result<TcpListener> {
    // The acceptor needs a port that was asked for by its number.
    let port = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?
        .local_addr()?
        .port();
    let socket = listen_everywhere(port, Some(RELAY.far))?;
    byway_proxy::tune(&(&socket).into())?;
    Ok(socket)
}

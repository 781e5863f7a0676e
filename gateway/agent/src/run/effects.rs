//! Performing the loop's effects. Nothing here decides when, or in which order.

use std::{
    collections::BTreeMap,
    mem::{replace, take},
    sync::Arc,
};

use anyhow::{Context as _, Result};
use byway_api::text::plain;
use byway_config::{Exit, problem::Problem};
use byway_core::{
    endpoints::network::FALLBACK_PAIR,
    exits::{Health, gateway::Surroundings},
    policy::revalidate::{Decision, Revalidation},
    reconcile::{Effect, Event, Lookup, Output, Report, Usage, update},
};
use byway_datapath::{
    Datapath, Hooks,
    net::{self, Fallback, Netlink, Watcher},
};
use byway_ebpf::flow::Flow;
use byway_io::{clock, name_log::NameLog, runtime::Thread, state::StateDir};
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
};

use super::{
    Events, Options, conntrack, lookups::Lookups, memory, queries::Queries, relay::Proxies, store,
};
use crate::{
    exits::{self, Context, gateway, wireguard},
    resolver,
    sources::secrets::Secrets,
};

pub struct Effects {
    pub datapath: Datapath,
    pub hooks: Hooks,
    netlink: Netlink,
    network: Watcher,
    state: StateDir,
    name_log: NameLog,
    compaction: Option<JoinHandle<()>>,
    cluster: Option<byway_kube::Cluster>,
    pub proxies: Proxies,
    lookups: Lookups,
    queries: Queries,
    watched_exits: watch::Sender<Option<BTreeMap<String, Exit>>>,
    surroundings: watch::Sender<Option<Surroundings>>,
    logged: Report,
    /// A plan has been compiled since the heap was last trimmed.
    has_garbage: bool,
    has_released_code: bool,
}

/// While it exists, an agent that has stepped down still takes proxied connections.
pub struct Relaying {
    pub datapath: Datapath,
    _proxies: Proxies,
    _watched_exits: watch::Sender<Option<BTreeMap<String, Exit>>>,
}

impl Effects {
    pub fn start(
        options: &Options,
        state: &StateDir,
        (mut datapath, proxies): (Datapath, Proxies),
        network: Watcher,
        cluster: Option<byway_kube::Cluster>,
        earlier: &Health,
        events: Events,
    ) -> Result<Self> {
        let home = cluster.as_ref().map(|it| it.home.clone());

        let watched_exits = watch::Sender::new(None);
        let lookups = Lookups::new(datapath.own_sockets.clone(), events.clone());
        let context = Context {
            exits: watched_exits.subscribe(),
            own_sockets: datapath.own_sockets.clone(),
            secrets: Secrets::spawn(home.as_ref().map(|it| it.namespace.clone()))?,
            relay: proxies.relay.clone(),
            tailscale_sockets: options.tailscale_sockets.clone(),
            deliver: Arc::new(move |report| drop(events.send(Event::Checked(Box::new(report))))),
        };
        let resolver = options.resolver;
        let tunnels = wireguard::Settings { home, resolver };
        let surroundings = watch::Sender::new(None);
        let gateways = gateway::Setup {
            tables: datapath.gateway_tables()?,
            node: options.input.node_name(),
            surroundings: surroundings.subscribe(),
        };
        exits::spawn(context, tunnels, gateways, earlier.clone())?;
        Ok(Self {
            hooks: Hooks::new(&datapath.pins, options.attach)?,
            netlink: Netlink::connect()?,
            queries: Queries::default(),
            logged: state.read_or_set_aside::<Report>().starting(),
            state: state.clone(),
            name_log: NameLog::new(state),
            compaction: None,
            has_garbage: false,
            has_released_code: false,
            datapath,
            network,
            cluster,
            proxies,
            lookups,
            watched_exits,
            surroundings,
        })
    }

    /// Stops all that changes the node or the cluster, and keeps what relaying needs.
    pub fn step_down(mut self) -> Result<Relaying> {
        Thread::Sources.stop();
        self.datapath.step_down()?;
        Ok(Relaying {
            datapath: self.datapath,
            _proxies: self.proxies,
            _watched_exits: self.watched_exits,
        })
    }

    /// Those that come from the kernel. It is safe to cancel.
    pub async fn next_events(&mut self) -> Result<Vec<Event>> {
        tokio::select! {
            asked = self.queries.next(&mut self.datapath) => Ok(asked?.into_iter().map(Event::Asked).collect()),
            changed = self.network.changed() => Ok(changed.map(|()| vec![Event::NetworkChanged])?),
        }
    }

    pub async fn perform(&mut self, effect: Effect) -> Result<Output> {
        let (datapath, proxies) = (&mut self.datapath, &mut self.proxies);
        let (netlink, state) = (&self.netlink, &self.state);
        match effect {
            Effect::ReadResolvers => {
                return Ok(Output::Resolvers(resolver::servers_of_resolv_conf()));
            }
            Effect::ReadNetwork => return self.network.read(netlink).await.map(Output::Network),
            Effect::ProvideRelay(network) => return proxies.provide(netlink, &network).await,
            Effect::ProvideGateways(network, mtus) => {
                if netlink.provide_gateways(&network, &mtus).await? {
                    return Ok(Output::NetworkChanged);
                }
            }
            Effect::RetireGateways(links) => {
                for link in &links {
                    netlink.remove_gateway(link).await?;
                }
                return Ok(Output::NetworkChanged);
            }
            Effect::InformGateways(surroundings) => {
                self.surroundings.send_replace(Some(surroundings));
            }
            Effect::CheckRelayInput(network, families) => {
                let blocked = proxies.check_input(&network, &families, &datapath.control);
                return Ok(Output::BlockedFamilies(blocked));
            }
            Effect::ReadAddresses(pods) => {
                let mut shown = BTreeMap::new();
                for (ifindex, peer) in pods {
                    shown.insert(ifindex, netlink.addresses_of(peer).await);
                }
                return Ok(Output::Addresses(shown));
            }
            Effect::ReadCilium(pods) => {
                let identities = datapath.cilium.security_identities(&pods)?;
                datapath.cilium.share_conntrack()?;
                return Ok(Output::SecurityIdentities(identities));
            }
            Effect::CheckHooks => {
                let needs_repair = self.hooks.tick(&datapath.programs);
                if !needs_repair && self.hooks.have_replaced_all_others() {
                    datapath.become_sole_owner()?;
                }
                return Ok(Output::Answer(needs_repair));
            }
            Effect::Hook {
                roles,
                recorded,
                network,
            } => {
                let (hooks, programs) = (&mut self.hooks, &mut datapath.programs);
                let roles = hooks.without_unfinished_pods(&roles, &recorded);
                let ensured = hooks.ensure(programs, &roles, &network, netlink, state);
                return ensured.await.map(Output::Hooks);
            }
            Effect::AddAltName(link, name) => {
                netlink.set_alt_name(&link, name, true).await?;
                return Ok(Output::NetworkChanged);
            }
            Effect::AddFallback => {
                netlink.add_pair(FALLBACK_PAIR).await?;
                return Ok(Output::NetworkChanged);
            }
            Effect::ReadFirewall(chain) => return net::has_filter_chain(chain).map(Output::Answer),
            Effect::ReadUsage(addresses) => {
                let mut usage = Usage::default();
                let note = |_, flow: &Flow| usage.dialled.extend([flow.original.receiver().ip()]);
                datapath.flows.for_each(note)?;
                for address in addresses {
                    usage
                        .last_used
                        .extend(datapath.last_use(address)?.map(|at| (address, at)));
                }
                return Ok(Output::Usage(usage));
            }

            Effect::WatchExits(exits) => {
                self.watched_exits
                    .send_if_modified(|old| update(old, Some(exits)));
            }
            Effect::WatchClusterDns => self
                .cluster
                .iter()
                .for_each(byway_kube::Cluster::follow_dns_endpoints),
            Effect::WatchNamespaces => self
                .cluster
                .iter()
                .for_each(byway_kube::Cluster::follow_namespaces),
            Effect::RetireRelay(network) => proxies.retire(netlink, &network).await?,
            Effect::InformRelay {
                outgoing,
                config,
                routes,
                resolvers,
                names,
            } => {
                self.has_garbage = true;
                proxies.follow_routes(outgoing.iter().chain(&*routes));
                proxies.follow_names(names);
                proxies.relay.follow(&config, &routes, resolvers);
            }
            Effect::InformOfNames(names) => proxies.follow_names(names),
            Effect::InformDoor(policy) => proxies.inform_door(*policy),
            Effect::DeleteConntrack(sources, plan) => {
                conntrack::delete_unreplied(&sources, &plan, &datapath.flows).await?
            }
            Effect::LookUp(wanted) => {
                let lookups = &mut self.lookups;
                for lookup in wanted {
                    match lookup {
                        Lookup::Resolve(key, lane, upstream) => {
                            lookups.resolve(key, lane, upstream)
                        }
                        Lookup::Unrouted(id, upstream) => self
                            .queries
                            .forward_unrouted(id, upstream, lookups, datapath),
                        Lookup::Forward(id, upstream) => {
                            self.queries.forward(id, upstream, lookups)
                        }
                    }
                }
            }
            Effect::Respond(replies) => {
                for (id, reply) in replies {
                    self.queries.reply(id, &reply, datapath);
                }
            }
            Effect::CountRoutes(routes) => datapath.count_routes(&routes)?,
            Effect::Write(writes) => datapath.write(writes)?,
            Effect::TakeOver(writes) => {
                datapath.write(writes)?;
                datapath.beat(clock::now())?;
                datapath.take_over_flows()?;
            }
            Effect::RestorePins => datapath.restore_pins()?,
            Effect::Publish => datapath.publish()?,
            Effect::Revalidate(revalidation) => revalidate(datapath, &revalidation)?,
            Effect::EndEarlyConnections(routes) => conntrack::early::end(&routes, datapath).await?,
            Effect::LoosenRpFilter(devices, network) => {
                net::loosen_only(&devices, &network, netlink, state).await?
            }
            Effect::RouteFallback(network, prefixes) => {
                Fallback(netlink).route(&network, &prefixes).await?
            }
            Effect::RemoveFallback(network) => Fallback(netlink).remove(&network).await?,
            Effect::Sweep => {
                if take(&mut self.has_garbage) | proxies.relay.has_freed_memory() {
                    memory::trim();
                }
                if self.logged.blockers.is_empty() && !replace(&mut self.has_released_code, true) {
                    memory::release_code();
                }
                self.lookups.tidy();
                datapath.flows.sweep(&datapath.control)?;
                self.compact_names();
            }
            Effect::Heartbeat => {
                self.queries.tidy(datapath);
                datapath.beat(clock::now())?;
            }
            Effect::Store(document) => store::write(state, &self.name_log, document)?,
            Effect::Announce(verdicts) => {
                if let Some(cluster) = &self.cluster {
                    cluster.announce(verdicts);
                }
            }
            Effect::Report(report) => {
                self.cluster.iter().for_each(|it| it.report(&report));
                log_changes(&self.logged, &report);
                self.logged = report;
            }
        }
        Ok(Output::Done)
    }

    /// Off the loop, since it takes as long as there are names.
    fn compact_names(&mut self) {
        if self.compaction.as_ref().is_none_or(JoinHandle::is_finished) && self.name_log.is_long() {
            let log = self.name_log.clone();
            // After a failure the log only grows, and the loop reports it if that fails too.
            self.compaction = Some(spawn_blocking(move || {
                if let Err(error) = log.compact() {
                    tracing::debug!("{error:#}");
                }
                memory::trim();
            }));
        }
    }
}

fn revalidate(datapath: &Datapath, revalidation: &Revalidation) -> Result<()> {
    let control = &datapath.control;
    let outcome = datapath
        .flows
        .try_for_each(|slot, flow| match revalidation.decide(flow) {
            Decision::Keep => Ok(()),
            Decision::End => control.end(slot, flow),
            Decision::Forget => control.forget(slot, flow),
            Decision::Repoint { ifindex, next_hop } => {
                control.repoint(slot, flow, ifindex, next_hop)
            }
        });
    outcome.context("cannot end a flow that no route sends any more")
}

fn log_changes(before: &Report, after: &Report) {
    let is_new = |it: &&Problem| before.problems.binary_search(it).is_err();
    for problem in after.problems.iter().filter(is_new) {
        tracing::warn!(code = %problem.code, "{}", plain(&problem.to_string()));
    }
    if after.revision != before.revision {
        let revision = after.revision;
        tracing::info!(
            revision,
            "revision {revision} of the configuration is in the kernel"
        );
    }
    match &after.blocked_by[..] {
        _ if after.blockers == before.blockers => {}
        [] => tracing::info!("ready"),
        [first, ..] => {
            tracing::info!(code = %first.code, "not ready: {}", plain(&after.blockers.join("; ")))
        }
    }
}

//! One gateway exit's turn: reading the answers, deciding, writing the maps, and asking again.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    net::{IpAddr, Ipv6Addr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use bytemuck::Zeroable;
use byway_config::{Exit, LabelSelector, problem::Problem};
use byway_core::{
    codes::{self, warning},
    exits::{
        CheckResult, Health, HealthCheck,
        gateway::{Group, Input, Member, Outcome, Surroundings, id_of},
    },
    reconcile::update,
};
use byway_datapath::{GatewayEntries, GatewayTables};
use byway_ebpf::{
    address::{Address, Tuple, family},
    flow::{Flow, delivery},
    gateway::{self, AddressKey, MovableAddress, short_id},
};
use byway_io::{clock, runtime::Thread};
use tokio::sync::{Notify, watch};

use super::{Tools, frames, questions::Questions, reach};
use crate::exits::probe::REMINDER;
use crate::sources::secrets::Reading;

/// For an answer from the same network.
const ANSWER_TIME: Duration = Duration::from_millis(5);
/// After an address has moved. A burst may lose some, so each flow is named three times.
const REBINDINGS: [u64; 3] = [0, 500, 2000];

type Listing = Option<Result<Vec<Member>, String>>;

pub struct Controller {
    name: String,
    pub exit: Exit,
    group: Group,
    members: watch::Receiver<Listing>,
    /// Whether the gateways are known, from the API server or from the last agent.
    has_members: bool,
    /// A gateway has its tunnel's key at hand, in case it must take over with no API server.
    tunnel_key: Option<watch::Receiver<Reading>>,
    pub runs_tunnel: bool,
    questions: Questions,
    held: GatewayEntries,
    rebindings: Vec<Duration>,
    /// Each keeps the network card and the switch listening for one floating address's solicitations.
    memberships: BTreeMap<(Ipv6Addr, u32), Option<UdpSocket>>,
    plan: watch::Sender<reach::Plan>,
    reported: Option<(CheckResult, Duration)>,
}

fn follow_members(selector: LabelSelector, has_news: Arc<Notify>) -> watch::Receiver<Listing> {
    let (sender, receiver) = watch::channel(None);
    let _ = Thread::Sources.run(async move || {
        let publish = |listed: Result<_, _>| {
            // An unchanged list is not sent again, so an error must not take its place.
            if listed.is_ok() || !matches!(*sender.borrow(), Some(Ok(_))) {
                sender.send_replace(Some(listed));
            }
            has_news.notify_one();
        };
        tokio::select! {
            () = byway_kube::gateways::follow(&selector, publish) => {}
            () = sender.closed() => {}
        }
    });
    receiver
}

impl Controller {
    /// Also gives the checks that go through the exit, which end with it.
    pub fn new<'a>(
        name: &str,
        exit: &Exit,
        held: GatewayEntries,
        earlier: &Health,
        tools: &Tools<'a>,
    ) -> (Self, impl Future<Output = ()> + use<'a>) {
        let earlier = earlier.facts(name).gateway;

        let (plan, plans) = watch::channel(reach::Plan::default());
        let mut controller = Self {
            name: name.to_owned(),
            exit: exit.clone(),
            group: Group::new(name, exit, &tools.node, earlier.as_ref(), clock::now()),
            members: watch::channel(None).1,
            has_members: earlier.is_some(),
            tunnel_key: None,
            runs_tunnel: held
                .service
                .is_some_and(|it| it.offer.is_holder != 0 || exit.wireguard().is_none()),
            questions: Questions::default(),
            held,
            rebindings: Vec::new(),
            memberships: BTreeMap::new(),
            plan,
            reported: None,
        };
        controller.watch_nodes(tools);
        (
            controller,
            reach::check(tools.context, name.to_owned(), exit.clone(), plans),
        )
    }

    fn watch_nodes(&mut self, tools: &Tools<'_>) {
        if let Some((gateway, _)) = self.exit.gateway().zip(tools.home.as_ref()) {
            self.members = follow_members(gateway.nodes.clone(), tools.has_news.clone());
        }
    }

    pub fn redefine(&mut self, exit: &Exit, tools: &Tools<'_>) {
        let has_other_nodes = self.exit.gateway() != exit.gateway();
        self.group.redefine(exit);
        (self.exit, self.reported) = (exit.clone(), None);
        if has_other_nodes {
            self.watch_nodes(tools);
        }
    }

    pub fn is_gateway(&self) -> bool {
        self.group.is_gateway()
    }

    pub fn into_entries(self) -> GatewayEntries {
        self.held
    }

    /// `floating` has the addresses of the exits before this one, and gets its own. Returns when to call it again.
    pub fn turn(
        &mut self,
        tools: &mut Tools<'_>,
        around: &Surroundings,
        tunnel: Option<&CheckResult>,
        floating: &mut BTreeSet<IpAddr>,
    ) -> Duration {
        let (id, now) = (id_of(&self.name), clock::now());

        let obstacle = self.listen(tools, now);
        let source = self.exit.wireguard().filter(|_| self.group.is_gateway());
        let readings = self.tunnel_key.take();
        self.tunnel_key =
            source.map(|it| readings.unwrap_or_else(|| tools.context.secrets.follow(it)));
        let has_read_key = self
            .tunnel_key
            .as_ref()
            .is_some_and(|it| matches!(*it.borrow(), Some(Ok(_))));
        let input = Input {
            surroundings: around,
            service: self.held.service,
            tunnel: tunnel.filter(|_| self.runs_tunnel),
            obstacle,
            has_tunnel_key: has_read_key || self.runs_tunnel,
            taken: floating,
            now,
        };
        if let Some(mut outcome) = self.group.settle(&input) {
            if let Err(error) = self.carry_out(&outcome, tools, around, now) {
                let problem = warning(
                    codes::EXIT_NOT_READY,
                    format!("cannot set the kernel up for it: {error:#}"),
                );
                outcome.result.warnings.push(problem);
            }
            floating.extend(outcome.movable.iter().filter(|it| *it.1).map(|it| *it.0));
            if !self
                .reported
                .as_ref()
                .is_some_and(|(last, at)| *last == outcome.result && now < *at + REMINDER)
            {
                tools.context.report(
                    &self.name,
                    &self.exit,
                    HealthCheck::Gateway,
                    outcome.result.clone(),
                );
                self.reported = Some((outcome.result, now));
            }
        }
        let mut next = self
            .rebindings
            .iter()
            .fold(Duration::MAX, |next, at| next.min(*at));
        let Some(key) = &tools.key.value else {
            return next.min(now + REMINDER / 5);
        };
        let term = self
            .held
            .service
            .filter(|it| it.offer.is_holder != 0)
            .map_or(0, |it| it.offer.term);
        for (gateway, path) in self.group.ask(now) {
            // It counts as unanswered.
            let _ = self
                .questions
                .ask(gateway, &path, (key, id, term), &tools.context.own_sockets);
            next = next.min(now + ANSWER_TIME);
        }
        next.min(self.group.next_turn(now))
    }

    /// Takes in the Nodes, the answers and the kernel's changes. Gives what keeps the exit from asking.
    fn listen(&mut self, tools: &Tools<'_>, now: Duration) -> Option<Problem> {
        if self.members.has_changed().unwrap_or(false)
            && let Some(Ok(members)) = &*self.members.borrow_and_update()
        {
            self.group.set_members(members.clone(), now);
            self.has_members = true;
        }
        for (gateway, offer, has_agent) in self.questions.answers() {
            self.group.hear(&gateway, offer, has_agent);
        }
        let _ = tools.tables.refresh(id_of(&self.name), &mut self.held);
        for (key, it) in self
            .held
            .movable
            .iter()
            .filter(|(_, it)| it.claimant != [0; 6])
        {
            self.group
                .hear_claim(key.address.to_ip(key.family as u8), it.claimant, now);
        }
        let no_gateway = |message| Some(warning(codes::NO_GATEWAY, message));
        match &*self.members.borrow() {
            _ if self.has_members => tools.key.problem().filter(|_| self.group.has_peers()),
            _ if tools.home.is_none() => no_gateway("`gateway` needs a cluster".to_owned())
                .map(|it| it.with_fix("run the agent with --kube")),
            Some(Err(why)) => no_gateway(format!("cannot list its gateways: {why}")),
            _ => Some(warning(
                codes::EXIT_NOT_READY,
                "its gateways have not been listed yet",
            )),
        }
    }

    fn carry_out(
        &mut self,
        outcome: &Outcome,
        tools: &mut Tools<'_>,
        around: &Surroundings,
        now: Duration,
    ) -> Result<()> {
        let id = id_of(&self.name);
        self.runs_tunnel = outcome.runs_tunnel;
        let device = around
            .network
            .links
            .values()
            .find(|it| it.gateway_exit() == Some(id));
        let paths = outcome
            .paths
            .iter()
            .map(|(address, path)| (AddressKey::new(id, *address), *path));
        let strays = outcome.strays_to.map(|path| {
            (
                AddressKey {
                    exit: id,
                    ..AddressKey::default()
                },
                path,
            )
        });
        let movable = |(address, is_floating): (&IpAddr, &bool)| {
            let entry = MovableAddress {
                exit: id,
                is_floating: (*is_floating).into(),
                ..MovableAddress::default()
            };
            (AddressKey::new(0, *address), entry)
        };
        let wanted = GatewayEntries {
            exit: tools
                .key
                .value
                .zip(device)
                .map(|(key, device)| entry_for(id, key, device.index, &outcome.choices)),
            service: outcome.service,
            paths: paths.chain(strays).collect(),
            movable: outcome.movable.iter().map(movable).collect(),
        };
        tools.tables.write(id, &mut self.held, &wanted)?;
        self.see_to_neighbours(outcome, &tools.tables, around)?;
        if outcome.rebinds {
            self.rebindings = REBINDINGS.map(|ms| now + Duration::from_millis(ms)).into();
        }
        if self.rebindings.extract_if(.., |at| *at <= now).count() > 0 {
            rebind(id, &tools.tables);
        }
        Ok(())
    }

    fn see_to_neighbours(
        &mut self,
        outcome: &Outcome,
        tables: &GatewayTables,
        around: &Surroundings,
    ) -> Result<()> {
        let service = outcome.service.unwrap_or_default();
        let (mut joined, mut routers) = (take(&mut self.memberships), Vec::new());
        for (&address, _) in outcome
            .movable
            .iter()
            .filter(|(_, is_floating)| **is_floating)
        {
            if let IpAddr::V6(address) = address {
                let key = (frames::solicited_node(address), service.ifindex);
                let join = || {
                    UdpSocket::bind((Ipv6Addr::LOCALHOST, 0))
                        .ok()
                        .filter(|it| it.join_multicast_v6(&key.0, key.1).is_ok())
                };
                self.memberships
                    .insert(key, joined.remove(&key).flatten().or_else(join));
            }
            if outcome.announces {
                tables.control.transmit(
                    &frames::announcement(address, service.offer.mac)?,
                    service.ifindex,
                )?;
            } else if outcome.probes {
                tables
                    .control
                    .transmit(&frames::probe(address, service.offer.mac)?, service.ifindex)?;
            }
            let defaults = around
                .network
                .default_routes()
                .filter(|it| it.ifindex == service.ifindex && service.offer.is_holder != 0);
            let router = defaults
                .filter_map(|it| it.gateway)
                .find(|it| it.is_ipv4() == address.is_ipv4());
            let uplink = around.network.links.get(&service.ifindex);
            routers.extend(
                uplink
                    .zip(router)
                    .map(|(uplink, router)| (uplink.name.clone(), address, router)),
            );
        }
        let is_busy = around.busy.contains(&self.name) && !outcome.choices.is_empty();
        self.plan
            .send_if_modified(|old| update(old, reach::Plan { is_busy, routers }));
        Ok(())
    }
}

fn entry_for(id: u32, key: [u64; 2], device: u32, choices: &[IpAddr]) -> gateway::Exit {
    let stray_token = gateway::token(&key, id, &Address::default(), &Tuple::default());
    let mut entry = gateway::Exit {
        key,
        stray_token,
        device,
        ..gateway::Exit::zeroed()
    };
    for address in choices {
        let family = usize::from(family::of(*address));
        if let Some(place) = entry.choices[family].get_mut(usize::from(entry.counts[family])) {
            *place = (*address).into();
            entry.counts[family] += 1;
        }
    }
    entry
}

/// Tells the exit's gateways of each flow, since a server may speak before its pod does.
fn rebind(id: u32, tables: &GatewayTables) {
    let (flows, control, now) = (tables.flows.clone(), tables.control.clone(), clock::now());
    // Many flows take a while, and the health checks must go on.
    tokio::task::spawn_blocking(move || {
        flows.try_for_each(|slot, flow| {
            let is_its = flow.delivery == delivery::GATEWAY && short_id(flow.exit) == id;
            let is_open = flow.is_established() && !byway_datapath::has_expired(flow, now);
            if is_its && is_open && is_bound(*flow) {
                control.bind(&frames::of_flow(flow)?, slot, flow)?;
            }
            Ok(())
        })
    });
}

fn is_bound(mut flow: Flow) -> bool {
    flow.binding().port != 0
}

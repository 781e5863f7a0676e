//! An explanation from the kernel's maps, which decide. The state directory gives the words for them.

use anyhow::{Context, Result, bail};
use byway_api::basis::{Bounds, Definitions};
use byway_config::Server;
use byway_core::{
    endpoints::network::Network,
    names::{Leases, Names},
    policy::evaluate::{Attempt, Cause, Dialled, Outcome, Verdict, World, names_at},
};
use byway_datapath::{Inspector, net::Netlink};
use byway_ebpf::{address::family, flow::holder};

use super::{Destination, Explanation, Origin, Source, seat::SourceAddress, way::describe_way};
use crate::views::Node;

pub(super) struct Live<'a> {
    pub kernel: Inspector<'a>,
    pub definitions: Definitions,
    pub bounds: Bounds,
    pub is_agent_running: bool,
    pub netlink: Netlink,
    pub network: Network,
    pub node: &'a Node,
}

/// Fails with [`NotHere`](super::NotHere) if the source is on another node.
pub async fn gather(
    node: &Node,
    source: &Source,
    destination: &Destination,
) -> Result<Explanation> {
    let netlink = Netlink::connect()?;
    let live = Live {
        kernel: Inspector::open(&node.pins)?,
        definitions: node.state.read()?,
        bounds: node.state.read()?,
        is_agent_running: node.state.is_agent_running(),
        network: netlink.network().await?,
        netlink,
        node,
    };
    live.explain(source, destination).await
}

impl Live<'_> {
    async fn explain(&self, source: &Source, destination: &Destination) -> Result<Explanation> {
        let (pod, seats) = self.seats(source)?;
        let first_seat = seats
            .first()
            .context("the pod has no verified address yet")?;
        let destination = &mut destination.clone();
        let (lookup, addresses) = match &mut destination.server {
            Server::Address(address) => (None, vec![*address]),
            Server::Name(name) => {
                let lookup;
                (*name, lookup) = self.search(name, &first_seat.sender).await?;
                let addresses = lookup.dns.addresses.clone();
                (Some(lookup), addresses)
            }
        };
        let seated = addresses.iter().find_map(|address| {
            let fits = |it: &&SourceAddress| {
                it.address
                    .is_none_or(|own| own.is_ipv4() == address.is_ipv4())
            };
            Some((*address, seats.iter().find(fits)?))
        });
        if seated.is_none() && !addresses.is_empty() {
            bail!(
                "the source has no address of the destination's family; name the pod, or give its other address"
            );
        }
        let (address, seat) = (seated.map(|it| it.0), seated.map_or(first_seat, |it| it.1));
        let is_forecast = lookup.as_ref().is_some_and(|it| it.is_forecast);
        let held = match address.filter(|_| !is_forecast) {
            Some(address) => Some((address, self.kernel.rules(address, seat.class)?)),
            None => None,
        };

        let leases: Leases = self.node.state.read()?;
        let behind = leases
            .iter()
            .find(|(it, _)| Some(*it) == address)
            .map(|it| it.1);
        let dialled = match (&held, behind, &destination.server) {
            (Some((address, rules)), Some(name), _) => {
                let real = Some(rules(destination.protocol, 0)?.true_address);
                let real = real.filter(|it| !it.is_unset());
                Dialled::VirtualIp(name, real.map(|it| it.to_ip(family::of(*address))))
            }
            (Some((address, _)), ..) | (_, _, Server::Address(address)) => {
                Dialled::Address(*address)
            }
            (None, _, Server::Name(name)) => Dialled::Name(name, address),
        };
        let routed = self.node.state.read::<Names>()?.routed();
        let names = dialled
            .address()
            .map(|it| names_at(it, &routed))
            .unwrap_or_default();
        let world = World {
            routes: &self.definitions.routes,
            node_labels: Some(&self.bounds.node_labels),
            scope: &self.bounds.scope,
            never_captured: &self.bounds.never_captured,
        };
        let attempt = Attempt {
            sender: &seat.sender,
            dialled,
            names: &names,
            protocol: destination.protocol,
            port: destination.port_for(&world, &seat.sender, dialled, &names),
        };
        let mut evaluation = world.evaluate(&attempt);
        let rule = match &held {
            Some((_, rules)) => rules(attempt.protocol, attempt.port)?,
            None => evaluation.rule(),
        };
        // Routes that give the name other addresses, for other pods or on other nodes.
        if let (Dialled::Address(address), Some(name)) = (dialled, destination.name()) {
            let dialled = Dialled::Name(name, Some(address));
            let mut more = world.evaluate(&Attempt { dialled, ..attempt }).entries;
            more.retain(|it| {
                evaluation
                    .entries
                    .iter()
                    .all(|known| known.route.id != it.route.id)
            });
            evaluation.entries.extend(more);
        }

        let origin = Origin {
            pod,
            address: seat.address,
            host: seat.address.is_none(),
        };
        let mut it = Explanation::about(origin, destination, attempt.port);
        (it.live, it.address, it.dns) = (true, address, lookup.map(|it| it.dns));
        let winner = it.rank(&rule, &evaluation.entries, &attempt);
        let exit = self.choose_exit(&mut it, &rule, winner)?;
        if let Some(exit) = exit {
            let name = behind.or(destination.name());
            describe_way(&mut it, &exit, &rule, winner, name);
        }
        let mut outcome = Outcome::of(&rule, exit.is_some(), &evaluation.entries);
        let is_unresolved = it.dns.as_ref().is_some_and(|dns| dns.error.is_some());
        let mut obstacle = None;
        if is_unresolved && outcome.cause != Cause::UnidentifiedPod {
            if winner.is_some() || evaluation.entries.is_empty() {
                outcome = Outcome::refused(Cause::NameUnresolved);
            } else {
                obstacle = Some("cluster DNS does not resolve the name".to_owned());
            }
        } else if outcome.verdict == Verdict::Direct && outcome.cause != Cause::NeverCaptured {
            obstacle = self.dead_end(&it, &rule).await?;
        }
        if obstacle.is_some() {
            outcome.verdict = Verdict::Refused;
        }
        let needs_flow = outcome.verdict == Verdict::Carried
            || (outcome.verdict == Verdict::Direct && rule.is_virtual_ip != 0);
        if needs_flow && let Some(cause) = self.want_of_room(holder(seat.ifindex))? {
            outcome = Outcome::refused(cause);
        }
        if outcome.verdict == Verdict::Carried && !it.source.host && self.kernel.is_bypassed()? {
            outcome = Outcome::refused(Cause::UplinkUnhooked);
            if rule.direct_on_failure != 0 && rule.is_virtual_ip == 0 {
                outcome.verdict = Verdict::Direct;
            }
        }
        it.conclude(outcome);
        if let Some(obstacle) = obstacle {
            it.summary += &format!(", and {obstacle}");
        }
        it.policy_address = match (outcome.verdict, dialled) {
            _ if it.source.host => None,
            (Verdict::Direct, Dialled::VirtualIp(_, real)) => real,
            _ => address.filter(|_| it.verdict == Verdict::Carried),
        };
        it.last_failure = self.last_failure(&it)?;
        if is_forecast && !is_unresolved {
            let note = "no pod has asked for this name yet, so this is what the agent would put in the kernel";
            it.notes.push(note.to_owned());
        }
        if !self.is_agent_running {
            let note = "the agent is not running; the kernel goes by what the last one left";
            it.notes.push(note.to_owned());
        }
        Ok(it)
    }
}

//! Keeping our programs first on the interfaces that need them, by tcx or by classic tc.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
};

use anyhow::{Result, ensure};
use byway_api::stored::NodeChanges;
use byway_core::{
    endpoints::{
        devices::{Attach, HookState, Role},
        network::{LinkKind, Network},
    },
    reconcile::update,
};
use byway_io::state::StateDir;

use crate::{
    Pins,
    net::{ClassicTc, Direction, HookPoint, Netlink, Position},
    programs::{FROM_NET, FROM_POD, NETKIT_IN, Programs, TO_GATEWAY, TO_NET, TO_POD},
    sys, tcx,
    tcx::Point,
};

/// The first tick may come at once, so two make at least a second.
const TICKS_IN_A_SECOND: u8 = 2;

pub struct Hooks {
    links: tcx::Links,
    /// The ids of the programs of this agent and of earlier ones, as stored.
    known_programs: Option<BTreeSet<u32>>,
    pub attach: Attach,
    has_failures: bool,
    /// The ticks since a pass left no program of another agent on any hook.
    alone_for: Option<u8>,
    /// What the last pass found or put there, if it used tcx.
    by_tcx: Vec<(Point, &'static str)>,
    /// `None` until the first pass, which may find hooks of an earlier agent anywhere.
    hooked: Option<BTreeSet<u32>>,
    /// In ticks, up to [`TICKS_IN_A_SECOND`].
    pod_ages: BTreeMap<u32, u8>,
}

impl Hooks {
    pub fn new(pins: &Pins, wanted: Attach) -> Result<Self> {
        let has_tcx = tcx::is_supported();
        ensure!(
            has_tcx || wanted != Attach::Tcx,
            "this kernel has no tcx, which came with Linux 6.6: leave out --attach"
        );
        let attach = if has_tcx && wanted != Attach::Tc {
            Attach::Tcx
        } else {
            Attach::Tc
        };
        Ok(Self {
            links: tcx::Links::new(pins),
            known_programs: None,
            attach,
            has_failures: false,
            alone_for: None,
            by_tcx: Vec::new(),
            hooked: None,
            pod_ages: BTreeMap::new(),
        })
    }

    /// Returns whether the hooks need a look: the kernel announces changes to classic filters, but not to tcx programs.
    pub fn tick(&mut self, programs: &Programs) -> bool {
        let has_young_pods = self
            .pod_ages
            .values()
            .any(|ticks| *ticks < TICKS_IN_A_SECOND);
        self.pod_ages
            .values_mut()
            .for_each(|ticks| *ticks = TICKS_IN_A_SECOND.min(*ticks + 1));
        self.alone_for = self.alone_for.map(|ticks| ticks.saturating_add(1));
        let is_in_place = |&(point, name): &(Point, &str)| tcx::is_first(programs, point, name);
        self.has_failures
            || has_young_pods
            || !self.by_tcx.iter().all(is_in_place)
            || !self.links.are_all_pinned()
    }

    /// A replaced program may still be at work on a packet, so this waits for a second.
    pub fn have_replaced_all_others(&self) -> bool {
        self.alone_for >= Some(TICKS_IN_A_SECOND)
    }

    /// The CNI's bandwidth plugin fails if our qdisc is there before its own. So with classic tc a
    /// new pod waits until the runtime has `recorded` it, or for a second; the uplink hook covers it meanwhile.
    pub fn without_unfinished_pods(
        &mut self,
        roles: &BTreeMap<u32, Role>,
        recorded: &BTreeSet<u32>,
    ) -> BTreeMap<u32, Role> {
        let mut roles = roles.clone();
        if self.attach == Attach::Tc {
            self.pod_ages
                .retain(|ifindex, _| roles.contains_key(ifindex));
            let first_age = if self.hooked.is_none() {
                TICKS_IN_A_SECOND
            } else {
                0
            };
            roles.retain(|ifindex, role| {
                *role != Role::Pod
                    || *self.pod_ages.entry(*ifindex).or_insert(first_age) >= TICKS_IN_A_SECOND
                    || recorded.contains(ifindex)
            });
        }
        roles
    }

    pub async fn ensure(
        &mut self,
        programs: &mut Programs,
        roles: &BTreeMap<u32, Role>,
        network: &Network,
        netlink: &Netlink,
        state: &StateDir,
    ) -> Result<HookState> {
        let alone_for = self.alone_for.take();
        let mut classic = match self.attach {
            Attach::Tc => Some(ClassicTc::read(netlink, state).await?),
            _ => None,
        };
        let mut found = HookState::default();
        let is_netkit = |ifindex: u32| {
            let link = network.links.get(&ifindex);
            self.attach == Attach::Tcx && link.is_some_and(|link| link.kind == LinkKind::Netkit)
        };
        let (wanted, mut gone) = (wanted_hooks(roles, network, is_netkit), Vec::new());
        for &(point, name) in &wanted {
            let outcome = match (&mut classic, point) {
                (Some(classic), Point::Tc(point)) => match programs.other_than(name, &[]) {
                    Ok(it) => classic.ensure(point, it.fd.as_fd(), it.id, name).await,
                    Err(error) => Err(error),
                },
                _ => self
                    .links
                    .ensure(programs, point, name)
                    .map(|()| Position::First),
            };
            match outcome {
                Ok(Position::First) => {}
                Ok(Position::Later) => drop(found.outranked.insert(point.ifindex())),
                Ok(Position::Omitted) => drop(found.ingress_only.insert(point.ifindex())),
                Err(error) if is_gone(&error) => gone.push(point.ifindex()),
                Err(error) => drop(found.failures.insert(point.ifindex(), format!("{error:#}"))),
            }
        }
        self.has_failures = !found.failures.is_empty();
        found.complete = roles.keys().copied().collect();
        found
            .complete
            .retain(|it| !found.failures.contains_key(it) && !gone.contains(it));
        if classic.is_none() {
            self.by_tcx = wanted;
            found.remnants = self.find_remnants(programs, state);
        }
        self.remove_unwanted(roles, network, netlink, state).await?;
        let is_alone = !self.has_failures && found.remnants.is_empty();
        self.alone_for = is_alone.then(|| alone_for.unwrap_or(0));
        Ok(found)
    }

    async fn remove_unwanted(
        &mut self,
        roles: &BTreeMap<u32, Role>,
        network: &Network,
        netlink: &Netlink,
        state: &StateDir,
    ) -> Result<()> {
        let is_classic = self.attach == Attach::Tc;
        let hooked: BTreeSet<u32> = roles.keys().copied().collect();
        if self.hooked.as_ref() == Some(&hooked) {
            return Ok(());
        }
        self.links
            .remove_except(self.by_tcx.iter().map(|(point, _)| *point))?;
        let may_have_filters = |ifindex: &u32| match &self.hooked {
            None => !is_classic || !hooked.contains(ifindex),
            Some(before) => is_classic && before.contains(ifindex) && !hooked.contains(ifindex),
        };
        let stale = Vec::from_iter(network.links.keys().copied().filter(may_have_filters));
        if !stale.is_empty() {
            let classic = ClassicTc::read(netlink, state).await?;
            classic.remove(&stale).await?;
        }
        self.hooked = Some(hooked);
        Ok(())
    }

    /// Without `CAP_SYS_ADMIN`, an earlier agent's program can be told only by its stored id.
    fn find_remnants(&mut self, programs: &Programs, state: &StateDir) -> BTreeSet<u32> {
        let stored = || state.read::<NodeChanges>().unwrap_or_default().programs;
        let known = self.known_programs.get_or_insert_with(stored);
        let (own, mut interfaces) = (programs.ids(), BTreeSet::new());
        let mut remaining = own.clone();
        for (point, _) in self.by_tcx.iter().filter(|_| !known.is_subset(&own)) {
            for id in sys::tcx_programs(*point).unwrap_or_default() {
                if known.contains(&id) && !own.contains(&id) {
                    remaining.insert(id);
                    interfaces.insert(point.ifindex());
                }
            }
        }
        if update(known, remaining.clone()) {
            // The loop reports a directory that cannot be written.
            let _ = state.update(|changes: &mut NodeChanges| changes.programs = remaining);
        }
        interfaces
    }
}

/// A short-lived pod's interface may go between listing it and hooking it.
pub(super) fn is_gone(error: &anyhow::Error) -> bool {
    let cause = error.root_cause().downcast_ref::<std::io::Error>();
    cause.is_some_and(|it| it.raw_os_error() == Some(libc::ENODEV))
}

/// Replies must have a way back before anything is forwarded, and tickets a reader before any is issued.
fn wanted_hooks(
    roles: &BTreeMap<u32, Role>,
    network: &Network,
    is_netkit: impl Fn(u32) -> bool,
) -> Vec<(Point, &'static str)> {
    let mut hooks = Vec::new();
    for (for_pods, direction, name) in [
        (false, Direction::Ingress, FROM_NET),
        (false, Direction::Egress, TO_NET),
        (true, Direction::Egress, TO_POD),
        (true, Direction::Ingress, FROM_POD),
    ] {
        let interfaces = roles
            .iter()
            .filter(|(_, role)| (**role == Role::Pod) == for_pods);
        for (&ifindex, _) in interfaces {
            let point = Point::Tc(HookPoint { ifindex, direction });
            let link = network.links.get(&ifindex);
            if name == TO_NET && link.is_some_and(|it| it.gateway_exit().is_some()) {
                hooks.push((point, TO_GATEWAY));
            } else if name == FROM_POD && is_netkit(ifindex) {
                hooks.extend([(point, NETKIT_IN), (Point::NetkitPeer(ifindex), name)]);
            } else {
                hooks.push((point, name));
            }
        }
    }
    hooks
}

pub async fn remove_hooks(
    pins: &Pins,
    network: &Network,
    netlink: &Netlink,
    state: &StateDir,
) -> Result<()> {
    tcx::Links::new(pins).remove_except(std::iter::empty())?;
    let everywhere: Vec<u32> = network.links.keys().copied().collect();
    let classic = ClassicTc::read(netlink, state).await?;
    classic.remove(&everywhere).await
}

//! Hooks as classic tc filters, for kernels without tcx.

mod bandwidth;

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use anyhow::{Context, Result, bail};
use byway_api::stored::NodeChanges;
use byway_io::state::StateDir;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
    },
};

use self::bandwidth::{Limits, MOVED_PRIORITY, OUR_PRIORITY, REDIRECT_PRIORITY};
use super::{Direction, HookPoint, Netlink};

const CLSACT: &str = "clsact";
const INGRESS: &str = "ingress";
/// The bits of a u32 handle that are zero in a hash table, which is listed as if it were a filter.
const U32_NODE: u32 = 0xfff;
const OUR_NAMES_START: &str = "byway_";
const FIRST_HANDLE: u32 = 0xb7;
const PRIORITIES_TO_TRY: u16 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    /// A filter of another kind has priority 1, which no filter can precede.
    Later,
    /// The pod does without this hook, for the sake of its bandwidth limit.
    Omitted,
}

pub struct Filter {
    pub priority: u16,
    handle: u32,
    pub is_ours: bool,
    program: Option<u32>,
    is_hash_table: bool,
    /// If it is the redirect of a pod's bandwidth limit, the options of a copy.
    redirect: Option<Vec<TcOption>>,
}

pub struct ClassicTc<'a> {
    netlink: &'a Netlink,
    state: &'a StateDir,
    /// The kind of each interface's ingress-side qdisc.
    qdiscs: BTreeMap<u32, String>,
    limits: Limits,
}

impl<'a> ClassicTc<'a> {
    pub async fn read(netlink: &'a Netlink, state: &'a StateDir) -> Result<Self> {
        let mut qdiscs = BTreeMap::new();
        let listed = netlink.dump(Message::GetQueueDiscipline(TcMessage::default()));
        for message in listed.await.context("cannot list the qdiscs")? {
            if let Message::NewQueueDiscipline(qdisc) = message
                && qdisc.header.parent == TcHandle::CLSACT
                && let Some(kind) = kind_of(&qdisc)
            {
                qdiscs.insert(qdisc.header.index as u32, kind.to_owned());
            }
        }
        Ok(Self {
            netlink,
            state,
            qdiscs,
            limits: Limits::of(netlink.bare_links().await?),
        })
    }

    /// Adds the new filter before it deletes an old one, so there is no moment with neither.
    ///
    /// A pod that has a bandwidth limit, or may get one, does without its egress hook.
    pub async fn ensure(
        &mut self,
        point: HookPoint,
        program: BorrowedFd<'_>,
        id: u32,
        name: &str,
    ) -> Result<Position> {
        let ifindex = point.ifindex;
        self.ensure_qdisc(ifindex).await?;
        let mut filters = self.filters(point).await?;
        // An `ingress` qdisc gives its one list of filters for either direction.
        let is_ingress_only = self.qdiscs.get(&ifindex).is_some_and(|it| it != CLSACT);
        let makes_room = is_ingress_only
            && (self.limits.may_come(ifindex) || filters.iter().any(|it| it.redirect.is_some()));
        match point.direction {
            Direction::Egress if makes_room => return Ok(Position::Omitted),
            Direction::Egress if is_ingress_only => bail!(
                "its `{INGRESS}` qdisc has no egress hook: replace it with clsact, or use Linux 6.6 or later"
            ),
            _ => {}
        }
        let priorities = [REDIRECT_PRIORITY, MOVED_PRIORITY];
        if makes_room && self.move_redirect(point, &filters, priorities).await? {
            filters = self.filters(point).await?;
        }
        let attach = async |priority: u16, handle: u32, flags: u16| {
            let options = [
                TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
                TcFilterBpfOption::ProgName(name.to_owned()),
                TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            ];
            let mut message = filter_message(point, priority, handle);
            let options = TcAttribute::Options(options.map(TcOption::Bpf).into());
            message.attributes.push(options);
            let message = Message::NewTrafficFilter(message);
            self.netlink.change(message, NLM_F_CREATE | flags).await
        };
        let unused_handle = (FIRST_HANDLE..)
            .find(|handle| filters.iter().all(|filter| filter.handle != *handle))
            .unwrap_or(FIRST_HANDLE);
        let is_outranked = (filters.iter()).any(|it| !it.is_ours && it.priority < OUR_PRIORITY);
        let highest = match filters.first() {
            _ if makes_room && !is_outranked => OUR_PRIORITY,
            Some(first) if first.is_ours => first.priority,
            _ => 1,
        };

        for priority in highest..highest.saturating_add(PRIORITIES_TO_TRY) {
            // Within a priority, the newest filter runs first.
            let current = filters.iter().find(|filter| filter.priority == priority);
            let current = current.filter(|filter| filter.is_ours);
            let handle = current.map_or(unused_handle, |ours| ours.handle);
            let attached = match current {
                Some(ours) if ours.program == Some(id) => Ok(()),
                Some(_) => attach(priority, handle, NLM_F_REPLACE).await,
                None => attach(priority, handle, NLM_F_EXCL).await,
            };
            match attached {
                // The priority belongs to another kind of filter, or another protocol.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => continue,
                other => other.context("cannot add a tc filter")?,
            }
            let others = filters
                .iter()
                .filter(|filter| (filter.priority, filter.handle) != (priority, handle));
            self.delete_ours(point, others).await?;
            return Ok(if priority == highest {
                Position::First
            } else {
                Position::Later
            });
        }
        bail!("other tc filters hold every priority up to {PRIORITIES_TO_TRY}")
    }

    async fn ensure_qdisc(&mut self, ifindex: u32) -> Result<()> {
        // Changing the qdisc leaves the pod with no hook for a moment, so that waits for the need.
        if self.qdiscs.get(&ifindex).is_some_and(|kind| kind == CLSACT)
            && self.limits.was_tried(ifindex)
            && self.is_our_qdisc(ifindex).await?
        {
            self.delete_qdisc(ifindex).await?;
            self.qdiscs.remove(&ifindex);
        }
        if self.qdiscs.contains_key(&ifindex) {
            return Ok(());
        }
        let kind = if self.limits.may_come(ifindex) {
            INGRESS
        } else {
            CLSACT
        };
        self.state.update(|changes: &mut NodeChanges| {
            changes
                .added_clsact
                .retain(|ifindex| self.qdiscs.contains_key(ifindex));
            changes.added_clsact.insert(ifindex);
        })?;
        let message = Message::NewQueueDiscipline(qdisc_message(ifindex, kind));
        let added = self.netlink.create(message).await;
        added.with_context(|| format!("cannot add the {kind} qdisc"))?;
        self.qdiscs.insert(ifindex, kind.to_owned());
        Ok(())
    }

    /// Whether we added the interface's qdisc, and no other program has come to use it.
    async fn is_our_qdisc(&self, ifindex: u32) -> Result<bool> {
        let added = self.state.read::<NodeChanges>()?.added_clsact;
        let mut is_ours = added.contains(&ifindex);
        for direction in [Direction::Ingress, Direction::Egress] {
            let filters = self.filters(HookPoint { ifindex, direction }).await?;
            is_ours &= filters.iter().all(|filter| filter.is_ours);
        }
        Ok(is_ours)
    }

    async fn delete_qdisc(&self, ifindex: u32) -> Result<()> {
        let kind = &self.qdiscs[&ifindex];
        let message = Message::DelQueueDiscipline(qdisc_message(ifindex, kind));
        let deleted = self.netlink.delete(message).await;
        deleted.with_context(|| format!("cannot remove the {kind} qdisc"))?;
        self.state.update(|changes: &mut NodeChanges| {
            changes.added_clsact.remove(&ifindex);
        })
    }

    /// Gives a limit's redirect another priority, if it is alone at `from`, and says whether it did.
    /// The copy comes first, so the limit holds throughout.
    async fn move_redirect(
        &self,
        point: HookPoint,
        filters: &[Filter],
        [from, to]: [u16; 2],
    ) -> Result<bool> {
        let at = |priority| {
            let found = filters.iter().filter(|it| it.priority == priority);
            let found = found.filter(|it| !it.is_hash_table);
            found.map(|it| &it.redirect).collect::<Vec<_>>()
        };
        let [Some(options)] = at(from)[..] else {
            return Ok(false);
        };
        match at(to)[..] {
            [] => {
                let mut copy = message_of_kind("u32", point, to, 0);
                copy.attributes.push(TcAttribute::Options(options.clone()));
                let message = Message::NewTrafficFilter(copy);
                let added = self.netlink.change(message, NLM_F_CREATE | NLM_F_EXCL);
                added
                    .await
                    .context("cannot move the filter of its bandwidth limit")?;
            }
            // An agent was stopped halfway.
            [Some(_)] => {}
            _ => return Ok(false),
        }
        let message = Message::DelTrafficFilter(message_of_kind("u32", point, from, 0));
        let deleted = self.netlink.delete(message).await;
        deleted.context("cannot move the filter of its bandwidth limit")?;
        Ok(true)
    }

    /// Removes our filters, and a qdisc that we added unless another program has come to use it.
    pub async fn remove(&self, interfaces: &[u32]) -> Result<()> {
        for &ifindex in interfaces.iter().filter(|it| self.qdiscs.contains_key(it)) {
            for direction in [Direction::Ingress, Direction::Egress] {
                let point = HookPoint { ifindex, direction };
                let filters = self.filters(point).await?;
                self.delete_ours(point, filters.iter()).await?;
                if filters.iter().any(|filter| filter.is_ours) {
                    let priorities = [MOVED_PRIORITY, REDIRECT_PRIORITY];
                    self.move_redirect(point, &filters, priorities).await?;
                }
            }
            if self.is_our_qdisc(ifindex).await? {
                self.delete_qdisc(ifindex).await?;
            }
        }
        Ok(())
    }

    async fn delete_ours(
        &self,
        point: HookPoint,
        filters: impl Iterator<Item = &Filter>,
    ) -> Result<()> {
        for filter in filters.filter(|filter| filter.is_ours) {
            let message = filter_message(point, filter.priority, filter.handle);
            let deleted = self.netlink.delete(Message::DelTrafficFilter(message));
            deleted.await.context("cannot remove a tc filter")?;
        }
        Ok(())
    }

    /// In the order in which they run.
    pub async fn filters(&self, point: HookPoint) -> io::Result<Vec<Filter>> {
        let mut request = TcMessage::with_index(point.ifindex as i32);
        request.header.parent = parent(point);
        let mut filters = Vec::new();
        for message in self
            .netlink
            .dump(Message::GetTrafficFilter(request))
            .await?
        {
            if let Message::NewTrafficFilter(message) = message {
                filters.push(filter_of(message, &self.limits));
            }
        }
        // Each priority opens with an entry that has no handle, and is no filter.
        filters.retain(|filter| filter.handle != 0);
        Ok(filters)
    }
}

fn filter_of(message: TcMessage, limits: &Limits) -> Filter {
    let mut filter = Filter {
        priority: (message.header.info >> 16) as u16,
        handle: message.header.handle.into(),
        is_ours: false,
        program: None,
        is_hash_table: kind_of(&message) == Some("u32")
            && u32::from(message.header.handle) & U32_NODE == 0,
        redirect: None,
    };
    for attribute in message.attributes {
        let TcAttribute::Options(options) = attribute else {
            continue;
        };
        filter.redirect = limits.copy_of_redirect(&options);
        for option in options {
            match option {
                TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => {
                    filter.is_ours = name.starts_with(OUR_NAMES_START)
                }
                TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => filter.program = Some(id),
                _ => {}
            }
        }
    }
    filter
}

fn kind_of(message: &TcMessage) -> Option<&str> {
    message.attributes.iter().find_map(|it| match it {
        TcAttribute::Kind(kind) => Some(&**kind),
        _ => None,
    })
}

fn parent(point: HookPoint) -> TcHandle {
    let minor = match point.direction {
        Direction::Ingress => TcHandle::MIN_INGRESS,
        Direction::Egress => TcHandle::MIN_EGRESS,
    };
    TcHandle {
        major: TcHandle::CLSACT.major,
        minor,
    }
}

fn filter_message(point: HookPoint, priority: u16, handle: u32) -> TcMessage {
    message_of_kind("bpf", point, priority, handle)
}

fn message_of_kind(kind: &str, point: HookPoint, priority: u16, handle: u32) -> TcMessage {
    let mut message = TcMessage::with_index(point.ifindex as i32);
    message.header.parent = parent(point);
    message.header.handle = handle.into();
    message.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message.attributes.push(TcAttribute::Kind(kind.to_owned()));
    message
}

fn qdisc_message(ifindex: u32, kind: &str) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex as i32);
    message.header.parent = TcHandle::CLSACT;
    message.header.handle = TcHandle {
        major: TcHandle::CLSACT.major,
        minor: 0,
    };
    message.attributes.push(TcAttribute::Kind(kind.to_owned()));
    message
}

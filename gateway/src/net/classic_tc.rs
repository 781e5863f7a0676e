//! Hooks as classic tc filters, for kernels without tcx.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use anyhow::{Context, Result, bail};
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
    },
};

use super::{Direction, HookPoint, Netlink, unless};
use crate::state::{NodeChanges, StateDir};

const CLSACT: &str = "clsact";
const OUR_NAMES_START: &str = "byway_";
const FIRST_HANDLE: u32 = 0xb7;
const PRIORITIES_TO_TRY: u16 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    /// A filter of another kind has priority 1, which no filter can precede.
    Later,
}

pub struct Filter {
    pub priority: u16,
    handle: u32,
    pub is_ours: bool,
    program: Option<u32>,
}

pub struct ClassicTc<'a> {
    netlink: &'a Netlink,
    state: &'a StateDir,
    /// The kind of each interface's ingress-side qdisc.
    qdiscs: BTreeMap<u32, String>,
}

impl<'a> ClassicTc<'a> {
    pub async fn survey(netlink: &'a Netlink, state: &'a StateDir) -> Result<Self> {
        let mut qdiscs = BTreeMap::new();
        for message in netlink
            .dump(Message::GetQueueDiscipline(TcMessage::default()))
            .await
            .context("cannot list the qdiscs")?
        {
            if let Message::NewQueueDiscipline(qdisc) = message
                && qdisc.header.parent == TcHandle::CLSACT
                && let Some(TcAttribute::Kind(kind)) = qdisc
                    .attributes
                    .into_iter()
                    .find(|attribute| matches!(attribute, TcAttribute::Kind(_)))
            {
                qdiscs.insert(qdisc.header.index as u32, kind);
            }
        }
        Ok(Self {
            netlink,
            state,
            qdiscs,
        })
    }

    /// Adds the new filter before it deletes an old one, so there is no moment with neither.
    pub async fn ensure(
        &mut self,
        point: HookPoint,
        program: BorrowedFd<'_>,
        id: u32,
        name: &str,
    ) -> Result<Position> {
        self.ensure_qdisc(point).await?;
        let filters = self.filters(point).await?;
        let attach = async |priority: u16, handle: u32, flags: u16| {
            let options = [
                TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
                TcFilterBpfOption::ProgName(name.to_owned()),
                TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            ];
            let mut message = filter_message(point, priority, handle);
            message
                .attributes
                .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
            self.netlink
                .change(Message::NewTrafficFilter(message), NLM_F_CREATE | flags)
                .await
        };
        let unused_handle = (FIRST_HANDLE..)
            .find(|handle| filters.iter().all(|filter| filter.handle != *handle))
            .unwrap_or(FIRST_HANDLE);
        let highest = filters
            .first()
            .filter(|filter| filter.is_ours)
            .map_or(1, |ours| ours.priority);

        for priority in highest..highest.saturating_add(PRIORITIES_TO_TRY) {
            // Within a priority, the newest filter runs first.
            let current = filters
                .iter()
                .find(|filter| filter.priority == priority)
                .filter(|filter| filter.is_ours);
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

    async fn ensure_qdisc(&mut self, point: HookPoint) -> Result<()> {
        match self.qdiscs.get(&point.ifindex) {
            Some(kind) if kind == CLSACT || point.direction == Direction::Ingress => return Ok(()),
            Some(kind) => bail!(
                "its `{kind}` qdisc has no egress hook: replace it with clsact, or use Linux 6.6 or later"
            ),
            None => {}
        }
        self.state.update(|changes: &mut NodeChanges| {
            changes
                .added_clsact
                .retain(|ifindex| self.qdiscs.contains_key(ifindex));
            changes.added_clsact.insert(point.ifindex);
        })?;
        let added = self
            .netlink
            .change(
                Message::NewQueueDiscipline(qdisc_message(point.ifindex)),
                NLM_F_CREATE | NLM_F_EXCL,
            )
            .await;
        unless(&[libc::EEXIST], added).context("cannot add a clsact qdisc")?;
        self.qdiscs.insert(point.ifindex, CLSACT.to_owned());
        Ok(())
    }

    /// Removes our filters, and a qdisc that we added unless another program has come to use it.
    pub async fn remove(&self, interfaces: &[u32]) -> Result<()> {
        let added = self.state.read::<NodeChanges>()?.added_clsact;
        for &ifindex in interfaces
            .iter()
            .filter(|ifindex| self.qdiscs.contains_key(ifindex))
        {
            let mut is_shared = false;
            for direction in [Direction::Ingress, Direction::Egress] {
                let point = HookPoint { ifindex, direction };
                let filters = self.filters(point).await?;
                is_shared |= filters.iter().any(|filter| !filter.is_ours);
                self.delete_ours(point, filters.iter()).await?;
            }
            if added.contains(&ifindex) && !is_shared {
                let deleted = self
                    .netlink
                    .change(Message::DelQueueDiscipline(qdisc_message(ifindex)), 0)
                    .await;
                unless(&[libc::ENOENT, libc::ENODEV], deleted)
                    .context("cannot remove a clsact qdisc")?;
                self.state.update(|changes: &mut NodeChanges| {
                    changes.added_clsact.retain(|added| *added != ifindex)
                })?;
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
            let message =
                Message::DelTrafficFilter(filter_message(point, filter.priority, filter.handle));
            unless(
                &[libc::ENOENT, libc::ENODEV],
                self.netlink.change(message, 0).await,
            )
            .context("cannot remove a tc filter")?;
        }
        Ok(())
    }

    /// In the order in which they run.
    pub async fn filters(&self, point: HookPoint) -> io::Result<Vec<Filter>> {
        let mut request = TcMessage::with_index(point.ifindex as i32);
        request.header.parent = parent(point);
        let messages = self
            .netlink
            .dump(Message::GetTrafficFilter(request))
            .await?;
        let filter = |message| {
            if let Message::NewTrafficFilter(message) = message {
                Some(filter_of(message))
            } else {
                None
            }
        };
        // Each priority opens with an entry that has no handle, and is no filter.
        Ok(messages
            .into_iter()
            .filter_map(filter)
            .filter(|filter| filter.handle != 0)
            .collect())
    }
}

fn filter_of(message: TcMessage) -> Filter {
    let mut filter = Filter {
        priority: (message.header.info >> 16) as u16,
        handle: message.header.handle.into(),
        is_ours: false,
        program: None,
    };
    for attribute in message.attributes {
        let TcAttribute::Options(options) = attribute else {
            continue;
        };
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
    let mut message = TcMessage::with_index(point.ifindex as i32);
    message.header.parent = parent(point);
    message.header.handle = handle.into();
    message.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message.attributes.push(TcAttribute::Kind("bpf".to_owned()));
    message
}

fn qdisc_message(ifindex: u32) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex as i32);
    message.header.parent = TcHandle::CLSACT;
    message.header.handle = TcHandle {
        major: TcHandle::CLSACT.major,
        minor: 0,
    };
    message
        .attributes
        .push(TcAttribute::Kind(CLSACT.to_owned()));
    message
}

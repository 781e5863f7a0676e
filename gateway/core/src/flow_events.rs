//! Following the kernel's flow events, with nothing remembered but a cursor.

use std::{collections::BTreeSet, net::SocketAddr, str::FromStr, time::Duration};

use byway_ebpf::flow_events::{Event, Ring, kind};
use derive_more::Display;

/// How long the kernel goes on writing for a watcher that has not come back.
pub const WATCH: Duration = Duration::from_secs(10);
/// A ticket that is this old can no longer be redeemed.
const ADMISSION_TIME: Duration = Duration::from_secs(1);

/// Where a watcher stopped: the next number in each ring, and in the relay's failures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display)]
#[display("{flows}.{admissions}.{refusals}.{failures}.{at}")]
pub struct Cursor {
    pub flows: u64,
    pub admissions: u64,
    pub refusals: u64,
    pub failures: u64,
    /// Seconds of the node's monotonic clock.
    pub at: u64,
}

impl Cursor {
    /// Whether the rings are those that `self` was made from, and were written all the time since.
    pub fn leads_to(&self, end: &Self) -> bool {
        (self.at..self.at.saturating_add(WATCH.as_secs() - 1)).contains(&end.at)
            && self.is_within(end)
    }

    /// False if the rings have begun anew, as after a cleanup.
    pub fn is_within(&self, end: &Self) -> bool {
        self.flows <= end.flows
            && self.admissions <= end.admissions
            && self.refusals <= end.refusals
            && self.failures <= end.failures
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers: Result<Vec<u64>, _> = text.split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[flows, admissions, refusals, failures, at]) => Ok(Self {
                flows,
                admissions,
                refusals,
                failures,
                at,
            }),
            _ => Err("that is no cursor; give the `next` of the last answer, or none"),
        }
    }
}

/// Events of one ring, the oldest first.
#[derive(Debug, Default)]
pub struct Stretch {
    pub events: Vec<Event>,
    /// Overwritten before they were read.
    pub lost: u64,
    pub next: u64,
}

impl Stretch {
    /// The events from number `from` up to `end`. `fetch` copies a place of the map.
    pub fn read<E>(
        ring: Ring,
        from: u64,
        end: u64,
        mut fetch: impl FnMut(u32) -> Result<Event, E>,
    ) -> Result<Self, E> {
        let oldest = from.max(end.saturating_sub(ring.len.into()));
        let mut stretch = Self {
            events: Vec::new(),
            lost: oldest - from,
            next: oldest,
        };
        for number in oldest..end {
            let event = fetch(ring.place_of(number))?;
            if !event.is_whole() || event.number < number {
                // Its writer has not finished.
                break;
            }
            if event.number == number {
                stretch.events.push(event);
            } else {
                stretch.lost += 1;
            }
            stretch.next = number + 1;
        }
        Ok(stretch)
    }

    /// From the admissions, keeps the first packets that went into the stack and never came out.
    /// It stops before one that still may. `now` is from before `end` was read.
    pub fn into_blocked(self, end: u64, now: Duration) -> Self {
        let is_young = |event: &Event| Duration::from_nanos(event.at) + ADMISSION_TIME > now;
        let mut admitted: BTreeSet<(SocketAddr, SocketAddr, u8)> = BTreeSet::new();
        let (mut blocked, mut next) = (Vec::new(), self.next);
        let (mut expected, mut is_unbroken) = (self.next, true);
        for event in self.events.iter().rev() {
            // What was overwritten after this event may have been its admission.
            is_unbroken &= event.number + 1 == expected;
            expected = event.number;
            let tuple = &event.tuple;
            let flow = (tuple.sender(), tuple.receiver(), tuple.protocol);
            if event.kind == kind::ADMITTED {
                admitted.insert(flow);
                continue;
            }
            if admitted.remove(&flow) || !is_unbroken {
                continue;
            }
            if is_young(event) || self.next < end {
                next = event.number;
                blocked.clear();
            } else {
                blocked.push(Event {
                    kind: kind::BLOCKED,
                    ..*event
                });
            }
        }
        blocked.reverse();
        Self {
            events: blocked,
            lost: self.lost,
            next,
        }
    }
}

//! Which Kubernetes pod is behind each verified address.
//!
//! The container runtime's record names a pod's interface before its containers start, and is
//! believed first. Without it there is only the address in the pod's status, which arrives late, and
//! lingers after the address has gone to another pod. So what each address was is remembered.
//! All the addresses of one network namespace are one pod's, so the best evidence for any serves all.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::IpAddr,
};

use byway_config::{Selector, matching::Sender, problem::Problem};
use byway_ebpf::routing::Prefix;
use serde::{Deserialize, Serialize};

use super::{
    network::Network,
    pods::Pod,
    source_verification::{Claims, Owners},
};
use crate::codes::{self, warning};

/// How long a pod and its interface may take to find each other before that is reported.
const PATIENCE_SECONDS: i64 = 10;
const MEMORY_SECONDS: i64 = 3600;
/// Interfaces that a CNI makes for itself, with no pod behind them.
const CNI_ENDPOINTS: [&str; 1] = ["lxc_health"];

/// The container runtime's record of one network of one pod. Times here are Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub uid: String,
    /// Those on the node's side. Azure's CNI names none.
    pub interfaces: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub written_at: i64,
}

impl Attachment {
    /// The addresses of each interface that a record names. Of several records, the latest counts.
    pub fn addresses_by_interface(attachments: &[Self], network: &Network) -> Claims {
        let mut by_name: BTreeMap<&str, &Self> = BTreeMap::new();
        for attachment in attachments {
            for name in &attachment.interfaces {
                let latest = by_name.entry(name).or_insert(attachment);
                if attachment.written_at > latest.written_at {
                    *latest = attachment;
                }
            }
        }
        let links = network.links.values();
        links
            .filter_map(|link| Some((link.index, by_name.get(&*link.name)?.addresses.clone())))
            .collect()
    }
}

/// What names the pod behind an address. A later one outweighs an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Basis {
    Nothing,
    Memory,
    Status,
    Record,
}

/// A stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identities {
    current: BTreeMap<IpAddr, Holder>,
    former: BTreeMap<IpAddr, Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Holder {
    generation: u32,
    /// It stays when the API server forgets the pod, since the interface is still that pod's.
    pod: Option<Pod>,
    /// A time at which it held the address: the first known, and once it is gone, the last.
    held_at: i64,
    /// The uid and time of the first record that named it. `held_at` cannot date that record as
    /// left over if the address changed hands with no agent running.
    record: Option<(String, i64)>,
}

pub struct Evidence<'a> {
    pub network: &'a Network,
    pub owners: &'a Owners,
    pub attachments: &'a [Attachment],
    pub pods: &'a [Pod],
    pub now: i64,
    /// The last time at which the previous evidence is known to have been true, if any is.
    pub confirmed_at: Option<i64>,
}

impl Identities {
    pub fn update(&mut self, evidence: &Evidence<'_>) {
        let mut before = std::mem::take(&mut self.current);
        for (address, owner) in evidence.owners.iter() {
            let holder = match before.entry(address) {
                Entry::Occupied(known) if known.get().generation == owner.generation => {
                    known.remove()
                }
                _ => Holder {
                    generation: owner.generation,
                    held_at: evidence.now,
                    ..Holder::default()
                },
            };
            self.current.insert(address, holder);
        }
        for (address, mut gone) in before {
            gone.held_at = gone.held_at.max(evidence.confirmed_at.unwrap_or(0));
            self.former.insert(address, gone);
        }
        self.former.retain(|address, gone| {
            let claims = |pod: &Pod| pod.addresses.contains(address);
            gone.held_at + MEMORY_SECONDS > evidence.now || evidence.pods.iter().any(claims)
        });

        let mut namespaces: BTreeMap<i32, Vec<(Basis, IpAddr)>> = BTreeMap::new();
        for (address, owner) in evidence.owners.iter() {
            let link = evidence.network.links.get(&owner.ifindex);
            let interface = link.map(|link| &link.name);
            let former = self.former.get(&address);
            let Some(holder) = self.current.get_mut(&address) else {
                continue;
            };
            let known = holder.pod.take();
            let record = record_of(address, interface, former, evidence);
            if holder.record.is_none() {
                holder.record = record.map(|it| (it.uid.clone(), it.written_at));
            }
            let uid = record
                .map(|it| it.uid.as_str())
                .or_else(|| reported_uid(address, known.as_ref(), former, evidence))
                .map(str::to_owned);
            let is_it = |pod: &Pod| Some(&pod.uid) == uid.as_ref();
            let listed = evidence.pods.iter().find(|pod| is_it(pod));
            holder.pod = listed.cloned().or(known.filter(is_it));
            let basis = match &holder.pod {
                _ if record.is_some() => Basis::Record,
                Some(pod) if pod.addresses.contains(&address) => Basis::Status,
                Some(_) => Basis::Memory,
                None => Basis::Nothing,
            };
            if let Some(peer) = link.and_then(|link| link.peer) {
                let addresses = namespaces.entry(peer.netns).or_default();
                addresses.push((basis, address));
            }
        }
        namespaces.values().for_each(|it| self.share_pod(it));
    }

    /// Among the addresses of one network namespace.
    fn share_pod(&mut self, addresses: &[(Basis, IpAddr)]) {
        let Some(&(best, source)) = addresses.iter().max() else {
            return;
        };
        for (_, address) in addresses.iter().filter(|(basis, _)| *basis < best) {
            let pod = self.pod_at(source).cloned();
            (self.current.entry(*address)).and_modify(|holder| holder.pod = pod);
        }
    }

    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.current.get(&address)?.pod.as_ref()
    }

    /// Also one that has gone.
    pub fn pod_of(&self, generation: u32) -> Option<&Pod> {
        let holders = self.current.values().chain(self.former.values());
        let mut own = holders.filter(|holder| holder.generation == generation);
        own.find_map(|holder| holder.pod.as_ref())
    }

    pub fn sender(&self, address: IpAddr) -> Sender {
        match self.pod_at(address) {
            Some(pod) => Sender::KnownPod {
                address,
                namespace: pod.namespace.clone(),
                labels: pod.labels.clone(),
                namespace_labels: pod.namespace_labels.clone(),
                service_account: pod.service_account.clone(),
            },
            None => Sender::Pod { address },
        }
    }

    /// That of each address's pod.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.current
            .values()
            .filter_map(|it| Some(&*it.pod.as_ref()?.namespace))
    }

    /// How many of the node's pods `from` selects.
    pub fn count(&self, from: &Selector) -> u64 {
        let selected = self
            .current
            .iter()
            .filter(|(address, _)| from.selects(&self.sender(**address)) == Some(true));
        // A pod may have several interfaces.
        let pods = selected.map(|(_, it)| it.pod.as_ref().map(|pod| &pod.uid).ok_or(it.generation));
        BTreeSet::from_iter(pods).len() as u64
    }

    /// Pods that byway cannot see, and, if `are_needed`, interfaces whose pod it cannot name.
    pub fn problems(&self, evidence: &Evidence<'_>, are_needed: bool) -> Vec<Problem> {
        let is_overdue = |since: i64| since + PATIENCE_SECONDS <= evidence.now;
        let is_unknown = |address: &IpAddr| !self.current.contains_key(address);
        // There are seldom any, so each pod need not go through every record.
        let records = evidence.attachments.iter();
        let with_unknown = Vec::from_iter(records.filter(|it| it.addresses.iter().any(is_unknown)));
        let is_unseen = |pod: &&Pod| {
            let recorded = with_unknown.iter().filter(|it| it.uid == pod.uid);
            let recorded = recorded.flat_map(|attachment| &attachment.addresses);
            let mut addresses = pod.addresses.iter().chain(recorded);
            // A finished pod loses its interface a moment before the API server hears of it.
            let was_seen = |address: &IpAddr| {
                let gone = self.former.get(address).and_then(|gone| gone.pod.as_ref());
                gone.is_some_and(|gone| gone.uid == pod.uid)
            };
            !pod.is_terminating
                && pod.network_ready_at.is_some_and(is_overdue)
                && addresses.any(|address| is_unknown(address) && !was_seen(address))
        };
        let unseen = evidence.pods.iter().filter(is_unseen).map(Pod::full_name);
        let unnamed = evidence.owners.iter().filter(|(address, owner)| {
            let link = evidence.network.links.get(&owner.ifindex);
            let holder = self.current.get(address);
            are_needed
                && link.is_none_or(|link| !CNI_ENDPOINTS.contains(&&*link.name))
                && holder.is_some_and(|it| it.pod.is_none() && is_overdue(it.held_at))
        });
        let unseen = some_of(unseen).map(|pods| {
            let message = format!("pod {pods} has an address that is on no veth or netkit device of this node, as with macvlan or ipvlan: routes may not apply to it");
            warning(codes::POD_INTERFACE_MISSING, message).with_fix("give the pod a veth or netkit interface")
        });
        let unnamed = some_of(unnamed.map(|(address, _)| address.to_string())).map(|addresses| {
            let message = format!("no pod of this node has the address {addresses}, so what it sends to a route that selects pods by more than their address is dropped");
            warning(codes::POD_UNIDENTIFIED, message).with_fix("if its interface is not a pod's, give --uplink")
        });
        unseen.into_iter().chain(unnamed).collect()
    }
}

fn some_of(mut items: impl Iterator<Item = String>) -> Option<String> {
    let first = items.next()?;
    Some(match items.count() {
        0 => first,
        more => format!("{first} (and {more} more)"),
    })
}

fn record_of<'a>(
    address: IpAddr,
    interface: Option<&String>,
    former: Option<&Holder>,
    evidence: &Evidence<'a>,
) -> Option<&'a Attachment> {
    // Some CNIs give a StatefulSet's new pod the old one's interface name, and maybe its address.
    let is_left_over = |attachment: &Attachment, gone: &Holder| {
        attachment.written_at < gone.held_at
            || gone.record.as_ref().is_some_and(|(uid, written_at)| {
                (uid, *written_at) == (&attachment.uid, attachment.written_at)
            })
    };
    let fits = |attachment: &&Attachment| {
        attachment.addresses.contains(&address)
            && (attachment.interfaces.is_empty()
                || interface.is_some_and(|name| attachment.interfaces.contains(name)))
            && former.is_none_or(|gone| !is_left_over(attachment, gone))
    };
    let records = evidence.attachments.iter().filter(fits);
    records.max_by_key(|attachment| attachment.written_at)
}

fn reported_uid<'a>(
    address: IpAddr,
    known: Option<&'a Pod>,
    former: Option<&Holder>,
    evidence: &Evidence<'a>,
) -> Option<&'a str> {
    let is_left_over = |pod: &Pod, gone: &Holder| {
        let is_same_sandbox = gone.pod.as_ref().is_some_and(|old| {
            old.uid == pod.uid
                && (old.network_ready_at.is_none() || old.network_ready_at == pod.network_ready_at)
        });
        is_same_sandbox || pod.network_ready_at.is_some_and(|at| at < gone.held_at)
    };
    let fits = |pod: &&Pod| {
        pod.addresses.contains(&address)
            && !pod.is_terminating
            && former.is_none_or(|gone| !is_left_over(pod, gone))
    };
    // Of equals, the last wins: the pod that is known stays, unless a later one has its address.
    let candidates = evidence.pods.iter().filter(fits).chain(known);
    Some(&candidates.max_by_key(|pod| pod.network_ready_at)?.uid)
}

/// A pod's verified address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodSource {
    pub key: Prefix,
    pub generation: u32,
    pub sender: Sender,
}

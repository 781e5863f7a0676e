//! Names and virtual IPs in the state directory: two snapshots, and a log of the changes since.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Changes, Leases, Name, Names, leases::Lease};

/// One line of the log. A stored format. Applying the log again, to a newer snapshot, does no harm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    Name {
        key: String,
        /// `None` if it is forgotten. Of its retired addresses, only those that are new to it.
        entry: Option<Name>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        lost: Vec<IpAddr>,
    },
    Lease {
        address: IpAddr,
        lease: Option<Lease>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct NameStore {
    pub names: Names,
    pub leases: Leases,
}

impl NameStore {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Lease { address, lease } => self.leases.restore(address, lease),
            Record::Name { key, entry, lost } => {
                let before = self.names.entries.remove(&key).unwrap_or_default();
                let Some(mut entry) = entry else { return };
                // An agent gives every address a new deadline when it starts.
                let mut retired = before.retired;
                retired.extend(before.current.into_iter().map(|it| (it, 0)));
                retired.append(&mut entry.retired);
                for address in lost.iter().chain(&entry.current) {
                    retired.remove(address);
                }
                self.names.entries.insert(key, Name { retired, ..entry });
            }
        }
    }
}

impl Names {
    pub fn records(&self, changes: &Changes) -> impl Iterator<Item = Record> {
        changes.iter().map(|(key, touched)| {
            let known = self.get(key);
            let entry = known.map(|it| Name {
                current: it.current.clone(),
                retired: touched
                    .iter()
                    .filter_map(|at| Some((*at, *it.retired.get(at)?)))
                    .collect(),
                learned: it.learned,
                exists: it.exists,
                ttl: it.ttl,
                has_failed: it.has_failed,
                is_behind_exit: it.is_behind_exit,
                ..Name::default()
            });
            let is_lost = |address: &IpAddr| known.is_some_and(|it| !it.has(*address));
            Record::Name {
                key: key.clone(),
                entry,
                lost: touched.iter().copied().filter(is_lost).collect(),
            }
        })
    }
}

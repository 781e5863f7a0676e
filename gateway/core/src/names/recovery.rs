//! Taking back from the kernel what the state directory has lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{Route, ids::id_of};

use super::{Leases, Name, Names, key_of};

/// What the last agent's tables hold of names.
#[derive(Clone, Debug, Default)]
pub struct Remains {
    /// Each answer's name, view and addresses.
    pub answers: Vec<(String, u64, Vec<IpAddr>)>,
    /// Of virtual IPs.
    pub true_addresses: BTreeMap<IpAddr, IpAddr>,
    /// Names' other addresses, with the routes that take each.
    pub addresses: BTreeMap<IpAddr, BTreeSet<u64>>,
}

impl Names {
    /// Adds what is missing.
    pub fn recover(
        &mut self,
        mut remains: Remains,
        routes: &[Route],
        leases: &mut Leases,
        now: Duration,
    ) {
        let routes: BTreeMap<u64, &Route> = routes.iter().map(|it| (id_of(&it.id), it)).collect();

        for (name, view, addresses) in remains.answers {
            let route = routes.get(&view).copied();
            let (virtual_ips, mut real): (Vec<_>, Vec<_>) =
                addresses.into_iter().partition(|it| leases.is_in_pool(*it));
            for address in &virtual_ips {
                leases.recover(*address, &name, now);
                real.extend(remains.true_addresses.get(address));
            }
            let key = key_of(route, &name);
            if self.entries.contains_key(&key) || (real.is_empty() && virtual_ips.is_empty()) {
                continue;
            }
            // The addresses of a `to` are not the name's own.
            real.retain(|_| route.is_none_or(|it| it.to.is_none()));
            let entry = Name {
                current: real.iter().copied().collect(),
                learned: Some(self.unasked(now)),
                ..Name::default()
            };
            self.entries.insert(key.clone(), entry);
            self.note_change(&key, real);
        }
        for address in self.entries.values().flat_map(Name::routed) {
            remains.addresses.remove(&address);
        }
        // The kernel does not say whose name a retired address was, so its route keeps it.
        for (address, takers) in remains
            .addresses
            .into_iter()
            .filter(|it| !leases.is_in_pool(it.0) && leases.name_at(it.0).is_none())
        {
            for route in takers
                .iter()
                .filter_map(|it| routes.get(it))
                .filter(|it| it.matches_names())
            {
                self.retire(&route.targets_key(), vec![address], now);
            }
        }
        self.recount();
    }
}

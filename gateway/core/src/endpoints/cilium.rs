//! Whose routes apply to what Cilium's L7 proxy dials.
//!
//! The proxy marks its sockets with the pod's security identity, which pods with the same labels share.

use std::{collections::BTreeMap, net::IpAddr};

use byway_config::Route;
use byway_ebpf::{address::family, flow::generation, routing::Prefix};

use super::identity::PodSource;

/// Cilium's identity for a pod whose labels it does not know yet. Lower ones are never a pod's.
const INITIALISING: u32 = 5;

/// A source for each identity whose pods all get the same routes. The others count as unidentified.
pub fn proxy_sources(
    pods: &[PodSource],
    identities: &BTreeMap<IpAddr, u32>,
    routes: &[Route],
) -> Vec<PodSource> {
    let mut groups: BTreeMap<Prefix, Vec<&PodSource>> = BTreeMap::new();
    for pod in pods {
        let identity = identities.get(&pod.key.ip()).copied().unwrap_or_default();
        if identity > INITIALISING {
            let key = Prefix::of_cilium_identity(family::of(pod.key.ip()), identity);
            groups.entry(key).or_default().push(pod);
        }
    }
    let source = |(key, pods): (Prefix, Vec<&PodSource>)| {
        let (first, others) = pods.split_first()?;
        let is_alike = |other: &&PodSource| {
            let mut selectors = routes.iter().map(|route| &route.from);
            selectors.all(|from| from.selects(&other.sender) == from.selects(&first.sender))
        };
        others.iter().all(is_alike).then(|| PodSource {
            key,
            generation: generation::UNIDENTIFIED,
            sender: first.sender.clone(),
        })
    };
    groups.into_iter().filter_map(source).collect()
}

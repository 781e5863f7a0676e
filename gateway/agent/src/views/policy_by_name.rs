//! What to allow by CIDR, where a policy by name cannot learn a route's addresses from DNS.

use std::net::IpAddr;

use byway_api::text::some_of;
use byway_config::{Mode, Route, Server};
use ipnet::IpNet;

/// `None` if a pod's own server gives the route's answers. `told` are the addresses known of its names.
pub fn advice(
    route: &Route,
    pools: &[IpNet],
    told: impl IntoIterator<Item = IpAddr>,
) -> Option<String> {
    let is_enforced = route.mode == Mode::Enforce && !route.exits().is_empty();
    if !is_enforced || !route.matches_names() || route.may_leave_answer_to_server() {
        return None;
    }
    let (cidrs, more) = match route.to_server() {
        _ if route.is_virtual() => (pools.to_vec(), ""),
        Some(Server::Address(address)) => (vec![(*address).into()], ""),
        _ => (
            IpNet::aggregate(&told.into_iter().map(IpNet::from).collect()),
            ", or a range that holds every address that its names may have",
        ),
    };
    let cidrs = if cidrs.is_empty() {
        "the addresses that `byway names` lists".to_owned()
    } else {
        some_of(&cidrs)
    };
    Some(format!(
        "byway itself answers for the names of route `{}`, so a policy by name, such as Cilium's toFQDNs, cannot allow them; allow {cidrs}{more}",
        route.id
    ))
}

//! Warnings about what a route asks of a proxy or of the explicit proxy, and about exits that clash.

use std::collections::BTreeMap;

use crate::{Config, Host, Mode, PortRange, Protocol, Proxies, Route, report::Report};

pub fn check_route(route: &Route, report: &mut Report) {
    let id = &route.id;
    let mut warn = |message| report.warning(route.place.clone(), message);
    let is_udp = |range: &&PortRange| range.protocol == Some(Protocol::Udp);
    let udp = route.ports.iter().find(is_udp);
    if let Some(range) = udp.filter(|_| route.proxies != Proxies::None) {
        warn(diagnostic!(
            UDP_THROUGH_PROXY: "route `{id}`: a proxy carries only TCP, so `{range}` is refused \
             whenever the route uses one";
            "give UDP a route of its own through a tunnel"
        ));
    }
    if !route.door {
        return;
    }
    let why = if route.mode == Mode::Observe {
        "an `observe` route changes nothing"
    } else if route.from.host == Host::Only {
        "the explicit proxy serves only pods, and `host: only` leaves them out"
    } else if udp.is_some() && route.ports.iter().all(|range| is_udp(&range)) {
        "the explicit proxy carries only TCP, and `ports` lists none"
    } else {
        return;
    };
    warn(diagnostic!(
        IGNORED_FIELD: "route `{id}`: `door: true` has no effect, since {why}"; "remove it"
    ));
}

/// A WireGuard peer sends a key's replies to wherever it last heard that key from.
pub fn check_shared_keys(config: &Config, report: &mut Report) {
    let mut users = BTreeMap::new();
    for (name, exit) in &config.exits {
        if let Some(source) = exit.wireguard()
            && let Some(other) = users.insert(source, name)
        {
            let message = diagnostic!(
                SHARED_WIREGUARD_KEY: "exits `{other}` and `{name}` both take their key from \
                 {source}, so each would cut the other off";
                "keep one exit, or give each its own key"
            );
            report.warning(exit.place.clone(), message);
        }
    }
}

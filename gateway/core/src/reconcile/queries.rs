//! What is to be done about a query, or a response, that the kernel has handed over.

use byway_config::{OnFailure, Route, ids::id_of, matching::Sender};
use byway_ebpf::{flow::generation, routing::action};

use super::{Query, View};
use crate::{
    endpoints::identity::Identities,
    exits::Exits,
    names::{NameIndex, Reply},
    policy::evaluate::Audience,
};

pub enum Course<'a> {
    /// It gets this view's answer for `query.name`. The plain view has no route.
    Answer(u64, Option<&'a Route>),
    /// It goes as it is to the resolver of a route that takes the sender's whole internet.
    Tunnel(&'a Route),
    Unrouted,
    Settled(Reply),
}

/// For a response that leads to a routed alias, it makes that the query's name.
pub fn course<'a>(
    query: &mut Query,
    index: &'a NameIndex<'_>,
    identities: &Identities,
    exits: &Exits,
) -> Course<'a> {
    let unrouted = || {
        if query.heard.is_some() {
            Course::Settled(Reply::Unchanged)
        } else {
            Course::Unrouted
        }
    };
    let view = match query.view {
        View::Route(view) => view,
        View::ClusterDns => return unrouted(),
        View::Of(address) => {
            let sender = if query.asker == generation::HOST {
                Sender::Host
            } else {
                identities.sender(address)
            };
            let audience = if query.asker == generation::UNIDENTIFIED {
                Audience::Unidentified
            } else {
                Audience::Known(&sender)
            };
            let found = match &query.heard {
                None => index
                    .lookup_rule(&query.name, audience)
                    .map(|rule| (query.name.clone(), rule)),
                Some(heard) => {
                    let chain = [std::slice::from_ref(&query.name), &heard.aliases].concat();
                    let found = index
                        .first_routed(&chain, audience)
                        .filter(|_| query.wants_addresses);
                    found.map(|(name, rule)| (name.clone(), rule))
                }
            };
            match found.filter(|(_, rule)| rule.action != action::DIRECT) {
                None => return unrouted(),
                Some((name, rule)) if rule.action == action::FORWARD && is_host_name(&name) => {
                    query.name = name;
                    rule.route
                }
                Some(_) => return Course::Settled(Reply::Failure),
            }
        }
    };
    if let Some(viewer) = index.viewer(&query.name, view) {
        return Course::Answer(view, viewer);
    }
    let mut default_routes = index.default_routes().into_iter();
    match default_routes.find(|route| id_of(&route.id) == view) {
        Some(route)
            if route.on_failure == OnFailure::Reject || exits.serving(route.exits()).is_some() =>
        {
            Course::Tunnel(route)
        }
        // The kernel chose by routes that have changed since.
        _ => Course::Unrouted,
    }
}

fn is_host_name(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

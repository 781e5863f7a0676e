//! Why a ready agent may still not do what its configuration asks.

use std::collections::BTreeSet;

use byway_config::{Mode, Route, ids::id_of, problem::Problem};

use super::{Reconciler, codes::NO_EXIT_UP};
use crate::codes::{PROXY_CHECK_FAILED, PROXY_HANDSHAKE_FAILED};

pub fn causes(state: &Reconciler) -> Vec<Problem> {
    let configuration = &state.configuration;
    let errors = configuration.problems.iter().filter(|it| it.is_error());
    let refusals = state
        .exits
        .problems
        .iter()
        .filter(|it| it.code == PROXY_CHECK_FAILED || it.code == PROXY_HANDSHAKE_FAILED);
    let up = BTreeSet::from_iter(state.exits.up.keys().map(|it| it.exit));
    let is_stranded = |route: &&Route| {
        let exits = route.exits();
        route.mode == Mode::Enforce
            && !exits.is_empty()
            && !exits.iter().any(|it| up.contains(&id_of(it)))
    };
    let stranded = configuration
        .routes
        .iter()
        .filter(is_stranded)
        .map(|route| {
            let why = route
                .exits()
                .iter()
                .find_map(|it| state.health.why_down(it));
            let why = why
                .map(|it| format!(": {}", it.message))
                .unwrap_or_default();
            let message = format!("route `{}` has no exit up{why}", route.name);
            Problem::error(NO_EXIT_UP, route.place.clone(), message)
        });
    errors.chain(refusals).cloned().chain(stranded).collect()
}

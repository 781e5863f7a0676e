//! The limit on routes that lie within others.
//!
//! The kernel holds the rules of every covering route for each destination, so that a lookup costs the
//! same however many overlap. Many routes within many others therefore multiply.

use byway_config::{
    Host, Route, Selector,
    ids::id_of,
    problem::{Place, Problem},
};
use byway_ebpf::routing::{Rule, action};

use super::{
    plan::{Candidate, Member},
    rules::most_rules_for,
};
use crate::codes::TOO_MUCH_OVERLAP;

const RULES: usize = 100_000;
/// So that a long list of routes under a few broad ones is never refused.
const RULES_PER_ROUTE: usize = 16;
/// The strongest routes of a destination, which stay in force past the limit.
const KEPT: usize = 2;

#[derive(Clone, Debug, Default)]
pub struct Overlap {
    rules: usize,
    /// The name and place of the first route that was past the limit.
    pub first_cut: Option<(String, Place)>,
}

impl Overlap {
    /// Counts a new group. Past the limit, gives the members to keep, and what refuses in the others' place.
    pub(super) fn cut<'a>(
        &mut self,
        members: &'a [Member],
        routes: &[&Route],
    ) -> Option<(&'a [Member], Candidate)> {
        let (kept, rest) = members.split_at_checked(KEPT)?;
        // Teams have a budget of their own, and must not spend the administrator's.
        if rest.is_empty() || members.iter().any(|it| routes[it.route].team.is_some()) {
            return None;
        }
        let mut others = rest.iter().map(|it| routes[it.route]);
        if self.first_cut.is_none() {
            self.rules += others
                .clone()
                .map(|it| most_rules_for(&it.ports))
                .sum::<usize>();
        }
        if self.rules <= RULES + RULES_PER_ROUTE * routes.len() {
            return None;
        }
        let own = routes[kept[0].route];
        self.first_cut
            .get_or_insert_with(|| (own.name.clone(), own.place.clone()));
        let has_host = others.any(|it| it.from.host != Host::No);
        let refusal = Candidate {
            from: Selector {
                host: if has_host { Host::Also } else { Host::No },
                ..Selector::default()
            },
            ports: Vec::new(),
            is_observer: false,
            may_hold: true,
            team: None,
            rule: Rule {
                route: id_of(&own.id),
                action: action::REFUSE_BROKEN,
                ..Rule::default()
            },
        };
        Some((kept, refusal))
    }

    pub fn problem(&self) -> Option<Problem> {
        let (name, place) = self.first_cut.as_ref()?;
        let message = format!(
            "route `{name}`: too many routes lie within too many others, so at this and further destinations only the {KEPT} strongest apply, and other traffic is refused"
        );
        let fix = "give routes that differ only in `match` or `ports` one list";
        Some(Problem::error(TOO_MUCH_OVERLAP, place.clone(), message).with_fix(fix))
    }
}

//! Which of the routes that cover a destination takes a connection.
//!
//! `explain` and the explicit proxy find those routes by going through all of them, and so can say why
//! each lost. The kernel's rules and flow revalidation take them from the compiled plan. All decide here.

use byway_config::{
    Host, PortRange, Protocol, Selector,
    matching::{Sender, ports_cover},
};

use super::Loss;

/// Whom a decision is for.
#[derive(Clone, Copy, Debug)]
pub enum Audience<'a> {
    /// A pod that no route singles out.
    AnyPod,
    Unidentified,
    Known(&'a Sender),
}

/// What a route asks of a connection, beyond its destination.
pub struct Terms<'a> {
    pub from: &'a Selector,
    pub ports: &'a [PortRange],
    pub is_observer: bool,
    /// Whether a pod that it may select is delayed until it is identified.
    pub may_hold: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Wins,
    /// It wins if it selects the pod, which is not known. Weaker routes are judged as if it did not.
    Undecided,
    Loses(Loss),
}

impl Terms<'_> {
    /// For any port.
    pub fn fate_of(&self, audience: Audience<'_>) -> Fate {
        let from = self.from;
        let is_selected = match audience {
            Audience::Known(sender) => from.selects(sender),
            Audience::Unidentified if from.tells_pods_apart() => None,
            Audience::AnyPod | Audience::Unidentified => {
                Some(from.host != Host::Only && !from.tells_pods_apart())
            }
        };
        match is_selected {
            Some(true) => Fate::Wins,
            None if self.may_hold => Fate::Undecided,
            _ => Fate::Loses(Loss::NotSelected),
        }
    }
}

/// Judges routes one by one, from the strongest down.
pub struct Selection<'a> {
    audience: Audience<'a>,
    protocol: Protocol,
    port: u16,
    is_won: bool,
}

impl<'a> Selection<'a> {
    pub fn new(audience: Audience<'a>, protocol: Protocol, port: u16) -> Self {
        Self {
            audience,
            protocol,
            port,
            is_won: false,
        }
    }

    pub fn judge(&mut self, terms: &Terms<'_>) -> Fate {
        let fate = match terms.fate_of(self.audience) {
            lost @ Fate::Loses(_) => lost,
            _ if !ports_cover(terms.ports, self.protocol, self.port) => {
                Fate::Loses(Loss::PortNotListed)
            }
            _ if self.is_won => Fate::Loses(Loss::Outranked),
            _ if terms.is_observer => Fate::Loses(Loss::Observes),
            fate => fate,
        };
        self.is_won |= fate == Fate::Wins;
        fate
    }
}

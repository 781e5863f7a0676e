//! What the kernel makes of a rule.

use byway_ebpf::routing::{Rule, action};
use serde::{Deserialize, Serialize};

use super::{Entry, Loss};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Through an exit.
    Carried,
    /// As if byway were absent.
    #[default]
    Direct,
    Refused,
    /// Dropped with no answer, so that a retry succeeds.
    Delayed,
}

/// Where a drop has a counted reason, the name is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Routed,
    #[default]
    NoRoute,
    NeverCaptured,
    OtherNode,
    Excepted,
    PodNotSelected,
    PortNotListed,
    Observed,
    DirectRoute,
    NameUnresolved,
    UnidentifiedPod,
    BrokenRoute,
    NotAllowed,
    NoTarget,
    ExitDown,
    TableFull,
    /// The exit is a proxy, and the connection is not TCP.
    ProxyTcpOnly,
    ShareUsed,
    UplinkUnhooked,
    /// tailscaled drops it.
    NotInTailnet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub cause: Cause,
}

impl Outcome {
    pub fn refused(cause: Cause) -> Self {
        let verdict = Verdict::Refused;
        Self { verdict, cause }
    }

    /// `has_exit`: one of the rule's exits is up. `losers` tell why no route took the connection.
    pub fn of(rule: &Rule, has_exit: bool, losers: &[Entry<'_>]) -> Self {
        let cause = match rule.action {
            action::DIRECT if rule.route != 0 => Cause::DirectRoute,
            action::DIRECT => nearest_miss(losers),
            action::FORWARD if has_exit => Cause::Routed,
            action::FORWARD => Cause::ExitDown,
            action::HOLD => Cause::UnidentifiedPod,
            action::REFUSE_NO_TARGET => Cause::NoTarget,
            action::REFUSE_NOT_ALLOWED => Cause::NotAllowed,
            _ => Cause::BrokenRoute,
        };
        let has_nowhere_to_go = rule.is_virtual_ip != 0 && rule.has_true_address == 0;
        let goes_direct = rule.action == action::DIRECT || rule.direct_on_failure != 0;
        let verdict = match cause {
            Cause::Routed => Verdict::Carried,
            Cause::UnidentifiedPod => Verdict::Delayed,
            Cause::NotAllowed => Verdict::Refused,
            _ if goes_direct && !has_nowhere_to_go => Verdict::Direct,
            _ => Verdict::Refused,
        };
        Self { verdict, cause }
    }
}

/// By the route that failed at the latest step.
fn nearest_miss(losers: &[Entry<'_>]) -> Cause {
    let by_nearness = [
        (Loss::Observes, Cause::Observed),
        (Loss::NotDelegated, Cause::NotAllowed),
        (Loss::PortNotListed, Cause::PortNotListed),
        (Loss::NotSelected, Cause::PodNotSelected),
        (Loss::Excepted, Cause::Excepted),
        (Loss::OtherNode, Cause::OtherNode),
        (Loss::NeverCaptured, Cause::NeverCaptured),
        (Loss::KeptName, Cause::NeverCaptured),
    ];
    by_nearness
        .into_iter()
        .find(|(loss, _)| losers.iter().any(|entry| entry.loss == Some(*loss)))
        .map_or(Cause::NoRoute, |(_, cause)| cause)
}

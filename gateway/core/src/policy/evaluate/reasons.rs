//! Causes and losses, in words.

use byway_config::{
    Destination, Host, Protocol, Selector,
    matching::{Rank, Sender},
};

use super::{Attempt, Cause, Entry, Loss};

impl Cause {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Routed => "a route sends it through an exit",
            Self::NoRoute => "no route matches the destination",
            Self::NeverCaptured => "the destination is one that byway never captures",
            Self::OtherNode => "the route does not apply to this node",
            Self::Excepted => "the destination is in the route's `except`",
            Self::PodNotSelected => "the pod is not selected by the route",
            Self::PortNotListed => "the port is not listed in the route",
            Self::Observed => "the route only observes",
            Self::DirectRoute => "the route says `via: direct`",
            Self::NameUnresolved => "the name is unresolved",
            Self::UnidentifiedPod => "the route depends on the pod, which is not identified yet",
            Self::BrokenRoute => "the route is broken, and has no last good version",
            Self::NotAllowed => "the team's route leads outside its exit's `allow`",
            Self::NoTarget => "the route leads to no usable address of that family",
            Self::ExitDown => "the route's exit is down",
            Self::TableFull => "the flow table is full; raise --max-flows",
            Self::ShareUsed => "the sender has its share of the flow table; raise --max-flows",
            Self::ProxyTcpOnly => "the exit is a proxy, which carries only TCP",
            Self::NotInTailnet => {
                "the tailnet has no route to that address; check that its subnet is advertised and approved, and that this node accepts routes"
            }
            Self::UplinkUnhooked => {
                "pods' traffic leaves this node where byway cannot see it; see `byway status`"
            }
        }
    }
}

impl Entry<'_> {
    pub fn why_lost(&self, loss: Loss, attempt: &Attempt<'_>, winner: Option<&Self>) -> String {
        let route = self.route;
        match loss {
            Loss::NeverCaptured => {
                "the address is the cluster's, the node's or a reserved one".into()
            }
            Loss::KeptName => "the name is the cluster's, the API server's or an exit's own".into(),
            Loss::OtherNode => format!("this node's labels do not match `nodes: {}`", route.nodes),
            Loss::Excepted => format!("`except: {}` takes it out", listed(&route.except)),
            Loss::NotSelected => why_not_selected(&route.from, attempt.sender),
            Loss::PortNotListed => {
                let what = match attempt.protocol {
                    Protocol::Ping => "ping".to_owned(),
                    protocol => format!("port {}/{protocol}", attempt.port),
                };
                format!("{what} is not listed in `ports: {}`", listed(&route.ports))
            }
            Loss::NotDelegated => "the address is outside what is delegated to the team".into(),
            Loss::Observes => "it would win, but has `mode: observe`".into(),
            Loss::Outranked => match winner {
                Some(winner) => why_outranked(self, winner).to_owned(),
                None => "the kernel does not hold it for this address".into(),
            },
        }
    }
}

fn why_not_selected(from: &Selector, sender: &Sender) -> String {
    let (Sender::Pod { address } | Sender::KnownPod { address, .. }) = sender else {
        return "the node is not selected, since `from.host` is not set".into();
    };
    let is_in_range = from.cidrs.is_empty() || from.cidrs.iter().any(|it| it.contains(address));
    let why = match sender {
        _ if from.host == Host::Only => "`from.host: only` leaves out every pod".to_owned(),
        _ if !is_in_range => format!("its address is outside `cidrs: {}`", listed(&from.cidrs)),
        Sender::KnownPod { labels, .. } if !from.labels.matches(labels) => {
            format!("its labels do not match `{}`", from.labels)
        }
        Sender::KnownPod {
            namespace,
            namespace_labels,
            ..
        } if from.takes_namespace(namespace_labels.as_ref()) == Some(false) => {
            format!(
                "the labels of namespace {namespace} do not match `{}`",
                from.namespace_selector
            )
        }
        Sender::KnownPod {
            namespace,
            service_account,
            ..
        } if from.takes_account(namespace, service_account.as_deref()) == Some(false) => {
            format!(
                "its service account is not in `serviceAccounts: {}`",
                listed(&from.service_accounts)
            )
        }
        Sender::KnownPod { namespace, .. }
            if !from.namespaces.is_empty() && !from.namespaces.contains(namespace) =>
        {
            let names = listed(&from.namespaces);
            format!("namespace {namespace} is not in `namespaces: {names}`")
        }
        _ => "it is not identified".to_owned(),
    };
    format!("the pod is not selected: {why}")
}

fn why_outranked(loser: &Entry<'_>, winner: &Entry<'_>) -> &'static str {
    use Destination::{Cidr, Name, Wildcard};
    match (winner.matched, loser.matched) {
        _ if winner.route.team.is_none() && loser.route.team.is_some() => {
            "the administrator's route beats a team's"
        }
        (Name(_) | Wildcard(_), Cidr(_)) => "a name beats a CIDR",
        (Name(_), Wildcard(_)) => "an exact name beats a wildcard",
        (Wildcard(a), Wildcard(b)) if a.len() > b.len() => "a longer wildcard beats a shorter one",
        (Cidr(a), Cidr(b)) if a.prefix_len() > b.prefix_len() => {
            "a longer prefix beats a shorter one"
        }
        (a, b) if Rank::of(winner.route, a) == Rank::of(loser.route, b) => {
            "it ties with the winner, whose id is lower"
        }
        _ if winner.route.has_from() && !loser.route.has_from() => {
            "a route with `from` beats one without"
        }
        _ => "the winner has the stronger claim on that address",
    }
}

fn listed<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 8;
    let words: Vec<String> = items.iter().take(SHOWN).map(T::to_string).collect();
    let more = if items.len() > SHOWN { ", ..." } else { "" };
    format!("[{}{more}]", words.join(", "))
}

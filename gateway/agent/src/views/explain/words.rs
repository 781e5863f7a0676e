//! An explanation as text, for a terminal or the page.

use std::fmt;

use byway_api::text::{plain, some_of};
use byway_config::{Protocol, problem::Place};

use super::{Claimant, Dns, ExitState, Explanation};
use crate::views::events::egress_rule;

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", plain(&heading(self)), plain(&self.summary))?;
        let mut lines = lines(self).into_iter();
        lines.try_for_each(|(label, text)| write!(f, "\n  {label:<8}{}", plain(&text)))
    }
}

fn heading(it: &Explanation) -> String {
    let source = match (&it.source.pod, it.source.address) {
        (Some(pod), Some(address)) => format!("{pod} ({address})"),
        (Some(pod), None) => pod.clone(),
        (None, Some(address)) => address.to_string(),
        (None, None) => "the node".to_owned(),
    };
    let (host, port) = (&it.destination, it.port);
    match it.protocol.unwrap_or(Protocol::Tcp) {
        Protocol::Ping => format!("{source} to {host}/ping"),
        protocol if host.contains(':') => format!("{source} to [{host}]:{port}/{protocol}"),
        protocol => format!("{source} to {host}:{port}/{protocol}"),
    }
}

fn lines(it: &Explanation) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    lines.extend(it.dns.iter().map(|dns| ("dns", answer(dns))));
    lines.push(match &it.route {
        Some(route) => ("route", {
            let door = if route.door {
                ", with `door: true`"
            } else {
                ""
            };
            format!("{}, by {}{door}", written(route), route.matched)
        }),
        None => ("route", "no route takes it".to_owned()),
    });
    for loser in &it.losers {
        let why = loser.why.as_deref().unwrap_or_default();
        lines.push(("lost", format!("{}: {why}", written(loser))));
    }
    lines.extend(
        it.exits
            .iter()
            .map(|exit| ("exit", health(exit, it.exit.as_ref()))),
    );
    if let Some(server) = &it.server {
        let source = match it.source_address {
            Some(address) => address.to_string(),
            None if it.is_proxied() => "the proxy's address".to_owned(),
            None => "the exit's address".to_owned(),
        };
        lines.push((
            "server",
            format!("{server}, which sees {source} as the source"),
        ));
    }
    if let Some((address, protocol)) = it.policy_address.zip(it.protocol) {
        let rule = egress_rule(protocol, (address, it.port).into());
        lines.push(("policy", format!("NetworkPolicy must allow {rule}")));
    }
    if let Some(failure) = &it.last_failure {
        let (age, message) = (failure.age_seconds, &failure.message);
        lines.push(("failed", format!("{age} s ago: {message}")));
    }
    lines.extend(it.probe.iter().map(|probe| ("probe", probe.result.clone())));
    lines.extend(it.notes.iter().map(|note| ("note", note.clone())));
    lines
}

fn answer(dns: &Dns) -> String {
    let by = match (dns.by_byway, dns.virtual_ip) {
        (true, true) => "answered by byway, with a virtual IP",
        (true, false) => "answered by byway",
        (false, _) => "left to cluster DNS",
    };
    match &dns.error {
        Some(error) => format!("unresolved: {error} ({by})"),
        None if dns.addresses.is_empty() => by.to_owned(),
        None => format!("{} ({by})", some_of(&dns.addresses)),
    }
}

fn written(route: &Claimant) -> String {
    if route.place == Place::default() {
        return route.id.clone();
    }
    format!("{} ({})", route.id, route.place)
}

fn health(exit: &ExitState, used: Option<&String>) -> String {
    let way = exit.proxy.as_ref().or(exit.interface.as_ref());
    let state = match (exit.up, &exit.why_down) {
        (_, Some(why)) => format!("down: {why}"),
        (Some(_), None) if used == Some(&exit.name) => "up, and used".to_owned(),
        (Some(_), None) => "up".to_owned(),
        (None, None) => "health not known".to_owned(),
    };
    format!(
        "{} ({}): {state}",
        exit.name,
        way.map_or("-", String::as_str)
    )
}

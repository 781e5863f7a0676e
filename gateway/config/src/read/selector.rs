//! A route's `from` and `nodes`. What cannot be read of them is left out, and so narrows nothing.

use std::mem::take;

use super::{
    address,
    fields::Fields,
    labels,
    reader::{Reader, boolean},
};
use crate::{
    Diagnostic, Host, LabelSelector, Selector,
    labels::{is_dns_word, is_subdomain},
    schema::FROM,
    wording::quote,
    yaml::{Node, Value},
};

pub fn from(reader: &mut Reader, node: &Node) -> Selector {
    if is_blank(node) {
        let why = diagnostic!(
            EMPTY_FIELD: "`from` has no value, so the route takes every pod";
            "fill it in, or remove it"
        );
        reader.warning(node, why);
        return Selector::default();
    }
    if node.items().all(|item| item.text().is_some()) {
        let why = diagnostic!(
            WRONG_TYPE: "`from` takes a mapping"; "write it as in `from: {{namespaces: [argocd]}}`"
        );
        reader.error(node, why);
        return Selector::default();
    }
    let fields = reader.fields(node, &FROM);
    let host = fields.get("host");
    let mut selector = Selector {
        host: reader.or_default(&fields, "host", self::host),
        ..Selector::default()
    };
    if let Some(node) = host.filter(|_| reader.team.is_some() && selector.host != Host::No) {
        let why = diagnostic!(
            ADMINISTRATOR_ONLY: "a team's route cannot take the node's own traffic"; "remove `host`"
        );
        reader.error(node, why);
        selector.host = Host::No;
    }
    let namespaces = of_pods(reader, &fields, "namespaces", selector.host);
    if let Some(node) = namespaces.filter(|it| matches!(it.value, Value::Map(_))) {
        let why = diagnostic!(
            WRONG_TYPE: "`namespaces` takes a list of names";
            "to select them by label, write `namespaceSelector: {{team: x}}`"
        );
        reader.error(node, why);
    } else if let Some(node) = namespaces {
        selector.namespaces = reader.list("namespaces", node, namespace);
        selector.namespaces.sort();
        // A team's namespace is filled in once its routes are merged.
        if let Some(own) = reader.team
            && let Some(other) = take(&mut selector.namespaces)
                .iter()
                .find(|name| *name != own)
        {
            let why = diagnostic!(
                ADMINISTRATOR_ONLY: "a route in namespace `{own}` cannot select the pods of \
                 `{other}`";
                "remove `namespaces`"
            );
            reader.error(node, why);
        }
    }
    if let Some(node) = of_pods(reader, &fields, "namespaceSelector", selector.host) {
        if reader.team.is_some() {
            let why = diagnostic!(
                ADMINISTRATOR_ONLY: "a team's route selects only the pods of its own namespace";
                "remove `namespaceSelector`"
            );
            reader.error(node, why);
        } else {
            selector.namespace_selector = labels::read(reader, "namespaceSelector", node);
        }
    }
    if let Some(node) = of_pods(reader, &fields, "serviceAccounts", selector.host) {
        let team = reader.team;
        selector.service_accounts =
            reader.list("serviceAccounts", node, |it| service_account(it, team));
        selector.service_accounts.sort();
    }
    if let Some(node) = of_pods(reader, &fields, "labels", selector.host) {
        selector.labels = labels::read(reader, "labels", node);
    }
    if let Some(node) = of_pods(reader, &fields, "cidrs", selector.host) {
        selector.cidrs = reader.list("cidrs", node, address::cidr);
    }
    selector
}

pub fn nodes(reader: &mut Reader, node: &Node) -> LabelSelector {
    if is_blank(node) || !node.has_items() {
        let why = diagnostic!(
            EMPTY_FIELD: "`nodes` is empty, which could mean no node or every node";
            "fill it in, or remove it for every node"
        );
        reader.error(node, why);
        return LabelSelector::default();
    }
    labels::read(reader, "nodes", node)
}

pub fn gateways(reader: &mut Reader, node: &Node) -> LabelSelector {
    if is_blank(node) || !node.has_items() {
        let why = diagnostic!(EMPTY_FIELD: "`gateway` is empty"; "select the nodes by label, as in `gateway: role=egress`");
        reader.error(node, why);
        return LabelSelector::default();
    }
    labels::read(reader, "gateway", node)
}

/// The value of a field that narrows down the pods.
fn of_pods<'n>(
    reader: &mut Reader,
    fields: &Fields<'n>,
    field: &str,
    host: Host,
) -> Option<&'n Node> {
    let node = fields.meant(field)?;
    if is_blank(node) || !node.has_items() {
        let why = diagnostic!(
            EMPTY_FIELD: "`{field}` is empty, which could mean no pod or every pod";
            "list some, or remove it for every pod"
        );
        reader.error(node, why);
        return None;
    }
    if host == Host::Only {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "`{field}` selects pods, and `host: only` leaves out every pod";
            "remove `{field}`, or write `host: true`"
        );
        reader.error(node, why);
    }
    Some(node)
}

fn is_blank(node: &Node) -> bool {
    node.is_null() || matches!(&node.value, Value::Map(pairs) if pairs.is_empty())
}

/// As `namespace/name`. `team` is the namespace of a bare name.
fn service_account(text: &str, team: Option<&str>) -> Result<String, Diagnostic> {
    let (its_namespace, name) = match (text.split_once('/'), team) {
        (Some((other, _)), Some(own)) if other != own => {
            return Err(diagnostic!(
                ADMINISTRATOR_ONLY: "a route in namespace `{own}` cannot select the pods of {}", quote(other);
                "write the account's name alone"
            ));
        }
        (Some(both), _) => both,
        (None, Some(own)) => (own, text),
        (None, None) => {
            return Err(
                invalid!("{} has no namespace", quote(text); "write it as in `shop/billing`"),
            );
        }
    };
    if !is_subdomain(name) {
        return Err(invalid!(
            "{} cannot name a service account", quote(name);
            "use lower-case letters, digits, `-` and `.`, and list each account in full"
        ));
    }
    Ok(format!("{}/{name}", namespace(its_namespace)?))
}

/// Kubernetes' rule for a namespace's name.
pub fn namespace(text: &str) -> Result<String, Diagnostic> {
    if text.len() <= 63 && is_dns_word(text) {
        Ok(text.to_owned())
    } else if text.contains('*') {
        Err(invalid!("a namespace cannot be a pattern"; "list each one in full"))
    } else {
        Err(invalid!(
            "{} cannot name a namespace", quote(text);
            "use up to 63 lower-case letters, digits and `-`"
        ))
    }
}

fn host(text: &str) -> Result<Host, Diagnostic> {
    match boolean(text) {
        Some(true) => Ok(Host::Also),
        Some(false) => Ok(Host::No),
        None if text.eq_ignore_ascii_case("only") => Ok(Host::Only),
        None => Err(invalid!("unknown value {}", quote(text); "use `true`, `false` or `only`")),
    }
}

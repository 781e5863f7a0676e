//! A route's `from` and `nodes`. What cannot be read of them is left out, and so narrows nothing.

use std::mem::take;

use super::{
    address,
    fields::{Fields, Pair},
    reader::{Reader, boolean},
};
use crate::{
    Diagnostic, Host, LabelSelector, Selector,
    labels::is_dns_word,
    schema::FROM,
    wording::{lookalike, quote},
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
    if let Some(node) = of_pods(reader, &fields, "namespaces", selector.host) {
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
    if let Some(node) = of_pods(reader, &fields, "labels", selector.host) {
        selector.labels = labels(reader, "labels", node);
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
    labels(reader, "nodes", node)
}

pub fn gateways(reader: &mut Reader, node: &Node) -> LabelSelector {
    if is_blank(node) || !node.has_items() {
        let why = diagnostic!(EMPTY_FIELD: "`gateway` is empty"; "select the nodes by label, as in `gateway: role=egress`");
        reader.error(node, why);
        return LabelSelector::default();
    }
    labels(reader, "gateway", node)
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

fn labels(reader: &mut Reader, field: &str, node: &Node) -> LabelSelector {
    let selector = match &node.value {
        Value::Text(..) => reader.value(field, node, str::parse),
        Value::Map(_) => label_map(reader, field, node),
        Value::Invalid(why) => {
            let mut why = why().about(format!("`{field}`"));
            why.fix = why
                .fix
                .map(|fix| format!("{fix}; a selector that starts with `!` goes in quotes"));
            reader.error(node, why);
            None
        }
        Value::Null | Value::List(_) => {
            let expected = format!("`{field}: app=web,tier!=test` or `{field}: {{app: web}}`");
            reader.mismatch(node, &expected);
            None
        }
    };
    selector.unwrap_or_default()
}

fn label_map(reader: &mut Reader, field: &str, node: &Node) -> Option<LabelSelector> {
    let mut pairs = Vec::new();
    for Pair { name, key, value } in reader.unique_pairs(node, "labels") {
        let why = match value.text() {
            Some(text) => match lookalike(name).or_else(|| lookalike(text)) {
                Some(cause) => cause,
                None => {
                    pairs.push((name, text));
                    continue;
                }
            },
            None if ["matchLabels", "matchExpressions"].contains(&name) => diagnostic!(
                WRONG_TYPE: "leave out `{name}`";
                "write `{field}: {{app: web}}` or `{field}: app in (web,api)`"
            ),
            None => diagnostic!(
                WRONG_TYPE: "{} needs one value", quote(name);
                "for several, or for any, write `{field}: app in (web,api)` or `{field}: app`"
            ),
        };
        reader.error(key, why.about(format!("`{field}`")));
    }
    LabelSelector::from_pairs(&pairs)
        .map_err(|why| reader.error(node, why.about(format!("`{field}`"))))
        .ok()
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

//! Kubernetes manifests in a file: reads the ConfigMaps and RouteSets that an agent in the cluster would read.

use super::{
    DOCUMENT, TeamText, Written,
    fields::Pair,
    reader::{Lines, Reader},
};
use crate::{
    ROUTE_SET_PREFIX,
    problem::Place,
    wording::{closest, quote},
    yaml::{Budget, Node, Style, Value},
};

pub const CONFIGMAP_LABEL: &str = "byway/routes";
pub const CONFIGMAP_LABEL_VALUE: &str = "true";

const CONFIGMAP_FIELDS: [&str; 6] = [
    "apiVersion",
    "kind",
    "metadata",
    "data",
    "binaryData",
    "immutable",
];

pub fn is_manifest(node: &Node) -> bool {
    let has = |field| node.get(field).is_some();
    let is_configmap = node.get("kind").and_then(Node::text) == Some("ConfigMap");
    is_configmap || ((has("kind") || has("apiVersion")) && !DOCUMENT.names().any(has))
}

pub fn read(reader: &mut Reader, node: &Node, budget: &mut Budget) {
    if reader.source.configmap.is_some() {
        let why = diagnostic!(
            INVALID_MANIFEST: "found a Kubernetes manifest inside a ConfigMap";
            "keep only its `routes`, `exits` and `cluster`"
        );
        reader.error(node, why);
        return reader.mark_incomplete();
    }
    let errors_before = reader.errors;
    object(reader, node, budget);
    if reader.errors > errors_before {
        reader.mark_incomplete();
    }
}

fn object(reader: &mut Reader, node: &Node, budget: &mut Budget) {
    // Two manifests with no `---` between them would hide the second.
    reader.unique_pairs(node, "a Kubernetes object");
    let label = node
        .get("metadata")
        .and_then(|metadata| metadata.get("labels")?.get(CONFIGMAP_LABEL));
    match node.get("kind").and_then(Node::text) {
        Some("ConfigMap") => configmap(reader, node, label, budget),
        Some("RouteSet") => route_set(reader, node),
        Some("List" | "ConfigMapList" | "RouteSetList") => {
            for item in node.get("items").into_iter().flat_map(Node::items) {
                object(reader, item, budget);
            }
        }
        Some("Secret") => {}
        _ if label.is_some() && node.get("data").is_some() => {
            let place = node.get("kind").unwrap_or(node);
            let why = diagnostic!(
                INVALID_MANIFEST: "this object has byway's label but is no ConfigMap";
                "write `kind: ConfigMap`"
            );
            reader.error(place, why);
        }
        _ => {}
    }
}

fn configmap(reader: &mut Reader, node: &Node, label: Option<&Node>, budget: &mut Budget) {
    let metadata = |field| node.get("metadata")?.get(field)?.text();
    let Some(name) = metadata("name").filter(|name| !name.is_empty()) else {
        return reader.error(
            node,
            diagnostic!(INVALID_MANIFEST: "this ConfigMap has no name"; "add `metadata.name`"),
        );
    };
    if !is_labelled(reader, node, name, label) {
        return;
    }
    check_fields(reader, node);
    let configmap = match metadata("namespace") {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.to_owned(),
    };
    reader.written.configmaps.insert(configmap.clone());
    let administrators = reader.written.administrator_namespace.as_deref();
    let team = metadata("namespace").filter(|its| administrators.is_some_and(|ours| ours != *its));
    let Some(data) = node.get("data").filter(|data| !data.is_null()) else {
        return;
    };
    for Pair { name, key, value } in reader.unique_pairs(data, "keys under `data`") {
        let source = Place {
            configmap: Some(configmap.clone()),
            key: Some(name.to_owned()),
            ..reader.source.clone()
        };
        let lines = match value.value {
            Value::Text(_, Style::Literal) => Lines::After(key.line),
            _ => Lines::AllAt(key.line),
        };
        let mut inner = Reader::new(source, lines, reader.written, reader.report);
        match &value.value {
            Value::Null => {}
            _ if budget.is_spent() => return reader.mark_incomplete(),
            Value::Text(text, _) => match team {
                Some(namespace) => inner.written.team_texts.push(TeamText {
                    namespace: namespace.to_owned(),
                    place: inner.source,
                    text: text.to_string().into(),
                    lines,
                }),
                None => super::text(&mut inner, text, budget),
            },
            _ => {
                let why = diagnostic!(
                    INVALID_MANIFEST: "a ConfigMap's key holds text"; "put `|` after the key's `:`"
                );
                inner.error(key, why);
                inner.mark_incomplete();
            }
        }
    }
}

/// A team's is only checked by itself, and not against what its exits allow.
fn route_set(reader: &mut Reader, node: &Node) {
    let metadata = |field| node.get("metadata")?.get(field)?.text();
    let Some((name, spec)) = metadata("name").zip(node.get("spec")) else {
        let why = diagnostic!(INVALID_MANIFEST: "this RouteSet lacks a name or a spec"; "add `metadata.name` and `spec`");
        return reader.error(node, why);
    };
    let namespace = metadata("namespace").map(|it| format!("{it}/"));
    let id = format!("{}{ROUTE_SET_PREFIX}{name}", namespace.unwrap_or_default());
    reader.written.configmaps.insert(id.clone());
    let administrators = reader.written.administrator_namespace.as_deref();
    let team = metadata("namespace").filter(|its| administrators.is_some_and(|ours| ours != *its));
    let source = Place {
        configmap: Some(id),
        key: Some("spec".to_owned()),
        ..reader.source.clone()
    };
    let mut apart = Written::default();
    let written = if team.is_some() {
        &mut apart
    } else {
        &mut *reader.written
    };
    written.present.add(&source);
    let mut inner = Reader::new(source, reader.lines, written, reader.report);
    inner.team = team;
    super::document(&mut inner, spec);
}

fn is_labelled(reader: &mut Reader, node: &Node, name: &str, label: Option<&Node>) -> bool {
    let wanted = format!("`{CONFIGMAP_LABEL}: \"{CONFIGMAP_LABEL_VALUE}\"`");
    let Some(label) = label.filter(|label| label.text() == Some(CONFIGMAP_LABEL_VALUE)) else {
        let message = diagnostic!(
            IGNORED_CONFIGMAP: "ConfigMap {} lacks the label {wanted}, so byway ignores it",
            quote(name);
            "if it holds routes, add the label under `metadata.labels`"
        );
        reader.warning(label.unwrap_or(node), message);
        return false;
    };
    if matches!(label.value, Value::Text(_, Style::Plain)) {
        let why = diagnostic!(
            INVALID_MANIFEST: "Kubernetes refuses a label that is not a string"; "write {wanted}"
        );
        reader.error(label, why);
    }
    true
}

fn check_fields(reader: &mut Reader, node: &Node) {
    for Pair { name, key, value } in reader.pairs(node, "a ConfigMap") {
        if name == "binaryData" && !value.is_null() {
            let why = diagnostic!(
                IGNORED_FIELD: "byway does not read `binaryData`"; "put routes under `data`"
            );
            reader.warning(key, why);
        } else if !CONFIGMAP_FIELDS.contains(&name) {
            let why = diagnostic!(
                UNKNOWN_FIELD: "a ConfigMap has no field {}", quote(name);
                "configuration goes in a key under `data`"
            );
            reader.error(key, why.or_guess(closest(name, CONFIGMAP_FIELDS)));
        }
    }
}

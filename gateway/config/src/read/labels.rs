//! A label selector: kubectl's syntax, a plain map, or Kubernetes' LabelSelector.

use super::{fields::Pair, reader::Reader};
use crate::{
    Diagnostic, LabelSelector,
    schema::{EXPRESSION, LABEL_SELECTOR},
    wording::{lookalike, quote},
    yaml::{Node, Value},
};

/// What cannot be read is left out, and so narrows nothing.
pub fn read(reader: &mut Reader, field: &str, node: &Node) -> LabelSelector {
    // A plain map may have a label of either name.
    let is_structured = |name| node.get(name).is_some_and(|it| it.text().is_none());
    let selector = match &node.value {
        Value::Text(..) => reader.value(field, node, str::parse),
        Value::Map(_) if LABEL_SELECTOR.names().any(is_structured) => {
            structured(reader, field, node)
        }
        Value::Map(_) => plain(reader, field, node),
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

fn or_report(
    reader: &mut Reader,
    field: &str,
    node: &Node,
    made: Result<LabelSelector, Diagnostic>,
) -> Option<LabelSelector> {
    made.map_err(|why| reader.error(node, why.about(format!("`{field}`"))))
        .ok()
}

fn plain(reader: &mut Reader, field: &str, node: &Node) -> Option<LabelSelector> {
    let mut pairs = Vec::new();
    for Pair { name, key, value } in reader.unique_pairs(node, "labels, as in `{app: web}`") {
        let why = match value.text() {
            Some(text) => match lookalike(name).or_else(|| lookalike(text)) {
                Some(cause) => cause,
                None => {
                    pairs.push((name, text));
                    continue;
                }
            },
            None => diagnostic!(
                WRONG_TYPE: "{} needs one value", quote(name);
                "for several, or for any, use `matchExpressions`, or write `{field}: app in (web,api)`"
            ),
        };
        reader.error(key, why.about(format!("`{field}`")));
    }
    or_report(reader, field, node, LabelSelector::from_pairs(&pairs))
}

fn structured(reader: &mut Reader, field: &str, node: &Node) -> Option<LabelSelector> {
    let errors_before = reader.errors;
    let fields = reader.fields(node, &LABEL_SELECTOR);
    let labels = fields.get("matchLabels");
    let mut parts = Vec::from_iter(labels.and_then(|it| plain(reader, field, it)));
    for item in fields
        .get("matchExpressions")
        .into_iter()
        .flat_map(Node::items)
    {
        parts.extend(expression(reader, field, item));
    }
    let selector = or_report(reader, field, node, LabelSelector::all_of(parts))?;
    if selector.is_empty() && reader.errors == errors_before {
        let why = diagnostic!(
            EMPTY_FIELD: "`{field}` has no requirement, which could mean none or all";
            "fill it in, or remove it"
        );
        reader.error(node, why);
    }
    Some(selector)
}

fn expression(reader: &mut Reader, field: &str, node: &Node) -> Option<LabelSelector> {
    let errors_before = reader.errors;
    let fields = reader.fields(node, &EXPRESSION);
    let mut values = Vec::new();
    for item in fields.get("values").into_iter().flat_map(Node::items) {
        match item.text() {
            Some(text) => values.push(text),
            None => reader.mismatch(item, "a single value in `values`"),
        }
    }
    if reader.errors > errors_before {
        return None;
    }
    let [key, operator] = ["key", "operator"].map(|it| fields.get(it).and_then(Node::text));
    let made = match key.zip(operator) {
        Some((key, operator)) => LabelSelector::from_expression(key, operator, &values),
        None => Err(diagnostic!(
            MISSING_FIELD: "an expression needs one `key` and one `operator`";
            "write `{{key: tier, operator: In, values: [web]}}`"
        )),
    };
    or_report(reader, field, node, made)
}

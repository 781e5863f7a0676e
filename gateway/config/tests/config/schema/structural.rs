//! The schema of a RouteSet's `spec`. Kubernetes takes only a small part of JSON Schema.

use byway_config::{
    MAX_VIA,
    schema::{DOCUMENT, EXIT, EXPRESSION, FROM, Form, LABEL_SELECTOR, Mapping, ROUTE},
};
use serde_json::{Value, json};

use super::generate::definition;

const UNTYPED: &str = "x-kubernetes-preserve-unknown-fields";

pub fn spec() -> Value {
    object(&DOCUMENT)
}

fn object(mapping: &Mapping) -> Value {
    let mut schema = json!({"type": "object"});
    for field in mapping.fields {
        schema["properties"][field.name] = form(&field.form);
        schema["properties"][field.name]["description"] = json!(field.description.trim());
    }
    schema
}

fn form(of: &Form) -> Value {
    match of {
        Form::Any(item) => json!({"type": "array", "items": form(item)}),
        Form::Many(item) => json!({"type": "array", "items": form(item), "minItems": 1}),
        Form::Is(name) => named(name),
    }
}

fn named(name: &str) -> Value {
    let full = definition(name);
    let mut schema = match name {
        "exits" => json!({"type": "object", "additionalProperties": named("exit")}),
        "exit" => object(&EXIT),
        "route" => object(&ROUTE),
        "from" => object(&FROM),
        "expression" => object(&EXPRESSION),
        "labelMap" => json!({"type": "object", "additionalProperties": named("labelValue")}),
        // Text, or a map of either kind.
        "labelSelector" => {
            json!({UNTYPED: true, "properties": object(&LABEL_SELECTOR)["properties"]})
        }
        "host" => json!({UNTYPED: true}),
        "port" => json!({"x-kubernetes-int-or-string": true}),
        "destination" => {
            let (cidr, name) = (definition("cidr"), &full["anyOf"][1]);
            let forms = json!([{"pattern": cidr["pattern"]}, {"pattern": name["pattern"], "not": name["not"]}, {"enum": ["*"]}]);
            json!({"type": "string", "anyOf": forms})
        }
        "secretSource" => json!({
            "type": "object",
            "required": ["secret"],
            "properties": {"secret": {"type": "string", "pattern": full["properties"]["secret"]["pattern"]}},
        }),
        _ if full["type"] == "boolean" => json!({"type": "boolean"}),
        _ => json!({"type": "string"}),
    };
    for keyword in [
        "enum",
        "pattern",
        "minimum",
        "maximum",
        "minLength",
        "maxLength",
        "required",
        "oneOf",
    ] {
        if let Some(value) = full.get(keyword) {
            schema[keyword] = value.clone();
        }
    }
    if name == "route" {
        schema["properties"]["via"]["maxItems"] = json!(MAX_VIA);
    }
    schema
}

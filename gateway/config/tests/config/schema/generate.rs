//! Makes the JSON Schema from the reader's tables of fields and the model's enums.

use byway_config::{
    Addressing, MAX_VIA, Mode, OnFailure,
    schema::{DOCUMENT, EXIT, EXIT_KINDS, EXPRESSION, FROM, Form, LABEL_SELECTOR, Mapping, ROUTE},
};
use serde::{
    Deserializer, Serialize,
    de::{DeserializeOwned, Error as _, Visitor, value::Error},
    forward_to_deserialize_any,
};
use serde_json::{Value, json};

const IPV6: &str = "[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*";
const BRACKETED: &str = r"\[[0-9A-Fa-f:.]+\]";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const PORT: &str =
    "([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])";
const LABEL_WORD: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";

pub fn schema() -> Value {
    let mut schema = object(
        &DOCUMENT,
        json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": "byway configuration",
            "description": "Routes that send chosen destinations of chosen pods through exits. \
                `byway check` finds what a schema cannot, such as an unknown exit.",
        }),
    );
    for name in SHARED {
        schema["definitions"][name] = definition(name);
    }
    schema
}

/// The definitions that are referred to. The others are written out where they are used.
const SHARED: [&str; 9] = [
    "cidr",
    "destination",
    "exit",
    "exitName",
    "labelSelector",
    "namespace",
    "port",
    "route",
    "secretSource",
];

fn object(mapping: &Mapping, mut schema: Value) -> Value {
    schema["type"] = json!("object");
    schema["additionalProperties"] = json!(false);
    for field in mapping.fields {
        let mut property = form(&field.form);
        // In draft 7, `$ref` hides what is beside it.
        if property.get("$ref").is_some() {
            property = json!({"allOf": [property]});
        }
        // A section may be left empty.
        if mapping.what == DOCUMENT.what
            && let Some(Value::Array(forms)) = property.get_mut("anyOf")
        {
            forms.push(json!({"type": "null"}));
        }
        property["description"] = json!(field.description.trim());
        schema["properties"][field.name] = property;
    }
    schema
}

fn form(of: &Form) -> Value {
    match of {
        Form::Is(name) if SHARED.contains(name) => json!({"$ref": format!("#/definitions/{name}")}),
        Form::Is(name) => definition(name),
        Form::Any(item) => json!({"anyOf": [form(item), {"type": "array", "items": form(item)}]}),
        Form::Many(item) => {
            let mut schema = form(&Form::Any(item));
            schema["anyOf"][1]["minItems"] = json!(1);
            schema
        }
    }
}

pub fn definition(name: &str) -> Value {
    let text = |pattern: &str, example| json!({"type": "string", "pattern": pattern, "examples": [example]});
    let address = format!("^([0-9.]+(:[0-9]+)?|{IPV6}|{BRACKETED}(:[0-9]+)?)$");
    match name {
        "exit" => object(&EXIT, exit_rules(&address)),
        "exits" => json!({
            "type": ["object", "null"],
            "propertyNames": {"allOf": [form(&Form::Is("exitName"))], "not": {"const": "direct"}},
            "additionalProperties": form(&Form::Is("exit")),
        }),
        "route" => {
            let description = "Sends chosen destinations of chosen pods through an exit.";
            let rules = json!({"description": description, "required": ["match", "via"]});
            let mut route = object(&ROUTE, rules);
            route["properties"]["via"]["anyOf"][1]["maxItems"] = json!(MAX_VIA);
            route
        }
        "from" => object(&FROM, json!({})),
        "addressing" => keyword::<Addressing>(),
        "mode" => keyword::<Mode>(),
        "onFailure" => keyword::<OnFailure>(),
        "host" => json!({"enum": [true, false, "only"], "default": false}),
        "boolean" => json!({"type": "boolean"}),
        "flag" => json!({"type": "boolean", "default": false}),
        "device" => text(r"^[^\s/:*,]{1,15}$", "tailscale0"),
        "address" => text(r"^[0-9a-fA-F:.]+$", "203.0.113.10"),
        "resolver" => text(&address, "100.100.100.100"),
        "server" => text(r"^[^\s/*,@]+$", "100.64.0.7:22"),
        "proxyUrl" => text(
            &format!(r"^(https?|socks5h?)://([^\s/:@?#*,]+|{BRACKETED})(:[1-9][0-9]{{0,4}})?/?$"),
            "http://proxy.corp:3128",
        ),
        "routeName" => json!({"type": ["string", "number"], "minLength": 1, "maxLength": 253}),
        "exitName" => json!({"type": "string", "pattern": r"^[^\s/:,;*@]{1,63}$"}),
        "namespace" => json!({
            "type": ["string", "integer"],
            "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$",
        }),
        "port" => json!({
            "type": ["integer", "string"],
            "minimum": 1,
            "maximum": u16::MAX,
            "pattern": format!("^{PORT}(-{PORT})?(/(tcp|udp|TCP|UDP))?$"),
        }),
        "cidr" => json!({
            "description": "A CIDR with no host bits, or one address.",
            "type": "string",
            "pattern": format!(
                r"^({OCTET}(\.{OCTET}){{3}}(/(3[0-2]|[12]?[0-9]))?|{IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$"
            ),
        }),
        "destination" => json!({"anyOf": [
            form(&Form::Is("cidr")),
            {
                "description": "A host name, with no scheme or port. With `*.` before it, every \
                    name below it. Teams cannot use wildcards.",
                "type": "string",
                "pattern": r"^(\*\.)?[^\s.*/:,;@]+(\.[^\s.*/:,;@]+)*\.?$",
                "not": {"pattern": r"(^|\.)[0-9]+\.?$"},
            },
            {"description": "Every name outside the cluster.", "const": "*"},
        ]}),
        "labelSelector" => json!({"anyOf": [
            {
                "description": "kubectl's selector syntax.",
                "type": "string",
                "pattern": "^[-A-Za-z0-9_./=!(), ]+$",
                "examples": ["app in (web,api),tier!=test"],
            },
                        {"allOf": [definition("labelMap")], "minProperties": 1},
            object(&LABEL_SELECTOR, json!({"description": "A Kubernetes LabelSelector.", "minProperties": 1})),
        ]}),
        "labelMap" => json!({
            "type": "object",
            "propertyNames": definition("labelKey"),
            "additionalProperties": definition("labelValue"),
        }),
        "labelKey" => text(
            &format!("^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?{LABEL_WORD}$"),
            "app",
        ),
        "labelValue" => {
            json!({"type": ["string", "number", "boolean"], "pattern": format!("^({LABEL_WORD})?$")})
        }
        "expression" => object(&EXPRESSION, json!({"required": ["key", "operator"]})),
        "operator" => json!({"enum": ["In", "NotIn", "Exists", "DoesNotExist"]}),
        "serviceAccount" => text("^([-a-z0-9]+/)?[-a-z0-9.]+$", "shop/billing"),
        "secretSource" => json!({
            "type": "object",
            "additionalProperties": false,
            "minProperties": 1,
            "maxProperties": 1,
            "properties": {
                "secret": {
                    "description": "A Secret in byway's namespace, listed in the chart's `secrets`.",
                    "type": ["string", "integer"],
                    "pattern": "^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$",
                },
                "file": {
                    "description": "A file, or a directory with a file for each key. Not in a ConfigMap.",
                    "type": "string",
                    "minLength": 1,
                },
            },
        }),
        _ => panic!("a field has the form `{name}`; define it here"),
    }
}

/// Which of an exit's fields go together.
fn exit_rules(address: &str) -> Value {
    let has_some =
        |field: &str| json!({"required": [field], "properties": {field: {"minItems": 1}}});
    let kinds = byway_config::wording::one_of(&EXIT_KINDS);
    let each_kind = EXIT_KINDS.map(|kind| json!({"required": [kind]}));
    let only_gateway = json!({"required": ["gateway"], "not": {"anyOf": each_kind}});
    json!({
        "description": format!("A way out of the node, with one of {kinds}, or with `gateway`."),
        "oneOf": Vec::from_iter(each_kind.iter().chain([&only_gateway])),
        "dependencies": {
            "credentials": ["proxy"],
            "tls": {"required": ["proxy"], "properties": {"proxy": {"pattern": "^https:"}}},
        },
        "allOf": [
            {"if": has_some("delegateTo"), "then": has_some("allow")},
            {
                "if": {"required": ["proxy"]},
                "then": {
                    "not": {"anyOf": (["resolver", "gateway", "source"].map(|it| json!({"required": [it]})))},
                    "properties": {"probe": {"pattern": ":[0-9]+$"}},
                },
                "else": {"properties": {"probe": {"pattern": address}}},
            },
        ],
    })
}

fn keyword<T: Default + Serialize + DeserializeOwned>() -> Value {
    let mut variants = &[][..];
    let _ = T::deserialize(Variants(&mut variants));
    json!({"enum": variants, "default": T::default()})
}

/// Learns an enum's variants from its `Deserialize`.
struct Variants<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for Variants<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("no value"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

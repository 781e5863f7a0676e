//! Mappings: which fields they may have, and what to say about the others.

use std::collections::HashMap;

use super::reader::Reader;
use crate::{
    Diagnostic,
    schema::{FROM, Mapping},
    wording::{closest, lookalike, one_of, quote},
    yaml::{Node, Value},
};

#[derive(Default)]
pub struct Fields<'n> {
    given: Vec<(&'static str, &'n Node)>,
    misspelt: Vec<(&'static str, &'n Node)>,
    /// It has a field that resembles none of its own.
    pub has_unknown: bool,
}

impl<'n> Fields<'n> {
    /// The field's value, unless it is absent or empty.
    pub fn get(&self, name: &str) -> Option<&'n Node> {
        find(&self.given, name).filter(|node| !node.is_null())
    }

    /// The field's value, even if it is empty or its name is misspelt. A misspelling is an error
    /// already; the value serves to limit what the broken entry rejects.
    pub fn meant(&self, name: &str) -> Option<&'n Node> {
        find(&self.given, name).or_else(|| find(&self.misspelt, name))
    }

    pub fn is_misspelt(&self, name: &str) -> bool {
        find(&self.misspelt, name).is_some()
    }
}

fn find<'n>(fields: &[(&str, &'n Node)], name: &str) -> Option<&'n Node> {
    let (_, node) = fields.iter().find(|(field, _)| *field == name)?;
    Some(node)
}

pub struct Pair<'n> {
    pub name: &'n str,
    pub key: &'n Node,
    pub value: &'n Node,
}

impl Reader<'_> {
    /// The pairs of a mapping, duplicates included.
    pub fn pairs<'n>(&mut self, node: &'n Node, expected: &str) -> Vec<Pair<'n>> {
        let Value::Map(pairs) = &node.value else {
            self.mismatch(node, expected);
            self.mark_incomplete();
            return Vec::new();
        };
        let mut named = Vec::with_capacity(pairs.len());
        for (key, value) in pairs.iter() {
            if let Some(name) = key.text() {
                named.push(Pair { name, key, value });
            } else {
                let why = diagnostic!(
                    WRONG_TYPE: "expected a name before the `:`";
                    "if this is a template, render it first"
                );
                self.error(key, why);
                self.mark_incomplete();
            }
        }
        named
    }

    /// The pairs of a mapping, with a repeated key reported and left out.
    pub fn unique_pairs<'n>(&mut self, node: &'n Node, expected: &str) -> Vec<Pair<'n>> {
        let mut pairs = self.pairs(node, expected);
        let mut lines = HashMap::with_capacity(pairs.len());
        pairs.retain(|pair| {
            let Some(earlier) = lines.insert(pair.name, pair.key.line) else {
                return true;
            };
            let message = diagnostic!(
                DUPLICATE_FIELD: "duplicate key {}, also on line {}",
                quote(pair.name), self.lines.locate(earlier);
                "keep one, or add the `-` or `---` that is missing between them"
            );
            self.error(pair.key, message);
            self.mark_incomplete();
            false
        });
        pairs
    }

    pub fn fields<'n>(&mut self, node: &'n Node, schema: &Mapping) -> Fields<'n> {
        let mut fields = Fields::default();
        for Pair { name, key, value } in self.unique_pairs(node, schema.what) {
            if let Some(known) = schema.names().find(|known| *known == name) {
                fields.given.push((known, value));
            } else {
                // As NetworkPolicy calls it.
                let is_labels = name == "podSelector" && schema.names().any(|it| it == "labels");
                let guess = is_labels
                    .then_some("labels")
                    .or_else(|| closest(name, schema.names()));
                fields.has_unknown |= guess.is_none();
                self.error(key, unknown_field(name, guess, schema));
                match guess {
                    Some(guess) => fields.misspelt.push((guess, value)),
                    None => self.skip(value),
                }
            }
        }
        fields
    }
}

fn unknown_field(name: &str, guess: Option<&str>, schema: &Mapping) -> Diagnostic {
    if let Some(cause) = lookalike(name) {
        return cause;
    }
    let has = |field| schema.names().any(|known| known == field);
    if let Some((field, _)) = name.split_once(':')
        && has(field)
    {
        return diagnostic!(UNKNOWN_FIELD: "put a space after `{field}:`");
    }
    if has("credentials") && ["user", "username", "password"].contains(&name) {
        return diagnostic!(
            INLINE_SECRET: "the configuration never holds a `{name}`";
            "write `credentials: {{secret: NAME}}`, for a Secret with the keys `username` and \
             `password`"
        );
    }
    if has("from") && (name == "podSelector" || FROM.names().any(|it| it == name)) {
        let field = if name == "podSelector" {
            "labels"
        } else {
            name
        };
        return diagnostic!(UNKNOWN_FIELD: "a route has no field `{name}`"; "write `from: {{{field}: ...}}`");
    }
    let names = one_of(&Vec::from_iter(schema.names()));
    diagnostic!(
        UNKNOWN_FIELD: "unknown field {}", quote(name); "use {names} here, or check the indentation"
    )
    .or_guess(guess)
}

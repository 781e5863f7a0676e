//! From the parser's events to a tree, within the limits.

use std::collections::{HashMap, HashSet};

use granit_parser::{Event, Parser, ScalarStyle, Tag};

use super::{Node, Style, SyntaxError, Value, diagnose};
use crate::{
    Diagnostic,
    limits::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_VALUES},
};

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

/// How much a source has expanded to so far, over all its documents, and how much it may.
pub struct Budget {
    spent: Size,
    limit: Size,
}

impl Default for Budget {
    fn default() -> Self {
        Self::within(MAX_VALUES, MAX_EXPANDED_BYTES)
    }
}

impl Budget {
    pub fn within(values: usize, bytes: usize) -> Self {
        Self {
            spent: Size::default(),
            limit: Size { values, bytes },
        }
    }

    pub fn is_spent(&self) -> bool {
        self.spent.values > self.limit.values || self.spent.bytes > self.limit.bytes
    }
}

/// A finished node, with what an alias of it costs.
#[derive(Clone)]
struct Built {
    node: Node,
    cost: Size,
    height: usize,
}

/// A list or mapping whose end is still to come.
struct Open {
    line: usize,
    anchor: usize,
    has_custom_tag: bool,
    spent_before: Size,
    children: Vec<Node>,
    height: usize,
}

struct Builder<'a> {
    budget: &'a mut Budget,
    open: Vec<Open>,
    anchors: HashMap<usize, Built>,
    root: Node,
}

const CUSTOM_TAG: Value = Value::Invalid(|| {
    diagnostic!(
        YAML_SYNTAX: "`!` starts a YAML tag, which byway does not read";
        "remove it (to leave a destination out, use `except`)"
    )
});

pub fn document(text: &str, lines_before: usize, budget: &mut Budget) -> Result<Node, SyntaxError> {
    let fail = |line: usize, why| SyntaxError {
        line: Some(lines_before + line),
        why,
    };
    // The parser takes NUL for the end of the text, and would drop the rest without a word.
    if let Some((before, _)) = text.split_once('\0') {
        let why = diagnostic!(YAML_SYNTAX: "found a NUL byte"; "save the file as UTF-8 text");
        return Err(fail(before.split('\n').count(), why));
    }
    let mut builder = Builder {
        budget,
        open: Vec::new(),
        anchors: HashMap::new(),
        root: Node {
            line: lines_before + 1,
            value: Value::Null,
        },
    };
    let mut has_ended = false;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let (line, why) = diagnose::explain(text, &error);
            fail(line, why)
        })?;
        let line = span.start.line();
        match event {
            Event::DocumentEnd => has_ended = true,
            Event::DocumentStart(..) if has_ended => {
                let why = diagnostic!(
                    YAML_SYNTAX: "a second document starts here"; "put a line with `---` before it"
                );
                return Err(fail(line, why));
            }
            _ => builder
                .take(event, lines_before + line)
                .map_err(|why| fail(line, why))?,
        }
    }
    Ok(builder.root)
}

impl Builder<'_> {
    fn take(&mut self, event: Event, line: usize) -> Result<(), Diagnostic> {
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let value = scalar(&text, style, tag.as_deref());
                let built = Built {
                    node: Node { line, value },
                    cost: Size {
                        values: 1,
                        bytes: text.len(),
                    },
                    height: 0,
                };
                self.spend(built.cost)?;
                self.attach(built, anchor);
            }
            Event::Alias(anchor) => {
                let built = self.anchors.get(&anchor).cloned();
                let mut built = built.ok_or_else(|| {
                    diagnostic!(
                        YAML_SYNTAX: "this alias is inside its own anchor"; "write the value out"
                    )
                })?;
                built.node.line = line;
                self.check_depth(built.height)?;
                self.spend(built.cost)?;
                self.attach(built, 0);
            }
            Event::SequenceStart(_, anchor, tag) | Event::MappingStart(_, anchor, tag) => {
                self.check_depth(1)?;
                self.open.push(Open {
                    line,
                    anchor,
                    has_custom_tag: tag.is_some_and(|tag| !tag.is_yaml_core_schema()),
                    spent_before: self.budget.spent,
                    children: Vec::new(),
                    height: 1,
                });
                self.spend(Size {
                    values: 1,
                    bytes: 0,
                })?;
            }
            Event::SequenceEnd => self.close(|items| Value::List(items.into())),
            Event::MappingEnd => self.close(mapping),
            _ => {}
        }
        Ok(())
    }

    fn close(&mut self, make: fn(Vec<Node>) -> Value) {
        let Some(open) = self.open.pop() else { return };
        let value = if open.has_custom_tag {
            CUSTOM_TAG
        } else {
            make(open.children)
        };
        let built = Built {
            node: Node {
                line: open.line,
                value,
            },
            cost: Size {
                values: self.budget.spent.values - open.spent_before.values,
                bytes: self.budget.spent.bytes - open.spent_before.bytes,
            },
            height: open.height,
        };
        self.attach(built, open.anchor);
    }

    /// The parser numbers anchors from 1.
    fn attach(&mut self, built: Built, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, built.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(built.height + 1);
                parent.children.push(built.node);
            }
            None => self.root = built.node,
        }
    }

    fn check_depth(&self, added: usize) -> Result<(), Diagnostic> {
        if self.open.len() + added > MAX_DEPTH {
            return Err(diagnose::too_deep());
        }
        Ok(())
    }

    fn spend(&mut self, cost: Size) -> Result<(), Diagnostic> {
        self.budget.spent.values += cost.values;
        self.budget.spent.bytes += cost.bytes;
        if self.budget.is_spent() {
            return Err(diagnostic!(
                OVER_LIMIT: "past the limit of {} values or {} KiB, with aliases expanded",
                self.budget.limit.values, self.budget.limit.bytes >> 10;
                "use fewer aliases, or split it into several files"
            ));
        }
        Ok(())
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Value {
    let style = match (style, tag) {
        (_, Some(tag)) if !tag.is_yaml_core_schema() => return CUSTOM_TAG,
        (_, Some(tag)) if tag.suffix() == "null" => return Value::Null,
        (ScalarStyle::Literal, _) => Style::Literal,
        (ScalarStyle::Plain, None) => Style::Plain,
        _ => Style::Other,
    };
    if style == Style::Plain && matches!(text, "" | "~" | "null" | "Null" | "NULL") {
        return Value::Null;
    }
    Value::Text(text.into(), style)
}

/// Pairs keys with values, and resolves `<<`: own keys win, then the earlier merged mapping.
fn mapping(children: Vec<Node>) -> Value {
    let mut pairs = Vec::with_capacity(children.len() / 2);
    let mut merged = Vec::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        if !matches!(&key.value, Value::Text(text, Style::Plain) if &**text == "<<") {
            pairs.push((key, value));
            continue;
        }
        for item in value.items() {
            let Value::Map(inherited) = &item.value else {
                return Value::Invalid(|| {
                    diagnostic!(
                        YAML_SYNTAX: "`<<` merges mappings";
                        "give it an alias of one, as in `<<: *defaults`"
                    )
                });
            };
            merged.push(inherited.clone());
        }
    }
    let mut taken = HashSet::new();
    let mut seen = 0;
    for inherited in merged {
        taken.extend(
            pairs[seen..]
                .iter()
                .filter_map(|(key, _)| key.text().map(str::to_owned)),
        );
        seen = pairs.len();
        let is_new = |(key, _): &&(Node, Node)| key.text().is_none_or(|key| !taken.contains(key));
        pairs.extend(inherited.iter().filter(is_new).cloned());
    }
    Value::Map(pairs.into())
}

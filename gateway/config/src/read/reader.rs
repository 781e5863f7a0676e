//! Reads values out of the tree, and reports those that do not fit.

use std::hash::Hash;

use foldhash::{HashSet, HashSetExt};

use super::{Written, fields::Fields};
use crate::{
    Diagnostic,
    problem::Place,
    report::Report,
    wording::{filled, lookalike, quote},
    yaml::{Node, Value},
};

type Parse<T> = fn(&str) -> Result<T, Diagnostic>;

/// Where the lines of a text are in the file that holds it.
#[derive(Clone, Copy)]
pub enum Lines {
    After(usize),
    /// The text is one quoted string.
    AllAt(usize),
}

impl Lines {
    pub fn locate(self, line: usize) -> usize {
        match self {
            Self::After(before) => before + line,
            Self::AllAt(line) => line,
        }
    }
}

pub struct Reader<'a> {
    pub source: Place,
    pub lines: Lines,
    pub written: &'a mut Written,
    pub report: &'a mut Report,
    /// An entry is broken if this grows while it is read.
    pub errors: usize,
    /// The namespace, if the text is a team's.
    pub team: Option<&'a str>,
}

impl<'a> Reader<'a> {
    pub fn new(
        source: Place,
        lines: Lines,
        written: &'a mut Written,
        report: &'a mut Report,
    ) -> Self {
        Self {
            source,
            lines,
            written,
            report,
            errors: 0,
            team: None,
        }
    }

    pub fn place(&self, node: &Node) -> Place {
        Place {
            line: Some(self.lines.locate(node.line)),
            ..self.source.clone()
        }
    }

    pub fn error(&mut self, node: &Node, why: Diagnostic) {
        self.errors += 1;
        self.report.error(self.place(node), why);
    }

    pub fn warning(&mut self, node: &Node, why: Diagnostic) {
        self.report.warning(self.place(node), why);
    }

    /// Records that some entry of this source may have gone unread.
    pub fn mark_incomplete(&mut self) {
        self.written.incomplete.add(&self.source);
    }

    /// Passes over `node`. A mapping in it may be an entry that is indented too far.
    pub fn skip(&mut self, node: &Node) {
        if node.items().any(|it| !matches!(it.value, Value::Text(..))) {
            self.mark_incomplete();
        }
    }

    /// Reports that `node` is not the `expected` kind of thing.
    pub fn mismatch(&mut self, node: &Node, expected: &str) {
        let (found, fix) = match &node.value {
            Value::Invalid(why) => return self.error(node, why()),
            Value::Null => ("nothing", None),
            Value::List(_) => ("a list", Some("check the `-` marks and the brackets")),
            Value::Map(_) => (
                "a mapping",
                Some("check the indentation, and put a value that has a `:` in quotes"),
            ),
            Value::Text(text, _) => match lookalike(text) {
                Some(cause) => return self.error(node, cause),
                None => (
                    "text",
                    Some("write each field as `field: value`, with a space after the `:`"),
                ),
            },
        };
        let mut why = diagnostic!(WRONG_TYPE: "expected {expected}, found {found}");
        why.fix = fix.map(str::to_owned);
        self.error(node, why);
    }

    /// One value of `field`.
    pub fn value<T>(
        &mut self,
        field: &str,
        node: &Node,
        parse: impl FnOnce(&str) -> Result<T, Diagnostic>,
    ) -> Option<T> {
        let Some(text) = node.text().map(str::trim_ascii) else {
            self.mismatch(node, &format!("a single value in `{field}`"));
            self.skip(node);
            return None;
        };
        (filled(text).and_then(parse))
            .map_err(|why| self.error(node, why.about(format!("`{field}`"))))
            .ok()
    }

    /// The value of a field that may be left out.
    pub fn optional<T>(&mut self, fields: &Fields, field: &str, parse: Parse<T>) -> Option<T> {
        self.value(field, fields.get(field)?, parse)
    }

    pub fn or_default<T: Default>(&mut self, fields: &Fields, field: &str, parse: Parse<T>) -> T {
        self.optional(fields, field, parse).unwrap_or_default()
    }

    /// The values of `field` that can be read, in order and without repeats.
    pub fn list<T: Clone + Eq + Hash>(
        &mut self,
        field: &str,
        node: &Node,
        parse: impl Fn(&str) -> Result<T, Diagnostic>,
    ) -> Vec<T> {
        let parse_one = |text: &str| {
            if text.contains([',', ';', '\n']) {
                return Err(
                    invalid!("found several values in one"; "write them as a list: `[a, b]`"),
                );
            }
            parse(text)
        };
        let items = node.items();
        let mut values: Vec<T> = items
            .filter_map(|item| self.value(field, item, parse_one))
            .collect();
        if values.len() > 1 {
            let mut seen = HashSet::with_capacity(values.len());
            values.retain(|value| seen.insert(value.clone()));
        }
        values
    }
}

pub fn flag(text: &str) -> Result<bool, Diagnostic> {
    boolean(text).ok_or_else(|| invalid!("unknown value {}", quote(text); "use `true` or `false`"))
}

/// Takes YAML 1.1's spellings too, since no field has another use for them.
pub fn boolean(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 3]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_among(["true", "yes", "on"]) {
        Some(true)
    } else {
        is_among(["false", "no", "off"]).then_some(false)
    }
}

//! YAML, and so JSON, as a tree that knows its lines.
//!
//! Scalars stay text, and the field decides what they mean: `no`, `22:22` and `010` never turn into
//! a boolean or a number on the way.

mod build;
mod diagnose;

use std::{borrow::Cow, rc::Rc};

pub use build::Budget;

use crate::{
    Diagnostic, limits,
    limits::{MAX_DOCUMENTS, MAX_SOURCE_BYTES, MAX_VALUES},
};

/// Cheap to clone: an alias shares its anchor's value.
#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Text(Rc<str>, Style),
    List(Rc<[Node]>),
    /// Keys and values as written, duplicates included, with `<<` resolved.
    Map(Rc<[(Node, Node)]>),
    /// Well-formed but unusable, and why. It spoils only the entry that holds it.
    Invalid(fn() -> Diagnostic),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    /// A `|` block, whose lines are the file's lines.
    Literal,
    Other,
}

pub struct SyntaxError {
    pub line: Option<usize>,
    pub why: Diagnostic,
}

impl Node {
    pub fn has_items(&self) -> bool {
        self.items().next().is_some()
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text, _) => Some(text),
            _ => None,
        }
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        let Value::Map(pairs) = &self.value else {
            return None;
        };
        let (_, value) = pairs.iter().find(|(key, _)| key.text() == Some(name))?;
        Some(value)
    }

    /// A list's items, or a single value as a list of one. Empty items are left out.
    pub fn items(&self) -> impl Iterator<Item = &Node> {
        let items = match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        };
        items.iter().filter(|item| !item.is_null())
    }
}

/// Parses each document by itself, so that a syntax error in one spares the others.
pub fn parse(text: &str, budget: &mut Budget) -> Vec<Result<Node, SyntaxError>> {
    let refuse = |why| vec![Err(SyntaxError { line: None, why })];
    if text.len() > MAX_SOURCE_BYTES {
        return refuse(limits::too_large());
    }
    // The parser holds a whole `[...]` in memory before it yields the first value to count.
    if text.bytes().filter(|byte| *byte == b',').count() > MAX_VALUES {
        return refuse(diagnostic!(
            OVER_LIMIT: "more than the limit of {MAX_VALUES} values"; "split it into several files"
        ));
    }
    let text = normalise(text);
    let Some(documents) = split(&text) else {
        return refuse(diagnostic!(
            OVER_LIMIT: "more than the limit of {MAX_DOCUMENTS} YAML documents";
            "split it into several files"
        ));
    };
    let mut parsed = Vec::new();
    for (lines_before, document) in documents {
        parsed.push(build::document(document, lines_before, budget));
        if budget.is_spent() {
            break;
        }
    }
    parsed
}

/// Makes every line end in LF, and drops the byte order marks of files joined with `cat`.
fn normalise(text: &str) -> Cow<'_, str> {
    let text = text.trim_start_matches('\u{feff}');
    if !text.contains('\r') && !text.contains('\u{feff}') {
        return text.into();
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    text.replace("\n\u{feff}", "\n").into()
}

/// Each document with the number of lines before it, or `None` if there are too many. YAML allows
/// `---` and `...` at the start of a line only as markers, so this needs no parser.
fn split(text: &str) -> Option<Vec<(usize, &str)>> {
    let mut documents = Vec::new();
    let (mut start, mut lines_before) = (0, 0);
    let mut offset = 0;
    let mut has_begun = false;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let is_marker = |marker| {
            let rest = line.strip_prefix(marker);
            rest.is_some_and(|rest: &str| rest.is_empty() || rest.starts_with([' ', '\t', '\n']))
        };
        if has_begun && is_marker("---") {
            documents.push((lines_before, &text[start..offset]));
            (start, lines_before) = (offset, index);
        }
        offset += line.len();
        if is_marker("...") {
            documents.push((lines_before, &text[start..offset]));
            (start, lines_before, has_begun) = (offset, index + 1, false);
        } else if !has_begun {
            // Comments and directives belong to the document that follows them.
            let content = line.trim_ascii_start();
            has_begun = !(content.is_empty() || content.starts_with(['#', '%']));
        }
        if documents.len() >= MAX_DOCUMENTS {
            return None;
        }
    }
    documents.push((lines_before, &text[start..]));
    Some(documents)
}

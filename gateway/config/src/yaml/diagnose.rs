//! Turns the parser's complaint into a cause and a fix. It never repeats the line.

use granit_parser::ScanError;

use crate::{Diagnostic, limits::MAX_DEPTH, wording::lookalike};

pub fn too_deep() -> Diagnostic {
    diagnostic!(
        OVER_LIMIT: "nested deeper than the limit of {MAX_DEPTH} levels";
        "check the brackets and the indentation"
    )
}

/// The line to blame, counted from 1 in `text`, and the message.
pub fn explain(text: &str, error: &ScanError) -> (usize, Diagnostic) {
    let info = error.info();
    let last_line = text.lines().count().max(1);
    let line = error.marker().line().clamp(1, last_line);
    if info.contains("recursion limit") {
        return (line, too_deep());
    }
    if info.contains("anchor") {
        let mut rest = text.chars().skip(error.marker().index());
        if rest.next() == Some('*') {
            let message = match rest.next() {
                Some(next) if next.is_alphanumeric() => {
                    diagnostic!(
                        YAML_SYNTAX: "this alias has no anchor before it in the same document";
                        "define one with `&`, or put the value in quotes"
                    )
                }
                _ => {
                    diagnostic!(
                        YAML_SYNTAX: "an unquoted `*` starts a YAML alias";
                        "put a wildcard in quotes, as in \"*.example.com\""
                    )
                }
            };
            return (line, message);
        }
    }
    // The parser often stumbles a line or two away from the cause.
    let nearby = [line, line - 1, line + 1, line.saturating_sub(2)];
    let found = nearby.into_iter().find_map(|number| {
        let cause = cause_in(text.lines().nth(number.checked_sub(1)?)?)?;
        Some((number, cause))
    });
    found.unwrap_or_else(|| {
        (
            line,
            diagnostic!(YAML_SYNTAX: "not valid YAML ({info})"; "{}", fix_for(&info)),
        )
    })
}

fn cause_in(line: &str) -> Option<Diagnostic> {
    let content = line.trim_start_matches([' ', '\t']);
    let indentation = &line[..line.len() - content.len()];
    let content = content.split(" #").next().unwrap_or(content);
    if content.is_empty() || content.starts_with('#') {
        return None;
    }
    let cause = if indentation.contains('\t') {
        diagnostic!(
            YAML_SYNTAX: "this line is indented with a tab, which YAML forbids"; "use spaces"
        )
    } else if ["<<<<<<<", "=======", ">>>>>>>"]
        .iter()
        .any(|mark| content.starts_with(mark))
    {
        diagnostic!(YAML_SYNTAX: "found a merge conflict marker"; "resolve the conflict")
    } else if content.starts_with("```") {
        diagnostic!(YAML_SYNTAX: "found a Markdown code fence"; "delete this line")
    } else if content.starts_with("//") || content.starts_with("/*") {
        diagnostic!(YAML_SYNTAX: "found a `//` or `/*` comment"; "YAML comments start with `#`")
    } else if content.contains("{{") {
        diagnostic!(YAML_SYNTAX: "found `{{{{`, as in a template"; "render it first")
    } else {
        return lookalike(content);
    };
    Some(cause)
}

fn fix_for(info: &str) -> &'static str {
    if info.contains("tab") {
        "replace tabs with spaces"
    } else if info.contains("quote") {
        "check that every quote on this line and above is closed"
    } else if info.contains("flow") || info.contains("bracket") {
        "check the brackets and commas on this line and above"
    } else if info.contains("mapping values") {
        "check the indentation, and that each field has a line of its own and a space after its `:`; \
         put a value that ends in `:` in quotes"
    } else {
        "check the indentation, and the `:` and `-` marks, on this line and the one above"
    }
}

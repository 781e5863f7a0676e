//! The parts that messages share.

use crate::Diagnostic;

/// Quotes what a user wrote, unless it may hold a secret: messages end up in logs and Events.
pub fn quote(text: &str) -> String {
    let is_address_part = |c: char| c.is_ascii_hexdigit() || ":./]".contains(c);
    let may_be_password = text
        .split_once(':')
        .is_some_and(|(_, rest)| !rest.chars().all(is_address_part));
    let is_telling = |c: char| c.is_control() || "@=?+".contains(c);
    if may_be_password || text.contains("tskey-") || text.len() > 80 || text.contains(is_telling) {
        "(not shown)".to_owned()
    } else {
        format!("`{text}`")
    }
}

/// `a`, `b` or `c`.
pub fn one_of(words: &[&str]) -> String {
    match words {
        [] => String::new(),
        [only] => format!("`{only}`"),
        [most @ .., last] => format!("`{}` or `{last}`", most.join("`, `")),
    }
}

/// The candidate that `word` is probably a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Bounds the work for a file with thousands of both exits and misspellings.
    const MAX_CANDIDATES: usize = 64;

    let word = word.to_lowercase();
    let tolerance = if word.len() > 4 { 2 } else { 1 };
    let candidates = candidates.into_iter().take(MAX_CANDIDATES);
    let alike = candidates.filter(|it| it.len().abs_diff(word.len()) <= tolerance);
    let distances = alike.map(|it| (strsim::osa_distance(&word, &it.to_lowercase()), it));
    let (distance, candidate) = distances.min()?;
    (distance <= tolerance).then_some(candidate)
}

/// Refuses a value that is empty or has a [`lookalike`].
pub fn filled(text: &str) -> Result<&str, Diagnostic> {
    match lookalike(text) {
        Some(cause) => Err(cause),
        None if text.is_empty() => Err(diagnostic!(
            EMPTY_FIELD: "the value is empty"; "fill it in or remove it"
        )),
        None => Ok(text),
    }
}

/// Names a character that word processors and web pages put in place of a plain one.
pub fn lookalike(text: &str) -> Option<Diagnostic> {
    if text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    text.chars().find_map(|character| {
        let (what, fix) = match character {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a non-breaking space", "use a plain space"),
            '\u{2000}'..='\u{200a}' | '\u{3000}' => ("a typographic space", "use a plain space"),
            '\u{2018}'..='\u{201f}' | '«' | '»' => ("a smart quote", "use a straight quote"),
            '\u{2010}'..='\u{2015}' | '\u{2212}' => ("a typographic dash", "use `-`"),
            '\u{ad}'
            | '\u{200b}'
            | '\u{200e}'
            | '\u{200f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{2069}'
            | '\u{feff}' => ("an invisible character", "delete it"),
            '\t' | '\n' => return None,
            _ if character.is_control() => ("a control character", "delete it"),
            _ => return None,
        };
        Some(diagnostic!(
            LOOKALIKE_CHARACTER: "found {what} (U+{:04X})", u32::from(character); "{fix}"
        ))
    })
}

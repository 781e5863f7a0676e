//! The two ways in which JSON is not YAML.

use std::borrow::Cow;

/// Replaces tabs, and joins the escaped surrogate pairs that stand for characters such as emoji.
pub fn as_yaml(document: &str) -> Cow<'_, str> {
    let mut rest = document;
    if !rest.trim_start_matches("---").trim_start().starts_with('{') {
        return document.into();
    }
    let mut yaml = String::with_capacity(document.len());
    while let Some((before, after)) = rest.split_once('\\') {
        yaml.push_str(before);
        if let Some((character, after_pair)) = surrogate_pair(after) {
            yaml.push(character);
            rest = after_pair;
        } else {
            let mut escaped = after.chars();
            yaml.push('\\');
            yaml.extend(escaped.next());
            rest = escaped.as_str();
        }
    }
    yaml.push_str(rest);
    yaml.replace('\t', " ").into()
}

/// Reads `ud83d\ude00`, and returns what follows too.
fn surrogate_pair(text: &str) -> Option<(char, &str)> {
    let (high, rest) = text.strip_prefix('u')?.split_at_checked(4)?;
    let (low, rest) = rest.strip_prefix("\\u")?.split_at_checked(4)?;
    let units = [
        u16::from_str_radix(high, 16).ok()?,
        u16::from_str_radix(low, 16).ok()?,
    ];
    let character = char::decode_utf16(units).next()?.ok()?;
    (character.len_utf16() == 2).then_some((character, rest))
}

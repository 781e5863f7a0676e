//! Keeping other people's text from driving a terminal or forging a line of the log.

/// Escapes control characters, and those that reorder text.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

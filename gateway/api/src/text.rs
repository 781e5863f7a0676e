//! Text for people, in a terminal, the log or the page.

use std::error::Error;

/// Escapes control characters and those that reorder text, which could drive a terminal or forge a line.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unruly(character) {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

/// The same for JSON, whose writers escape only the ASCII ones. The value stays what it was.
pub fn plain_json(json: &str) -> String {
    let mut plain = String::with_capacity(json.len());
    for character in json.chars() {
        if character > '~' && is_unruly(character) {
            plain += &format!("\\u{:04x}", u32::from(character));
        } else {
            plain.push(character);
        }
    }
    plain
}

fn is_unruly(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The first few, so that a route with thousands of destinations stays one line.
pub fn some_of<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 4;
    let mut words: Vec<String> = items.iter().take(SHOWN).map(T::to_string).collect();
    match items.len() {
        0 => words.push("-".to_owned()),
        1..=SHOWN => {}
        len => words.push(format!("+{}", len - SHOWN)),
    }
    words.join(",")
}

/// For a noun whose plural only adds an `s`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{bytes}B"),
        power => format!(
            "{:.1}{}iB",
            bytes as f64 / (1u64 << (10 * power)) as f64,
            char::from(b"KMGTPE"[power as usize - 1])
        ),
    }
}

/// The innermost error, without the layers that a library has put around it.
pub fn first_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

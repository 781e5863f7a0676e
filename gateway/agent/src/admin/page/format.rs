//! The agent's messages and numbers, set for the page.

use byway_api::text::{plain, some_of};
use jiff::SignedDuration;
use maud::{Markup, html};

/// What is between backticks is set as code, unless a name has brought an odd one.
pub fn message(text: &str) -> Markup {
    let text = plain(text);
    if text.matches('`').count() % 2 == 1 {
        return html! { (text) };
    }
    html! {
        @for (position, part) in text.split('`').enumerate() {
            @if position % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// With spaces, at which a line can break.
pub fn list(items: &[String]) -> String {
    plain(&some_of(items)).replace(',', ", ")
}

pub fn ago(age: SignedDuration) -> String {
    match age.as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}\u{a0}s\u{a0}ago"),
        seconds => format!("{}\u{a0}min\u{a0}ago", seconds / 60),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_pairs_of_backticks_become_markup() {
        for (text, html) in [
            ("exit `<b>` is down", "exit <code>&lt;b&gt;</code> is down"),
            ("exit `a`b` <i>\x1b", r"exit `a`b` &lt;i&gt;\u{1b}"),
        ] {
            assert_eq!(super::message(text).into_string(), html);
        }
    }
}

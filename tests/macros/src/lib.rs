//! Without the standard harness, the compiler drops every `#[test]` in silence. This one takes its place.

use proc_macro::{TokenStream, TokenTree};

#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1);
    let name = name.expect("`#[test]` is for functions");
    let is_ignored = function.clone().into_iter().any(|token| match token {
        TokenTree::Group(attribute) => attribute
            .stream()
            .into_iter()
            .next()
            .is_some_and(|it| it.to_string() == "ignore"),
        _ => false,
    });
    let entry = format!("::byway_tests::scenarios!(@alone {name} {is_ignored});");
    TokenStream::from_iter([function, entry.parse().expect("valid tokens")])
}

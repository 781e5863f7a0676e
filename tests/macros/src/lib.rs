//! Without the standard harness, the compiler drops every `#[test]` in silence. This one takes its place.

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1);
    let name = name.expect("`#[test]` is for functions");
    let entry = format!("::byway_tests::scenarios!(@alone {name});");
    TokenStream::from_iter([function, entry.parse().expect("valid tokens")])
}

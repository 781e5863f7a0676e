//! Configuration text.

use super::*;

/// [`PRIVATE_NET`] as the value of `match`.
pub const PRIVATE_RANGES: &str = r#"[100.64.0.0/16, "fd7a:115c:a1e0::/48"]"#;
pub const EVERYTHING: &str = r#"[0.0.0.0/0, "::/0"]"#;

/// A configuration with the exits `tunnel` (on `exit0`) and `spare` (on `exit1`).
/// Each of `routes` is the inside of a YAML flow mapping.
pub fn config(routes: &[&str]) -> String {
    let exits = "exits:\n  tunnel: {interface: exit0}\n  spare: {interface: exit1}\nroutes:\n";
    let routes = routes.iter().map(|route| format!("  - {{{route}}}\n"));
    exits.to_owned() + &routes.collect::<String>()
}

/// The route `private`, for [`PRIVATE_NET`], with more `fields`.
pub fn private_route(fields: &str) -> String {
    config(&[&format!("name: private, match: {PRIVATE_RANGES}, {fields}")])
}

/// Both of the addresses, as a YAML list.
pub fn list(address: Dual) -> String {
    format!(r#"[{}, "{}"]"#, address.v4, address.v6)
}

/// A `cluster` line with the pod and Service ranges.
pub fn cluster() -> String {
    let ranges = [POD_NET.v4, POD_NET.v6, SERVICE_NET.v4, SERVICE_NET.v6];
    format!("cluster: {ranges:?}\n")
}

//! Large input loads, and input past the limits is refused, both in linear time.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use byway_config::limits::{MAX_DOCUMENTS, MAX_PROBLEMS, MAX_SOURCE_BYTES};

use super::*;

/// Loose enough for a debug build on a busy machine; quadratic work takes many times as long.
#[track_caller]
fn timed(text: &str, last_good: &LastGood) -> Loaded {
    let sources = [exits(), file("f", text)];
    let start = Instant::now();
    let loaded = load(&sources, &[], last_good);
    assert!(
        start.elapsed() < Duration::from_secs(60),
        "took {:?}",
        start.elapsed()
    );
    loaded
}

#[test]
fn input_past_a_limit_is_refused() {
    let doubling = |first: &str, next: fn(usize) -> String| {
        let levels = (1..50).map(|level| format!("a{level}: &a{level} {}\n", next(level - 1)));
        format!("a0: &a0 {first}\n{}", levels.collect::<String>())
    };
    for (text, part) in [
        ("#".repeat(MAX_SOURCE_BYTES + 1), "limit of 8 MiB"),
        ("---\n".repeat(MAX_DOCUMENTS + 1), "YAML documents"),
        (
            format!("[{}]", "a,".repeat(2_000_000)),
            "more than the limit of 1000000 values",
        ),
        ("[".repeat(100_000), "nested deeper"),
        ("- ".repeat(100_000), "nested deeper"),
        (
            doubling("x", |below| format!("[[*a{below}]]")),
            "nested deeper",
        ),
        (
            doubling("x", |below| format!("[*a{below}, *a{below}]")),
            "aliases expanded",
        ),
        (
            doubling("{x: y}", |below| format!("{{<<: [*a{below}, *a{below}]}}")),
            "aliases expanded",
        ),
        (
            format!("- &a {}\n{}", "x".repeat(100_000), "- *a\n".repeat(1000)),
            "aliases expanded",
        ),
    ] {
        let loaded = timed(&text, &LastGood::default());
        assert_code(&loaded, OVER_LIMIT);
        assert_error(&loaded, part);
    }
}

#[test]
fn a_hundred_thousand_destinations_load() {
    let items = (0..50_000).map(|n| {
        format!(
            "    - {}\n    - h{n}.example\n",
            Ipv4Addr::from(0x0b00_0000 + n)
        )
    });
    let text = format!("routes:\n  via: t\n  match:\n{}", items.collect::<String>());
    let loaded = timed(&text, &LastGood::default());
    assert_eq!(loaded.problems, []);
    assert_eq!(loaded.config.routes[0].matches.len(), 100_000);
}

#[test]
fn many_routes_for_one_destination_load_and_break() {
    let items: Vec<String> = (1..=20_000)
        .map(|port| format!("match: a.example, ports: {port}, via: t"))
        .collect();
    let text = routes(&items.iter().map(String::as_str).collect::<Vec<_>>());
    let good = timed(&text, &LastGood::default());
    assert_eq!(good.problems, []);
    let broken = timed(&text.replace("ports: ", "ports: x"), &good.last_good);
    assert_eq!(broken.config.routes.len(), 20_000);
    assert_eq!(errors(&broken).len(), MAX_PROBLEMS + 1);
    assert_error(&broken, "19900 more not shown");
}

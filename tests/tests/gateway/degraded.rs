//! `status` is never green while a route does not work.

use byway_tests::http;

use crate::support::*;

#[test]
fn a_broken_route_or_one_with_no_exit_up_degrades_a_ready_agent() {
    let lab = Lab::default();
    let mut exit = lab.exit(Ethernet, "exit0");
    let routes = |more: &str| {
        format!(
            "exits: {{a: {{interface: exit0}}, b: {{interface: absent}}}}
routes: [{{name: git, match: [{}, '*.a.example'], from: {{host: true}}, via: [b, a], {more}}}]",
            PRIVATE.v4
        )
    };
    let byway = lab.agent(&routes(""));
    let get = |path: &str| {
        let stream = http::connect(&lab.node, ([127, 0, 0, 1], 9943).into()).unwrap();
        http::send(stream, &format!("GET {path}"), "").unwrap().body
    };
    let becomes = |is_degraded: bool| {
        let metric = format!("\nbyway_degraded {}\n", u8::from(is_degraded));
        wait_until(&metric, || get("/metrics").contains(&metric));
        assert_eq!(byway.status().degraded, is_degraded);
        wait_until("the page agrees", || {
            get("/").contains(">degraded<") == is_degraded
        });
        // It must still exit with 0.
        run(&mut byway.command("status"), "")
    };
    assert!(becomes(false).contains("note: "));
    assert!(!byway.has_code("host_lookups"));

    byway.write_config(&routes("ports: ssh"));
    assert!(becomes(true).contains("degraded: `ports`"));
    byway.write_config(&routes(""));
    becomes(false);
    exit.delete();
    assert!(becomes(true).contains("route `git` has no exit up"));
    exit.create();
    becomes(false);
}

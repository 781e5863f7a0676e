//! Names over time: refreshing, outages, and the grace for lost addresses.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use byway_core::{
    config::{self, LastGood, Origin, Route, Source},
    names::{GRACE, Names, Records, Resolution},
};

const NAME: &str = "git.example.com";

fn routes() -> Vec<Route> {
    let text = format!("exits: {{a: {{interface: a}}}}\nroutes: [{{match: {NAME}, via: a}}]");
    config::load(
        &[Source {
            origin: Origin::File { path: "f".into() },
            text,
        }],
        &[],
        &LastGood::default(),
    )
    .config
    .routes
}

fn tracked() -> Names {
    let mut names = Names::default();
    names.track(&routes());
    names
}

fn server(last: u8) -> IpAddr {
    [100, 64, 0, last].into()
}

fn answer(last: u8, ttl: u64) -> Resolution {
    [
        Ok(Records {
            addresses: vec![server(last)],
            ttl: Some(at(ttl)),
        }),
        Ok(Records {
            addresses: vec![],
            ttl: None,
        }),
    ]
}

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn a_name_is_asked_again_at_its_ttl_within_bounds() {
    let mut names = tracked();
    assert_eq!(names.take_due(at(100)), [NAME]);
    assert_eq!(
        (
            names.take_due(at(100)).len(),
            names.unsettled(&routes()).iter().count()
        ),
        (0, 1)
    );
    for (ttl, due, changed) in [(5, 105, true), (0, 101, false), (86_400, 130, false)] {
        assert_eq!(names.record(NAME, answer(7, ttl), at(100)), changed);
        assert_eq!(names.next_due(), Some(at(due)));
    }
}

#[test]
fn an_outage_keeps_the_last_addresses_and_is_reported() {
    let mut names = tracked();
    names.record(NAME, answer(7, 5), at(0));
    names.record(
        NAME,
        [Err("no answer".into()), Err("no answer".into())],
        at(5),
    );
    assert_eq!(names.current()[NAME], BTreeSet::from([server(7)]));
    assert!(
        names.problems(&routes())[0]
            .message
            .contains("last addresses stay in use: no answer")
    );
}

#[test]
fn a_lost_address_stays_routed_for_the_grace_and_while_a_flow_uses_it() {
    let mut names = tracked();
    names.record(NAME, answer(7, 5), at(0));
    names.record(NAME, answer(8, 5), at(0));
    assert_eq!(names.current()[NAME], BTreeSet::from([server(8)]));
    assert!(!names.has_overdue_addresses(GRACE - at(1)) && names.has_overdue_addresses(GRACE));
    names.expire(GRACE, &BTreeSet::from([server(7)]));
    assert_eq!(names.routed()[NAME], BTreeSet::from([server(7), server(8)]));
    names.expire(2 * GRACE, &BTreeSet::new());
    assert_eq!(names.routed()[NAME], BTreeSet::from([server(8)]));
}

#[test]
fn stored_names_open_and_need_no_lookup_to_be_in_force() {
    let stored = r#"{"git.example.com":{"current":["100.64.0.8"],"retired":{"100.64.0.7":3600}}}"#;
    let mut names: Names = serde_json::from_str(stored).unwrap();
    assert_eq!(names.routed()[NAME], BTreeSet::from([server(7), server(8)]));
    assert_eq!(
        (
            names.unsettled(&routes()).iter().count(),
            names.take_due(at(0)).len()
        ),
        (0, 1)
    );
}

//! Following the flow events, over a ring that the test writes.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use byway_core::flow_events::{Cursor, Stretch};
use byway_ebpf::{
    address::Tuple,
    flow_events::{ADMISSIONS, Event, kind},
};

#[derive(Default)]
struct FlowEvents {
    places: BTreeMap<u32, Event>,
    end: u64,
}

impl FlowEvents {
    fn write(&mut self, kind: u8, source_port: u16, millis: u64) {
        let mut event = Event {
            number: self.end,
            at: millis * 1_000_000,
            kind,
            tuple: Tuple {
                source_port,
                ..Tuple::default()
            },
            ..Event::default()
        };
        event.seal = event.digest();
        self.places.insert(ADMISSIONS.place_of(self.end), event);
        self.end += 1;
    }

    fn read(&self, from: u64, end: u64) -> Stretch {
        let fetch =
            |place| Ok::<_, Infallible>(self.places.get(&place).copied().unwrap_or_default());
        Stretch::read(ADMISSIONS, from, end, fetch).unwrap()
    }

    /// The blocked source ports, and where to go on.
    fn blocked(&self, from: u64, millis: u64) -> (Vec<u16>, u64) {
        let stretch = self.read(from, self.end);
        let blocked = stretch.into_blocked(self.end, Duration::from_millis(millis));
        let ports = blocked.events.iter().map(|event| event.tuple.source_port);
        (ports.collect(), blocked.next)
    }
}

#[test]
fn what_was_overwritten_is_counted_as_lost() {
    let (mut flow_events, len) = (FlowEvents::default(), u64::from(ADMISSIONS.len));
    (0..len + 10).for_each(|_| flow_events.write(kind::ADMITTED, 1, 0));
    let stretch = flow_events.read(3, flow_events.end);
    assert_eq!((stretch.lost, stretch.next), (7, len + 10));
    assert_eq!(stretch.events.len() as u64, len);

    // The writer laps the reader, which had seen the count at 20.
    let stretch = flow_events.read(0, 20);
    assert_eq!((stretch.lost, stretch.events.len()), (10, 10));
}

#[test]
fn an_event_that_is_being_written_is_waited_for() {
    let mut flow_events = FlowEvents::default();
    (0..3).for_each(|port| flow_events.write(kind::WAITING, port, 0));
    let place = flow_events.places.get_mut(&ADMISSIONS.place_of(1)).unwrap();
    place.tuple.destination_port = 9;
    let stretch = flow_events.read(0, 3);
    assert_eq!(
        (stretch.events.len(), stretch.lost, stretch.next),
        (1, 0, 1)
    );
    assert_eq!(flow_events.read(3, 4).next, 3, "a place never written");
    assert_eq!(
        flow_events.blocked(0, 5000),
        (vec![], 0),
        "it may be the admission"
    );
}

#[test]
fn a_first_packet_is_blocked_once_its_ticket_has_expired_unused() {
    let mut flow_events = FlowEvents::default();
    flow_events.write(kind::WAITING, 1, 0);
    flow_events.write(kind::WAITING, 2, 100);
    flow_events.write(kind::WAITING, 3, 600);
    flow_events.write(kind::WAITING, 4, 700);
    flow_events.write(kind::ADMITTED, 2, 800);
    flow_events.write(kind::ADMITTED, 4, 800);
    assert_eq!(flow_events.blocked(0, 900), (vec![], 0));
    assert_eq!(flow_events.blocked(0, 1200), (vec![1], 2));
    assert_eq!(flow_events.blocked(2, 1700), (vec![3], 6));
}

#[test]
fn a_retry_that_is_admitted_does_not_excuse_the_first_try() {
    let mut flow_events = FlowEvents::default();
    flow_events.write(kind::WAITING, 1, 0);
    flow_events.write(kind::WAITING, 1, 1000);
    flow_events.write(kind::ADMITTED, 1, 1000);
    assert_eq!(flow_events.blocked(0, 1100), (vec![1], 3));
}

#[test]
fn the_firewall_is_not_blamed_where_the_admission_may_be_lost() {
    let mut flow_events = FlowEvents::default();
    flow_events.write(kind::WAITING, 1, 0);
    flow_events.write(kind::ADMITTED, 1, 0);
    flow_events.write(kind::WAITING, 2, 0);
    let place = flow_events.places.get_mut(&ADMISSIONS.place_of(1)).unwrap();
    place.number += u64::from(ADMISSIONS.len);
    place.seal = place.digest();
    assert_eq!(flow_events.blocked(0, 5000), (vec![2], 3));
}

#[test]
fn a_cursor_knows_when_the_flow_events_was_left_or_begun_anew() {
    let cursor = |text: &str| text.parse::<Cursor>().unwrap();
    let here = cursor("5.4.3.2.100");
    assert_eq!(here.to_string(), "5.4.3.2.100");
    assert!(here.leads_to(&cursor("6.4.3.2.101")));
    assert!(!here.leads_to(&cursor("6.4.3.2.110")));
    assert!(!here.leads_to(&cursor("0.4.3.2.101")));
    assert!(!cursor(&format!("0.0.0.0.{}", u64::MAX)).leads_to(&here));
    for text in ["", "1.2.3", "1.2.3.4.-5", "1.2.3.4.5.6"] {
        assert!(text.parse::<Cursor>().is_err(), "{text}");
    }
}

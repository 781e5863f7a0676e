//! Which pod is behind an address, as interfaces, runtime records and statuses come in any order.

use std::net::{IpAddr, Ipv4Addr};

use byway_config::matching::Sender;
use byway_core::endpoints::{
    identity::{Attachment, Evidence, Identities},
    network::{Link, Network},
    pods::Pod,
    source_verification::{Owner, Owners},
};
use serde_json::json;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 244, 1, 2));

/// A node on which one address changes hands.
#[derive(Default)]
struct Node {
    identities: Identities,
    /// The interface that has the address.
    interface: Option<Link>,
    interfaces_made: u32,
    records: Vec<Attachment>,
    pods: Vec<Pod>,
    /// The last look of the agent that is running.
    looked_at: Option<i64>,
}

impl Node {
    /// The pod `old` has had the address since 100, and was last seen with it at 200.
    fn with_old_pod() -> Self {
        let mut node = Self::default();
        node.plug("veth0");
        node.pods.push(pod("old", Some(100)));
        assert_eq!(node.look(101), Some("old"));
        assert_eq!(node.look(200), Some("old"));
        node
    }

    fn plug(&mut self, name: &str) {
        self.interfaces_made += 1;
        self.interface = Some(Link {
            index: self.interfaces_made,
            name: name.to_owned(),
            ..Link::default()
        });
    }

    fn record(&mut self, uid: &str, interface: &str, written_at: i64) {
        self.records.push(Attachment {
            uid: uid.to_owned(),
            interfaces: vec![interface.to_owned()],
            addresses: vec![ADDRESS],
            written_at,
        });
    }

    fn restart(&mut self) {
        let stored = serde_json::to_string(&self.identities).unwrap();
        (self.identities, self.looked_at) = (serde_json::from_str(&stored).unwrap(), None);
    }

    fn with_evidence<T>(
        &mut self,
        now: i64,
        job: impl FnOnce(&mut Identities, &Evidence) -> T,
    ) -> T {
        let links = self.interface.iter();
        let owner = |link: &Link| Owner {
            ifindex: link.index,
            generation: 100 + link.index,
        };
        let evidence = Evidence {
            network: &Network {
                links: links
                    .clone()
                    .map(|link| (link.index, link.clone()))
                    .collect(),
                ..Network::default()
            },
            owners: &Owners::resume(links.map(|link| (ADDRESS, owner(link))).collect(), 0),
            attachments: &self.records,
            pods: &self.pods,
            now,
            confirmed_at: self.looked_at,
        };
        job(&mut self.identities, &evidence)
    }

    /// The uid of the pod behind the address.
    fn look(&mut self, now: i64) -> Option<&str> {
        self.with_evidence(now, Identities::update);
        self.looked_at = Some(now);
        self.identities.pod_at(ADDRESS).map(|pod| pod.uid.as_str())
    }

    fn problems(&mut self, now: i64, are_needed: bool) -> Vec<String> {
        self.look(now);
        let problems =
            self.with_evidence(now, |known, evidence| known.problems(evidence, are_needed));
        problems.into_iter().map(|it| it.text()).collect()
    }
}

/// All have one name, as the pods of a StatefulSet do.
fn pod(uid: &str, network_ready_at: Option<i64>) -> Pod {
    Pod {
        namespace_labels: None,
        service_account: None,
        uid: uid.to_owned(),
        namespace: "shop".to_owned(),
        name: "db-0".to_owned(),
        labels: [("app".to_owned(), "db".to_owned())].into(),
        addresses: vec![ADDRESS],
        network_ready_at,
        is_terminating: false,
    }
}

fn pending(uid: &str) -> Pod {
    Pod {
        addresses: Vec::new(),
        ..pod(uid, None)
    }
}

#[test]
fn a_known_pod_follows_its_labels_and_outlasts_its_object() {
    let mut node = Node::with_old_pod();
    node.pods[0].labels.clear();
    node.pods[0].is_terminating = true;
    assert_eq!(node.look(201), Some("old"));
    node.pods.clear();
    node.look(202);
    let known = Sender::KnownPod {
        namespace_labels: None,
        service_account: None,
        address: ADDRESS,
        namespace: "shop".to_owned(),
        labels: [].into(),
    };
    assert_eq!(node.identities.sender(ADDRESS), known);

    node.interface = None;
    node.look(203);
    assert_eq!(
        node.identities.sender(ADDRESS),
        Sender::Pod { address: ADDRESS }
    );
}

#[test]
fn a_stale_status_does_not_name_the_next_interface() {
    for is_restarted in [false, true] {
        for is_gap_seen in [false, true] {
            let mut node = Node::with_old_pod();
            if is_gap_seen {
                node.interface = None;
                node.look(201);
            }
            if is_restarted {
                node.restart();
            }
            node.plug("veth1");
            assert_eq!(node.look(202), None);
            assert_eq!(node.look(100_000), None, "however long the status stays");
            node.pods.insert(0, pod("new", Some(202)));
            assert_eq!(node.look(100_001), Some("new"));
            node.pods.pop();
            assert_eq!(node.look(100_002), Some("new"));
        }
    }
}

#[test]
fn a_stale_status_is_known_with_no_network_condition() {
    let mut node = Node::default();
    node.plug("veth0");
    node.pods.push(pod("old", None));
    assert_eq!(node.look(100), Some("old"));
    node.plug("veth1");
    assert_eq!(node.look(101), None);
    node.pods.push(pod("new", None));
    assert_eq!(node.look(102), Some("new"));
}

#[test]
fn a_status_that_arrives_after_its_interface_has_gone_names_nothing() {
    let mut node = Node::default();
    node.plug("veth0");
    node.look(100);
    node.look(105);
    node.plug("veth1");
    node.pods.push(pod("brief", Some(101)));
    assert_eq!(node.look(106), None);
}

#[test]
fn with_no_memory_the_later_of_two_claims_wins_and_a_terminating_pod_has_none() {
    for order in [[0, 1], [1, 0]] {
        let mut node = Node::default();
        node.plug("veth0");
        let pods = [pod("old", Some(100)), pod("new", Some(200))];
        node.pods = order.map(|index| pods[index].clone()).into();
        assert_eq!(node.look(201), Some("new"));
    }
    let mut node = Node::default();
    node.plug("veth0");
    node.pods.push(pod("old", Some(100)));
    node.pods[0].is_terminating = true;
    assert_eq!(node.look(201), None);
}

#[test]
fn a_record_names_a_pod_before_its_status_does_and_outweighs_another_status() {
    let mut node = Node::default();
    node.plug("veth1");
    node.pods.push(pending("new"));
    node.record("new", "veth9", 200);
    assert_eq!(node.look(200), None, "the record is of another interface");
    node.record("new", "veth1", 200);
    node.pods.push(pod("old", Some(100)));
    assert_eq!(node.look(201), Some("new"));
    node.records.clear();
    node.pods[0] = pod("new", Some(200));
    assert_eq!(node.look(202), Some("new"));
}

#[test]
fn a_record_of_a_pod_that_is_not_listed_yet_keeps_others_from_the_address() {
    let mut node = Node::default();
    node.plug("veth1");
    node.record("new", "veth1", 200);
    node.pods.push(pod("old", Some(100)));
    assert_eq!(node.look(200), None);
}

#[test]
fn a_statefulsets_new_pod_with_the_old_interface_name_is_not_the_old_pod() {
    for is_restarted in [false, true] {
        let mut node = Node::default();
        node.plug("cali0");
        node.record("old", "cali0", 100);
        node.pods.push(pod("old", Some(100)));
        assert_eq!(node.look(100), Some("old"));
        node.look(200);
        if is_restarted {
            node.restart();
        }
        node.plug("cali0");
        assert_eq!(node.look(201), None, "restarted: {is_restarted}");
        node.record("new", "cali0", 201);
        assert_eq!(node.look(202), None);
        node.pods = vec![pending("new")];
        assert_eq!(node.look(203), Some("new"));
    }
}

#[test]
fn a_recreated_sandbox_is_named_by_a_new_record_or_a_new_status() {
    let signs: [fn(&mut Node); 2] = [
        |node| node.record("old", "veth1", 201),
        |node| node.pods[0].network_ready_at = Some(201),
    ];
    for sign in signs {
        let mut node = Node::with_old_pod();
        node.plug("veth1");
        assert_eq!(node.look(201), None);
        sign(&mut node);
        assert_eq!(node.look(202), Some("old"));
    }
}

#[test]
fn an_address_that_nothing_claims_is_forgotten_in_the_end() {
    let mut node = Node::with_old_pod();
    (node.interface, node.pods) = (None, Vec::new());
    node.look(201);
    assert_ne!(node.identities, Identities::default());
    node.look(100_000);
    assert_eq!(node.identities, Identities::default());
}

#[test]
fn the_stored_format_is_read() {
    let holder = |generation, uid, at| {
        json!({"10.244.1.2": {"generation": generation, "held_at": at, "record": [uid, at], "pod": {
            "uid": uid, "namespace": "shop", "name": "db-0", "labels": {"app": "db"},
            "addresses": ["10.244.1.2"], "network_ready_at": at, "is_terminating": false,
        }}})
    };
    let read = |stored| {
        let mut node = Node {
            identities: serde_json::from_value(stored).unwrap(),
            pods: vec![pod("old", Some(100))],
            ..Node::default()
        };
        node.plug("veth1");
        node.look(300);
        node.identities.pod_at(ADDRESS).cloned()
    };
    let (current, former) = (holder(101, "new", 200), holder(100, "old", 100));
    assert_eq!(
        read(json!({"current": current, "former": former, "added_later": 1})),
        Some(pod("new", Some(200)))
    );
    assert_eq!(read(json!({"former": former})), None);
    assert_eq!(read(json!({})), Some(pod("old", Some(100))));
}

#[test]
fn pods_on_no_veth_are_reported_after_a_while() {
    let mut node = Node {
        pods: vec![pod("a", Some(100)), pod("b", Some(100)), pending("c")],
        ..Node::default()
    };
    assert_eq!(node.problems(105, false), [""; 0]);
    let problems = node.problems(110, false);
    assert!(
        matches!(&problems[..], [only] if only.contains("shop/db-0 (and 1 more)") && only.contains("macvlan")),
        "{problems:?}"
    );
    node.pods
        .iter_mut()
        .for_each(|pod| pod.is_terminating = true);
    assert_eq!(node.problems(111, false), [""; 0]);
}

#[test]
fn a_pod_that_has_just_lost_its_interface_is_not_reported() {
    let mut node = Node::with_old_pod();
    node.interface = None;
    assert_eq!(node.problems(201, true), [""; 0]);
}

#[test]
fn an_interface_with_no_pod_is_reported_only_if_a_route_needs_to_know() {
    let mut node = Node::default();
    node.plug("veth0");
    assert_eq!(node.problems(100, true), [""; 0]);
    assert_eq!(node.problems(110, false), [""; 0]);
    let problems = node.problems(110, true);
    assert!(
        matches!(&problems[..], [only] if only.contains("10.244.1.2") && only.contains("--uplink")),
        "{problems:?}"
    );
}

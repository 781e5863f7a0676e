//! What the leader concludes from the nodes' reports.

use std::collections::BTreeMap;

use byway_core::cluster::{
    Kind, Verdict,
    route_sets::{Digests, Node, NodeState, Verdicts},
};

/// The RouteSets `a` and `b`, of these generations.
fn verdicts(generations: [u32; 2]) -> Verdicts {
    let verdict = |(name, generation): (&str, u32)| Verdict {
        kind: Kind::RouteSet,
        object: name.to_owned(),
        uid: name.to_owned(),
        version: generation.to_string(),
        accepted: Default::default(),
        problems: Vec::new(),
        nodes: Vec::new(),
    };
    let all = ["a", "b"].into_iter().zip(generations).map(verdict);
    all.map(|it| (it.object.clone(), it)).collect()
}

#[test]
fn among_5000_nodes_only_the_edited_set_waits_and_its_message_stays_short() {
    let (before, after) = (verdicts([1, 1]), verdicts([2, 1]));
    let mut digests = Digests::default();
    digests.note(&before);
    digests.note(&after);
    let mut nodes = BTreeMap::from_iter((0..5000).map(|it| (format!("n{it:04}"), Node::default())));
    let all_at = |nodes: &BTreeMap<String, Node>, verdicts| {
        BTreeMap::from_iter(
            nodes
                .keys()
                .map(|it| (it.clone(), NodeState::of(verdicts, None, &[]))),
        )
    };
    let judge = |nodes: &_, states: &_, excused_since| {
        let suspects = digests.suspects(nodes, states);
        ["a", "b"].map(|it| digests.ready(&after[it], &suspects, excused_since))
    };

    let [a, b] = judge(&nodes, &all_at(&nodes, &before), i64::MAX);
    assert_eq!((a.reason, b.reason), ("Pending", "InForce"));
    assert_eq!(
        a.message,
        "on n0000, n0001, n0002, n0003, n0004 and 4995 more: the agent has not applied this version"
    );

    let states = all_at(&nodes, &after);
    assert!(digests.suspects(&nodes, &states).is_empty());
    let labelled = |key: &str, value: &str| Node {
        labels: [(key.into(), value.into())].into(),
        created_at: 100,
    };
    nodes.insert("windows".into(), labelled("kubernetes.io/os", "windows"));
    nodes.insert("new".into(), labelled("kubernetes.io/os", "linux"));
    assert!(judge(&nodes, &states, 99)[0].holds);
    assert_eq!(
        judge(&nodes, &states, 100)[0].message,
        "on new: no agent has reported"
    );
    nodes.insert("n0007".into(), labelled("byway/paused", "true"));
    assert_eq!(
        judge(&nodes, &states, 99)[1].message,
        "on n0007: byway is paused"
    );
}

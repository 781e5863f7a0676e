//! What byway holds on the node, which faults must not make grow.

use std::{collections::BTreeMap, fs};

use crate::support::{bpf::PinnedMap, *};

/// The maps that are neither arrays nor bounded by eviction.
const MAPS: &str = "flows/FLOW_INDEX kept-1/ROUTE_COUNTERS tables/DESTINATIONS tables/RULES \
                    tables/PATTERNS tables/ANSWERS tables/SOURCES tables/EXITS tables/NEXT_HOPS tables/UPLINKS";

pub type Counts = BTreeMap<&'static str, usize>;

pub fn counts(scene: &mut Scene) -> Counts {
    let [sockets, descriptors] = usage::descriptors(scene.byway.process().id());
    let (node, pins) = (&scene.lab.node, &scene.byway.pin_dir);
    let open = |name: &str| PinnedMap::open(node, &pins.join(name));
    let holdings = open("kept-1/HOLDINGS");
    let keys = holdings.keys();
    let holders = keys.iter().filter(|key| holdings.get(key) != [0; 8]);
    let mut counts = Counts::from([
        ("sockets", sockets),
        ("other descriptors", descriptors),
        (
            "links",
            node.enter(|| fs::read_dir(pins.join("links")).unwrap().count()),
        ),
        ("senders with flows", holders.count()),
    ]);
    counts.extend(
        MAPS.split_whitespace()
            .map(|name| (name, open(name).keys().len())),
    );
    counts
}

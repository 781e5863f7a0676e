//! Watching the objects that say which addresses each node has.

use std::{cell::RefCell, collections::BTreeMap};

use byway_core::cluster::{Condition, Subject, Update};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::core::DynamicObject;
use tokio::sync::watch::{Receiver, Sender};

use crate::{
    Deliver, objects,
    pools::{items, ranges_in},
    watch::Watch,
};

/// By node.
pub type Ranges = BTreeMap<String, Vec<IpNet>>;

/// Calls `consume` once every source is listed, and watches them until it returns.
pub async fn follow<T>(
    deliver: Deliver<'_>,
    consume: impl AsyncFnOnce(Receiver<Ranges>) -> T,
) -> T {
    let merged = Sender::new(Ranges::new());
    let mut receiver = merged.subscribe();
    let listed = RefCell::new([None, None]);
    let take = |source: usize, ranges: &Ranges| {
        let mut listed = listed.borrow_mut();
        listed[source] = Some(ranges.clone());
        if let [Some(nodes), Some(cilium_nodes)] = &*listed {
            let mut all = nodes.clone();
            for (node, ranges) in &mut all {
                ranges.extend(cilium_nodes.get(node).into_iter().flatten());
            }
            merged.send_replace(all);
        }
    };
    let watch = |subject, path: &str| {
        Watch::at(path, move |it| deliver(Update::Condition(subject, it))).paged()
    };
    let nodes = watch(Subject::Nodes, "/api/v1/nodes").run::<Node, _>(
        |node| Some(objects::ranges_of(&node)),
        async |all, _| take(0, all),
    );
    let cilium_nodes = watch(Subject::CiliumNodes, "/apis/cilium.io/v2/ciliumnodes")
        .optional()
        .run(cilium_pod_ranges, async |all, _| take(1, all));
    let consume = async {
        // The sender outlives this.
        let _ = receiver.changed().await;
        consume(receiver).await
    };
    let _watching = Watching(deliver);
    tokio::select! {
        outcome = consume => outcome,
        _ = async { tokio::join!(nodes, cilium_nodes) } => unreachable!("a watch never ends"),
    }
}

/// Withdraws the watches' warnings when they are dropped.
struct Watching<'a>(Deliver<'a>);

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        for subject in [Subject::Nodes, Subject::CiliumNodes] {
            (self.0)(Update::Condition(subject, Condition::InSync));
        }
    }
}

/// Cilium hands out pod ranges itself, and those are not the Node's `podCIDRs`.
fn cilium_pod_ranges(node: DynamicObject) -> Option<Vec<IpNet>> {
    let ipam = &node.data["spec"]["ipam"];
    let of_pools = items(&ipam["pools"]["allocated"]).flat_map(|pool| items(&pool["cidrs"]));
    let ranges = items(&ipam["podCIDRs"]).chain(of_pools);
    Some(ranges.flat_map(ranges_in).collect())
}

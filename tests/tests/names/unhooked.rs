//! The lookups of a pod that started while no agent ran, and so has no hook.

use std::time::Duration;

use crate::scene::*;

const KNOWN: &str = "known.corp.example.com";
const UNKNOWN: &str = "unknown.corp.example.com";

fn what_the_kernel_knows_is_routed_and_the_rest_fails(network: PodNetwork) {
    let scene = Scene::with(network, ClusterDns::start);
    let dns = &scene.lab.dns;
    dns.set(KNOWN, &OTHER.both());
    dns.set(UNKNOWN, &PRIVATE.sibling(9).both());
    dns.alias("alias.team.example", UNKNOWN);
    dns.set("api.virtual.example", &OTHER.both());
    let selected = from(&[&scene.pod]);
    let mut scene = scene.start(&[
        &corp_route(),
        "match: api.virtual.example, address: virtual, via: tunnel",
        &format!("match: '*.selective.example', {selected}, via: tunnel"),
    ]);
    assert_eq!(scene.stub().resolve(KNOWN), set(OTHER));
    scene.listed(KNOWN);
    scene.byway.kill();
    let late = scene.lab.pod();
    // Cluster DNS is a pod of this node, and the other server lies beyond the uplink.
    for resolver in [ClusterDns::address(V4), scene.lab.dns.address] {
        let stub = Stub::new(&late, resolver);
        assert_eq!(stub.resolve(UNROUTED), set(PUBLIC), "{resolver}");
        assert_eq!(stub.resolve(KNOWN), set(OTHER), "{resolver}");
        let virtual_ips = stub.resolve("api.virtual.example");
        assert_in_pools(&virtual_ips, DEFAULT_POOLS);
        assert_through(&scene.exit, &late, &virtual_ips, OTHER);
        assert_eq!(stub.code(UNKNOWN), NXDomain, "{resolver}");
        assert_eq!(stub.code("alias.team.example"), ServFail, "{resolver}");
        let over_tcp =
            Stream::new(&late, resolver).exchange(&[Question::new(UNKNOWN, A)], usize::MAX);
        assert_eq!(
            over_tcp.unwrap()[0].metadata.response_code,
            ServFail,
            "{resolver}"
        );

        let held = scene.byway.drops("unidentified_pod");
        stub.send(&Question::new("a.selective.example", A).encode());
        wait_until("the query is dropped", || {
            scene.byway.drops("unidentified_pod") > held
        });
        assert_eq!(stub.receive(Duration::from_millis(1)), None);
    }
    assert_eq!(scene.lab.dns.queries_for("a.selective.example"), 0);
    scene.assert_no_leak();
}

#[test]
fn on_a_routed_network() {
    what_the_kernel_knows_is_routed_and_the_rest_fails(Routed);
}

#[test]
fn on_a_bridge() {
    what_the_kernel_knows_is_routed_and_the_rest_fails(Bridged);
}

//! Whose routes apply to what Cilium's L7 proxy dials.

use std::net::IpAddr;

use byway_config::{LastGood, Origin, Source, load, matching::Sender};
use byway_core::endpoints::{cilium::proxy_sources, identity::PodSource};
use byway_ebpf::{address::family, routing::Prefix};

fn pod(number: u8, namespace: &str) -> PodSource {
    let address = IpAddr::from([10, 244, 1, number]);
    PodSource {
        key: Prefix::host(number.into(), family::V4, address.into()),
        generation: number.into(),
        sender: Sender::KnownPod {
            namespace_labels: None,
            service_account: None,
            address,
            namespace: namespace.to_owned(),
            labels: Default::default(),
        },
    }
}

fn known(pods: &[PodSource], identities: &[u32], cidr: &str) -> Vec<Prefix> {
    let source = Source {
        origin: Origin::File {
            path: "routes.yaml".into(),
        },
        text: format!("routes: [{{match: 192.0.2.0/24, from: {{cidrs: {cidr}}}, via: direct}}]"),
    };
    let routes = load(&[source], &[], &LastGood::default()).config.routes;
    let identities = pods
        .iter()
        .map(|pod| pod.key.ip())
        .zip(identities.iter().copied());
    let sources = proxy_sources(pods, &identities.collect(), &routes);
    sources.iter().map(|source| source.key).collect()
}

#[test]
fn an_identity_is_known_only_if_all_its_pods_get_the_same_routes() {
    let pods = [pod(2, "a"), pod(3, "a"), pod(4, "b")];
    let [shared, single] = [700, 800].map(|it| Prefix::of_cilium_identity(family::V4, it));
    let identities = [700, 700, 800];
    assert_eq!(known(&pods, &identities, "10.244.1.0/24"), [shared, single]);
    assert_eq!(known(&pods, &identities, "10.244.1.2/32"), [single]);
}

#[test]
fn a_reserved_or_missing_identity_is_no_pods() {
    let pods = [pod(2, "a"), pod(3, "a")];
    assert_eq!(known(&pods, &[0, 5], "10.244.1.0/24"), []);
}

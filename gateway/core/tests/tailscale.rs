//! What a tailscaled's status means, which device it is about, and what is led round its firewall.

use std::collections::BTreeSet;

use byway_core::{
    codes,
    endpoints::network::{Link, LinkAddress, Network, RouteTarget},
    exits::{TailscaleStatus, tailscale::cgnat},
};
use ipnet::IpNet;

const NOW: i64 = 1_800_000_000;
const DAY: i64 = 86_400;

fn status(state: &str, addresses: &[&str]) -> TailscaleStatus {
    TailscaleStatus {
        state: state.to_owned(),
        has_device: true,
        addresses: addresses.iter().map(|it| it.parse().unwrap()).collect(),
        ..TailscaleStatus::default()
    }
}

fn network(links: &[(&str, &str)]) -> Network {
    let links = (1..).zip(links).map(|(index, (name, address))| {
        let address = LinkAddress {
            net: address.parse().unwrap(),
            is_usable: true,
        };
        let link = Link {
            index,
            name: (*name).to_owned(),
            addresses: vec![address],
            ..Link::default()
        };
        (index, link)
    });
    Network {
        links: links.collect(),
        ..Network::default()
    }
}

fn device_of<'a>(
    status: &TailscaleStatus,
    network: &'a Network,
    last: Option<&str>,
) -> Option<&'a str> {
    status.device(network, last).map(|link| link.name.as_str())
}

#[test]
fn only_a_state_that_needs_someone_is_trouble() {
    for (state, fix) in [
        ("Running", None),
        ("Starting", None),
        ("NoState", None),
        ("NeedsLogin", Some("tailscale up")),
        ("Stopped", Some("tailscale up")),
        ("NeedsMachineAuth", Some("approve")),
    ] {
        let said = status(state, &[]).result(NOW);
        assert_eq!(said.facts.login.as_deref(), Some(state));
        match (said.trouble.map(|it| it.fix.unwrap()), fix) {
            (Some(trouble), Some(fix)) => assert!(trouble.contains(fix), "{trouble}"),
            (trouble, fix) => assert_eq!(trouble.as_deref(), fix, "{state}"),
        }
    }
}

#[test]
fn an_unknown_state_is_not_repeated() {
    let said = status("\u{1b}[2J", &[]).result(NOW);
    assert_eq!(said.facts.login.as_deref(), Some("Unknown"));
    assert_eq!(said.trouble, None);
}

#[test]
fn expiry_is_a_warning_for_two_weeks_and_then_trouble() {
    let with_left = |seconds: i64| {
        let mut status = status("Running", &[]);
        status.key_expires_at = Some(NOW + seconds);
        let said = status.result(NOW);
        assert_eq!(said.facts.key_expires_at, status.key_expires_at);
        let message = said
            .warnings
            .first()
            .map(|it| it.message.replace("this node's ", ""));
        (said.trouble.map(|it| it.code), message)
    };
    let warning = |within| (None, Some(format!("Tailscale key expires within {within}")));
    assert_eq!(with_left(14 * DAY + 1), (None, None));
    assert_eq!(with_left(14 * DAY), warning("14 days"));
    assert_eq!(with_left(DAY + 1), warning("2 days"));
    assert_eq!(with_left(1), warning("a day"));
    let expired = Some(codes::TAILSCALE_KEY_EXPIRED);
    assert_eq!(with_left(0), (expired, None));
}

#[test]
fn the_device_is_the_one_with_its_address() {
    let network = network(&[("tailscale0", "100.64.0.1/32"), ("ts1", "100.64.0.2/32")]);
    let mut status = status("Running", &["100.64.0.2"]);
    assert_eq!(
        device_of(&status, &network, Some("tailscale0")),
        Some("ts1")
    );
    status.has_device = false;
    assert_eq!(device_of(&status, &network, None), None);
}

#[test]
fn without_an_address_it_is_the_last_or_the_usual_one_unless_that_is_in_use() {
    let logged_out = status("NeedsLogin", &[]);
    let idle = network(&[("tailscale0", "fe80::1/64"), ("ts1", "fe80::2/64")]);
    assert_eq!(device_of(&logged_out, &idle, None), Some("tailscale0"));
    assert_eq!(device_of(&logged_out, &idle, Some("ts1")), Some("ts1"));
    let anothers = network(&[("tailscale0", "100.64.0.1/32")]);
    assert_eq!(device_of(&logged_out, &anothers, None), None);
}

fn prefixes(list: &str) -> BTreeSet<IpNet> {
    list.split(' ').map(|it| it.parse().unwrap()).collect()
}

fn with_routes(routed: &str, thrown: &str) -> Network {
    let mut network = network(&[("ts1", "100.64.0.2/32")]);
    for (list, target) in [
        (routed, RouteTarget::Device(1)),
        (thrown, RouteTarget::Throw),
    ] {
        (network.tailscale_routes).extend(prefixes(list).into_iter().map(|it| (it, target)));
    }
    network
}

#[test]
fn the_range_is_shared_only_with_addresses_that_are_not_tailscales() {
    let network = with_routes("100.64.0.1/32", "127.0.0.0/8");
    let is_shared = |cluster| cgnat::is_shared(&network, &prefixes(cluster));
    assert!(!is_shared(
        "100.64.0.2/32 10.244.0.0/16 100.128.0.0/16 ::/0"
    ));
    assert!(is_shared("100.64.0.2/32 100.96.1.7/32"));
    assert!(is_shared("100.0.0.0/8"));
    assert!(!cgnat::is_shared(
        &Network::default(),
        &prefixes("100.96.0.0/11")
    ));
}

#[test]
fn only_what_is_both_captured_and_tailscales_is_diverted() {
    let network = with_routes("100.64.0.1/32 100.65.0.1/32 172.16.0.0/12", "172.20.0.0/16");
    let captured = prefixes("100.64.0.0/16 172.17.0.7/32 172.20.0.7/32 192.0.2.0/24 ::/0");
    assert_eq!(
        cgnat::diverted(&network, &captured),
        prefixes("100.64.0.1/32 172.17.0.7/32")
    );
}

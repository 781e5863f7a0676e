//! Random configurations over so few addresses and ports that their routes often overlap.

use fastrand::Rng;
use ipnet::IpNet;

use super::*;

pub const NAMES: [&str; 3] = ["a.example.com", "b.example.com", "c.example.com"];

/// Inside, outside and at both ends of [`PORT_RANGES`].
pub const PORTS: [u16; 7] = [22, 443, 7999, 8000, 8050, 8100, 8101];
const PORT_RANGES: [&str; 7] = [
    "22",
    "443/tcp",
    "443/udp",
    "8000-8100",
    "8000-8100/udp",
    "8050-8101/tcp",
    "1-7999",
];

const EXITS: &str = "exits:
  tunnel: {interface: exit0}
  spare: {interface: exit1}
  absent: {interface: exit2}
";
const VIA: [&str; 9] = [
    "tunnel",
    "tunnel",
    "spare",
    "[tunnel, spare]",
    "[absent, spare, tunnel]",
    "absent",
    "absent",
    "direct",
    "undefined",
];

/// One of 16 addresses that the internet and every exit answer for.
pub fn destination(random: &mut Rng) -> Dual {
    PUBLIC.sibling(random.u8(16..32))
}

/// Routes are named after `round`, so that the text always changes.
pub fn generate(random: &mut Rng, round: usize, pods: &[Pod]) -> String {
    let mut text = EXITS.to_owned();
    if random.u8(..4) == 0 {
        text += &format!(
            "cluster: {:?}\n",
            prefixes(destination(random), random.u8(..3))
        );
    }
    text += "routes:\n";
    for number in 0..random.usize(1..=8) {
        let fields = route_fields(random, pods).join(", ");
        text += &format!("  - {{name: r{round}-{number}, {fields}}}\n");
    }
    text
}

fn route_fields(random: &mut Rng, pods: &[Pod]) -> Vec<String> {
    let via = random.choice(VIA).unwrap();
    let mut fields = vec![
        format!("match: {:?}", destinations(random, 6)),
        format!("via: {via}"),
    ];
    if random.u8(..3) == 0 {
        fields.push(format!("except: {:?}", destinations(random, 3)));
    }
    if random.bool() {
        let count = random.usize(1..=3);
        fields.push(format!(
            "ports: {:?}",
            random.choose_multiple(PORT_RANGES, count)
        ));
    }
    if via != "direct" && random.u8(..3) == 0 {
        fields.push("onFailure: direct".into());
    }
    let cidrs = prefixes(random.choice(pods).unwrap().address, random.u8(..3));
    fields.extend(match random.u8(..8) {
        0 | 1 => Some(format!("from: {{cidrs: {cidrs:?}}}")),
        2 => Some(format!("from: {{cidrs: {cidrs:?}, host: true}}")),
        3 => Some("from: {host: true}".into()),
        4 => Some("from: {host: only}".into()),
        _ => None,
    });
    fields
}

/// Names, and prefixes that leave fewer than `host_bits` open, or everything.
fn destinations(random: &mut Rng, host_bits: u8) -> Vec<String> {
    let mut all = Vec::new();
    for _ in 0..random.usize(1..=2) {
        let both = prefixes(destination(random), random.u8(..host_bits));
        match random.u8(..10) {
            0 | 1 => all.push(random.choice(NAMES).unwrap().to_owned()),
            2 => all.push(random.choice(both).unwrap()),
            3 => all.push(random.choice(["0.0.0.0/0", "::/0"]).unwrap().to_owned()),
            _ => all.extend(both),
        }
    }
    all
}

fn prefixes(address: Dual, host_bits: u8) -> [String; 2] {
    address.both().map(|address| {
        let length = IpNet::from(address).prefix_len() - host_bits;
        IpNet::new(address, length).unwrap().trunc().to_string()
    })
}

//! A real IPsec tunnel from the node, over the internet, to an exit's router, with fixed keys.

use std::net::Ipv4Addr;

use super::{
    Host,
    addresses::{NODE, exit_link, transport_link},
    exit::put_on_internet,
};

const FAR_DEVICE: &str = "ipsec";

pub(super) fn listen(internet: &Host, router: &Host, number: u8) {
    let own = put_on_internet(internet, router, number);
    start(router, FAR_DEVICE, 1280, number, [own, NODE.v4], false);
    router.bring_up(FAR_DEVICE, exit_link(number));
}

pub(super) fn dial(node: &Host, interface: &str, mtu: u16, number: u8) {
    let peer = transport_link(number).sibling(2).v4;
    start(node, interface, mtu, number, [NODE.v4, peer], true);
}

/// The policies take only the node's address in the tunnel, as a VPN's do.
fn start(host: &Host, device: &str, mtu: u16, id: u8, [own, peer]: [Ipv4Addr; 2], is_node: bool) {
    let inner = exit_link(id).sibling(2);
    let mut lines = format!("link add {device} mtu {mtu} up type xfrm dev lo if_id {id}\n");
    let key = "5a".repeat(16);
    for (directions, from, to) in [(&["out"][..], own, peer), (&["in", "fwd"], peer, own)] {
        let tunnel = format!("src {from} dst {to} proto esp spi {id}00 mode tunnel");
        lines +=
            &format!("xfrm state add {tunnel} if_id {id} flag af-unspec enc cbc(aes) 0x{key}\n");
        for direction in directions {
            let side = if is_node == (from == own) {
                "src"
            } else {
                "dst"
            };
            for address in inner.both() {
                lines += &format!(
                    "xfrm policy add {side} {address} dir {direction} if_id {id} tmpl {tunnel}\n"
                );
            }
        }
    }
    // In one batch, `ip` would carry the family of one policy over to the next.
    lines.lines().for_each(|line| host.ip(line));
}

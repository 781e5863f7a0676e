//! ARP and NDP for floating addresses. They are on no interface, so the holder's stack cannot use them.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use bytemuck::{Pod, Zeroable};
use byway_ebpf::{
    address::{Address, family, protocol},
    gateway::{AddressKey, MovableAddress, Service},
};

use crate::common::{
    answer,
    maps::{GATEWAY_SERVICES, MOVABLE_ADDRESSES, entry},
    packet::ICMP_V6,
    scratch::Scratch,
    skb::{ETHERNET_LEN, Skb, tag},
    verdict::{Outcome, Stop},
};

pub const ETHERTYPE_ARP: u16 = 0x0806;
const REQUEST: u16 = 1;
const REPLY: u16 = 2;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// Halves, since its addresses are not aligned.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ArpFrame {
    macs: [[u16; 3]; 2],
    types: [u16; 4],
    operation: u16,
    sender_mac: [u16; 3],
    sender: [u16; 2],
    target_mac: [u16; 3],
    target: [u16; 2],
}

#[inline(always)]
fn floating(
    skb: Skb,
    family: u8,
    address: Address,
) -> Option<(&'static mut MovableAddress, &'static Service)> {
    let movable = entry(MOVABLE_ADDRESSES.get_ptr_mut(AddressKey {
        address,
        exit: 0,
        family: family.into(),
    }))?;
    let service = entry(GATEWAY_SERVICES.get_ptr_mut(&movable.exit))?;
    (movable.is_floating != 0 && service.ifindex == skb.ifindex()).then_some((movable, service))
}

/// The verdict, if the packet has been turned into an answer.
#[inline(never)]
pub fn arp(skb: Skb) -> Option<i32> {
    let mut frame = ArpFrame::zeroed();
    skb.load(0, &mut frame)
        .ok()
        .filter(|()| skb.vlan_present() == 0)?;
    let find = |address: [u16; 2]| {
        floating(
            skb,
            family::V4,
            Address::from_v4(bytemuck::must_cast(address)),
        )
    };
    if let Some((movable, _)) = find(frame.sender) {
        movable.claimant = bytemuck::must_cast(frame.sender_mac);
        return None;
    }
    let (_, service) = find(frame.target)?;
    if service.offer.is_holder == 0 || frame.operation != REQUEST.to_be() {
        return None;
    }
    let own = bytemuck::must_cast(service.offer.mac);
    (frame.macs, frame.operation) = ([frame.macs[1], own], REPLY.to_be());
    (frame.target_mac, frame.sender_mac) = (frame.sender_mac, own);
    (frame.target, frame.sender) = (frame.sender, frame.target);
    skb.store(0, &frame).ok()?;
    skb.set_tag(tag::JUDGED);
    skb.redirect(skb.ifindex(), 0);
    Some(TC_ACT_REDIRECT)
}

/// `Ok` if the packet has been turned into an answer.
#[inline(never)]
pub fn discovery(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let packet = &scratch.packet;
    let [message, _] = packet.transport.source_port.to_ne_bytes();
    let is_discovery =
        !packet.is_v4() && packet.tuple.protocol == protocol::PING && packet.ttl == 255;
    let mut target = Address::default();
    if !is_discovery || packet.l3 == 0 || skb.load(packet.l4 + 8, &mut target).is_err() {
        return Err(Stop::Pass);
    }
    let (movable, service) = floating(skb, family::V6, target).ok_or(Stop::Pass)?;
    if message == ADVERTISEMENT {
        let _ = skb.load(6, &mut movable.claimant);
    }
    if message != SOLICITATION || service.offer.is_holder == 0 {
        return Err(Stop::Pass);
    }
    answer::turn_round(skb, scratch)?;
    skb.store(6, &service.offer.mac)?;
    // Solicited and overriding, or for a sender with no address yet only the second, to all nodes.
    let mut flags = 0x60;
    if scratch.target.destination.is_unset() {
        (flags, scratch.target.destination) = (0x20, Address(0x02ff, 1 << 56));
    }
    (scratch.target.source, scratch.target.protocol) = (target, ICMP_V6);
    let [a, b, c, d, e, f] = service.offer.mac;
    scratch.buffer.clear();
    let words = &mut scratch.buffer.words;
    [words[0], words[1]] = [ADVERTISEMENT.into(), flags];
    [words[2], words[3], words[4], words[5]] = bytemuck::must_cast(target);
    [words[6], words[7]] = bytemuck::must_cast([2, 1, a, b, c, d, e, f]);
    answer::replace(skb, &mut scratch.buffer, &scratch.target, ETHERNET_LEN, 32)?;
    // Not `&255`, which the linker merges with aya-log's level, a global that the agent overwrites.
    scratch.buffer.ipv6.ttl = 255;
    skb.store_summed(ETHERNET_LEN + 7, &scratch.buffer.ipv6.ttl)?;
    skb.set_tag(tag::JUDGED);
    skb.redirect(skb.ifindex(), 0);
    Ok(())
}

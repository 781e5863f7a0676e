//! Lowering the segment size that a SYN announces, so that TCP fits the exit from the start.

use byway_ebpf::reason::Reason;

use crate::common::{
    checksum::Sum,
    packet::Packet,
    skb::{Skb, repeat},
};

const END: u8 = 0;
const PADDING: u8 = 1;
const MSS: u8 = 2;
const MAX_OPTIONS_LEN: u32 = 40;

struct Search<'a> {
    skb: Skb,
    packet: &'a mut Packet,
    limit: u16,
}

#[inline(never)]
pub fn clamp(skb: Skb, packet: &mut Packet, mtu: u32) {
    let headers = if packet.is_v4() { 40 } else { 60 };
    let limit = mtu.saturating_sub(headers).min(0xffff) as u16;
    packet.option = 20;
    repeat(MAX_OPTIONS_LEN, &mut Search { skb, packet, limit }, step);
}

extern "C" fn step(_: u64, search: &mut Search) -> u64 {
    visit_option(search.skb, search.packet, search.limit)
        .is_none()
        .into()
}

/// `None` ends the search. A SYN whose options cannot be read goes on as it is.
#[inline(always)]
fn visit_option(skb: Skb, packet: &mut Packet, limit: u16) -> Option<()> {
    if packet.option + 4 > packet.transport_header_len() {
        return None;
    }
    let at = packet.l4 + packet.option;
    let mut option = [0u8; 4];
    skb.load(at, &mut option).ok()?;
    match option {
        [PADDING, ..] => packet.option += 1,
        [MSS, 4, high, low] => {
            let announced = u16::from_be_bytes([high, low]);
            if announced > limit {
                lower(skb, packet, announced, limit).ok()?;
            }
            return None;
        }
        [END, ..] | [_, 0 | 1, ..] => return None,
        [_, len, ..] => packet.option += u32::from(len),
    }
    Some(())
}

#[inline(always)]
fn lower(skb: Skb, packet: &Packet, old: u16, new: u16) -> Result<(), Reason> {
    skb.store(packet.l4 + packet.option + 2, &new.to_be())?;
    // At an odd offset the value straddles two of the checksum's words.
    let summed = |value: u16| {
        if packet.option.is_multiple_of(2) {
            value.to_be()
        } else {
            value.to_le()
        }
    };
    let change = Sum::default()
        .minus(summed(old).into())
        .plus(summed(new).into());
    skb.adjust_checksum(packet.l4 + 16, change.word(), 0)
}

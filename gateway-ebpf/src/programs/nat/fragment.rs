//! IPv4 fragmentation at the exit, for packets that allow it and do not fit.
//!
//! A program has one packet, so the exit's hook sends itself numbered copies, and cuts each to its piece.

use byway_ebpf::reason::Reason;

use crate::common::{
    packet::{DONT_FRAGMENT, Ipv4, Kind, MORE_FRAGMENTS, Packet},
    skb::{Skb, repeat, tag},
    verdict,
};

const HEADER_LEN: u32 = 20;
/// The most that one cut can take out, in whole fragment units.
const MAX_PIECE_LEN: u32 = 4088;
const MAX_PIECES: u32 = 128;

#[derive(Clone, Copy)]
pub enum Fitness {
    Forbidden,
    Fragmentable,
    /// It may be fragmented, but not here.
    OnlyWhole,
}

#[inline(never)]
pub fn fitness(skb: Skb, packet: &Packet) -> Fitness {
    if !packet.is_v4() || u16::from_be(packet.ipv4.fragment) & DONT_FRAGMENT != 0 {
        return Fitness::Forbidden;
    }
    let is_plain = packet.l4 - packet.l3 == HEADER_LEN && skb.gso_size() == 0;
    if is_plain && has_finished_checksum(skb, packet) {
        Fitness::Fragmentable
    } else {
        Fitness::OnlyWhole
    }
}

/// No helper says whether a checksum is left to the network card, but such a one ignores adjustments.
#[inline(always)]
fn has_finished_checksum(skb: Skb, packet: &Packet) -> bool {
    let at = match packet.kind {
        _ if packet.is_first_fragment => return true,
        Kind::Tcp => packet.l4 + 16,
        Kind::Udp => packet.l4 + 6,
        _ => return true,
    };
    let (mut before, mut after) = (0u16, 0u16);
    let probed = skb
        .load(at, &mut before)
        .and_then(|()| skb.adjust_checksum(at, 1, 0))
        .and_then(|()| skb.load(at, &mut after))
        .and_then(|()| skb.store(at, &before));
    probed.is_ok() && before != after
}

/// Handles a packet with the tag [`tag::OVERSIZE`] or [`tag::PIECE`].
#[inline(never)]
pub fn cut(skb: Skb, l3: u32) -> Result<(), Reason> {
    let mtu = skb.mtu_of(skb.ifindex()).ok_or(Reason::ExitDown)?;
    let piece_len = (mtu.saturating_sub(HEADER_LEN) & !7).clamp(8, MAX_PIECE_LEN);
    let payload_len = skb.len().saturating_sub(l3 + HEADER_LEN);
    let last = payload_len
        .saturating_sub(1)
        .checked_div(piece_len)
        .unwrap_or(0);
    if last >= MAX_PIECES {
        return Err(Reason::TooBig);
    }
    let mut piece = skb.tag() & 0xff;
    if skb.tag() == tag::OVERSIZE {
        repeat(last, &mut { skb }, send_piece);
        piece = last;
    }
    skb.set_tag(tag::JUDGED);

    let mut header: Ipv4 = bytemuck::Zeroable::zeroed();
    skb.load(l3, &mut header)?;
    let start = piece * piece_len;
    skb.resize(l3 + HEADER_LEN + payload_len.min(start + piece_len))?;
    let rest = skb.len().wrapping_sub(start);
    repeat(piece, &mut (skb, piece_len), cut_one_piece);
    if skb.len() != rest {
        return Err(Reason::KernelRefused);
    }
    let more = if piece < last { MORE_FRAGMENTS } else { 0 };
    header.fragment =
        (u16::from_be(header.fragment).wrapping_add((start / 8) as u16) | more).to_be();
    header.total_len = ((skb.len() - l3) as u16).to_be();
    header.seal();
    skb.store_summed(l3, &header)
}

extern "C" fn send_piece(piece: u64, skb: &mut Skb) -> u64 {
    skb.set_tag(tag::PIECE | piece as u32);
    skb.send_copy(skb.ifindex(), 0)
        .map_err(verdict::discard)
        .is_err()
        .into()
}

extern "C" fn cut_one_piece(_: u64, (skb, piece_len): &mut (Skb, u32)) -> u64 {
    skb.cut_after_ip_header(*piece_len).is_err().into()
}

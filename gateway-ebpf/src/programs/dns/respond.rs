//! Turning a query into its answer.

use byway_ebpf::{
    dns::{OPT_ROOM, RECORDS_LEN, RecordSet},
    reason::Reason,
};

use crate::common::{answer, checksum::Sum, scratch, scratch::Scratch, skb::Skb};

const RESPONSE_WITH_RECURSION: u16 = 0x8080;
/// "Recursion desired" and "checking disabled".
const ECHOED_FLAGS: u16 = 0x0110;
const HEADERS_LEN: u32 = 8 + 12;

#[inline(never)]
pub fn turn_into(
    skb: Skb,
    scratch: &mut Scratch,
    code: u8,
    records: Option<&RecordSet>,
) -> Result<(), Reason> {
    let l3 = scratch.packet.l3;
    answer::turn_round(skb, scratch)?;
    let asked = &scratch.query.asked;
    // Read again, so that zeros follow the name and add nothing to its sum.
    scratch::clear(&mut scratch.query.echoed_name);
    let name = bytemuck::must_cast_mut::<_, [u8; 256]>(&mut scratch.query.echoed_name);
    skb.load_some(scratch.packet.l4 + HEADERS_LEN, name, asked.name_len)?;

    let records_len = records.map_or(0, |set| u32::from(set.len));
    let opt_len = asked.opt_len as u32;
    let len = HEADERS_LEN + asked.name_len + 4 + records_len + opt_len;
    let headers = bytemuck::must_cast_mut::<_, [u16; 10]>(
        scratch
            .buffer
            .words
            .first_chunk_mut::<5>()
            .ok_or(Reason::Malformed)?,
    );
    [headers[0], headers[1]] = [
        scratch.target.source_port.to_be(),
        scratch.target.destination_port.to_be(),
    ];
    [headers[2], headers[3], headers[4]] = [(len as u16).to_be(), 0, asked.header[0]];
    headers[5] =
        (u16::from_be(asked.header[1]) & ECHOED_FLAGS | RESPONSE_WITH_RECURSION | u16::from(code))
            .to_be();
    [headers[6], headers[7]] = [asked.header[2], records.map_or(0, |set| set.count).to_be()];
    [headers[8], headers[9]] = [0, asked.header[5]];

    let mut after_name = Sum::default().plus(bytemuck::must_cast(asked.tail));
    if let Some(set) = records {
        after_name = after_name.plus(Sum::of(&set.bytes).word());
    }
    after_name =
        after_name.plus(Sum::of::<{ OPT_ROOM / 4 }>(bytemuck::must_cast_ref(&asked.opt)).word());
    // After a name of odd length, every byte falls in the other half of a checksum word.
    let after_name = after_name.word().rotate_left(8 * (asked.name_len & 1));
    let sum = bytemuck::must_cast::<_, [u32; 5]>(*headers)
        .into_iter()
        .fold(Sum::default(), Sum::plus)
        .plus(after_name);
    let sum = sum.plus(Sum::of::<64>(bytemuck::must_cast_ref(&scratch.query.echoed_name)).word());
    // Zero would mean that there is no checksum.
    headers[3] = match sum.plus_pseudo_header(&scratch.target, len).field() {
        0 => u16::MAX,
        field => field,
    };

    answer::reshape(skb, &mut scratch.buffer, &scratch.target, l3, len)?;
    let l4 = skb.len() - len;
    skb.store_some(l4, scratch.buffer.bytes(), HEADERS_LEN)?;
    let name = bytemuck::must_cast_ref::<_, [u8; 256]>(&scratch.query.echoed_name);
    skb.store_some(l4 + HEADERS_LEN, name, asked.name_len)?;
    let tail_at = l4 + HEADERS_LEN + asked.name_len;
    skb.store_summed(tail_at, &asked.tail)?;
    if let Some(set) = records.filter(|set| set.len != 0) {
        skb.store_some::<RECORDS_LEN>(
            tail_at + 4,
            bytemuck::must_cast_ref(&set.bytes),
            set.len.into(),
        )?;
    }
    if opt_len != 0 {
        skb.store_some::<OPT_ROOM>(
            skb.len() - opt_len,
            bytemuck::must_cast_ref(&asked.opt),
            opt_len,
        )?;
    }
    Ok(())
}

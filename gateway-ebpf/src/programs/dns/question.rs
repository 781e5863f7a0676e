//! Reading a query's one question. Whatever is unusual is refused, and so goes on untouched.

use byway_ebpf::{
    dns::{OPT_LEN, record_type},
    reason::Reason,
};

use super::Query;
use crate::{
    skb::{Skb, repeat},
    work::{self, Work},
};

const HEADER_LEN: u32 = 12;
const MAX_NAME_LEN: u32 = 255;
const MAX_LABEL_LEN: u8 = 63;
const CLASS_INTERNET: u16 = 1;
/// A response, any opcode but a query, or truncated.
const NOT_A_QUERY: u16 = 0xfa00;

#[inline(never)]
pub fn read(skb: Skb, work: &mut Work) -> Result<(), Reason> {
    let query = &mut work.query;
    let name_at = work.packet.l4 + 8 + HEADER_LEN;
    skb.load(name_at - HEADER_LEN, &mut query.asked.header)?;
    let [_, flags, questions, answers, authorities, additionals] = query.asked.header;
    if u16::from_be(flags) & NOT_A_QUERY != 0
        || u16::from_be(questions) != 1
        || answers | authorities != 0
        || u16::from_be(additionals) > 1
    {
        return Err(Reason::Malformed);
    }
    skb.load_some(
        name_at,
        &mut query.asked.name,
        (skb.len() - name_at).min(256),
    )?;
    (query.cursor, query.labels, query.asked.name_len) = (0, 0, 0);
    repeat(128, &mut &mut *query, pass_label);
    if query.asked.name_len < 3 {
        return Err(Reason::Malformed);
    }
    // This also shows that the whole name was in the packet, and none of it left from an earlier one.
    let tail_at = name_at + query.asked.name_len;
    skb.load(tail_at, &mut query.asked.tail)?;
    if u16::from_be(query.asked.tail[1]) != CLASS_INTERNET {
        return Err(Reason::Malformed);
    }
    query.asked.udp_payload = 0;
    if query.asked.header[5] != 0 {
        let mut opt = [0u8; OPT_LEN];
        skb.load(tail_at + 4, &mut opt)?;
        let [
            owner,
            type_high,
            type_low,
            size_high,
            size_low,
            _,
            version,
            ..,
        ] = opt;
        if owner | version != 0 || u16::from_be_bytes([type_high, type_low]) != record_type::OPT {
            return Err(Reason::Malformed);
        }
        query.asked.udp_payload = u16::from_be_bytes([size_high, size_low]).max(512).into();
    }
    make_key(query, query.labels)
}

extern "C" fn pass_label(_: u64, query: &mut &mut Query) -> u64 {
    let len = query.asked.name[work::byte_index(query.cursor)];
    if query.cursor >= MAX_NAME_LEN || len > MAX_LABEL_LEN {
        return 1;
    }
    query.label_starts[work::byte_index(query.labels)] = query.cursor as u8;
    query.cursor += 1 + u32::from(len);
    if len == 0 {
        query.asked.name_len = query.cursor;
        return 1;
    }
    query.labels += 1;
    0
}

/// Makes the key for the first `labels` labels of the name.
#[inline(never)]
pub fn make_key(query: &mut Query, labels: u32) -> Result<(), Reason> {
    query.text_len = u32::from(query.label_starts[work::byte_index(labels)]).saturating_sub(1);
    (query.labels, query.hash, query.is_refused) = (labels, 0, 0);
    query.cursor = query.label_starts[1].into();
    work::clear(&mut query.key);
    query.key.name.bits = 8 * (query.text_len + 1);
    repeat(query.text_len, &mut &mut *query, copy_byte);
    if query.is_refused == 0 {
        Ok(())
    } else {
        Err(Reason::Malformed)
    }
}

extern "C" fn copy_byte(index: u64, query: &mut &mut Query) -> u64 {
    let at = index as u32 + 1;
    let mut byte = query.asked.name[work::byte_index(at)];
    if at == query.cursor {
        query.cursor += 1 + u32::from(byte);
        byte = b'.';
    } else if byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_' {
        byte = byte.to_ascii_lowercase();
    } else {
        query.is_refused = 1;
        return 1;
    }
    query.key.name.reversed[work::byte_index(query.text_len.wrapping_sub(at))] = byte;
    query.hash = (query.hash ^ u64::from(byte)).wrapping_mul(0x0000_0100_0000_01b3);
    0
}

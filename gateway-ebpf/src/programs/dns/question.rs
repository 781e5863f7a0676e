//! Reading a query's one question. An unusual query goes on untouched, and its response is checked.
//!
//! Every query on the node pays for this. So it makes one helper call, goes by words, and has plain
//! loops: under the mitigations for Spectre, each return from a callback costs as much as a word.

use byway_ebpf::{
    dns::{OPT_LEN, record_type},
    reason::Reason,
};

use crate::common::{
    records::{MESSAGE_LEN, Query},
    scratch,
    scratch::Scratch,
    skb::Skb,
};

pub const HEADER_LEN: usize = 12;
const TAIL_LEN: usize = 4;
const MAX_NAME_LEN: u32 = 255;
const MAX_LABELS: u32 = 127;
pub const MAX_LABEL_LEN: u8 = 63;
pub const CLASS_INTERNET: u16 = 1;
/// A response, any opcode but a query, or truncated.
const NOT_A_QUERY: u16 = 0xfa00;
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

#[inline(never)]
pub fn read(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let query = &mut scratch.query;
    let start = scratch.packet.l4 + 8;
    let len = skb.len().wrapping_sub(start).min(MESSAGE_LEN as u32);
    let message = bytemuck::must_cast_mut::<_, [u8; MESSAGE_LEN]>(&mut query.message);
    skb.load_some(start, message, len)?;

    let [first, second, ..] = query.message;
    let [header @ .., _, _] = bytemuck::must_cast::<_, [u16; 8]>([first, second]);
    let [_, flags, questions, answers, authorities, additionals] = header;
    if u16::from_be(flags) & NOT_A_QUERY != 0
        || u16::from_be(questions) != 1
        || answers | authorities != 0
        || u16::from_be(additionals) > 1
    {
        return Err(Reason::Malformed);
    }
    query.asked.header = header;
    mark_labels(query)?;
    read_tail(query, len)?;
    make_key(query, scratch::fresh(&query.labels))
        .then_some(())
        .ok_or(Reason::Malformed)
}

/// Notes where each label starts, and turns the name into text with zeros before it.
#[inline(always)]
fn mark_labels(query: &mut Query) -> Result<(), Reason> {
    let message = bytemuck::must_cast_mut::<_, [u8; MESSAGE_LEN]>(&mut query.message);
    let mut cursor = 0;
    for label in 0..=MAX_LABELS {
        let at = HEADER_LEN + scratch::byte_index(cursor);
        let len = message[at];
        if cursor >= MAX_NAME_LEN || len > MAX_LABEL_LEN {
            break;
        }
        query.label_starts[scratch::byte_index(label)] = cursor as u8;
        if len == 0 {
            (query.labels, query.asked.name_len) = (label, cursor + 1);
            clear_before_name(query);
            return Ok(());
        }
        message[at] = b'.';
        cursor += 1 + u32::from(len);
    }
    Err(Reason::Malformed)
}

#[inline(always)]
pub fn clear_before_name(query: &mut Query) {
    query.message[0] = 0;
    query.message[1] &= u64::from_ne_bytes([0, 0, 0, 0, 0, !0, !0, !0]);
}

/// Reads what follows the name, in a message of `len` bytes.
#[inline(always)]
fn read_tail(query: &mut Query, len: u32) -> Result<(), Reason> {
    let name_len = scratch::fresh(&query.asked.name_len);
    let has_opt = query.asked.header[5] != 0;
    // Beyond `len` lies what is left of an earlier message.
    let end = name_len + (HEADER_LEN + TAIL_LEN) as u32 + u32::from(has_opt) * OPT_LEN as u32;
    if name_len < 3 || end > len {
        return Err(Reason::Malformed);
    }
    let tail = word_at::<HEADER_LEN>(query, name_len);
    let [kind, class, ..] = bytemuck::must_cast::<_, [u16; 4]>(tail);
    if u16::from_be(class) != CLASS_INTERNET {
        return Err(Reason::Malformed);
    }
    (query.asked.tail, query.asked.udp_payload) = ([kind, class], 0);
    if has_opt {
        let opt = word_at::<{ HEADER_LEN + TAIL_LEN }>(query, name_len).to_ne_bytes();
        let [
            owner,
            type_high,
            type_low,
            size_high,
            size_low,
            _,
            version,
            _,
        ] = opt;
        if owner | version != 0 || u16::from_be_bytes([type_high, type_low]) != record_type::OPT {
            return Err(Reason::Malformed);
        }
        query.asked.udp_payload = u16::from_be_bytes([size_high, size_low]).max(512).into();
    }
    Ok(())
}

scratch::verified_once! {
    /// Makes the key for the first `labels` labels of the name, and returns whether that is a host name.
    pub fn make_key(query: &mut Query, labels: u32) -> bool {
        let text_len = u32::from(query.label_starts[scratch::byte_index(labels)]).saturating_sub(1);
        scratch::clear(&mut query.key);
        (query.labels, query.key.name.bits) = (labels, 8 * (text_len + 1));
        let (mut hash, mut host_bytes) = (0u64, 0);
        for index in 0..32 {
            // The eight bytes that end where the rest of the text does.
            let rest = text_len.wrapping_sub(8 * index as u32);
            let word = word_at::<{ HEADER_LEN + 1 - 8 }>(query, rest).swap_bytes();
            let word = word | marks(word, b'A', b'Z') << 5;
            let allowed = marks(word, b'a', b'z')
                | marks(word, b'0', b'9')
                | marks(word, b'-', b'-')
                | marks(word, b'_', b'_');
            host_bytes += (allowed.wrapping_mul(EACH_BYTE) >> 56) as u32;
            hash = (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            bytemuck::must_cast_mut::<_, [u64; 34]>(&mut query.key)[2 + index] = word;
            if rest <= 8 {
                break;
            }
        }
        query.hash = hash;
        // The only other bytes may be the dots between labels.
        host_bytes + labels == text_len + 1
    }
}

/// One in each byte that lies in `first..=last`, which are ASCII, and zero in the others.
#[inline(always)]
fn marks(word: u64, first: u8, last: u8) -> u64 {
    let low = word & (0x7f * EACH_BYTE);
    let from_first = low + u64::from(0x80 - first) * EACH_BYTE;
    let past_last = low + u64::from(0x7f - last) * EACH_BYTE;
    (from_first & !(past_last | word)) >> 7 & EACH_BYTE
}

/// The message's eight bytes from `BASE`, plus the low byte of `index`.
#[inline(always)]
fn word_at<const BASE: usize>(query: &Query, index: u32) -> u64 {
    const { assert!(BASE + 255 + 8 <= MESSAGE_LEN) };
    let message = bytemuck::must_cast_ref::<_, [u8; MESSAGE_LEN]>(&query.message);
    let from = message[BASE + scratch::byte_index(index)..].as_ptr();
    // SAFETY: the assertion keeps all eight bytes inside `message`.
    unsafe { scratch::read_unaligned(from) }
}

//! Finding the first routed name in a response: its question, an alias, or the owner of glue.

use byway_ebpf::{
    address::Address,
    dns::{EVERY_ROUTE, digest, lookup, record_type},
    routing::action,
};

use super::{
    query,
    question::{self, CLASS_INTERNET, HEADER_LEN, MAX_LABEL_LEN},
};
use crate::common::{
    records::{HEAD_LEN, MESSAGE_LEN, PREFIX_LEN, READ_LEN},
    scratch,
    scratch::Scratch,
    skb::repeat,
};

pub mod finding {
    pub const NOTHING: u32 = 0;
    /// A name on the way is meant to go direct, so what it leads to does not count.
    pub const DIRECT: u32 = 1;
    pub const QUESTION: u32 = 2;
    pub const ALIAS: u32 = 3;
    /// The address of an SRV or MX record's target.
    pub const GLUE: u32 = 4;
    /// Whether the name is routed depends on the pod, which is not identified.
    pub const UNDECIDED: u32 = 5;
    /// A routed name with characters that no host name has.
    pub const ODD_NAME: u32 = 6;
}

/// The bits that say "response" and give the opcode.
const KIND_OF_MESSAGE: u16 = 0xf800;
const QUERY: u16 = 0;
const RESPONSE: u16 = 0x8000;
const MOST_RECORDS: u32 = 512;
/// Labels and pointers. More can only be a loop.
const MOST_STEPS: u32 = 256;
const POINTER: u8 = 0xc0;
/// Type, class, TTL and the length of the data.
const FIXED_LEN: u32 = 10;

/// The message's eight bytes from `at`.
#[inline(always)]
fn word(scratch: &Scratch, at: u32) -> u64 {
    word_at(scratch, scratch::index_below::<READ_LEN>(at))
}

#[inline(always)]
fn word_at(scratch: &Scratch, index: usize) -> u64 {
    let bytes = bytemuck::must_cast_ref::<_, [u8; READ_LEN + HEAD_LEN]>(&scratch.dns.message.bytes);
    let from = bytes[PREFIX_LEN + index..][..8].as_ptr();
    // SAFETY: the slice has these eight bytes.
    unsafe { scratch::read_unaligned(from) }
}

#[inline(always)]
fn count(scratch: &Scratch, section: usize) -> u32 {
    u16::from_be(scratch.query.asked.header[3 + section]).into()
}

#[inline(always)]
pub fn has_read_every_answer(scratch: &Scratch) -> bool {
    scratch.dns.scan.records_read >= count(scratch, 0)
}

scratch::verified_once! {
    /// Reads the first `walk.read_len` bytes of the message. Returns whether it has found a routed
    /// name, which is then in `query.key`.
    pub fn find_routed_name(_scratch: &mut Scratch) -> bool {
        // The same memory. Linux 6.1 takes no map's key from a global function's argument.
        let Some(scratch) = Scratch::of_last_hook() else {
            return false;
        };
        if read_question(scratch, RESPONSE) {
            let kind = query::kind(&scratch.query);
            if query::leads_to_address(kind) || matches!(kind, record_type::SRV | record_type::MX) {
                let records = count(scratch, 0) + count(scratch, 1) + count(scratch, 2);
                repeat(1 + records.min(MOST_RECORDS), &mut &mut *scratch, read_entry);
            }
        }
        scratch.dns.scan.finding > finding::DIRECT
    }
}

/// Returns whether it is a query for a host name, whose key is then in `query.key`.
#[inline(always)]
pub fn query(scratch: &mut Scratch) -> bool {
    read_question(scratch, QUERY) && spell(scratch, HEADER_LEN as u32) && {
        let labels = scratch::fresh(&scratch.query.labels);
        question::make_key(&mut scratch.query, labels)
    }
}

/// Reads all but the name.
#[inline(always)]
fn read_question(scratch: &mut Scratch, kind_of_message: u16) -> bool {
    scratch::clear(&mut scratch.dns.scan);
    (scratch.dns.scan.shortest_ttl, scratch.dns.scan.at) = (u32::MAX, HEADER_LEN as u32);
    let [header @ .., _, _] =
        bytemuck::must_cast::<_, [u16; 8]>([word_at(scratch, 0), word_at(scratch, 8)]);
    scratch.query.asked.header = header;
    if u16::from_be(header[1]) & KIND_OF_MESSAGE != kind_of_message || u16::from_be(header[2]) != 1
    {
        return false;
    }
    repeat(MOST_STEPS, &mut &mut *scratch, skip_label);
    let at = scratch::fresh(&scratch.dns.scan.at);
    let [kind, class, ..] = bytemuck::must_cast::<_, [u16; 4]>(word(scratch, at));
    (scratch.query.asked.tail, scratch.dns.scan.at) = ([kind, class], at + 4);
    scratch.dns.scan.is_name_whole != 0
        && at + 4 <= scratch.dns.walk.read_len
        && u16::from_be(class) == CLASS_INTERNET
}

/// Leaves the name at `at` as the parser of queries would: as text with zeros before it.
#[inline(always)]
fn spell(scratch: &mut Scratch, at: u32) -> bool {
    let scan = &mut scratch.dns.scan;
    (
        scan.cursor,
        scan.name_len,
        scan.is_name_whole,
        scratch.query.labels,
    ) = (at, 0, 0, 0);
    repeat(MOST_STEPS, &mut &mut *scratch, copy_label);
    question::clear_before_name(&mut scratch.query);
    scratch.dns.scan.is_name_whole != 0 && scratch.query.labels != 0
}

/// For the name that was just spelt.
#[inline(always)]
fn consider(scratch: &mut Scratch) {
    let labels = scratch::fresh(&scratch.query.labels);
    let is_odd = !question::make_key(&mut scratch.query, labels);
    query::look_up(&mut scratch.query);
    let rule = query::has_views(&scratch.query)
        .then(|| query::rule(scratch))
        .flatten();
    let (scan, excepted_by) = (&mut scratch.dns.scan, scratch.query.pattern.excepted_by);
    if scan.place == finding::QUESTION {
        scan.question_hash = scratch.query.hash;
    }
    let is_meant = |route: u64| route != 0 && route != scan.excepted_by;
    match rule.filter(|it| is_meant(it.route) && it.lookup & lookup::ONLY_FORWARDED == 0) {
        Some(rule) => {
            scan.finding = match rule.action {
                action::DIRECT => finding::DIRECT,
                action::HOLD => finding::UNDECIDED,
                _ if is_odd => finding::ODD_NAME,
                _ => scan.place,
            };
            (scratch.query.key.view, scan.is_optional) =
                (rule.route, rule.direct_on_failure.into());
        }
        None if excepted_by == EVERY_ROUTE => scan.finding = finding::DIRECT,
        None if excepted_by != 0 => scan.excepted_by = excepted_by,
        None => {}
    }
}

/// The question, and then each record.
extern "C" fn read_entry(index: u64, scratch: &mut &mut Scratch) -> u64 {
    let scratch = &mut **scratch;
    scratch.dns.scan.place = finding::NOTHING;
    if index != 0 {
        if !read_record(scratch) {
            return 1;
        }
    } else if query::leads_to_address(query::kind(&scratch.query)) {
        (scratch.dns.scan.cursor, scratch.dns.scan.place) = (HEADER_LEN as u32, finding::QUESTION);
    }
    let (name, place) = (
        scratch::fresh(&scratch.dns.scan.cursor),
        scratch::fresh(&scratch.dns.scan.place),
    );
    if place != finding::NOTHING
        && scratch.dns.scan.finding == finding::NOTHING
        && spell(scratch, name)
    {
        consider(scratch);
    }
    0
}

/// Returns whether to read on. A name that counts is left in `cursor` and `place`.
#[inline(never)]
fn read_record(scratch: &mut Scratch) -> bool {
    let owner = scratch.dns.scan.at;
    scratch.dns.scan.is_name_whole = 0;
    repeat(MOST_STEPS, &mut &mut *scratch, skip_label);
    let at = scratch::fresh(&scratch.dns.scan.at);
    let [kind, _, ttl_high, ttl_low] =
        bytemuck::must_cast::<_, [u16; 4]>(word(scratch, at)).map(u16::from_be);
    let (data, data_len) = (
        at + FIXED_LEN,
        u32::from(u16::from_be(word(scratch, at + 8) as u16)),
    );
    if scratch.dns.scan.is_name_whole == 0 || data + data_len > scratch.dns.walk.read_len {
        return false;
    }
    let position = scratch.dns.scan.records_read;
    (scratch.dns.scan.at, scratch.dns.scan.records_read) = (data + data_len, position + 1);
    let asked = query::kind(&scratch.query);
    let is_address = matches!(kind, record_type::A | record_type::AAAA);
    let (name, place) = if !query::leads_to_address(asked) {
        if !is_address {
            return true;
        }
        (owner, finding::GLUE)
    } else if position >= count(scratch, 0) {
        return false;
    } else {
        let ttl = u32::from(ttl_high) << 16 | u32::from(ttl_low);
        let address = match word(scratch, data) {
            first if kind == record_type::A => Address::from_v4(first as u32),
            first => Address(first, word(scratch, data + 8)),
        };
        let scan = &mut scratch.dns.scan;
        (scan.longest_ttl, scan.shortest_ttl) =
            (scan.longest_ttl.max(ttl), scan.shortest_ttl.min(ttl));
        if kind != record_type::CNAME {
            scan.others += 1;
            scan.digest = scan
                .digest
                .wrapping_add(if is_address { digest(address) } else { 0 });
            return true;
        }
        scan.aliases += 1;
        (data, finding::ALIAS)
    };
    (scratch.dns.scan.cursor, scratch.dns.scan.place) = (name, place);
    true
}

extern "C" fn skip_label(_: u64, scratch: &mut &mut Scratch) -> u64 {
    let len = word(scratch, scratch.dns.scan.at) as u8;
    let scan = &mut scratch.dns.scan;
    scan.at += if len >= POINTER {
        2
    } else {
        1 + u32::from(len)
    };
    scan.is_name_whole = (len == 0 || len >= POINTER).into();
    scan.is_name_whole.into()
}

/// Spells the name at `cursor` out in `query.message`, where a question's would be.
extern "C" fn copy_label(_: u64, scratch: &mut &mut Scratch) -> u64 {
    let (cursor, name_len) = (scratch.dns.scan.cursor, scratch.dns.scan.name_len);
    let [len, low, ..] = word(scratch, cursor).to_ne_bytes();
    if cursor >= scratch.dns.walk.read_len || name_len >= 255 {
        return 1;
    }
    if len >= POINTER {
        scratch.dns.scan.cursor = u16::from_be_bytes([len & !POINTER, low]).into();
        return 0;
    }
    if len > MAX_LABEL_LEN {
        return 1;
    }
    let (from, to) = (
        scratch::index_below::<READ_LEN>(cursor),
        HEADER_LEN + scratch::byte_index(name_len),
    );
    // The longest label with its length. What follows a shorter one is written over.
    for index in 0..8 {
        let word = word_at(scratch, from + 8 * index);
        let name = bytemuck::must_cast_mut::<_, [u8; MESSAGE_LEN]>(&mut scratch.query.message);
        // SAFETY: the slice has these eight bytes.
        unsafe { scratch::write_unaligned(name[to + 8 * index..][..8].as_mut_ptr(), word) };
    }
    let query = &mut scratch.query;
    bytemuck::must_cast_mut::<_, [u8; MESSAGE_LEN]>(&mut query.message)[to] = b'.';
    query.label_starts[scratch::byte_index(query.labels)] = name_len as u8;
    query.labels += u32::from(len != 0);
    let (scan, step) = (&mut scratch.dns.scan, 1 + u32::from(len));
    (scan.cursor, scan.name_len) = (cursor + step, name_len + step);
    scan.is_name_whole = (len == 0).into();
    scan.is_name_whole.into()
}

//! The OPT record of a response, which echoes the query's DO bit and its cookie.
//!
//! Once a server has sent it a cookie, a client throws away every answer that lacks one (RFC 7873).

use byway_ebpf::{
    dns::{COOKIE, FULL_COOKIE, OPT_LEN, OPT_ROOM, UDP_PAYLOAD, record_type},
    reason::Reason,
};

use super::question::HEADER_LEN;
use crate::common::{scratch, scratch::Scratch, skb::Skb};

const DNSSEC_OK: u8 = 0x80;
const OPTIONS_READ: usize = 4;
/// The code and the length.
const OPTION_HEADER_LEN: u32 = 4;

#[inline(never)]
pub fn prepare(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let asked = &mut scratch.query.asked;
    scratch::clear(&mut asked.opt);
    asked.opt_len = 0;
    if asked.udp_payload == 0 {
        return Ok(());
    }
    let mut at = scratch.packet.l4 + 8 + HEADER_LEN as u32 + asked.name_len + 4;
    let opt = bytemuck::must_cast_mut::<_, [u8; OPT_ROOM]>(&mut asked.opt);
    let (fixed, options) = opt
        .split_first_chunk_mut::<OPT_LEN>()
        .ok_or(Reason::Malformed)?;
    let options: &mut [u8; OPT_ROOM - OPT_LEN] = options.try_into().or(Err(Reason::Malformed))?;
    skb.load(at, fixed)?;
    at += OPT_LEN as u32;
    let end = at + u32::from(u16::from_be_bytes([fixed[9], fixed[10]]));
    let ([high, low], flags) = (UDP_PAYLOAD.to_be_bytes(), fixed[7] & DNSSEC_OK);
    *fixed = [
        0,
        0,
        record_type::OPT as u8,
        high,
        low,
        0,
        0,
        flags,
        0,
        0,
        0,
    ];
    asked.opt_len = OPT_LEN as u64;
    for _ in 0..OPTIONS_READ {
        let mut header = [0u16; 2];
        if at >= end || skb.load(at, &mut header).is_err() {
            break;
        }
        let [code, len] = header.map(u16::from_be);
        let whole = OPTION_HEADER_LEN + u32::from(len);
        if code == COOKIE && FULL_COOKIE.contains(&len.into()) {
            // A failed load leaves zeros.
            if skb.load_some(at, options, whole).is_ok() {
                fixed[10] = whole as u8;
                asked.opt_len += u64::from(whole);
            }
            break;
        }
        at += whole;
    }
    Ok(())
}

//! Keeping a pod from the firewall's verdict on the last holder of its address.
//!
//! A flow's SYN leaves a conntrack entry that is never answered, and lasts two minutes. A firewall
//! may keep its verdict there. The agent deletes such entries when an address changes hands; this
//! covers the time before that, and without an agent.

use byway_ebpf::reason::Reason;

use crate::common::{
    maps::{ADMISSIONS, SECOND, entry},
    scratch::Scratch,
};

const LIFETIME_SECONDS: u64 = 120;

/// For a SYN at an uplink that becomes a flow round the stack. Its tuple there stands for the entry.
#[inline(always)]
pub fn note_entry(scratch: &Scratch) {
    if scratch.packet.is_syn() {
        let until = scratch.now / SECOND + LIFETIME_SECONDS;
        let sender = u64::from(scratch.ticket.origin.generation) << 32 | until;
        let _ = ADMISSIONS.insert(&scratch.packet.tuple, &sender, 0);
    }
}

/// Fails for a SYN that has passed the firewall by another pod's entry. The answer to that failure
/// ends the entry, so the next try is judged afresh.
#[inline(never)]
pub fn check_entry(scratch: &Scratch, generation: u32) -> Result<(), Reason> {
    let tuple = &scratch.packet.tuple;
    let noted = entry(ADMISSIONS.get_ptr_mut(tuple)).map_or(0, |noted| *noted);
    if (noted >> 32) as u32 == generation || u64::from(noted as u32) < scratch.now / SECOND {
        return Ok(());
    }
    let _ = ADMISSIONS.remove(tuple);
    Err(Reason::StaleConntrack)
}

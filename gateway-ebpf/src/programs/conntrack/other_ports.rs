//! Counting UDP answers from another port than the one that was dialled, which no flow can deliver.

use byway_ebpf::{
    flow::{side, slot},
    reason::Reason,
};

use super::flows;
use crate::common::{
    maps::{NEW_UDP_FLOWS, entry},
    packet::Kind,
    scratch,
    scratch::Scratch,
    verdict,
};

/// For the flow that has just been made from `scratch.draft`.
#[inline(always)]
pub fn expect(scratch: &mut Scratch) {
    if scratch.packet.kind == Kind::Udp {
        scratch.key = scratch.draft.translated.reversed(side::REPLY);
        scratch.key.source_port = 0;
        let _ = NEW_UDP_FLOWS.insert(&scratch.key, &scratch.slot, 0);
    }
}

/// For a packet that has no flow. It goes on to the node, since it may be for a NodePort after all.
#[inline(never)]
pub fn count(scratch: &mut Scratch) {
    if scratch.packet.kind != Kind::Udp || scratch.device.has_flows == 0 {
        return;
    }
    scratch::copy(&scratch.packet.tuple, &mut scratch.key);
    (scratch.key.source_port, scratch.key.side) = (0, side::REPLY);
    let flow = entry(NEW_UDP_FLOWS.get_ptr_mut(&scratch.key)).and_then(|slot| flows::at(*slot));
    if flow.is_some_and(|flow| {
        flow.state == slot::LIVE
            && flow.received == 0
            && flow.translated.source_port == scratch.key.destination_port
    }) {
        verdict::discard(Reason::OtherPort);
        scratch.never_repeat();
    }
}

//! Vouching for the pods that dial the explicit proxy, which cannot see the interface that they came by.

use byway_ebpf::relay::{DOOR_SERVICE_PORT, SynRecord};

use crate::{
    common::{
        maps::{SYN_RECORDS, setting},
        packet::Packet,
        scratch::Scratch,
        skb::Skb,
    },
    policy::sender,
};

#[inline(always)]
pub fn is_for_door(packet: &Packet) -> bool {
    let (door, dialled) = (setting!(door_port), packet.tuple.destination_port);
    door != 0 && packet.is_syn() && (dialled == door || dialled == DOOR_SERVICE_PORT)
}

#[inline(never)]
pub fn record_syn(skb: Skb, scratch: &mut Scratch) {
    let Some(source) = sender::verified_source(skb, scratch) else {
        return;
    };
    let tuple = &scratch.packet.tuple;
    let syn_record = SynRecord {
        source: tuple.source,
        sequence: u32::from_be(scratch.packet.transport.sequence),
        port: tuple.source_port,
        family: tuple.family.into(),
    };
    let _ = SYN_RECORDS.insert(&syn_record, &source.generation, 0);
}

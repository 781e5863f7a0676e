//! Vouching for the pods that dial the agent's door, which cannot see the interface that they came by.

use byway_ebpf::relay::{DOOR_SERVICE_PORT, Knock};

use crate::{
    maps::{KNOCKS, setting},
    packet::Packet,
    pod,
    skb::Skb,
    work::Work,
};

#[inline(always)]
pub fn is_knock(packet: &Packet) -> bool {
    let (door, dialled) = (setting!(door_port), packet.tuple.destination_port);
    door != 0 && packet.is_syn() && (dialled == door || dialled == DOOR_SERVICE_PORT)
}

#[inline(never)]
pub fn note_knock(skb: Skb, work: &mut Work) {
    let Some(source) = pod::verified_source(skb, work) else {
        return;
    };
    let tuple = &work.packet.tuple;
    let knock = Knock {
        source: tuple.source,
        sequence: u32::from_be(work.packet.transport.sequence),
        port: tuple.source_port,
        family: tuple.family.into(),
    };
    let _ = KNOCKS.insert(&knock, &source.generation, 0);
}

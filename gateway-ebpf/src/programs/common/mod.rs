//! What every hook needs: the packet, the maps and the scratch memory.

pub mod answer;
pub mod atomic;
pub mod checksum;
pub mod flow_events;
pub mod likely;
pub mod liveness_socket;
pub mod maps;
pub mod packet;
pub mod plain;
pub mod records;
pub mod scratch;
pub mod skb;
pub mod tick;
pub mod verdict;

//! Which pod is behind a connection to the explicit proxy.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use byway_ebpf::{address::family, relay::SynRecord};

use crate::typed::Plain;

#[derive(Clone)]
pub struct SynRecords(Arc<HashMap<MapData, Plain<SynRecord>, u32>>);

impl SynRecords {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(Arc::new(map.try_into()?)))
    }

    /// The generation of the pod on whose own interface that SYN was seen. Nobody else knows its
    /// sequence number, so a forged address gets `None`.
    pub fn who(&self, peer: SocketAddr, sequence: u32) -> Option<u32> {
        let address = peer.ip().to_canonical();
        let syn_record = SynRecord {
            source: address.into(),
            sequence,
            port: peer.port(),
            family: family::of(address).into(),
        };
        self.0.get(&Plain(syn_record), 0).ok()
    }
}

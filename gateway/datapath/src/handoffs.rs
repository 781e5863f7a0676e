//! The DNS messages that the kernel hands to the agent.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use byway_ebpf::dns::{Handoff, LIVENESS_SOCKET};
use rustix::net::{AddressFamily, SocketType, bind, socket, sockopt};
use tokio::io::{Interest, unix::AsyncFd};

/// While it exists, the programs take the agent to be alive. Nothing is ever read from it.
pub struct LivenessSocket(UdpSocket);

impl LivenessSocket {
    pub fn light() -> Result<Self> {
        let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        // It then works with the loopback device down too.
        sockopt::set_ip_freebind(&socket, true)?;
        let address = SocketAddrV4::new(Ipv4Addr::from(LIVENESS_SOCKET), 0);
        bind(&socket, &address).context("cannot bind a loopback socket")?;
        Ok(Self(socket.into()))
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }
}

pub struct Handoffs(AsyncFd<RingBuf<MapData>>);

impl Handoffs {
    pub(super) fn new(map: Map) -> Result<Self> {
        // SAFETY: the ring owns its descriptor, and keeps it for as long as it lives.
        let ring =
            unsafe { AsyncFd::register_with_interest(RingBuf::try_from(map)?, Interest::READABLE) };
        Ok(Self(ring.map_err(io::Error::from)?))
    }

    /// Waits for some. Those that the caller has no time for stay in the ring, which bounds them.
    pub async fn next(&mut self) -> io::Result<Vec<(Handoff, Vec<u8>)>> {
        const AT_ONCE: usize = 4096;
        let mut ready = self.0.readable_mut().await?;
        let mut handoffs = Vec::new();
        while handoffs.len() < AT_ONCE {
            let record = ready.get_inner_mut().next();
            let read = |record: &[u8]| {
                let (head, bytes) = record.split_at_checked(size_of::<Handoff>())?;
                Some((bytemuck::pod_read_unaligned(head), bytes.to_vec()))
            };
            let Some(record) = record.map(|it| read(&it)) else {
                ready.clear_ready();
                break;
            };
            handoffs.extend(record);
        }
        Ok(handoffs)
    }
}

//! Copies of the queries that reach a host.

use std::{iter, net::UdpSocket};

use socket2::{Protocol, Type};

use crate::lab::{Dual, Family, Host};

const UDP_HEADER_LENGTH: usize = 8;

/// Raw sockets get a datagram before its server does, so a query is here before its reply is back.
pub struct Tap([(Family, UdpSocket); 2]);

impl Tap {
    pub fn new(host: &Host) -> Self {
        Self(Family::BOTH.map(|family| {
            let socket = host.socket(family, Type::from(libc::SOCK_RAW), Some(Protocol::UDP));
            socket.set_nonblocking(true).expect("a mode");
            (family, socket.into())
        }))
    }

    /// What `sender` has sent to UDP port 53 since the last call. Others' queries are discarded.
    pub fn take(&self, sender: Dual) -> Vec<Vec<u8>> {
        let mut queries = Vec::new();
        for (family, socket) in &self.0 {
            let packets = iter::from_fn(|| {
                let mut packet = vec![0; 2048];
                let (length, from) = socket.recv_from(&mut packet).ok()?;
                packet.truncate(length);
                Some((packet, from.ip()))
            });
            for (packet, from) in packets {
                let datagram = match family {
                    Family::V4 => &packet[usize::from(packet[0] & 0xf) * 4..],
                    Family::V6 => &packet[..],
                };
                if from == sender.of(*family) && datagram[2..4] == [0, 53] {
                    queries.push(datagram[UDP_HEADER_LENGTH..].to_vec());
                }
            }
        }
        queries
    }
}

//! Whether the node's firewall lets the relay's connections in.
//!
//! A SYN is made to arrive on the relay's device, as a flow's would, for a listener that drops it in
//! a socket filter. The socket's count of drops shows that it came through netfilter. Nothing is
//! answered, so the hooks see no packet of a flow that they do not know.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use byway_config::problem::Problem;
use byway_core::{
    codes::{self, warning},
    endpoints::network::RELAY,
};
use byway_ebpf::{
    address::family,
    relay::{self, host},
};
use etherparse::PacketBuilder;
use socket2::{Domain, SockFilter, Socket, Type};

/// One lost packet is not enough.
const MOST_LOST: u8 = 2;
const FIRST_SOURCE_PORT: u16 = 1024;
const TTL: u8 = 64;

/// The IP families that pods use, by whether the firewall lets them in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Input {
    pub blocked: Vec<u8>,
    pub has_open_family: bool,
}

impl Input {
    /// Why no proxy exit can be used.
    pub fn trouble(&self) -> Option<Problem> {
        self.blockage().filter(|_| !self.has_open_family)
    }

    /// The same, where the other family still works.
    pub fn warning(&self) -> Option<Problem> {
        self.blockage().filter(|_| self.has_open_family)
    }

    fn blockage(&self) -> Option<Problem> {
        let describe = |family: &u8| {
            let name = if *family == family::V4 {
                "IPv4"
            } else {
                "IPv6"
            };
            let length = relay::prefix_len(*family);
            let network = relay::address(*family, 0).to_ip(*family);
            (name, format!("{network}/{length}"))
        };
        let (names, ranges): (Vec<_>, Vec<_>) = self.blocked.iter().map(describe).unzip();
        let (names, ranges, device) = (names.join(" and "), ranges.join(" and "), RELAY.far);
        let message = format!(
            "the node's firewall drops the {names} connections that byway hands to its relay"
        );
        let fix = format!(
            "accept TCP from {ranges} on the interface {device}, in the INPUT chain or the CNI's host policy"
        );
        (!names.is_empty()).then(|| warning(codes::RELAY_BLOCKED, message).with_fix(fix))
    }
}

/// For one IP family.
pub struct InputCheck {
    family: u8,
    listener: Socket,
    port: u16,
    /// New for each SYN, which conntrack would otherwise take for the last one.
    source_port: u16,
    /// The listener's drops before the last SYN, if one has been sent.
    arrived: Option<u32>,
    lost: u8,
}

impl InputCheck {
    pub fn open(family: u8) -> io::Result<Self> {
        let any: IpAddr = match family {
            family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let any = SocketAddr::new(any, 0);
        let listener = Socket::new(Domain::for_address(any), Type::STREAM, None)?;
        let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        listener.attach_filter(&[drop_all])?;
        listener.bind_device(Some(RELAY.far.as_bytes()))?;
        listener.bind(&any.into())?;
        listener.listen(1)?;
        let local = listener.local_addr()?.as_socket();
        Ok(Self {
            family,
            port: local.ok_or(io::ErrorKind::InvalidData)?.port(),
            listener,
            source_port: FIRST_SOURCE_PORT,
            arrived: None,
            lost: 0,
        })
    }

    pub fn is_blocked(&self) -> bool {
        self.lost >= MOST_LOST
    }

    /// Notes what became of the last SYN, and has the next one arrive on the relay's device.
    pub fn advance(
        &mut self,
        send: impl FnOnce(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let arrived = drops_of(&self.listener)?;
        match self.arrived.take() {
            Some(before) if before == arrived => self.lost = self.lost.saturating_add(1),
            Some(_) => self.lost = 0,
            None => {}
        }
        self.source_port = self.source_port.wrapping_add(1).max(FIRST_SOURCE_PORT);
        send(&self.syn()?)?;
        self.arrived = Some(arrived);
        Ok(())
    }

    fn syn(&self) -> io::Result<Vec<u8>> {
        let frame = PacketBuilder::ethernet2(relay::MAC, relay::MAC);
        let ends = [host::FIRST_SOURCE, host::RELAY];
        let packet = match ends.map(|it| relay::address(self.family, it).to_ip(self.family)) {
            [IpAddr::V4(from), IpAddr::V4(to)] => frame.ipv4(from.octets(), to.octets(), TTL),
            [IpAddr::V6(from), IpAddr::V6(to)] => frame.ipv6(from.octets(), to.octets(), TTL),
            _ => unreachable!("both are of one family"),
        };
        let (segment, mut bytes) = (packet.tcp(self.source_port, self.port, 0, u16::MAX), vec![]);
        let written = segment.syn().write(&mut bytes, &[]);
        written.map(|()| bytes).map_err(io::Error::other)
    }
}

fn drops_of(socket: &Socket) -> io::Result<u32> {
    let mut counters = [0; 4 * (libc::SK_MEMINFO_DROPS as usize + 1)];
    let read = crate::socket::option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut counters);
    let drops = read
        .and_then(<[u8]>::last_chunk)
        .ok_or_else(io::Error::last_os_error)?;
    Ok(u32::from_ne_bytes(*drops))
}

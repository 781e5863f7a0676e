//! Listing and deleting conntrack entries.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use futures::StreamExt;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload, Nla,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    conntrack::{
        ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Status,
        Tuple,
    },
};
use netlink_proto::{
    ConnectionHandle,
    sys::{self, protocols::NETLINK_NETFILTER},
};
use tokio::task::JoinHandle;

// From linux/netfilter/nfnetlink_conntrack.h. The library exports no names for these.
const IPCTNL_MSG_CT_GET: u8 = 1;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_STATUS_MASK: u16 = 26;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_FLAG_IP_SRC: u32 = 1;
const CTA_PROTO_ICMP_ID: u16 = 4;
const CTA_PROTO_ICMPV6_ID: u16 = 7;

/// False also where conntrack is not loaded, which a request would load.
pub fn has_entries() -> bool {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count")
        .is_ok_and(|count| count.trim() != "0")
}

pub struct Entry {
    pub original: Ends,
    pub reply: Ends,
    is_tcp: bool,
    /// It is read though the request filters by it, since a kernel ignores a filter that it does not know.
    has_reply: bool,
    /// What tells the kernel this entry from all others, also from a later one with its tuple.
    key: Vec<Attribute>,
}

/// As in a flow, a ping's id is the port of the side that asks.
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub struct Ctnetlink {
    handle: ConnectionHandle<NetfilterMessage>,
    connection: JoinHandle<()>,
}

impl Drop for Ctnetlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Ctnetlink {
    pub fn connect() -> io::Result<Self> {
        let (connection, handle, _) = netlink_proto::new_connection(NETLINK_NETFILTER)?;
        Ok(Self {
            handle,
            connection: tokio::spawn(connection),
        })
    }

    /// The wanted entries from `sources` that have seen no reply. The kernel walks its table once
    /// for each family, and sends no entry that has seen one.
    pub async fn unreplied(
        &self,
        sources: &BTreeSet<IpAddr>,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for family in [Family::IPv4, Family::IPv6] {
            let of_family = sources.iter().filter(|it| family_of(**it) == family);
            let mut filter = vec![
                DefaultNla::new(CTA_STATUS, Status::empty().bits().to_be_bytes().into()),
                DefaultNla::new(
                    CTA_STATUS_MASK,
                    Status::SeenReply.bits().to_be_bytes().into(),
                ),
            ];
            match of_family.collect::<Vec<_>>()[..] {
                [] => continue,
                // Not in IPv6, where many kernels invert the comparison of addresses.
                [&source] if source.is_ipv4() => filter.extend(source_filter(source)),
                _ => {}
            }
            let keep = |attributes| {
                let entry = entry_of(attributes).filter(|it| !it.has_reply);
                let entry = entry.filter(|it| sources.contains(&it.original.source.ip()));
                entries.extend(entry.filter(&is_wanted));
            };
            // Only as plain attributes do they keep the nested flag, which the kernel demands of a filter.
            let message = ConntrackMessage::Other {
                message_type: IPCTNL_MSG_CT_GET,
                attributes: filter,
            };
            self.request(family, message, NLM_F_DUMP, keep).await?;
        }
        Ok(entries)
    }

    /// The wanted entries of TCP connections that have seen a reply.
    pub async fn established(&self, is_wanted: impl Fn(&Entry) -> bool) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for family in [Family::IPv4, Family::IPv6] {
            let keep = |attributes| {
                entries.extend(
                    entry_of(attributes).filter(|it| it.is_tcp && it.has_reply && is_wanted(it)),
                )
            };
            self.request(family, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, keep)
                .await?;
        }
        Ok(entries)
    }

    pub async fn delete(&self, entry: Entry) -> io::Result<()> {
        let family = family_of(entry.original.source.ip());
        let message = ConntrackMessage::Delete(entry.key);
        match self.request(family, message, NLM_F_ACK, drop).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    async fn request(
        &self,
        family: Family,
        message: ConntrackMessage,
        flags: u16,
        mut visit: impl FnMut(Vec<Attribute>),
    ) -> io::Result<()> {
        let header = NetfilterHeader::new(family, 0, 0);
        let mut request = NetlinkMessage::from(NetfilterMessage::new(header, message));
        request.header.flags = NLM_F_REQUEST | flags;
        let replies = self.handle.request(request, sys::SocketAddr::new(0, 0));
        let mut replies = replies.map_err(io::Error::other)?;
        while let Some(reply) = replies.next().await {
            match reply.payload {
                NetlinkPayload::InnerMessage(NetfilterMessage {
                    inner: NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)),
                    ..
                }) => visit(attributes),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => {}
            }
        }
        Ok(())
    }
}

fn family_of(address: IpAddr) -> Family {
    match address {
        IpAddr::V4(_) => Family::IPv4,
        IpAddr::V6(_) => Family::IPv6,
    }
}

fn source_filter(source: IpAddr) -> [DefaultNla; 2] {
    let flags = CTA_FILTER_FLAG_IP_SRC.to_ne_bytes().into();
    [
        nest(
            CTA_TUPLE_ORIG,
            Tuple::Ip(vec![IPTuple::SourceAddress(source)]),
        ),
        nest(CTA_FILTER, DefaultNla::new(CTA_FILTER_ORIG_FLAGS, flags)),
    ]
}

fn nest(kind: u16, inner: impl Emitable) -> DefaultNla {
    let mut value = vec![0; inner.buffer_len()];
    inner.emit(&mut value);
    DefaultNla::new(kind | NLA_F_NESTED, value)
}

fn entry_of(attributes: Vec<Attribute>) -> Option<Entry> {
    let (mut original, mut reply, mut key) = (None, None, Vec::new());
    let (mut is_tcp, mut has_reply) = (false, false);
    for attribute in attributes {
        match &attribute {
            Attribute::CtaStatus(status) => has_reply = status.contains(Status::SeenReply),
            Attribute::CtaTupleReply(tuple) => reply = ends_of(tuple, true),
            Attribute::CtaTupleOrig(tuple) => {
                original = ends_of(tuple, false);
                let tcp = ProtoTuple::Protocol(Protocol::Tcp);
                is_tcp = tuple
                    .iter()
                    .any(|it| matches!(it, Tuple::Proto(fields) if fields.contains(&tcp)));
                key.push(attribute);
            }
            Attribute::Other(it) if matches!(it.kind(), CTA_ID | CTA_ZONE) => key.push(attribute),
            _ => {}
        }
    }
    // A deletion with no tuple would flush the table, so there is no entry without one.
    Some(Entry {
        original: original?,
        reply: reply?,
        is_tcp,
        has_reply,
        key,
    })
}

fn ends_of(tuple: &[Tuple], is_reply: bool) -> Option<Ends> {
    let (mut addresses, mut ports) = ([None; 2], [0; 2]);
    for part in tuple {
        match part {
            Tuple::Ip(fields) => {
                for field in fields {
                    match field {
                        IPTuple::SourceAddress(it) => addresses[0] = Some(*it),
                        IPTuple::DestinationAddress(it) => addresses[1] = Some(*it),
                        _ => {}
                    }
                }
            }
            Tuple::Proto(fields) => {
                for field in fields {
                    match field {
                        ProtoTuple::SourcePort(it) => ports[0] = *it,
                        ProtoTuple::DestinationPort(it) => ports[1] = *it,
                        ProtoTuple::Other(it) => {
                            if let Some(id) = ping_id(it) {
                                ports[usize::from(is_reply)] = id;
                            }
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    Some(Ends {
        source: SocketAddr::new(addresses[0]?, ports[0]),
        destination: SocketAddr::new(addresses[1]?, ports[1]),
    })
}

fn ping_id(field: &DefaultNla) -> Option<u16> {
    let mut id = [0; 2];
    let is_id = matches!(field.kind(), CTA_PROTO_ICMP_ID | CTA_PROTO_ICMPV6_ID);
    (is_id && field.value_len() == id.len()).then(|| {
        field.emit_value(&mut id);
        u16::from_be_bytes(id)
    })
}

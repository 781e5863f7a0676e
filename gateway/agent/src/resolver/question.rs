//! A sender's question, and the responses to it.

use std::net::IpAddr;

use byway_core::names::Reply;
use byway_ebpf::dns::{Miss, UDP_PAYLOAD};
use hickory_proto::{
    op::{Edns, Message, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};

#[derive(Clone, Debug)]
pub struct Question {
    /// In lower case, with no trailing dot.
    pub name: String,
    pub(super) query: Query,
    id: u16,
    wants_recursion: bool,
    has_edns: bool,
    max_len: usize,
}

pub struct Response(pub(super) Message);

impl Question {
    pub fn from_miss(miss: &Miss) -> Option<Self> {
        // The kernel has read the OPT record, and passes on only the question.
        let [id, flags, questions, ..] = miss.header;
        let header = [id, flags, questions, 0, 0, 0];
        let name = miss.name.get(..miss.name_len as usize)?;
        let bytes = [
            bytemuck::cast_slice(&header),
            name,
            bytemuck::cast_slice(&miss.tail),
        ]
        .concat();
        let max_len = miss.udp_payload.clamp(512, UDP_PAYLOAD.into()) as usize;
        Some(Self {
            has_edns: miss.udp_payload != 0,
            max_len,
            ..Self::from_stream(&bytes)?
        })
    }

    pub fn from_stream(bytes: &[u8]) -> Option<Self> {
        let message = Message::from_vec(bytes).ok()?;
        let [query] = <[Query; 1]>::try_from(message.queries).ok()?;
        let plain = |label: &[u8]| label.to_ascii_lowercase().escape_ascii().to_string();
        let labels = query.name().iter().map(plain);
        let labels = Vec::from_iter(labels.map(|label| label.replace(['.', '@'], "\\")));
        Some(Self {
            name: labels.join("."),
            query,
            id: message.metadata.id,
            wants_recursion: message.metadata.recursion_desired,
            has_edns: message.edns.is_some(),
            max_len: u16::MAX.into(),
        })
    }

    /// Whether the kernel would have looked at it: only a host name can be routed.
    pub fn is_host_name(&self) -> bool {
        self.name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    }

    /// Or records whose hints could stand in for them.
    pub fn wants_addresses(&self) -> bool {
        use RecordType::{A, AAAA, ANY, HTTPS, SVCB};
        matches!(self.query.query_type(), A | AAAA | HTTPS | SVCB | ANY)
    }

    pub fn response(&self, reply: &Reply) -> Response {
        let mut message = Message::response(self.id, OpCode::Query);
        match reply {
            Reply::Failure => message.metadata.response_code = ResponseCode::ServFail,
            Reply::NoSuchName => message.metadata.response_code = ResponseCode::NXDomain,
            Reply::Addresses(told)
                if matches!(
                    (self.query.query_type(), told.has_failed),
                    (RecordType::A, [true, _]) | (RecordType::AAAA, [_, true])
                ) =>
            {
                message.metadata.response_code = ResponseCode::ServFail
            }
            Reply::Addresses(told) => {
                let data = told.addresses.iter().filter_map(|address| {
                    match (address, self.query.query_type()) {
                        (IpAddr::V4(address), RecordType::A) => Some(RData::A((*address).into())),
                        (IpAddr::V6(address), RecordType::AAAA) => {
                            Some(RData::AAAA((*address).into()))
                        }
                        _ => None,
                    }
                });
                message.answers = data
                    .map(|data| Record::from_rdata(self.query.name().clone(), told.ttl, data))
                    .collect();
            }
        }
        Response(message)
    }

    /// Leaves out the records that do not fit. The response is then marked as truncated only
    /// if `invite_tcp` has arranged for the sender's retry to reach us.
    pub fn encode(&self, response: Response, invite_tcp: impl FnOnce() -> bool) -> Option<Vec<u8>> {
        let mut message = Message::response(self.id, OpCode::Query);
        message.metadata.response_code = response.0.metadata.response_code;
        message.metadata.recursion_desired = self.wants_recursion;
        message.metadata.recursion_available = true;
        message.add_query(self.query.clone());
        // Additional records could hold addresses that no route knows.
        (message.answers, message.authorities) = (response.0.answers, response.0.authorities);
        if self.has_edns {
            let mut edns = Edns::new();
            edns.set_max_payload(UDP_PAYLOAD);
            message.set_edns(edns);
        }
        let mut bytes = message.to_vec().ok()?;
        if bytes.len() > self.max_len {
            message.metadata.truncation = invite_tcp();
            message.authorities.clear();
        }
        while bytes.len() > self.max_len && !message.answers.is_empty() {
            let count = message.answers.len();
            message
                .answers
                .truncate((count * self.max_len / bytes.len()).min(count - 1));
            bytes = message.to_vec().ok()?;
        }
        Some(bytes).filter(|bytes| bytes.len() <= self.max_len)
    }
}

impl Response {
    /// No pod of a headless Service is an alias, so such an answer is `autopath`'s.
    pub fn is_alias(&self) -> bool {
        let first = self.0.answers.first();
        first.is_some_and(|record| record.record_type() == RecordType::CNAME)
    }
}

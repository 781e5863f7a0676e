//! A sender's question, and the responses to it.

use std::net::IpAddr;

use byway_core::names::Reply;
use byway_ebpf::dns::{COOKIE, FULL_COOKIE, Miss, UDP_PAYLOAD};
use hickory_proto::{
    op::{Edns, Message, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType, rdata::opt::EdnsOption},
};

#[derive(Clone, Debug)]
pub struct Question {
    /// In lower case, with no trailing dot.
    pub name: String,
    pub(super) query: Query,
    id: u16,
    wants_recursion: bool,
    checking_disabled: bool,
    /// The response's.
    edns: Option<Edns>,
    max_len: usize,
}

pub struct Response(pub(super) Message);

impl Question {
    pub fn from_miss(miss: &Miss) -> Option<Self> {
        let [id, flags, questions, _, _, additionals] = miss.header;
        let header = [id, flags, questions, 0, 0, additionals];
        let name = miss.name.get(..miss.name_len as usize)?;
        let opt = bytemuck::bytes_of(&miss.opt).get(..miss.opt_len as usize)?;
        let (header, tail) = (bytemuck::bytes_of(&header), bytemuck::bytes_of(&miss.tail));
        let mut question = Self::from_stream(&[header, name, tail, opt].concat())?;
        question.max_len = miss.udp_payload.clamp(512, UDP_PAYLOAD.into()) as usize;
        Some(question)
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
            checking_disabled: message.metadata.checking_disabled,
            edns: message.edns.as_ref().map(echo),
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
        message.metadata.checking_disabled = self.checking_disabled;
        message.edns = self.edns.clone();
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

/// With the DO bit and the cookie, as in the kernel's answers.
fn echo(asked: &Edns) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(UDP_PAYLOAD)
        .set_dnssec_ok(asked.flags().dnssec_ok);
    if let Some(cookie @ EdnsOption::Unknown(_, bytes)) = asked.option(COOKIE.into())
        && FULL_COOKIE.contains(&bytes.len())
    {
        edns.options_mut().insert(cookie.clone());
    }
    edns
}

impl Response {
    /// No pod of a headless Service is an alias, so such an answer is `autopath`'s.
    pub fn is_alias(&self) -> bool {
        let first = self.0.answers.first();
        first.is_some_and(|record| record.record_type() == RecordType::CNAME)
    }
}

//! A sender's question, and the responses to it.

use std::net::IpAddr;

use byway_core::names::Reply;
use byway_ebpf::dns::{COOKIE, FULL_COOKIE, UDP_PAYLOAD};
use hickory_proto::{
    op::{Edns, Message, OpCode, Query, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{NULL, opt::EdnsOption},
    },
};

use super::{Response, response::text_of};

#[derive(Clone, Debug)]
pub struct Question {
    /// In lower case, with no trailing dot.
    pub name: String,
    pub(super) query: Query,
    pub id: u16,
    wants_recursion: bool,
    checking_disabled: bool,
    /// The response's.
    edns: Option<Edns>,
    /// The most that the sender takes in a datagram.
    pub datagram_len: usize,
}

impl Question {
    /// From a query, or from a response to it.
    pub fn of(message: &Response) -> Option<Self> {
        let message = &message.message;
        let query = message.queries.first()?.clone();
        Some(Self {
            name: text_of(query.name()),
            query,
            id: message.metadata.id,
            wants_recursion: message.metadata.recursion_desired,
            checking_disabled: message.metadata.checking_disabled,
            edns: message.edns.as_ref().map(echo),
            datagram_len: message.max_payload().clamp(512, UDP_PAYLOAD).into(),
        })
    }

    /// Or records whose hints could stand in for them.
    pub fn wants_addresses(&self) -> bool {
        use RecordType::{A, AAAA, ANY, HTTPS, SVCB};
        matches!(self.query.query_type(), A | AAAA | HTTPS | SVCB | ANY)
    }

    pub fn response(&self, reply: &Reply) -> Response {
        let mut message = Message::response(self.id, OpCode::Query);
        match reply {
            Reply::Failure | Reply::Unchanged => {
                message.metadata.response_code = ResponseCode::ServFail
            }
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
        Response::whole(message)
    }

    /// Leaves out the records that do not fit `max_len`. `truncates` is told whether there are any
    /// such, and says whether to mark the response as truncated.
    pub fn encode(
        &self,
        response: Response,
        max_len: usize,
        truncates: impl FnOnce(bool) -> bool,
    ) -> Option<Vec<u8>> {
        self.fit(response, max_len, truncates)?.to_vec().ok()
    }

    /// To take the place of a message of `len` bytes.
    pub fn encode_exactly(&self, response: Response, len: usize) -> Option<Vec<u8>> {
        /// Of a record with the root as its owner.
        const RECORD_LEN: usize = 11;
        let has_answers = !response.message.answers.is_empty();
        let mut message = self.fit(response, len, |_| false)?;
        if has_answers && message.answers.is_empty() {
            message.metadata.response_code = ResponseCode::ServFail;
        }
        if let Some(spare) = (len - message.to_vec().ok()?.len()).checked_sub(RECORD_LEN + 1) {
            let filler = RData::NULL(NULL::with(vec![0; spare + 1]));
            message
                .additionals
                .push(Record::from_rdata(Name::root(), 0, filler));
        }
        let mut bytes = message.to_vec().ok()?;
        bytes.resize(len, 0);
        Some(bytes)
    }

    fn fit(
        &self,
        response: Response,
        max_len: usize,
        truncates: impl FnOnce(bool) -> bool,
    ) -> Option<Message> {
        let mut message = Message::response(self.id, OpCode::Query);
        message.metadata.response_code = response.message.metadata.response_code;
        message.metadata.recursion_desired = self.wants_recursion;
        message.metadata.recursion_available = true;
        message.add_query(self.query.clone());
        // Additional records could hold addresses that no route knows.
        (message.answers, message.authorities) =
            (response.message.answers, response.message.authorities);
        message.metadata.checking_disabled = self.checking_disabled;
        message.edns = self.edns.clone();
        let mut len = message.to_vec().ok()?.len();
        message.metadata.truncation = truncates(len > max_len);
        if len > max_len {
            message.authorities.clear();
            len = message.to_vec().ok()?.len();
        }
        while len > max_len {
            let count = message.answers.len();
            message
                .answers
                .truncate((count * max_len / len).min(count.checked_sub(1)?));
            len = message.to_vec().ok()?.len();
        }
        Some(message)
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

//! A client that sends exactly the bytes it is given, and hides no loss behind a retry.

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, ResponseCode},
    rr::RecordType,
};
use socket2::Type;

use crate::lab::{Family, Host, PATIENCE};

const HEADER_LENGTH: usize = 12;

#[derive(Clone, Debug)]
pub struct Question {
    pub labels: Vec<String>,
    pub kind: RecordType,
    /// The UDP size that an OPT record offers, and its encoded options.
    pub edns: Option<(u16, Vec<u8>)>,
}

impl Question {
    pub fn new(name: &str, kind: RecordType) -> Self {
        Self {
            labels: name.split('.').map(str::to_owned).collect(),
            kind,
            edns: None,
        }
    }

    pub fn with_edns(self, size: u16) -> Self {
        let edns = Some((size, Vec::new()));
        Self { edns, ..self }
    }

    /// A query that asks for recursion, with a new id each time.
    pub fn encode(&self) -> Vec<u8> {
        static NEXT_ID: AtomicU16 = AtomicU16::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let header = [id, 0x0100, 1, 0, 0, self.edns.is_some().into()];
        let mut query = header.map(u16::to_be_bytes).concat();
        for label in &self.labels {
            query.push(label.len() as u8);
            query.extend(label.bytes());
        }
        query.push(0);
        query.extend([self.kind.into(), 1].map(u16::to_be_bytes).concat());
        if let Some((size, options)) = &self.edns {
            let fields = [RecordType::OPT.into(), *size, 0, 0, options.len() as u16];
            query.push(0);
            query.extend(fields.map(u16::to_be_bytes).concat());
            query.extend(options);
        }
        query
    }
}

/// One UDP socket, which takes replies only from the resolver's address and port.
pub struct Stub(UdpSocket);

impl Stub {
    pub fn new(host: &Host, resolver: SocketAddr) -> Self {
        let socket = UdpSocket::from(host.socket(Family::of(resolver.ip()), Type::DGRAM, None));
        socket.connect(resolver).expect("a route to the resolver");
        Self(socket)
    }

    pub fn local(&self) -> SocketAddr {
        self.0.local_addr().expect("an address")
    }

    #[track_caller]
    pub fn send(&self, query: &[u8]) {
        self.0.send(query).expect("sending a query");
    }

    #[track_caller]
    pub fn receive(&self, within: Duration) -> Option<Vec<u8>> {
        self.0.set_read_timeout(Some(within)).expect("a timeout");
        let mut reply = [0; 8192];
        loop {
            match self.0.recv(&mut reply) {
                Ok(length) => return Some(reply[..length].to_vec()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => panic!("waiting for a DNS reply: {error}"),
            }
        }
    }

    /// Sends `query` once, and gives its [checked](Self::check) reply.
    #[track_caller]
    pub fn exchange(&self, query: &[u8]) -> Message {
        self.send(query);
        // A slow server may still answer a query that byway has answered for it.
        let mut replies = std::iter::from_fn(|| self.receive(PATIENCE));
        let Some(reply) = replies.find(|reply| reply.get(..2) == query.get(..2)) else {
            panic!("no reply to {}", query.escape_ascii());
        };
        Self::check(query, &reply)
    }

    #[track_caller]
    pub fn ask(&self, name: &str, kind: RecordType) -> Message {
        self.exchange(&Question::new(name, kind).encode())
    }

    #[track_caller]
    pub fn code(&self, name: &str) -> ResponseCode {
        self.ask(name, RecordType::A).metadata.response_code
    }

    /// The name's addresses in both families. Both replies must be NOERROR.
    #[track_caller]
    pub fn resolve(&self, name: &str) -> BTreeSet<IpAddr> {
        let mut found = BTreeSet::new();
        for kind in [RecordType::A, RecordType::AAAA] {
            let reply = self.ask(name, kind);
            let code = reply.metadata.response_code;
            assert_eq!(code, ResponseCode::NoError, "{name} {kind}");
            found.extend(addresses_in(&reply));
        }
        found
    }

    /// Parses `reply`, which must be a response with the id and the very question of `query`.
    #[track_caller]
    pub fn check(query: &[u8], reply: &[u8]) -> Message {
        let both = || {
            format!(
                "query {}\nreply {}",
                query.escape_ascii(),
                reply.escape_ascii()
            )
        };
        let message = match Message::from_vec(reply) {
            Ok(message) => message,
            Err(error) => panic!("{error}\n{}", both()),
        };
        let [question] = &message.queries[..] else {
            panic!("not one question\n{}", both());
        };
        let name: usize = question.name().iter().map(|label| 1 + label.len()).sum();
        let question = HEADER_LENGTH..HEADER_LENGTH + name + 5;
        assert!(
            message.metadata.message_type == MessageType::Response
                && query.get(..2) == reply.get(..2)
                && query.get(question.clone()) == reply.get(question),
            "not a reply to this query\n{}",
            both()
        );
        message
    }
}

pub fn addresses_in(reply: &Message) -> BTreeSet<IpAddr> {
    let records = reply.answers.iter();
    records.filter_map(|record| record.data.ip_addr()).collect()
}

//! A client of DNS over TCP that cuts its bytes into segments as it is told.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
};

use hickory_proto::{op::Message, rr::RecordType};
use socket2::Type;

use super::{Question, Stub, addresses_in};
use crate::lab::{Family, Host, PATIENCE};

pub struct Stream(pub TcpStream);

impl Stream {
    #[track_caller]
    pub fn new(host: &Host, resolver: SocketAddr) -> Self {
        let socket = host.socket(Family::of(resolver.ip()), Type::STREAM, None);
        socket
            .connect_timeout(&resolver.into(), PATIENCE)
            .expect("a connection to the resolver");
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true).expect("an option");
        stream.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        Self(stream)
    }

    /// Sends all the queries, in writes of `piece` bytes. Gives the replies in the order of the queries.
    pub fn exchange(&mut self, questions: &[Question], piece: usize) -> io::Result<Vec<Message>> {
        let queries = Vec::from_iter(questions.iter().map(Question::encode));
        let framed = |query: &Vec<u8>| [&(query.len() as u16).to_be_bytes()[..], query].concat();
        for piece in Vec::from_iter(queries.iter().flat_map(framed)).chunks(piece) {
            self.0.write_all(piece)?;
        }
        let mut replies = Vec::new();
        for _ in &queries {
            let mut length = [0; 2];
            self.0.read_exact(&mut length)?;
            let mut reply = vec![0; u16::from_be_bytes(length).into()];
            self.0.read_exact(&mut reply)?;
            replies.push(reply);
        }
        let reply_to = |query: &Vec<u8>| {
            let reply = replies.iter().find(|it| it[..2] == query[..2]);
            Stub::check(query, reply.expect("a reply to each query"))
        };
        Ok(queries.iter().map(reply_to).collect())
    }

    /// As glibc asks: both families in one write.
    pub fn resolve(&mut self, name: &str) -> io::Result<BTreeSet<IpAddr>> {
        let questions = [RecordType::A, RecordType::AAAA].map(|kind| Question::new(name, kind));
        let replies = self.exchange(&questions, usize::MAX)?;
        Ok(replies.iter().flat_map(addresses_in).collect())
    }
}

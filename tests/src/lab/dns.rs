//! A DNS server whose records a test edits.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record},
};

use super::{Host, Worker};

/// Short, so that tests of freshness are quick.
const TTL_SECONDS: u32 = 1;

pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _worker: Worker,
}

#[derive(Default)]
struct Zone {
    records: BTreeMap<String, Vec<IpAddr>>,
    queries: BTreeMap<String, u64>,
    failing: bool,
}

impl Dns {
    pub fn start(host: &Host, address: SocketAddr) -> Self {
        let socket = host.enter(|| UdpSocket::bind(address));
        let socket = socket.expect("the DNS server's port");
        let zone = Arc::new(Mutex::new(Zone::default()));
        let served = Arc::clone(&zone);
        let worker = Worker::on_readable(socket, move |socket| {
            let mut query = [0; 1500];
            if let Ok((length, client)) = socket.recv_from(&mut query)
                && let Some(reply) = served.lock().expect("the zone").answer(&query[..length])
            {
                let _ = socket.send_to(&reply, client);
            }
        });
        Self {
            address,
            zone,
            _worker: worker,
        }
    }

    /// Replaces the records of `name`, given in lower case with no trailing dot.
    pub fn set(&self, name: &str, addresses: &[IpAddr]) {
        self.zone().records.insert(name.into(), addresses.into());
    }

    pub fn remove(&self, name: &str) {
        self.zone().records.remove(name);
    }

    /// While failing, it answers everything with SERVFAIL.
    pub fn set_failing(&self, failing: bool) {
        self.zone().failing = failing;
    }

    pub fn queries_for(&self, name: &str) -> u64 {
        self.zone().queries.get(name).copied().unwrap_or(0)
    }

    fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock().expect("the zone")
    }
}

impl Zone {
    fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        let question = query.queries.first()?;
        let name = question.name().to_ascii().to_lowercase();
        let name = name.trim_end_matches('.');
        *self.queries.entry(name.to_owned()).or_default() += 1;

        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_query(question.clone());
        match self.records.get(name) {
            _ if self.failing => reply.metadata.response_code = ResponseCode::ServFail,
            None => reply.metadata.response_code = ResponseCode::NXDomain,
            Some(addresses) => {
                let records = addresses
                    .iter()
                    .map(|address| RData::from(*address))
                    .filter(|data| data.record_type() == question.query_type())
                    .map(|data| Record::from_rdata(question.name().clone(), TTL_SECONDS, data));
                reply.add_answers(records);
            }
        }
        reply.to_vec().ok()
    }
}

//! A DNS server whose records a test edits. It answers as a recursive resolver does.

use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};
use std::time::Duration;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use hickory_proto::{
    op::{Edns, Message, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata::CNAME},
};
use socket2::Type;

use super::{Host, Transport, Worker, bind};

/// Short, so that tests of freshness are quick.
const TTL_SECONDS: u32 = 1;

pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _workers: [Worker; 2],
}

#[derive(Default)]
struct Zone {
    records: BTreeMap<String, Vec<RData>>,
    queries: BTreeMap<String, u64>,
    ttl: u32,
    failing: bool,
    broken: BTreeSet<String>,
    broken_type: Option<RecordType>,
    has_cookies: bool,
    delay: Duration,
    silent_zones: Vec<String>,
    rotating: BTreeSet<String>,
    is_magic_dns: bool,
}

impl Dns {
    pub fn start(host: &Host, address: SocketAddr) -> Self {
        let zone = Arc::new(Mutex::new(Zone {
            ttl: TTL_SECONDS,
            ..Zone::default()
        }));
        Self {
            address,
            _workers: [
                serve_udp(host, address, Arc::clone(&zone)),
                serve_tcp(host, address, Arc::clone(&zone)),
            ],
            zone,
        }
    }

    /// Replaces the records of `name`, given in lower case with no trailing dot.
    /// `*.example.com` stands for every name one label below that has no records of its own.
    pub fn set(&self, name: &str, addresses: &[IpAddr]) {
        let records = addresses.iter().copied().map(RData::from).collect();
        self.zone().records.insert(name.into(), records);
    }

    pub fn add(&self, name: &str, record: RData) {
        let mut zone = self.zone();
        zone.records.entry(name.into()).or_default().push(record);
    }

    pub fn alias(&self, name: &str, target: &str) {
        let target = Name::from_ascii(format!("{target}.")).expect("a valid name");
        let records = vec![RData::CNAME(CNAME(target))];
        self.zone().records.insert(name.into(), records);
    }

    pub fn remove(&self, name: &str) {
        self.zone().records.remove(name);
    }

    pub fn set_ttl(&self, seconds: u32) {
        self.zone().ttl = seconds;
    }

    /// While failing, it answers everything with SERVFAIL.
    pub fn set_failing(&self, failing: bool) {
        self.zone().failing = failing;
    }

    /// Answers this one name with SERVFAIL.
    pub fn break_name(&self, name: &str) {
        self.zone().broken.insert(name.into());
    }

    /// Answers every query of this type with SERVFAIL.
    pub fn break_type(&self, kind: Option<RecordType>) {
        self.zone().broken_type = kind;
    }

    /// As BIND does.
    pub fn issue_cookies(&self) {
        self.zone().has_cookies = true;
    }

    /// For answers over UDP.
    pub fn set_delay(&self, delay: Duration) {
        self.zone().delay = delay;
    }

    /// Answers no query for a name below `zone`, as when that zone's servers are dead.
    pub fn silence(&self, zone: &str) {
        self.zone().silent_zones.push(format!(".{zone}"));
    }

    /// Gives the next of the name's records for each query, as S3's servers do.
    pub fn rotate(&self, name: &str) {
        self.zone().rotating.insert(name.into());
    }

    /// With no upstream, MagicDNS gives an authoritative SERVFAIL for each name that it lacks.
    pub fn act_as_magic_dns(&self) {
        self.zone().is_magic_dns = true;
    }

    pub fn queries_for(&self, name: &str) -> u64 {
        self.zone().queries.get(name).copied().unwrap_or(0)
    }

    fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock().expect("the zone")
    }
}

fn serve_udp(host: &Host, address: SocketAddr, zone: Arc<Mutex<Zone>>) -> Worker {
    let socket = UdpSocket::from(bind(host, Type::DGRAM, address));
    Worker::on_readable(socket, move |socket| {
        let mut query = [0; 1500];
        if let Ok((length, client)) = socket.recv_from(&mut query)
            && let Some(reply) = answer(&zone, &query[..length], Transport::Udp)
        {
            let delay = zone.lock().expect("the zone").delay;
            if delay.is_zero() {
                let _ = socket.send_to(&reply, client);
            } else {
                let socket = socket.try_clone().expect("a descriptor");
                thread::spawn(move || {
                    thread::sleep(delay);
                    socket.send_to(&reply, client)
                });
            }
        }
    })
}

fn serve_tcp(host: &Host, address: SocketAddr, zone: Arc<Mutex<Zone>>) -> Worker {
    let socket = bind(host, Type::STREAM, address);
    socket.listen(128).expect("listening");
    Worker::on_readable(TcpListener::from(socket), move |listener| {
        if let Ok((stream, _)) = listener.accept() {
            let zone = Arc::clone(&zone);
            thread::spawn(move || converse(stream, &zone));
        }
    })
}

fn converse(mut stream: TcpStream, zone: &Mutex<Zone>) -> io::Result<()> {
    loop {
        let mut length = [0; 2];
        stream.read_exact(&mut length)?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut query)?;
        let reply = answer(zone, &query, Transport::Tcp).ok_or(io::ErrorKind::InvalidData)?;
        stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat())?;
    }
}

fn answer(zone: &Mutex<Zone>, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    let question = query.queries.first()?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.add_query(question.clone());
    let mut zone = zone.lock().expect("the zone");
    if let Some(asked) = &query.edns {
        let mut edns = Edns::new();
        if let Some(EdnsOption::Unknown(code, cookie)) = asked.option(EdnsCode::Cookie)
            && zone.has_cookies
        {
            let cookie = [cookie.get(..8)?, b"a server's part."].concat();
            edns.options_mut()
                .insert(EdnsOption::Unknown(*code, cookie));
        }
        reply.set_edns(edns);
    }
    *zone.queries.entry(key(question.name())).or_default() += 1;
    if zone
        .silent_zones
        .iter()
        .any(|it| key(question.name()).ends_with(it))
    {
        return None;
    }
    reply.metadata.response_code =
        zone.collect(question.name(), question.query_type(), &mut reply.answers);

    if zone.is_magic_dns && reply.metadata.response_code == ResponseCode::NXDomain {
        (reply.metadata.response_code, reply.metadata.authoritative) =
            (ResponseCode::ServFail, true);
    }
    if zone.rotating.contains(&key(question.name())) && !reply.answers.is_empty() {
        let turn = zone.queries[&key(question.name())] as usize % reply.answers.len();
        reply.answers = vec![reply.answers.swap_remove(turn)];
    }
    let targets = Vec::from_iter(reply.answers.iter().filter_map(|it| match &it.data {
        RData::SRV(service) => Some(service.target.clone()),
        _ => None,
    }));
    for target in targets {
        zone.collect(&target, RecordType::A, &mut reply.additionals);
    }

    let whole = reply.to_vec().ok()?;
    if transport == Transport::Udp && whole.len() > query.max_payload().into() {
        return reply.truncate().to_vec().ok();
    }
    Some(whole)
}

impl Zone {
    fn collect(&self, name: &Name, kind: RecordType, answers: &mut Vec<Record>) -> ResponseCode {
        if self.failing || self.broken_type == Some(kind) || self.broken.contains(&key(name)) {
            return ResponseCode::ServFail;
        }
        let wildcard = || self.records.get(&format!("*.{}", key(&name.base_name())));
        let Some(records) = self.records.get(&key(name)).or_else(wildcard) else {
            return ResponseCode::NXDomain;
        };
        let record = |data: &RData| Record::from_rdata(name.clone(), self.ttl, data.clone());
        if let [alias @ RData::CNAME(target)] = &records[..] {
            answers.push(record(alias));
            return self.collect(target, kind, answers);
        }
        let wanted = |data: &&RData| kind == RecordType::ANY || data.record_type() == kind;
        answers.extend(records.iter().filter(wanted).map(record));
        ResponseCode::NoError
    }
}

fn key(name: &Name) -> String {
    let name = name.to_ascii().to_lowercase();
    name.trim_end_matches('.').to_owned()
}

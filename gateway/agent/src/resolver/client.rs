//! Asking a resolver.
//!
//! It makes its own sockets, since the datapath must be told of each before it sends.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use byway_core::names::{Records, Resolution, Upstream};
use byway_datapath::{OwnSockets, net};
use byway_ebpf::dns::{PORT, UDP_PAYLOAD};
use futures::{StreamExt, stream::FuturesUnordered};
use hickory_proto::{
    op::{Edns, Message, MessageType, Query, ResponseCode},
    rr::{Name, RData, RecordType},
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use super::{Question, Response};

/// An attempt goes on while the next is made, and with one server all are over before libc's 5 s.
const TIMEOUT: Duration = Duration::from_secs(3);
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 2;
const MOST_ALIASES: usize = 4;

pub struct Resolver {
    upstream: Upstream,
    own_sockets: OwnSockets,
}

fn resolv_conf() -> resolv_conf::Config {
    resolv_conf::Config::parse_with_errors(&fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

pub fn servers_of_resolv_conf() -> Vec<SocketAddr> {
    resolv_conf()
        .get_nameservers_or_local()
        .into_iter()
        .map(|server| SocketAddr::new(server.into(), PORT))
        .collect()
}

pub fn search_domains_of_resolv_conf() -> Vec<String> {
    let config = resolv_conf();
    config
        .get_last_search_or_domain()
        .map(|domain| domain.trim_end_matches('.').to_ascii_lowercase())
        .collect()
}

impl Resolver {
    pub fn new(upstream: Upstream, own_sockets: &OwnSockets) -> Self {
        Self {
            upstream,
            own_sockets: own_sockets.clone(),
        }
    }

    pub async fn resolve(&self, name: &str) -> Resolution {
        let (ipv4, ipv6) = tokio::join!(
            self.records(name, RecordType::A),
            self.records(name, RecordType::AAAA)
        );
        [ipv4, ipv6]
    }

    pub async fn forward(&self, question: &Question) -> Option<Response> {
        let (response, _) = self.ask(&question.query).await.ok()?;
        Some(Response::whole(response))
    }

    async fn records(&self, name: &str, kind: RecordType) -> Result<Records, String> {
        let name = Name::from_labels(name.split('.').map(str::as_bytes))
            .map_err(|error| error.to_string())?;
        let (mut name, mut ttl) = (name, None);
        for _ in 0..MOST_ALIASES {
            let (response, is_own) = self.ask(&Query::query(name, kind)).await?;
            let mut records = records_of(&response, kind);
            ttl = ttl.into_iter().chain(records.ttl).min();
            records.ttl = ttl;
            records.is_behind_exit =
                is_own && self.upstream.interface.is_some() && !records.addresses.is_empty();
            // A public name may be an alias of one that only the exit's resolver knows.
            let last_alias = Response::whole(response).alias_names().pop();
            match last_alias.filter(|_| {
                self.upstream.interface.is_some()
                    && records.addresses.is_empty()
                    && (!records.exists || !is_own)
            }) {
                Some(target) => name = target,
                None => return Ok(records),
            }
        }
        Err("its aliases go round in a circle".to_owned())
    }

    /// Also gives whether the response is from the first of the upstream's two kinds of server.
    async fn ask(&self, query: &Query) -> Result<(Message, bool), String> {
        if let Some(zone) = self.upstream.of_zone(&query.name().to_ascii()) {
            return Box::pin(Self::new(zone, &self.own_sockets).ask(query)).await;
        }
        let servers = &self.upstream.servers;
        let mut untried = servers
            .iter()
            .copied()
            .cycle()
            .take(ATTEMPTS * servers.len());
        let (mut running, mut failure) = (FuturesUnordered::new(), "it has no resolver".to_owned());
        let attempt =
            |server| async move { (server, timeout(TIMEOUT, self.ask_one(server, query)).await) };
        loop {
            running.extend(untried.next().map(attempt));
            match timeout(BETWEEN_ATTEMPTS, running.next()).await {
                Ok(Some((_, Ok(Ok(Some(response)))))) => return Ok((response, true)),
                Ok(Some((_, Ok(Ok(None))))) => break,
                Ok(Some((server, Ok(Err(error))))) => failure = format!("{server}: {error:#}"),
                Ok(Some((server, Err(_)))) => failure = format!("{server} does not answer"),
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
        let others = Upstream::plain(self.upstream.for_other_names.clone());
        let (response, _) = Box::pin(Self::new(others, &self.own_sockets).ask(query)).await?;
        Ok((response, false))
    }

    /// `None` if the name is for [`Upstream::for_other_names`].
    async fn ask_one(&self, server: SocketAddr, query: &Query) -> Result<Option<Message>> {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.add_query(query.clone());
        let mut edns = Edns::new();
        edns.set_max_payload(UDP_PAYLOAD);
        message.set_edns(edns);

        let mut response = self.over_udp(server, &message).await?;
        if response.metadata.truncation {
            response = self.over_tcp(server, &message).await?;
        }
        match response.metadata.response_code {
            ResponseCode::NXDomain if self.upstream.may_not_know_yet => {
                bail!("it denies the name while its tunnel is not up")
            }
            ResponseCode::NoError | ResponseCode::NXDomain => Ok(Some(response)),
            // A failure that MagicDNS only passes on from another server is not authoritative.
            ResponseCode::ServFail
                if response.metadata.authoritative
                    && self.upstream.may_ask_others(&query.name().to_ascii()) =>
            {
                Ok(None)
            }
            code => bail!("it answered `{code}`"),
        }
    }

    async fn bind(&self, socket: BorrowedFd<'_>, server: SocketAddr) -> Result<()> {
        if let Some(interface) = &self.upstream.interface {
            net::bind_to_exit(socket, interface, server.ip()).await?;
        }
        Ok(())
    }

    async fn over_udp(&self, server: SocketAddr, query: &Message) -> Result<Message> {
        let socket = Socket::new(Domain::for_address(server), Type::DGRAM.nonblocking(), None)?;
        self.bind(socket.as_fd(), server).await?;
        let socket = UdpSocket::from_std(socket.into())?;
        self.own_sockets.add(socket.as_fd())?;
        socket.connect(server).await?;
        socket.send(&query.to_vec()?).await?;
        let mut buffer = vec![0; 4096];
        loop {
            let len = socket.recv(&mut buffer).await?;
            if let Ok(response) = response_to(query, &buffer[..len]) {
                return Ok(response);
            }
        }
    }

    async fn over_tcp(&self, server: SocketAddr, query: &Message) -> Result<Message> {
        let socket = socket_for(server.ip())?;
        self.bind(socket.as_fd(), server).await?;
        self.own_sockets.add(socket.as_fd())?;
        let mut stream = socket.connect(server).await?;
        let bytes = query.to_vec()?;
        stream
            .write_all(&[&u16::try_from(bytes.len())?.to_be_bytes()[..], &bytes].concat())
            .await?;
        let mut response = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut response).await?;
        response_to(query, &response)
    }
}

pub fn socket_for(address: IpAddr) -> io::Result<TcpSocket> {
    match address {
        IpAddr::V4(_) => TcpSocket::new_v4(),
        IpAddr::V6(_) => TcpSocket::new_v6(),
    }
}

fn response_to(query: &Message, bytes: &[u8]) -> Result<Message> {
    let response = Message::from_vec(bytes)?;
    let is_ours = response.metadata.id == query.metadata.id
        && response.metadata.message_type == MessageType::Response
        && (response.queries == query.queries
            || response.metadata.response_code == ResponseCode::Refused);
    ensure!(is_ours, "it answered another question");
    Ok(response)
}

/// Takes every address of the kind, as a pod's own resolver library would at the end of a CNAME chain.
fn records_of(response: &Message, kind: RecordType) -> Records {
    let answers = || response.answers.iter();
    let addresses = answers().filter_map(|record| match (&record.data, kind) {
        (RData::A(address), RecordType::A) => Some(IpAddr::V4(address.0)),
        (RData::AAAA(address), RecordType::AAAA) => Some(IpAddr::V6(address.0)),
        _ => None,
    });
    let ttl = answers().map(|record| record.ttl).min();
    Records {
        exists: response.metadata.response_code == ResponseCode::NoError,
        addresses: addresses.collect(),
        ttl: ttl.map(|seconds| Duration::from_secs(seconds.into())),
        is_behind_exit: false,
    }
}

//! Looking names up. This is the only module that uses hickory.
//!
//! It makes its own sockets, since the datapath must be told of each before it sends.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use byway_core::names::{Records, Resolution};
use hickory_proto::{
    op::{Edns, Message, MessageType, Query, ResponseCode},
    rr::{Name, RData, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use crate::datapath::OwnSockets;

pub const PORT: u16 = 53;
const TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 2;
const UDP_PAYLOAD: u16 = 1232;

#[derive(Clone)]
pub struct Resolver {
    /// Asked in turn, until one answers.
    pub servers: Vec<SocketAddr>,
    pub own_sockets: OwnSockets,
}

pub fn servers_of_resolv_conf() -> Vec<SocketAddr> {
    let (config, _) =
        resolv_conf::Config::parse_with_errors(&fs::read("/etc/resolv.conf").unwrap_or_default());
    config
        .get_nameservers_or_local()
        .into_iter()
        .map(|server| SocketAddr::new(server.into(), PORT))
        .collect()
}

impl Resolver {
    pub async fn resolve(&self, name: &str) -> Resolution {
        let (ipv4, ipv6) = tokio::join!(
            self.records(name, RecordType::A),
            self.records(name, RecordType::AAAA)
        );
        [ipv4, ipv6]
    }

    async fn records(&self, name: &str, kind: RecordType) -> Result<Records, String> {
        let name = Name::from_ascii(format!("{name}.")).map_err(|error| error.to_string())?;
        let mut failure = String::new();
        for server in self
            .servers
            .iter()
            .cycle()
            .take(ATTEMPTS * self.servers.len())
        {
            match timeout(TIMEOUT, self.ask(*server, &name, kind)).await {
                Ok(Ok(records)) => return Ok(records),
                Ok(Err(error)) => failure = format!("{server}: {error:#}"),
                Err(_) => failure = format!("{server} does not answer"),
            }
        }
        Err(failure)
    }

    async fn ask(&self, server: SocketAddr, name: &Name, kind: RecordType) -> Result<Records> {
        let mut query = Message::query();
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(name.clone(), kind));
        let mut edns = Edns::new();
        edns.set_max_payload(UDP_PAYLOAD);
        query.set_edns(edns);

        let mut response = self.over_udp(server, &query).await?;
        if response.metadata.truncation {
            response = self.over_tcp(server, &query).await?;
        }
        match response.metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain => Ok(records_of(&response, kind)),
            code => bail!("it answered `{code}`"),
        }
    }

    async fn over_udp(&self, server: SocketAddr, query: &Message) -> Result<Message> {
        let any: IpAddr = if server.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).await?;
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
        let socket = if server.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        self.own_sockets.add(socket.as_fd())?;
        let mut stream = socket.connect(server).await?;
        let bytes = query.to_vec()?;
        stream
            .write_all(&[&u16::try_from(bytes.len())?.to_be_bytes()[..], &bytes].concat())
            .await?;
        let mut buffer = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut buffer).await?;
        response_to(query, &buffer)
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
    let addresses = response
        .answers
        .iter()
        .filter_map(|record| match (&record.data, kind) {
            (RData::A(address), RecordType::A) => Some(IpAddr::V4(address.0)),
            (RData::AAAA(address), RecordType::AAAA) => Some(IpAddr::V6(address.0)),
            _ => None,
        });
    let ttl = response
        .answers
        .iter()
        .map(|record| Duration::from_secs(record.ttl.into()))
        .min();
    Records {
        addresses: addresses.collect(),
        ttl,
    }
}

//! The two arguments of `explain`.

use std::{net::IpAddr, str::FromStr};

use byway_config::{
    self, Protocol, Server, Target,
    matching::{Answers, Sender},
};
use byway_core::policy::evaluate::{Attempt, Dialled, Loss, World};

const USUAL_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `name` may also be the start of a pod's, up to a `-`.
    Pod {
        namespace: String,
        name: String,
    },
    Address(IpAddr),
    Host,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub server: Server,
    pub port: Option<u16>,
    pub protocol: Protocol,
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_pod_name = |name: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
            (1..=253).contains(&name.len()) && name.bytes().all(is_allowed)
        };
        match (text.parse::<IpAddr>(), text.split_once('/')) {
            (Ok(address), _) => Ok(Self::Address(address.to_canonical())),
            (_, Some((namespace, name))) if is_pod_name(name) => Ok(Self::Pod {
                namespace: byway_config::parse_namespace(namespace)?,
                name: name.to_owned(),
            }),
            _ if text == "host" => Ok(Self::Host),
            _ => Err("give NAMESPACE/POD, a pod's address, or `host` for the node itself".into()),
        }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, protocol) = match text.rsplit_once('/') {
            Some((rest, "tcp")) => (rest, Protocol::Tcp),
            Some((rest, "udp")) => (rest, Protocol::Udp),
            Some((rest, "ping")) => (rest, Protocol::Ping),
            _ => (text, Protocol::Tcp),
        };
        let Target { server, port } = byway_config::parse_target(text)?;
        if protocol == Protocol::Ping && port.is_some() {
            return Err("ping has no port; remove it".into());
        }
        Ok(Self {
            server,
            port,
            protocol,
        })
    }
}

impl Destination {
    pub(super) fn host(&self) -> String {
        host_and_port(self.server.clone(), None)
    }

    pub(super) fn name(&self) -> Option<&str> {
        match &self.server {
            Server::Name(name) => Some(name),
            Server::Address(_) => None,
        }
    }

    /// With none given: a usual one, unless the nearest route takes only others.
    pub(super) fn port_for(
        &self,
        world: &World<'_>,
        sender: &Sender,
        dialled: Dialled<'_>,
        names: &Answers,
    ) -> u16 {
        if self.protocol == Protocol::Ping {
            return 0;
        }
        self.port.unwrap_or_else(|| {
            let (protocol, port) = (self.protocol, USUAL_PORT);
            let evaluation = world.evaluate(&Attempt {
                sender,
                dialled,
                names,
                protocol,
                port,
            });
            let ahead = evaluation.entries.iter().take_while(|it| it.loss.is_some());
            ahead
                .filter(|entry| entry.loss == Some(Loss::PortNotListed))
                .flat_map(|entry| &entry.route.ports)
                .find(|range| range.contains(protocol, range.first))
                .map_or(port, |range| range.first)
        })
    }
}

pub(super) fn host_and_port(server: Server, port: Option<u16>) -> String {
    let port = port.filter(|port| *port != 0);
    Target { server, port }.to_string()
}

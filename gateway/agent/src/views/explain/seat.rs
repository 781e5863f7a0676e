//! Finding the source on this node.

use std::{error::Error, fmt, net::IpAddr};

use anyhow::Result;
use byway_api::report::Report;
use byway_config::matching::Sender;
use byway_core::endpoints::identity::Identities;
use byway_ebpf::routing::class;

use super::{Source, live::Live};

/// One address of the source, or the node.
pub struct SourceAddress {
    pub address: Option<IpAddr>,
    pub sender: Sender,
    pub class: u32,
    /// Zero for the node.
    pub ifindex: u32,
}

/// The source is none of this node's pods.
#[derive(Debug)]
pub struct NotHere(String);

impl Error for NotHere {}

impl fmt::Display for NotHere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Live<'_> {
    /// The pod's name, if it is known, and its addresses, IPv4 first.
    pub(super) fn seats(&self, source: &Source) -> Result<(Option<String>, Vec<SourceAddress>)> {
        let report: Report = self.node.state.read()?;
        let mut interfaces = report.interfaces.iter();
        let (pod, addresses) = match source {
            Source::Address(address)
                if !self.network.own_addresses().any(|own| own == *address) =>
            {
                let holder = interfaces.find(|it| it.addresses.contains(address));
                let holder = holder.ok_or_else(|| {
                    NotHere(format!(
                        "no pod on this node has the address {address}; ask on the pod's own node"
                    ))
                })?;
                (holder.pod.clone(), vec![*address])
            }
            Source::Address(_) | Source::Host => {
                let (address, sender, class) = (None, Sender::Host, class::HOST);
                return Ok((
                    None,
                    vec![SourceAddress {
                        address,
                        sender,
                        class,
                        ifindex: 0,
                    }],
                ));
            }
            Source::Pod { namespace, name } => {
                let wanted = format!("{namespace}/{name}");
                let is_meant = |pod: &str| {
                    (pod.strip_prefix(&wanted))
                        .is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
                };
                // The exact name sorts before those that begin with it.
                let found = interfaces.filter(|it| it.pod.as_deref().is_some_and(is_meant));
                let holder = found.min_by_key(|it| &it.pod).ok_or_else(|| {
                    NotHere(format!("no pod {wanted} is known on this node; ask on the pod's own node, or give its address, or `host` for a hostNetwork pod"))
                })?;
                (holder.pod.clone(), holder.addresses.clone())
            }
        };
        let identities: Identities = self.node.state.read()?;
        let mut sources = self.kernel.sources()?;
        sources.retain(|(key, _)| addresses.contains(&key.ip()));
        sources.sort_by_key(|(key, _)| key.ip());
        let seats = sources.into_iter().map(|(key, source)| SourceAddress {
            address: Some(key.ip()),
            sender: identities.sender(key.ip()),
            class: source.class,
            ifindex: key.ifindex(),
        });
        Ok((pod, seats.collect()))
    }
}

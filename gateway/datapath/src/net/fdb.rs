//! Reading where the CNI's VXLAN devices send their packets.

use std::net::IpAddr;

use anyhow::{Context, Result};
use byway_core::endpoints::{
    network::{Framing, Network},
    overlay,
};
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage},
};

use super::Netlink;

impl Netlink {
    /// Changes to these are not followed, since a CNI adds a route along with each.
    pub(super) async fn vxlan_peers(&self, network: &Network) -> Result<Vec<IpAddr>> {
        let mut peers = Vec::new();
        let links = network.links.values();
        let overlays = links.filter(|link| overlay::leads_to_other_nodes(link));
        for link in overlays.filter(|link| link.framing == Framing::Ethernet) {
            let mut request = NeighbourMessage::default();
            (request.header.family, request.header.ifindex) = (AddressFamily::Bridge, link.index);
            let entries = self.dump(Message::GetNeighbour(request)).await;
            let entries = entries
                .with_context(|| format!("cannot list the forwarding entries of {}", link.name))?;
            peers.extend(entries.into_iter().filter_map(destination_of));
        }
        Ok(peers)
    }
}

fn destination_of(message: Message) -> Option<IpAddr> {
    let Message::NewNeighbour(entry) = message else {
        return None;
    };
    entry.attributes.iter().find_map(|attribute| {
        let NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) = attribute else {
            return None;
        };
        let ipv4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
        ipv4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()
    })
}

//! Where the node's own routing sends an address.

use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::{
    RouteMessageBuilder,
    packet_route::{RouteNetlinkMessage as Message, route::RouteAttribute},
};

use super::{Netlink, is_among};

/// What the kernel answers for no route, and for an unreachable, prohibit or blackhole one.
const DEAD_ENDS: [i32; 4] = [
    libc::ENETUNREACH,
    libc::EHOSTUNREACH,
    libc::EACCES,
    libc::EINVAL,
];

impl Netlink {
    /// The interface's index, after all ip rules that do not depend on the sender.
    pub async fn way_out(&self, address: IpAddr) -> Result<Option<u32>> {
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let mut question = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(address, bits)?
            .build();
        // Strict checking wants these unset.
        question.header.table = 0;
        question.header.protocol = 0.into();
        question.header.scope = 0.into();
        question.header.kind = 0.into();
        let replies = match self.request(Message::GetRoute(question), 0).await {
            Err(error) if is_among(&DEAD_ENDS, &error) => return Ok(None),
            replies => {
                replies.with_context(|| format!("cannot ask for the node's route to {address}"))?
            }
        };
        let mut attributes = replies.iter().flat_map(|reply| match reply {
            Message::NewRoute(route) => &route.attributes[..],
            _ => &[],
        });
        Ok(attributes.find_map(|attribute| match attribute {
            RouteAttribute::Oif(index) => Some(*index),
            _ => None,
        }))
    }
}

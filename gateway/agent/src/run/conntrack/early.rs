//! Ending the connections that went direct after a boot, before the routes were in force.
//!
//! The programs cannot tell them from connections that a routed address opened, but conntrack can.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use byway_core::policy::revalidate::Revalidation;
use byway_datapath::Datapath;
use byway_ebpf::{address::Tuple, flow::side};

use super::{
    ctnetlink::{self, Ctnetlink, Entry},
    stack_flows,
};

pub async fn end(routes: &Revalidation, datapath: &mut Datapath) -> Result<()> {
    if !ctnetlink::has_entries() {
        return Ok(());
    }
    let conntrack = Ctnetlink::connect().context("cannot open a ctnetlink socket")?;
    // The reply's source is the server, also behind a Service.
    let is_routed =
        |it: &Entry| routes.must_not_go_direct(it.original.source.ip(), it.reply.source);
    let listed = conntrack.established(is_routed).await;
    let mut entries =
        listed.context("cannot list the connections that went direct since the boot")?;
    let is_stack_flow = stack_flows(&datapath.flows)?;
    entries.retain(move |entry| !is_stack_flow(entry));
    if let count @ 1.. = entries.len() {
        tracing::warn!("ending {count} connections that went direct since the boot");
    }
    let tuples = |it: &Entry| -> [(SocketAddr, SocketAddr, u8); 2] {
        [
            (it.original.source, it.original.destination, side::POD),
            (it.reply.destination, it.reply.source, side::STACK),
        ]
    };
    let tuples = entries.iter().flat_map(tuples);
    datapath.refuse_connections(&Vec::from_iter(
        tuples.map(|(from, to, side)| Tuple::tcp(from, to, side)),
    ))
}

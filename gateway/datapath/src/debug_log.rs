//! The programs' aya-log records, as lines of the agent's log.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;
use aya::Ebpf;
use aya_log::EbpfLogger;
use byway_ebpf::{address::Address, reason::Reason};
use tokio::io::{Interest, unix::AsyncFd};

pub fn forward(ebpf: &mut Ebpf) -> Result<()> {
    let logger = EbpfLogger::init_with_logger(ebpf, Forwarder)?;
    // SAFETY: the logger owns its descriptor, and keeps it for as long as it lives.
    let mut logger = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) }
        .map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}

struct Forwarder;

impl log::Log for Forwarder {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let fields = record.args().to_string();
        tracing::debug!("kernel: {}", in_words(&fields).unwrap_or(fields));
    }

    fn flush(&self) {}
}

/// The programs log bare fields: the reason, the family, the protocol, and both ends.
fn in_words(fields: &str) -> Option<String> {
    let [
        reason,
        family,
        protocol,
        source,
        source_port,
        destination,
        destination_port,
    ] = fields.split(' ').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let end = |address: &str, port: &str| {
        let address = Address::from(std::net::IpAddr::V6(address.parse::<Ipv6Addr>().ok()?));
        Some(SocketAddr::new(
            address.to_ip(family.parse().ok()?),
            port.parse().ok()?,
        ))
    };
    let event = match Reason::ALL.get(reason.parse::<usize>().ok()?) {
        Some(reason) => format!("dropped ({})", reason.name()),
        None => "new flow".to_owned(),
    };
    let protocol = byway_config::Protocol::from_number(protocol.parse().ok()?);
    Some(format!(
        "{event}: {protocol} {} > {}",
        end(source, source_port)?,
        end(destination, destination_port)?
    ))
}

//! Binding the agent's own sockets to an exit.
//!
//! The `Address` of a `wireguard:` exit is not one of the node's, so the kernel would not choose it
//! as a source.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Mutex, MutexGuard},
};

use byway_core::exits::wireguard::is_device_name;
use socket2::{SockRef, Type};

use super::Netlink;

/// Each WireGuard device's addresses. Asking the kernel for each socket would make probes and
/// lookups wait for a lock that the whole node shares.
fn known_sources() -> MutexGuard<'static, BTreeMap<String, Vec<IpAddr>>> {
    static KNOWN: Mutex<BTreeMap<String, Vec<IpAddr>>> = Mutex::new(BTreeMap::new());
    byway_io::lock(&KNOWN)
}

pub(super) fn remember_sources(interface: &str, addresses: Vec<IpAddr>) {
    known_sources().insert(interface.to_owned(), addresses);
}

/// Makes an unbound socket send to `peer` through `interface`, from that exit's address.
pub async fn bind_to_exit(socket: BorrowedFd<'_>, interface: &str, peer: IpAddr) -> io::Result<()> {
    SockRef::from(&socket).bind_device(Some(interface.as_bytes()))?;
    if !is_device_name(interface) {
        return Ok(());
    }
    let sources = sources_of(interface).await?;
    // The kernel chooses among the addresses that the device has itself.
    if sources.is_empty() {
        return Ok(());
    }
    let source = (sources.into_iter())
        .find(|source| source.is_ipv4() == peer.is_ipv4())
        .ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = SockRef::from(&socket);
    if source.is_ipv4() {
        // With `IP_FREEBIND` it could be bound, but would find no route.
        socket.set_ip_transparent_v4(true)?;
    } else {
        socket.set_freebind_v6(true)?;
    }
    if socket.r#type()? == Type::STREAM {
        defer_port_choice(&socket)?;
    }
    socket.bind(&SocketAddr::new(source, 0).into())
}

async fn sources_of(interface: &str) -> io::Result<Vec<IpAddr>> {
    if let Some(known) = known_sources().get(interface) {
        return Ok(known.clone());
    }
    let netlink = Netlink::connect().map_err(io::Error::other)?;
    let read = netlink.tunnel_addresses().await?.remove(interface);
    let mut known = known_sources();
    let entry = known.entry(interface.to_owned());
    Ok(entry.or_insert(read.unwrap_or_default()).clone())
}

/// Until `connect`, so that connections to different servers can share a port.
fn defer_port_choice(socket: &SockRef<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the option is an `int`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            (&raw const on).cast(),
            size_of_val(&on) as libc::socklen_t,
        )
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

//! The SYN with which an accepted connection began.

use std::{io, net::TcpListener, os::fd::AsRawFd};

use etherparse::{LaxSlicedPacket, TransportSlice};
use libc::{IPPROTO_TCP, TCP_SAVE_SYN, TCP_SAVED_SYN, c_int, setsockopt, socklen_t};
use tokio::net::TcpStream;

use crate::socket;

/// Has the kernel keep the headers of each SYN.
pub fn keep(listener: &TcpListener) -> io::Result<()> {
    let (fd, on): (_, c_int) = (listener.as_raw_fd(), 1);
    let (value, size) = ((&raw const on).cast(), size_of_val(&on) as socklen_t);
    // SAFETY: the kernel reads one `c_int`, which outlives the call.
    match unsafe { setsockopt(fd, IPPROTO_TCP, TCP_SAVE_SYN, value, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `None` for a connection that was made with a SYN cookie, of which the kernel keeps nothing.
pub fn sequence(stream: &TcpStream) -> Option<u32> {
    let mut room = [0; 512];
    let headers = socket::option(stream, IPPROTO_TCP, TCP_SAVED_SYN, &mut room)?;
    match LaxSlicedPacket::from_ip(headers).ok()?.transport? {
        TransportSlice::Tcp(syn) => Some(syn.sequence_number()),
        _ => None,
    }
}

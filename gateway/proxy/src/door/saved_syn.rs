//! The SYN with which an accepted connection began.

use std::{io, net::TcpListener, os::fd::AsRawFd};

use etherparse::{LaxSlicedPacket, TransportSlice};
use tokio::net::TcpStream;

/// Has the kernel keep the headers of each SYN.
pub fn keep(listener: &TcpListener) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the kernel reads one `c_int`, which outlives the call.
    let outcome = unsafe {
        libc::setsockopt(
            listener.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_SAVE_SYN,
            (&raw const on).cast(),
            size_of_val(&on) as libc::socklen_t,
        )
    };
    match outcome {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `None` for a connection that was made with a SYN cookie, of which the kernel keeps nothing.
pub fn sequence(stream: &TcpStream) -> Option<u32> {
    let mut headers = [0_u8; 512];
    let mut length = headers.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `headers`.
    let outcome = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_SAVED_SYN,
            headers.as_mut_ptr().cast(),
            &mut length,
        )
    };
    let headers = headers.get(..length as usize).filter(|_| outcome == 0)?;
    match LaxSlicedPacket::from_ip(headers).ok()?.transport? {
        TransportSlice::Tcp(syn) => Some(syn.sequence_number()),
        _ => None,
    }
}

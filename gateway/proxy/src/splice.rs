//! Moving bulk data between two sockets inside the kernel.
//!
//! One pipe serves every connection, and is empty between calls, so a connection holds no
//! descriptor beyond its two sockets. It takes a third of the CPU time of copying.

use std::{cell::RefCell, fs::File, io::Read, os::fd::OwnedFd};

use libc::{SK_MEMINFO_SNDBUF, SK_MEMINFO_WMEM_QUEUED, SO_MEMINFO, SOL_SOCKET};
use rustix::{
    io::Errno,
    pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice},
};
use tokio::net::TcpStream;

use crate::{Fault, Stream, socket, stream::CHUNK};

const PIPE_SIZE: usize = 256 * 1024;
/// Then other connections get their turn.
pub(super) const TURN: usize = 4 * PIPE_SIZE;

thread_local! {
    static PIPE: RefCell<Option<Pipe>> = const { RefCell::new(None) };
}

struct Pipe {
    reader: File,
    writer: OwnedFd,
}

/// Moves what can be moved now, up to `most`, and says how much reached `to`. The rare bytes that
/// `to` has no room for after all go to `unread`. Waiting, and finding a FIN, are left to the caller.
pub(super) fn transfer(
    from: &Stream,
    to: &Stream,
    most: usize,
    unread: &mut Vec<u8>,
) -> Result<usize, Fault> {
    // Only a pipe that is known to be empty is put back.
    let Some(pipe) = PIPE.take().or_else(Pipe::new) else {
        return Ok(0);
    };
    let budget = most.min(TURN).min(room_in(to.tcp()));
    let mut moved = 0;
    while budget - moved >= CHUNK {
        let wanted = budget - moved;
        let flags = SpliceFlags::NONBLOCK;
        let taken = match splice(from.tcp(), None, &pipe.writer, None, wanted, flags) {
            Ok(0) | Err(Errno::AGAIN) => break,
            Ok(taken) => taken,
            Err(error) => return Err(from.fault(error.into())),
        };
        let given = match splice(&pipe.reader, None, to.tcp(), None, taken, flags) {
            Ok(given) => given,
            Err(Errno::AGAIN) => 0,
            Err(error) => return Err(to.fault(error.into())),
        };
        moved += given;
        if given < taken {
            unread.resize(taken - given, 0);
            if let Err(error) = (&pipe.reader).read_exact(unread) {
                unread.clear();
                return Err(from.fault(error));
            }
            break;
        }
    }
    PIPE.set(Some(pipe));
    Ok(moved)
}

impl Pipe {
    fn new() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // The default size works too, with more calls.
        let _ = fcntl_setpipe_size(&writer, PIPE_SIZE);
        Some(Self {
            reader: reader.into(),
            writer,
        })
    }
}

/// What the send buffer will take, less a margin for the kernel's own accounting.
pub(super) fn room_in(tcp: &TcpStream) -> usize {
    let (size, queued) = send_buffer(tcp);
    size.saturating_sub(queued) / 8 * 7
}

/// The buffer's size, and how much of it holds what the peer has not acknowledged.
pub(super) fn send_buffer(tcp: &TcpStream) -> (usize, usize) {
    let mut values = [[0; 4]; SK_MEMINFO_WMEM_QUEUED as usize + 1];
    socket::option(tcp, SOL_SOCKET, SO_MEMINFO, values.as_flattened_mut());
    let value = |index| u32::from_ne_bytes(values[index as usize]) as usize;
    (value(SK_MEMINFO_SNDBUF), value(SK_MEMINFO_WMEM_QUEUED))
}

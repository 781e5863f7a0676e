//! Moving bulk data between two sockets inside the kernel.
//!
//! One pipe serves every connection, and is empty between calls, so a connection holds no
//! descriptor beyond its two sockets. It takes a third of the CPU time of copying.

use std::{
    cell::RefCell,
    fs::File,
    io::Read,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    io::Errno,
    pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice},
};
use tokio::net::TcpStream;

use crate::{Fault, Stream, stream::CHUNK};

const PIPE_SIZE: usize = 256 * 1024;
/// Then other connections get their turn.
pub(super) const TURN: usize = 4 * PIPE_SIZE;

thread_local! {
    static PIPE: RefCell<Option<Pipe>> = const { RefCell::new(None) };
}

struct Pipe {
    outlet: File,
    inlet: OwnedFd,
}

/// Moves what can be moved now, up to `most`, and says how much reached `to`. The rare bytes that
/// `to` has no room for after all go to `unread`. Waiting, and finding a FIN, are left to the caller.
pub(super) fn pass(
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
    let mut passed = 0;
    while budget - passed >= CHUNK {
        let wanted = budget - passed;
        let flags = SpliceFlags::NONBLOCK;
        let taken = match splice(from.tcp(), None, &pipe.inlet, None, wanted, flags) {
            Ok(0) | Err(Errno::AGAIN) => break,
            Ok(taken) => taken,
            Err(error) => return Err(from.fault(error.into())),
        };
        let given = match splice(&pipe.outlet, None, to.tcp(), None, taken, flags) {
            Ok(given) => given,
            Err(Errno::AGAIN) => 0,
            Err(error) => return Err(to.fault(error.into())),
        };
        passed += given;
        if given < taken {
            unread.resize(taken - given, 0);
            if let Err(error) = (&pipe.outlet).read_exact(unread) {
                unread.clear();
                return Err(from.fault(error));
            }
            break;
        }
    }
    PIPE.set(Some(pipe));
    Ok(passed)
}

impl Pipe {
    fn new() -> Option<Self> {
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // The default size works too, with more calls.
        let _ = fcntl_setpipe_size(&inlet, PIPE_SIZE);
        Some(Self {
            outlet: outlet.into(),
            inlet,
        })
    }
}

/// How much the send buffer will take, less a margin for the kernel's own accounting.
fn room_in(socket: &TcpStream) -> usize {
    let (size, queued) = send_buffer(socket);
    size.saturating_sub(queued) / 8 * 7
}

/// The buffer's size, and how much of it holds what the peer has not acknowledged.
pub(super) fn send_buffer(socket: &TcpStream) -> (usize, usize) {
    let mut values = [0_u32; libc::SK_MEMINFO_WMEM_QUEUED as usize + 1];
    let mut length = size_of_val(&values) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `values`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            values.as_mut_ptr().cast(),
            &mut length,
        );
    }
    let value = |index: libc::c_int| values[index as usize] as usize;
    (
        value(libc::SK_MEMINFO_SNDBUF),
        value(libc::SK_MEMINFO_WMEM_QUEUED),
    )
}

//! A TCP socket that is read and written through a shared reference.

use std::{
    io::{self, ErrorKind},
    net::Shutdown,
    os::fd::AsRawFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustix::net::{SendFlags, send};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

/// Shared with TLS, so that a reset can be awaited beside it.
#[derive(Clone)]
pub(super) struct Socket(pub Arc<TcpStream>);

impl Socket {
    pub fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            // A short read does not show that the queue is empty: it also stops at an urgent byte.
            match self.0.try_read(into.initialize_unfilled()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|length| into.advance(length))),
            }
        }
    }

    pub fn poll_send(
        &self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        flags: SendFlags,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.0.poll_write_ready(cx))?;
            let send = || Ok(send(&*self.0, bytes, flags | SendFlags::NOSIGNAL)?);
            match self.0.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    /// False once the peer's FIN has come, whether or not it has been read.
    pub fn is_established(&self) -> bool {
        const TCP_ESTABLISHED: u8 = 1;
        option(&self.0, libc::IPPROTO_TCP, libc::TCP_INFO, &mut [0]) == Some(&[TCP_ESTABLISHED])
    }

    pub fn shut_down(&self) -> io::Result<()> {
        SockRef::from(&*self.0).shutdown(Shutdown::Write)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_receive(cx, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, bytes, SendFlags::empty())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.shut_down())
    }
}

/// Reads an option that neither socket2 nor rustix knows, and returns its bytes.
pub fn option<'a>(
    socket: &impl AsRawFd,
    level: i32,
    name: i32,
    into: &'a mut [u8],
) -> Option<&'a [u8]> {
    let (fd, mut length) = (socket.as_raw_fd(), into.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `into`.
    let outcome =
        unsafe { libc::getsockopt(fd, level, name, into.as_mut_ptr().cast(), &mut length) };
    into.get(..length as usize).filter(|_| outcome == 0)
}

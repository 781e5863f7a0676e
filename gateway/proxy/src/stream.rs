//! One end of a relayed connection: TCP, or TLS over it. It holds no buffer while it is idle.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use byway_api::relay::Failure;
use futures::FutureExt;
use rustix::net::SendFlags;
use rustls::{ClientConfig, pki_types::ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{End, Fault, limits, lock, shares::Share, socket::Socket};

/// One TLS record.
pub(super) const CHUNK: usize = 16 * 1024;
/// Squid's own limit on a head.
pub(super) const LONGEST_MESSAGE: usize = 64 * 1024;
/// So that a proxy's answer is read whatever else the pod holds.
const ALWAYS_ROOM: usize = 1024;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

/// A message and its length, or `None` if more must come. The error completes "it sent".
pub type Parsed<T> = Result<Option<(T, usize)>, &'static str>;

/// Dropping it resets the connection, unless [`Stream::close`] or the pump has ended it in order.
pub struct Stream {
    pub(super) end: End,
    socket: Socket,
    tls: Option<Box<Mutex<TlsStream<Socket>>>>,
    /// Taken from the kernel, and not yet passed on.
    pub(super) unread: Mutex<Vec<u8>>,
    account: Mutex<Account>,
}

/// What a stream counts against its pod.
#[derive(Default)]
struct Account {
    memory: Option<Share>,
    /// The longest since the last exchange. Its reader holds it parsed, and written anew.
    message_len: usize,
    /// Towards a proxy.
    port: Option<Share>,
    has_closed_first: bool,
}

/// An accepted socket inherits these from its listener.
pub fn tune(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    tune_for_a_short_life(socket)
}

/// Keepalive takes four system calls, so it is left to [`Stream::keep_alive`].
pub(super) fn tune_for_a_short_life(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // An urgent byte would otherwise be lost.
    socket.set_out_of_band_inline(true)?;
    // Even if the agent is killed, a stream that was cut short must not look complete.
    socket.set_linger(Some(Duration::ZERO))
}

impl Stream {
    /// For a connection that leads to the server.
    pub(super) fn upstream(tcp: TcpStream) -> io::Result<Self> {
        tune(&SockRef::from(&tcp))?;
        Ok(Self::tuned(End::Upstream, tcp))
    }

    pub(super) fn tuned(end: End, tcp: TcpStream) -> Self {
        Self {
            end,
            socket: Socket(Arc::new(tcp)),
            tls: None,
            unread: Mutex::default(),
            account: Mutex::default(),
        }
    }

    pub(super) fn hold_port(&self, port: Option<Share>) {
        lock(&self.account).port = port;
    }

    /// Counts `unread`, and a message that has just been read, against the pod.
    pub(super) fn count_memory(&self, unread: &Vec<u8>, message_len: usize) -> Result<(), Fault> {
        let account = &mut *lock(&self.account);
        account.message_len = account.message_len.max(message_len);
        let bytes = unread.capacity() + 2 * account.message_len;
        if account.memory.is_none() && bytes > 0 {
            account.memory = limits::memory_share();
        }
        match account.memory.as_mut().map(|it| it.resize(bytes as u64)) {
            Some(Err(_)) if bytes > ALWAYS_ROOM => Err(Fault::NoRoom),
            _ => Ok(()),
        }
    }

    pub(super) async fn secure(
        mut self,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
    ) -> Result<Self, Fault> {
        let handshake = TlsConnector::from(config).connect(name, self.socket.clone());
        let mut tls = handshake.await.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Fault::Ended(self.end),
            _ => self.fault(error),
        })?;
        tls.get_mut().1.set_buffer_limit(Some(2 * CHUNK));
        self.tls = Some(Box::new(Mutex::new(tls)));
        Ok(self)
    }

    pub fn tcp(&self) -> &TcpStream {
        &self.socket.0
    }

    pub(super) fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    pub(super) fn fault(&self, error: io::Error) -> Fault {
        Fault::Broken(self.end, error)
    }

    /// Reads until `parse` has a whole message. What came with it is kept. It is safe to cancel.
    pub(super) async fn read<T>(
        &self,
        mut parse: impl FnMut(&[u8]) -> Parsed<T>,
    ) -> Result<T, Fault> {
        let malformed = |what| Fault::Malformed(self.end, what);
        poll_fn(|cx| {
            let mut unread = lock(&self.unread);
            loop {
                if !unread.is_empty()
                    && let Some((message, length)) = parse(&unread).map_err(malformed)?
                {
                    discard(&mut unread, length);
                    return Poll::Ready(self.count_memory(&unread, length).map(|()| message));
                }
                if unread.len() >= LONGEST_MESSAGE {
                    return Poll::Ready(Err(malformed("a head of more than 64 KiB")));
                }
                self.count_memory(&unread, 0)?;
                let keep = |bytes: &[u8]| {
                    unread.extend_from_slice(bytes);
                    bytes.len()
                };
                if ready!(self.poll_receive(cx, CHUNK, keep))? == 0 {
                    return Poll::Ready(Err(Fault::Ended(self.end)));
                }
            }
        })
        .await
    }

    /// Waits for a byte, and leaves it to be read.
    pub(super) async fn has_data(&self) -> Result<(), Fault> {
        lock(&self.account).message_len = 0;
        self.read(|_| Ok(Some(((), 0)))).await
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            bytes = &bytes[poll_fn(|cx| self.poll_send(cx, bytes, SendFlags::empty())).await?..];
        }
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// One round of a handshake with a proxy.
    pub(super) async fn ask<T>(
        &self,
        message: &[u8],
        parse: fn(&[u8]) -> Parsed<T>,
    ) -> Result<T, Failure> {
        self.write_all(message).await.map_err(Fault::in_handshake)?;
        self.read(parse).await.map_err(Fault::in_handshake)
    }

    /// Waits for a reset or a failed keepalive, and reads nothing.
    pub(super) async fn broken(&self) -> Fault {
        let _ = self.tcp().ready(Interest::ERROR).await;
        self.fault(self.pending_error(ErrorKind::ConnectionReset.into()))
    }

    /// Sends a FIN, and gives the peer time to read: closing on unread input would reset it.
    pub(super) async fn close(&self) {
        if self.finish_writing().await.is_ok() {
            self.allow_orderly_close();
            let ignore_all =
                async { while self.read(|all| Ok(Some(((), all.len())))).await.is_ok() {} };
            let _ = tokio::time::timeout(Duration::from_secs(5), ignore_all).await;
        }
    }

    pub(super) async fn finish_writing(&self) -> Result<(), Fault> {
        if self.end == End::Upstream && self.socket.is_established() {
            lock(&self.account).has_closed_first = true;
        }
        let sent = poll_fn(|cx| match &self.tls {
            Some(tls) => Pin::new(&mut *lock(tls)).poll_shutdown(cx),
            None => Poll::Ready(self.socket.shut_down()),
        });
        (sent.await).map_err(|error| self.fault(self.pending_error(error)))
    }

    pub(super) fn keep_alive(&self) {
        let _ = SockRef::from(self.tcp()).set_tcp_keepalive(&KEEPALIVE);
    }

    pub(super) fn acknowledge_at_once(&self) {
        let _ = SockRef::from(self.tcp()).set_tcp_quickack(true);
    }

    pub fn allow_orderly_close(&self) {
        let _ = SockRef::from(self.tcp()).set_linger(None);
        let account = &mut *lock(&self.account);
        if let Some(port) = account.port.take_if(|_| account.has_closed_first) {
            port.give_back_after(limits::TIME_WAIT_SECONDS);
        }
    }

    fn pending_error(&self, otherwise: io::Error) -> io::Error {
        self.tcp().take_error().ok().flatten().unwrap_or(otherwise)
    }

    /// Lends `take` up to `most` new bytes, in a buffer that all streams share. None is a FIN.
    pub(super) fn poll_receive<T>(
        &self,
        cx: &mut Context<'_>,
        most: usize,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Poll<Result<T, Fault>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(&mut scratch[..most.min(CHUNK)]);
            let read = match &self.tls {
                Some(tls) => Pin::new(&mut *lock(tls)).poll_read(cx, &mut buffer),
                None => self.socket.poll_receive(cx, &mut buffer),
            };
            Poll::Ready(match ready!(read) {
                // Many proxies close with no close_notify.
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(self.fault(error)),
                _ => Ok(take(buffer.filled())),
            })
        })
    }

    /// TLS ignores `flags`.
    pub(super) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        flags: SendFlags,
    ) -> Poll<Result<usize, Fault>> {
        match &self.tls {
            Some(tls) => Pin::new(&mut *lock(tls)).poll_write(cx, bytes),
            None => self.socket.poll_send(cx, bytes, flags),
        }
        .map_err(|error| self.fault(error))
    }

    /// Whether the peer's FIN is known to wait behind what is left to read. It makes no system call.
    pub(super) fn has_finished(&self) -> bool {
        let ready = self.tcp().ready(Interest::READABLE | Interest::ERROR);
        let is_fin = |ready: Ready| ready.is_read_closed() && !ready.is_error();
        self.is_plain() && ready.now_or_never().is_some_and(|it| it.is_ok_and(is_fin))
    }

    pub(super) fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        match &self.tls {
            Some(tls) => Pin::new(&mut *lock(tls)).poll_flush(cx),
            None => Poll::Ready(Ok(())),
        }
        .map_err(|error| self.fault(error))
    }
}

/// Frees the memory with the last byte.
pub(super) fn discard(bytes: &mut Vec<u8>, length: usize) {
    if length == bytes.len() {
        *bytes = Vec::new();
    } else {
        bytes.drain(..length);
    }
}

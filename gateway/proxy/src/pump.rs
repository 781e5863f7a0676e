//! Copying bytes both ways, so that each end sees what the other did: data, a FIN or a reset.

use std::{
    future::{pending, poll_fn},
    io::ErrorKind,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, ready},
    time::Duration,
};

use byway_api::relay::Failure;
use rustix::net::SendFlags;
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use crate::{
    End, Fault, Stream, limits, lock, splice,
    stream::{CHUNK, discard},
};

/// As a length: up to the FIN, which the caller then passes on.
pub(super) const ALL: u64 = u64::MAX;
/// Enough to find out that the other end takes no more.
const SHORTEST_READ: usize = 256;
/// A connection that outlasts this gets keepalive towards the proxy.
const SHORT_LIFE: Duration = Duration::from_secs(1);
/// How long a reset waits for a peer that has stopped reading what came before it.
const LINGER_AFTER_RESET: Duration = Duration::from_millis(500);
/// The same where the sender had finished in order, so that its data is whole and worth more.
const LINGER_AFTER_FIN: Duration = Duration::from_secs(30);

/// Runs until both directions have ended, or one end breaks. Drop both then: that sends the last FIN, or the reset.
pub async fn pump(client: &Stream, upstream: &Stream) -> Result<(), Failure> {
    pump_until(client, upstream, pending::<()>())
        .await
        .map(drop)
}

/// Also stops at `interruption`, if both ends are sound. Another pump can then go on from there.
pub(super) async fn pump_until<T>(
    client: &Stream,
    upstream: &Stream,
    interruption: impl Future<Output = T>,
) -> Result<Option<T>, Failure> {
    let is_half_closed = AtomicBool::new(false);
    let to_the_end = async |from: &Stream, to: &Stream| {
        copy(from, to, ALL).await?;
        if is_half_closed.load(Ordering::Relaxed) && to.is_plain() {
            return Ok(());
        }
        let finished = to.finish_writing().await;
        is_half_closed.store(true, Ordering::Relaxed);
        finished
    };
    let both_ways =
        async { tokio::try_join!(to_the_end(upstream, client), to_the_end(client, upstream)) };
    let fault = tokio::select! {
        biased;
        ended = both_ways => match ended {
            Ok(_) => {
                client.allow_orderly_close();
                upstream.allow_orderly_close();
                return Ok(None);
            }
            Err(fault) => fault,
        },
        // A socket that is not being read, for back-pressure or after its FIN, can break too.
        fault = client.broken() => fault,
        fault = upstream.broken() => fault,
        cause = async {
            sleep(SHORT_LIFE).await;
            upstream.keep_alive();
            interruption.await
        } => return Ok(Some(cause)),
    };
    if let Fault::Broken(end, error) = &fault {
        let (from, to) = match end {
            End::Client => (client, upstream),
            End::Upstream => (upstream, client),
        };
        let had_finished = error.kind() == ErrorKind::BrokenPipe;
        Box::pin(copy_remainder(from, to, had_finished)).await;
    }
    fault.failure().map_or(Ok(None), Err)
}

/// Passes on `length` bytes, or fewer if a FIN comes first, and says how many.
pub(super) async fn copy(from: &Stream, to: &Stream, length: u64) -> Result<u64, Fault> {
    let (mut copied, mut is_bulk) = (0, false);
    while copied < length {
        let most = usize::try_from(length - copied).unwrap_or(usize::MAX);
        let step = poll_fn(|cx| {
            let moved = poll_copy(cx, from, to, most, length == ALL, &mut is_bulk);
            // What is left over cannot be refused, so `poll_copy` keeps it small.
            let _ = from.count_memory(&lock(&from.unread), 0);
            moved
        });
        match step.await? {
            0 => break,
            moved => {
                copied += moved as u64;
                if moved >= splice::TURN {
                    yield_now().await;
                }
            }
        }
    }
    poll_fn(|cx| to.poll_flush(cx)).await?;
    Ok(copied)
}

/// Gives how many bytes `to` took, or 0 at a FIN. Nothing more is read while any are left over.
fn poll_copy(
    cx: &mut Context<'_>,
    from: &Stream,
    to: &Stream,
    most: usize,
    is_last: bool,
    is_bulk: &mut bool,
) -> Poll<Result<usize, Fault>> {
    ready!(to.poll_flush(cx))?;
    let mut unread = lock(&from.unread);
    if *is_bulk && unread.is_empty() {
        ready!(from.tcp().poll_read_ready(cx)).map_err(|error| from.fault(error))?;
        if let moved @ 1.. = splice::transfer(from, to, most, &mut unread)? {
            *is_bulk = moved >= CHUNK;
            return Poll::Ready(Ok(moved));
        }
    }
    let mut flags = SendFlags::empty();
    if !unread.is_empty() {
        let sent = ready!(to.poll_send(cx, &unread[..most.min(unread.len())], flags))?;
        discard(&mut unread, sent);
        return Poll::Ready(Ok(sent));
    }
    let most = match limits::is_memory_scarce() {
        true => most.min(splice::room_in(to.tcp()).max(SHORTEST_READ)),
        false => most,
    };
    let waker = cx.waker().clone();
    // Holds the last segment back, so that the FIN goes with it.
    flags.set(SendFlags::MORE, is_last && from.has_finished());
    let send = |bytes: &[u8]| {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let sent = to.poll_send(&mut Context::from_waker(&waker), bytes, flags);
        let taken = match sent {
            Poll::Ready(Ok(taken)) => taken,
            _ => 0,
        };
        unread.extend_from_slice(&bytes[taken..]);
        sent
    };
    let sent = ready!(ready!(from.poll_receive(cx, most, send))?)?;
    // Small messages are cheaper to copy. A full buffer means that there is more.
    *is_bulk = sent == CHUNK && from.is_plain() && to.is_plain();
    Poll::Ready(Ok(sent))
}

/// Delivers what `from` sent before it broke, such as an error message, while `to` keeps reading.
pub(super) async fn copy_remainder(from: &Stream, to: &Stream, had_finished: bool) {
    let linger = if had_finished {
        LINGER_AFTER_FIN
    } else {
        LINGER_AFTER_RESET
    };
    loop {
        match timeout(linger, copy(from, to, CHUNK as u64)).await {
            Ok(Ok(1..)) => {}
            Ok(Ok(0) | Err(_)) => break,
            Err(_) => return,
        }
    }
    if had_finished {
        let _ = timeout(linger, to.finish_writing()).await;
    }
    // A reset throws the send buffer away.
    let (mut least, mut since) = (usize::MAX, Instant::now());
    while let (_, queued @ 1..) = splice::send_buffer(to.tcp()) {
        if queued < least {
            (least, since) = (queued, Instant::now());
        } else if since.elapsed() > linger {
            return;
        }
        let (shortest, longest) = (Duration::from_millis(2), LINGER_AFTER_RESET);
        sleep(since.elapsed().clamp(shortest, longest)).await;
    }
}

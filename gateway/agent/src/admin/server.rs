//! Accepting connections. One port speaks both TLS and plain HTTP, so probes need no certificate.

use std::{cmp::Reverse, convert::Infallible, io, net::IpAddr, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Shared,
    respond::{Caller, Port, respond},
};

const MAX_CONNECTIONS: usize = 64;
/// The least that hyper allows.
const MAX_HEAD_BYTES: usize = 8192;
/// Through a proxy, a browser's head has the cookies of that proxy's whole origin.
const MAX_PAGE_HEAD_BYTES: usize = 65_536;
/// For each of the first byte, the handshake and the request.
const STEP_TIME: Duration = Duration::from_secs(5);
const CONNECTION_TIME: Duration = Duration::from_secs(60);
/// The type of a TLS connection's first record. No HTTP method starts with it.
const TLS_HANDSHAKE: u8 = 22;
const RETRY: Duration = Duration::from_millis(100);

/// The oldest connection of the busiest client gives way, so that none can keep another out.
pub async fn accept(listener: TcpListener, port: Port, shared: &Arc<Shared>) {
    let mut open: Vec<(IpAddr, JoinHandle<_>)> = Vec::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        open.retain(|(_, task)| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            let held_by = |client| open.iter().filter(|(it, _)| *it == client).count();
            let oldest = (0..open.len()).min_by_key(|index| Reverse(held_by(open[*index].0)));
            open.remove(oldest.unwrap_or_default()).1.abort();
        }
        let connection = serve(stream, port, Arc::clone(shared));
        open.push((
            peer.ip(),
            tokio::spawn(timeout(CONNECTION_TIME, connection)),
        ));
        tokio::task::yield_now().await;
    }
}

async fn serve(stream: TcpStream, port: Port, shared: Arc<Shared>) -> io::Result<()> {
    let mut caller = Caller {
        port,
        from: stream.peer_addr()?.ip(),
        to: stream.local_addr()?.ip(),
        shown: None,
    };
    let mut first = [0];
    if shared.policy.borrow().needs_tls {
        timeout(STEP_TIME, stream.peek(&mut first)).await??;
    }
    if first != [TLS_HANDSHAKE] {
        return speak_http(stream, &caller, &shared).await;
    }
    let certificate = shared.certificate.borrow().clone();
    let certificate = certificate.ok_or(io::ErrorKind::NotFound)?;
    let stream = timeout(STEP_TIME, certificate.acceptor().accept(stream)).await??;
    caller.shown = Some(certificate);
    speak_http(stream, &caller, &shared).await
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: &Caller,
    shared: &Arc<Shared>,
) -> io::Result<()> {
    let service = service_fn(|request: hyper::Request<_>| {
        let head = request.into_parts().0;
        async move { Ok::<_, Infallible>(respond(&head, caller, shared).await) }
    });
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .timer(TokioTimer::new())
        .header_read_timeout(STEP_TIME)
        .max_buf_size(match caller.port {
            Port::Health => MAX_HEAD_BYTES,
            Port::Page => MAX_PAGE_HEAD_BYTES,
        })
        .serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}

//! A small HTTP server on a thread of its own, so that it answers while the loop is busy.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    str::FromStr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::Health;

const MAX_CONNECTIONS: usize = 64;
/// The least that hyper allows.
const MAX_HEAD_BYTES: usize = 8192;
const CONNECTION_TIME: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Listen {
    At(SocketAddr),
    Everywhere { port: u16 },
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let listen = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(|port| Self::Everywhere { port }),
            None => text.parse().ok().map(Self::At),
        };
        listen.ok_or("give an address such as 127.0.0.1:9000 or [::1]:9000, or :9000 for all")
    }
}

impl Listen {
    /// `None` while another process holds the port.
    fn bind(self) -> io::Result<Option<TcpListener>> {
        let bound = match self {
            Self::At(address) => TcpListener::bind(address),
            Self::Everywhere { port } => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
                }
                bound => bound,
            },
        };
        match bound {
            Ok(listener) => listener.set_nonblocking(true).map(|()| Some(listener)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Fails if the address is not the node's. A port that is held, as by the old agent, is waited for.
pub fn spawn(listen: Listen, health: Health) -> Result<()> {
    let mut bound = listen
        .bind()
        .context("cannot listen at --health-listen; give one of this node's addresses")?;
    if bound.is_none() {
        tracing::info!("waiting for the port of --health-listen, which another process holds");
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let work = async move {
        loop {
            match bound.map(tokio::net::TcpListener::from_std) {
                Some(Ok(listener)) => return accept(listener, health).await,
                _ => sleep(RETRY).await,
            }
            bound = listen.bind().ok().flatten();
        }
    };
    thread::Builder::new()
        .name("admin".to_owned())
        .spawn(move || runtime.block_on(work))?;
    Ok(())
}

/// The oldest connection gives way, so that idle ones cannot keep a probe out.
async fn accept(listener: tokio::net::TcpListener, health: Health) {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve(stream, health.clone())));
        tokio::task::yield_now().await;
    }
}

async fn serve(stream: TcpStream, health: Health) {
    let service =
        service_fn(|request| future::ready(Ok::<_, Infallible>(respond(&request, &health))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = timeout(CONNECTION_TIME, connection).await;
}

fn respond(request: &Request<Incoming>, health: &Health) -> Response<String> {
    let (status, text) = match *request.method() {
        Method::GET | Method::HEAD => health.answer(request.uri().path(), Instant::now()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, String::new()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::ALLOW, "GET, HEAD"),
    ] {
        let value = header::HeaderValue::from_static(value);
        response.headers_mut().insert(name, value);
    }
    response
}

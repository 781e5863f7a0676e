//! DNS over TCP, for pods that were just sent a truncated answer.
//!
//! The listener exists only for some seconds after that, and serves only those pods.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::Question;

const CONNECTIONS_PER_POD: usize = 16;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
/// A connection that the kernel steered at the last moment is still served.
const LINGER: Duration = Duration::from_secs(5);

type Ask = Arc<dyn Fn(IpAddr, Question, oneshot::Sender<Vec<u8>>) + Send + Sync>;
/// Until when each pod is welcome, and how many more connections it may open.
type Guests = BTreeMap<IpAddr, (Duration, Arc<Semaphore>)>;

pub struct TcpFallback {
    port: u16,
    ask: Ask,
    guests: watch::Sender<Guests>,
    listeners: BTreeMap<IpAddr, JoinHandle<()>>,
}

impl TcpFallback {
    pub fn new(
        port: u16,
        ask: impl Fn(IpAddr, Question, oneshot::Sender<Vec<u8>>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            port,
            ask: Arc::new(ask),
            guests: watch::Sender::default(),
            listeners: BTreeMap::new(),
        }
    }

    pub fn invite(&mut self, pod: IpAddr, local: IpAddr, until: Duration) -> io::Result<()> {
        if !self.listeners.contains_key(&local) {
            let socket = socket_for(local)?;
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::new(local, self.port))?;
            let (guests, ask) = (self.guests.subscribe(), self.ask.clone());
            let task = tokio::spawn(accept(socket.listen(128)?, guests, ask));
            self.listeners.insert(local, task);
        }
        self.guests.send_modify(|guests| {
            let permits = Arc::new(Semaphore::new(CONNECTIONS_PER_POD));
            guests.entry(pod).or_insert((until, permits)).0 = until
        });
        Ok(())
    }

    pub fn tidy(&mut self, now: Duration) {
        self.guests
            .send_modify(|guests| guests.retain(|_, (until, _)| now < *until + LINGER));
        if self.guests.borrow().is_empty() {
            std::mem::take(&mut self.listeners)
                .values()
                .for_each(JoinHandle::abort);
        }
    }
}

async fn accept(listener: TcpListener, guests: watch::Receiver<Guests>, ask: Ask) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let permit = guests
            .borrow()
            .get(&peer.ip())
            .and_then(|(_, permits)| permits.clone().try_acquire_owned().ok());
        if let Some(permit) = permit {
            let ask = ask.clone();
            tokio::spawn(async move {
                let _ = timeout(CONNECTION_LIFETIME, serve(stream, peer.ip(), ask)).await;
                drop(permit);
            });
        }
    }
}

async fn serve(mut stream: TcpStream, pod: IpAddr, ask: Ask) -> Option<()> {
    loop {
        let question = Question::from_stream(&read_message(&mut stream).await.ok()?)?;
        let (respond, response) = oneshot::channel();
        ask(pod, question, respond);
        let response = response.await.ok()?;
        write_message(&mut stream, &response).await.ok()?;
    }
}

pub fn socket_for(address: IpAddr) -> io::Result<TcpSocket> {
    match address {
        IpAddr::V4(_) => TcpSocket::new_v4(),
        IpAddr::V6(_) => TcpSocket::new_v6(),
    }
}

pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&len.to_be_bytes()[..], message].concat())
        .await
}

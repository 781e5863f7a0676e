//! Traffic whose every byte is checked, and which starts again whenever a fault ends it.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use crate::support::*;

/// A fault may lose packets, so a silent connection is soon given up.
const GIVE_UP: Duration = Duration::from_secs(1);
const PACE: Duration = Duration::from_millis(5);

pub struct Checked {
    bytes: Arc<AtomicU64>,
    _worker: Worker,
}

impl Checked {
    pub fn start(sender: &Host, transport: Transport, to: SocketAddr, seed: u64) -> Self {
        let (sender, bytes) = (sender.clone(), Arc::new(AtomicU64::new(0)));
        let (counted, mut random) = (Arc::clone(&bytes), fastrand::Rng::with_seed(seed));
        let mut open: Option<Connection> = None;
        let worker = Worker::repeat(move || {
            thread::sleep(PACE);
            let kept = open.take().filter(|_| random.u8(..50) != 0);
            let Some(connection) = kept.or_else(|| connect(&sender, transport, to).ok()) else {
                return;
            };
            // Some datagrams need fragments, and most segments an offload. All that is in flight
            // must fit wireguard-go's socket, or a busy machine would lose packets there.
            let most = if transport == Tcp { 10_000 } else { 2_000 };
            let mut sent = vec![0; random.usize(8..most)];
            random.fill(&mut sent);
            if let Ok(received) = exchange(&connection, transport, &sent) {
                assert!(
                    received == sent,
                    "corrupt {transport:?} from {}",
                    connection.local()
                );
                counted.fetch_add(sent.len() as u64, Ordering::Relaxed);
                open = Some(connection);
            }
        });
        Self {
            bytes,
            _worker: worker,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    #[track_caller]
    pub fn advance(&self) {
        let goal = self.bytes() + 10_000;
        wait_until("the traffic goes on", || self.bytes() >= goal);
    }
}

fn connect(sender: &Host, transport: Transport, to: SocketAddr) -> io::Result<Connection> {
    let socket = sender.socket(Family::of(to.ip()), transport.socket_type(), None);
    socket.set_read_timeout(Some(GIVE_UP))?;
    socket.set_write_timeout(Some(GIVE_UP))?;
    // Nothing is left to be sent again later, when it could be taken for another fault's leak.
    socket.set_linger(Some(Duration::ZERO))?;
    Connection::open(socket, to)
}

fn exchange(connection: &Connection, transport: Transport, sent: &[u8]) -> io::Result<Vec<u8>> {
    let (mut socket, mut received) = (&connection.socket, vec![0; sent.len()]);
    socket.write_all(sent)?;
    if transport == Tcp {
        socket.read_exact(&mut received)?;
    } else {
        let length = socket.read(&mut received)?;
        received.truncate(length);
    }
    Ok(received)
}

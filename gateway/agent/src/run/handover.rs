//! One agent asking another, which still runs, to hand the node over.
//!
//! The newcomer sends its generation to a socket in the state directory. An older agent answers with
//! the explicit proxy's listener, and frees its locks. It relays until the newcomer says that
//! its own programs are attached, and then passes it the open tunnels.

use std::{fs, io, net::TcpListener, os::fd::AsFd, time::Duration};

use byway_io::{
    clock, descriptors,
    state::{HANDOVER_SOCKET, StateDir},
};
use byway_proxy::Relay;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    time::{sleep, timeout},
};

use super::effects::Relaying;

/// Every other agent's is higher.
pub const STANDBY_GENERATION: u64 = 0;
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// For the handshakes that the old programs began.
const LAST_CONNECTIONS: Duration = Duration::from_secs(2);

pub struct Predecessor {
    connection: UnixStream,
    pub door_listener: Option<TcpListener>,
}

pub struct Successor(UnixStream);

/// `None` unless an older agent runs, and agrees.
pub async fn request(state: &StateDir, generation: u64) -> Option<Predecessor> {
    let asking = async {
        let mut connection = UnixStream::connect(state.path().join(HANDOVER_SOCKET)).await?;
        connection.write_u64(generation).await?;
        let door_listener = descriptors::receive(&connection)
            .await?
            .pop()
            .map(TcpListener::from);
        io::Result::Ok(Predecessor {
            connection,
            door_listener,
        })
    };
    timeout(ANSWER_TIME, asking).await.ok()?.ok()
}

impl Predecessor {
    /// Once the kernel sends new connections to this agent.
    pub async fn relieve(mut self, relay: &Relay) {
        if self.connection.write_u8(1).await.is_ok() {
            relay.adopt_from(self.connection);
        }
    }
}

/// Gives the agents that ask and are newer. Without the socket they wait, as for a release that has none.
pub fn successors(state: &StateDir, generation: u64) -> mpsc::Receiver<Successor> {
    let (path, (sender, receiver)) = (state.path().join(HANDOVER_SOCKET), mpsc::channel(1));
    let _ = fs::remove_file(&path);
    let Ok(listener) = UnixListener::bind(&path)
        .inspect_err(|error| tracing::warn!("cannot listen at {}: {error}", path.display()))
    else {
        return receiver;
    };
    tokio::spawn(async move {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = sender.closed() => return,
            };
            let Ok((mut connection, _)) = accepted else {
                sleep(ANSWER_TIME).await;
                continue;
            };
            if matches!(timeout(ANSWER_TIME, connection.read_u64()).await, Ok(Ok(theirs)) if theirs > generation)
            {
                let _ = sender.send(Successor(connection)).await;
            }
        }
    });
    receiver
}

impl Successor {
    /// Fails if it has given up meanwhile.
    pub async fn agree(&self, door_listener: Option<&TcpListener>) -> io::Result<()> {
        descriptors::send(&self.0, door_listener.map(AsFd::as_fd).as_slice()).await
    }

    /// Takes proxied connections until the kernel sends them to the successor.
    pub async fn await_take_over(mut self, mut relaying: Relaying, relay: &Relay) {
        let word = loop {
            if let Ok(word) = timeout(Duration::from_secs(1), self.0.read_u8()).await {
                break word;
            }
            let _ = relaying.datapath.beat_for_relay(clock::now());
        };
        if word.is_ok() {
            relay.pass_on_to(self.0);
        }
        sleep(LAST_CONNECTIONS).await;
    }
}

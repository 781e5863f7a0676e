//! The explicit proxy: a SOCKS5 and HTTP proxy for this node's pods, on the relay's thread.

mod answer;
mod dial;
mod opening;
mod saved_syn;
mod session;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::{SocketAddr, TcpListener},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use byway_core::policy::door::{KnownNames, Policy};
use tokio::sync::{Semaphore, watch};

use self::{answer::Denial, session::Session};
use crate::{Acceptor, Endpoint, Relay, Stream, lock};

/// How many of one pod's requests are read or resolved at once. The others wait, and hold no buffer.
const PERMITS_PER_POD: usize = 64;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The generation of the pod that sent a SYN with this source and sequence number.
pub type PodOf = dyn Fn(SocketAddr, u32) -> Option<u32> + Send + Sync;

pub struct Door {
    pub policy: watch::Sender<Policy>,
    pub names: watch::Sender<KnownNames>,
    relay: Relay,
    pod_of: Box<PodOf>,
    permits: Mutex<HashMap<u32, Weak<Semaphore>>>,
    /// By reason.
    logged_at: Mutex<BTreeMap<&'static str, Instant>>,
}

impl Door {
    pub fn open(listener: TcpListener, relay: Relay, pod_of: Box<PodOf>) -> io::Result<Arc<Self>> {
        saved_syn::keep(&listener)?;
        let door = Arc::new(Self {
            policy: watch::Sender::default(),
            names: watch::Sender::default(),
            relay,
            pod_of,
            permits: Mutex::default(),
            logged_at: Mutex::default(),
        });
        door.relay
            .spawn(door.clone().listen(listener, door.policy.subscribe()));
        Ok(door)
    }

    async fn listen(self: Arc<Self>, listener: TcpListener, mut policy: watch::Receiver<Policy>) {
        // Until then every client would be refused. They wait, or the last agent serves them.
        let _ = policy.changed().await;
        let mut acceptor = match Acceptor::new(listener) {
            Ok(acceptor) => acceptor,
            Err(error) => return tracing::error!("cannot start the explicit proxy: {error}"),
        };
        loop {
            tokio::select! {
                (client, peer) = acceptor.next() => self.accept(client, peer),
                () = self.relay.stopping() => return,
            }
        }
    }

    /// A client that is no pod of this node is reset before any byte is read.
    fn accept(self: &Arc<Self>, client: Stream, peer: SocketAddr) {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let sequence = saved_syn::sequence(client.tcp());
        let Some(pod) = sequence.and_then(|it| (self.pod_of)(peer, it)) else {
            return self.report_refusal(Denial::NotAPod, peer, None);
        };
        let Ok(slot) = self.relay.limits().slot(pod) else {
            return self.report_refusal(Denial::NoSlot, peer, None);
        };
        let session = Session {
            door: self.clone(),
            permits: self.permits_of(pod),
            client,
            peer,
            pod,
        };
        self.relay.limits().spawn_for(pod, async move {
            session.serve().await;
            drop(slot);
        });
    }

    /// Counts a refusal, and warns of each kind at most once a minute.
    fn report_refusal(&self, denial: Denial, peer: SocketAddr, to: Option<&Endpoint>) {
        let (reason, why) = (denial.label(), denial.meaning());
        let count = self.relay.count_refusal(reason);
        let to = to.map(|to| format!(" to {to}")).unwrap_or_default();
        let line = format_args!("the explicit proxy refused {peer}{to}: {why} ({count} so far)");
        let mut logged_at = lock(&self.logged_at);
        if (logged_at.get(reason)).is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            logged_at.insert(reason, Instant::now());
            tracing::warn!("{line}");
        } else {
            tracing::debug!("{line}");
        }
    }

    fn permits_of(&self, pod: u32) -> Arc<Semaphore> {
        let mut all = lock(&self.permits);
        all.get(&pod).and_then(Weak::upgrade).unwrap_or_else(|| {
            let permits = Arc::new(Semaphore::new(PERMITS_PER_POD));
            all.retain(|_, permits| permits.strong_count() > 0);
            all.insert(pod, Arc::downgrade(&permits));
            permits
        })
    }
}

//! What the agent serves over HTTP, on another thread, so that it answers while the loop is busy.

mod certificate;
mod explain;
mod health;
mod listen;
mod metrics;
mod page;
mod reply;
mod respond;
mod server;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use byway_api::DEFAULT_PORT;
use byway_config::{SecretSource, problem::Problem};
use byway_core::{
    access::Policy,
    codes::{self, warning},
};
use byway_io::runtime::Thread;
use futures::future::join;
use ipnet::IpNet;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
    time::sleep,
};

pub(crate) use self::listen::listen_everywhere;
use self::{certificate::Certificate, metrics::Metrics, page::Page, respond::Port};
pub use self::{health::Health, listen::Listen};
use crate::{sources::secrets::Secrets, views::Node};

const DEFAULT_LISTEN: Listen = Listen::At(SocketAddr::new(
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    DEFAULT_PORT,
));
const RETRY: Duration = Duration::from_millis(100);
/// An old agent that is stopping holds its ports for less than this.
const HANDOVER: Duration = Duration::from_secs(3);
const FLOW_LISTINGS_AT_ONCE: usize = 2;

#[derive(Clone, Default)]
pub struct Settings {
    pub node_name: String,
    pub health_listen: Option<Listen>,
    /// `None`: the default, for which no failure stops the agent.
    pub listen: Option<Listen>,
    pub readers: Vec<IpNet>,
    pub hosts: Vec<String>,
    pub tls: Option<SecretSource>,
}

/// The agent's end of the server. When it is dropped, the ports are free for the next agent.
pub(crate) struct Admin {
    shared: Arc<Shared>,
    problems: watch::Receiver<Problems>,
    tls: Option<SecretSource>,
    runtime: Handle,
}

/// By the flag that each is about.
type Problems = BTreeMap<&'static str, Problem>;

struct Shared {
    health: Health,
    policy: watch::Sender<Policy>,
    problems: watch::Sender<Problems>,
    certificate: watch::Sender<Option<Arc<Certificate>>>,
    node: Arc<Node>,
    worker: Worker,
    /// An explanation can wait for DNS, which must not hold up the other views.
    explainer: Worker,
    metrics: Metrics,
    page: Page,
    node_name: String,
    /// The agents', in a cluster.
    namespace: OnceLock<String>,
    flow_listings: Arc<Semaphore>,
}

impl Admin {
    /// Fails if an address is not the node's. A port that is held, as by the old agent, is waited for.
    pub fn spawn(settings: &Settings, node: Node, health: Health) -> Result<Self> {
        let bind = |listen: Option<Listen>, port: Port| {
            let flag = port.flag();
            let advice = || format!("cannot listen at {flag}; give one of this node's addresses");
            listen.map_or(Ok(None), |it| it.bind().with_context(advice))
        };
        let for_health = bind(settings.health_listen, Port::Health)?;
        let for_page = bind(settings.listen, Port::Page)?;
        let shared = Arc::new(Shared {
            health,
            policy: watch::Sender::new(Policy {
                readers: settings.readers.clone(),
                hosts: settings.hosts.clone(),
                needs_tls: settings.tls.is_some(),
                api_servers: Vec::new(),
            }),
            problems: watch::Sender::default(),
            certificate: watch::Sender::default(),
            node: Arc::new(node),
            worker: Worker::new()?,
            explainer: Worker::new()?,
            metrics: Metrics::default(),
            page: Page::default(),
            node_name: settings.node_name.clone(),
            namespace: OnceLock::new(),
            flow_listings: Arc::new(Semaphore::new(FLOW_LISTINGS_AT_ONCE)),
        });
        let admin = Self {
            tls: settings.tls.clone(),
            runtime: Thread::Checks.handle()?,
            problems: shared.problems.subscribe(),
            shared: Arc::clone(&shared),
        };
        let (health_listen, listen) = (settings.health_listen, settings.listen);
        let listen = listen.or(Some(DEFAULT_LISTEN));
        let work = async move {
            let ports = join(
                serve(health_listen, for_health, Port::Health, &shared),
                serve(listen, for_page, Port::Page, &shared),
            );
            tokio::select! {
                _ = ports => {}
                () = shared.problems.closed() => {}
            }
        };
        admin.runtime.spawn(work);
        Ok(admin)
    }

    /// What is known only once the agent has started. `namespace` is the agents', in a cluster.
    pub fn take_namespace(&self, namespace: Option<String>) -> Result<()> {
        if let Some(source) = self.tls.clone() {
            let secrets = Secrets::spawn(namespace.clone())?;
            let shared = Arc::clone(&self.shared);
            self.runtime
                .spawn(certificate::follow(source, secrets, shared));
        }
        if let Some(namespace) = namespace {
            self.shared.namespace.get_or_init(|| namespace);
        }
        Ok(())
    }

    /// The API server may read the page, for its pod proxy.
    pub fn set_api_servers(&self, addresses: &[IpAddr]) {
        if self.shared.policy.borrow().api_servers != addresses {
            (self.shared.policy).send_modify(|policy| policy.api_servers = addresses.to_vec());
        }
    }

    /// Waits until they change.
    pub async fn problems(&mut self) -> Vec<Problem> {
        // `shared` holds the sender, so this cannot fail.
        let _ = self.problems.changed().await;
        let problems = self.problems.borrow_and_update();
        problems.values().cloned().collect()
    }
}

impl Port {
    fn flag(self) -> &'static str {
        match self {
            Self::Health => "--health-listen",
            Self::Page => "--listen",
        }
    }
}

impl Shared {
    fn report(&self, flag: &'static str, problem: Option<Problem>) {
        self.problems.send_if_modified(|problems| {
            let before = match problem.clone() {
                Some(problem) => problems.insert(flag, problem),
                None => problems.remove(flag),
            };
            before != problem
        });
    }
}

async fn serve(
    listen: Option<Listen>,
    bound: Option<TcpListener>,
    port: Port,
    shared: &Arc<Shared>,
) {
    let Some(listen) = listen else { return };
    let (flag, since, mut has_logged) = (port.flag(), Instant::now(), false);
    let mut bound = bound.map_or_else(|| listen.bind(), |it| Ok(Some(it)));
    loop {
        let why = match bound.and_then(|it| it.map(tokio::net::TcpListener::from_std).transpose()) {
            Ok(Some(listener)) => {
                shared.report(flag, None);
                return server::accept(listener, port, shared).await;
            }
            Ok(None) => "another process holds it".to_owned(),
            Err(error) => error.to_string(),
        };
        if !std::mem::replace(&mut has_logged, true) {
            tracing::info!("waiting for the port of {flag}: {why}");
        }
        // An agent that waits for the old one's lock has no report yet, and needs no port.
        if since.elapsed() > HANDOVER && shared.node.state.is_own() {
            let message = format!("nothing is served at {listen}: {why}");
            let fix = format!("free the port, or give another with {flag}");
            let problem = warning(codes::PORT_UNAVAILABLE, message).with_fix(fix);
            shared.report(flag, Some(problem));
        }
        sleep(RETRY).await;
        bound = listen.bind();
    }
}

/// Gathers views one at a time on their own thread, so that a walk of the flow table never holds up a probe.
struct Worker {
    runtime: Handle,
    /// Jobs wait in their connections, and so go when those do.
    turn: Arc<Semaphore>,
}

impl Worker {
    fn new() -> Result<Self> {
        Ok(Self {
            runtime: Thread::Views.handle()?,
            turn: Arc::new(Semaphore::new(1)),
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.turn).acquire_owned().await?;
        let job = self.runtime.spawn(async move {
            let _turn = turn;
            job.await
        });
        job.await?
    }
}

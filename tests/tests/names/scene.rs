//! The set-up that the tests start from. They import it whole.

pub use std::{collections::BTreeSet, net::IpAddr};
use std::{io::ErrorKind, net::SocketAddr, time::Duration};

pub use byway_tests::{
    dns::*,
    lab::{ExitKind::*, Family::*, PodNetwork::*, Transport::*, addresses::*, *},
};
pub use hickory_proto::{
    op::{Message, ResponseCode::*},
    rr::RecordType::{self, A, AAAA},
};
use ipnet::IpNet;

pub const PORT: u16 = 80;
pub const GIT: &str = "git.example.com";
pub const CORP: &str = r#""*.corp.example.com""#;
/// A name at [`PUBLIC`] that only the widest routes match.
pub const UNROUTED: &str = "www.example.org";
/// A second server behind the exit.
pub const OTHER: Dual = PRIVATE.sibling(8);
pub const DEFAULT_POOLS: [&str; 2] = ["198.18.0.0/15", "fd62:7977:6179::/64"];

/// A pod, cluster DNS, and the exit `exit0` with [`PRIVATE`] and [`OTHER`] behind it.
/// [`PUBLIC`] is served both there and on the internet. [`GIT`] is at [`PRIVATE`].
pub struct Scene {
    // First, so that on a failure it reports while the rest still stands.
    pub byway: Byway,
    pub pod: Pod,
    pub exit: Exit,
    pub cluster_dns: ClusterDns,
    _servers: [Server; 4],
    pub lab: Lab,
}

impl Scene {
    /// With no agent yet.
    pub fn new() -> Self {
        Self::with(Routed, ClusterDns::start)
    }

    pub fn with(network: PodNetwork, cluster_dns: fn(&Lab) -> ClusterDns) -> Self {
        let lab = Lab::new(network);
        let (pod, exit) = (lab.pod(), lab.exit(Ethernet, "exit0"));
        pod.set_resolv_conf(&pod_resolv_conf(SEARCH));
        lab.dns.set(GIT, &PRIVATE.both());
        lab.dns.set(UNROUTED, &PUBLIC.both());
        Self {
            byway: lab.byway(&["--resolver", &ClusterDns::address(V4).to_string()]),
            cluster_dns: cluster_dns(&lab),
            _servers: [
                Server::start(&exit.servers, PRIVATE, PORT),
                Server::start(&exit.servers, OTHER, PORT),
                Server::start(&exit.servers, PUBLIC, PORT),
                Server::start(&lab.internet, PUBLIC, PORT),
            ],
            pod,
            exit,
            lab,
        }
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        let flags = flags.iter().map(|flag| (*flag).to_owned());
        self.byway.flags.extend(flags);
        self
    }

    /// Starts the agent on a [`config`]. Its being ready must be enough.
    #[track_caller]
    pub fn start(mut self, routes: &[&str]) -> Self {
        self.byway.write_config(&config(routes));
        self.byway.start();
        self
    }

    /// Asks cluster DNS from the pod.
    pub fn stub(&self) -> Stub {
        stub(&self.pod)
    }

    /// Whether the pod's query reaches cluster DNS, where it must arrive unchanged; and the reply.
    #[track_caller]
    pub fn trace(&self, pod: &Pod, family: Family, question: &Question) -> (bool, Message) {
        let (tap, query) = (Tap::new(&self.cluster_dns.pod), question.encode());
        let reply = Stub::new(pod, ClusterDns::address(family)).exchange(&query);
        let arrived = tap.take(pod.address);
        assert!(
            arrived.is_empty() || arrived == [query],
            "{question:?} arrived as {arrived:?}"
        );
        (!arrived.is_empty(), reply)
    }

    #[track_caller]
    pub fn assert_passes(&self, name: &str) {
        for family in Family::BOTH {
            let (arrived, _) = self.trace(&self.pod, family, &Question::new(name, A));
            assert!(arrived, "{name} did not reach cluster DNS over {family:?}");
        }
    }

    /// The pod is told `server` for `name`, and then reaches it through `exit`.
    #[track_caller]
    pub fn assert_routed(&self, name: &str, server: Dual, exit: &Exit) {
        for (family, kind) in [(V4, A), (V6, AAAA)] {
            let (_, reply) = self.trace(&self.pod, family, &Question::new(name, kind));
            assert_eq!(addresses_in(&reply), [server.of(family)].into(), "{name}");
        }
        assert_through(exit, &self.pod, &set(server), server);
    }

    /// The name's row in `byway names`.
    #[track_caller]
    pub fn listed(&self, name: &str) -> report::Name {
        wait_for(&format!("{name} is listed"), || {
            self.byway.names().into_iter().find(|row| row.name == name)
        })
    }

    pub fn warns_of(&self, words: &str) -> bool {
        let mut problems = self.byway.status().problems.into_iter();
        problems.any(|it| it.severity == "warning" && it.message.contains(words))
    }

    pub fn agent_memory_mib(&mut self) -> u64 {
        byway_tests::lab::usage::private_kib(self.byway.process().id()) / 1024
    }

    #[track_caller]
    pub fn assert_no_leak(&self) {
        self.lab.assert_no_leak();
    }
}

/// The exits `tunnel` (on `exit0`) and `spare` (on `exit1`). Each of `routes` is the inside of a
/// YAML flow mapping.
pub fn config(routes: &[&str]) -> String {
    config_with(
        "tunnel: {interface: exit0}, spare: {interface: exit1}",
        routes,
    )
}

pub fn config_with(exits: &str, routes: &[&str]) -> String {
    let ranges = [POD_NET.v4, POD_NET.v6, SERVICE_NET.v4, SERVICE_NET.v6];
    let routes: String = routes.iter().map(|it| format!("  - {{{it}}}\n")).collect();
    format!("cluster: {ranges:?}\nexits: {{{exits}}}\nroutes:\n{routes}")
}

/// The route `corp`: [`GIT`] and [`CORP`] through `tunnel`.
pub fn corp_route() -> String {
    format!("name: corp, match: [{GIT}, {CORP}], via: tunnel")
}

/// A `from` field for these pods.
pub fn from(pods: &[&Pod]) -> String {
    let addresses = pods.iter().flat_map(|pod| pod.address.both());
    let addresses: Vec<_> = addresses.map(|address| address.to_string()).collect();
    format!("from: {{cidrs: {addresses:?}}}")
}

pub fn stub(host: &Host) -> Stub {
    Stub::new(host, ClusterDns::address(V4))
}

/// Asks cluster DNS again each second, as resolvers do, where a query may rightly go unanswered.
#[track_caller]
pub fn insist(host: &Host, name: &str, kind: RecordType) -> Message {
    let (stub, query) = (stub(host), Question::new(name, kind).encode());
    let reply = wait_for(&format!("a reply for {name}"), || {
        stub.send(&query);
        // An earlier socket may have had this port, and asked twice.
        let mut replies = std::iter::from_fn(|| stub.receive(Duration::from_secs(1)));
        replies.find(|reply| reply.get(..2) == query.get(..2))
    });
    Stub::check(&query, &reply)
}

pub fn set(address: Dual) -> BTreeSet<IpAddr> {
    address.both().into()
}

/// One address in each family, and each in its pool.
#[track_caller]
pub fn assert_in_pools(addresses: &BTreeSet<IpAddr>, pools: [&str; 2]) {
    let holds = |(address, pool): (&IpAddr, &str)| pool.parse::<IpNet>().unwrap().contains(address);
    assert!(
        addresses.len() == 2 && addresses.iter().zip(pools).all(holds),
        "{addresses:?} are not from {pools:?}"
    );
}

#[track_caller]
pub fn assert_empty(reply: &Message) {
    assert_eq!(reply.metadata.response_code, NoError, "{reply}");
    assert!(reply.answers.is_empty(), "{reply}");
}

/// Each of `dialled` leads to `server`, behind `exit`.
#[track_caller]
pub fn assert_through(exit: &Exit, sender: &Host, dialled: &BTreeSet<IpAddr>, server: Dual) {
    assert_arrives(exit.servers.name(), sender, dialled, PORT, server);
}

/// Each of `dialled` leads to [`PUBLIC`], by the uplink.
#[track_caller]
pub fn assert_direct(sender: &Host, dialled: &BTreeSet<IpAddr>, port: u16) {
    assert_arrives("internet", sender, dialled, port, PUBLIC);
}

#[track_caller]
fn assert_arrives(host: &str, sender: &Host, dialled: &BTreeSet<IpAddr>, port: u16, server: Dual) {
    assert!(!dialled.is_empty(), "no address to dial");
    for &address in dialled {
        for transport in Transport::BOTH {
            let to = SocketAddr::new(address, port);
            let seen = match sender.connect(transport, to) {
                Ok(connection) => connection.seen,
                Err(error) => panic!("{transport:?} from {} to {to}: {error}", sender.name()),
            };
            let expected = (host, server.at(Family::of(address), port));
            assert_eq!((&*seen.host, seen.to), expected, "{transport:?} to {to}");
        }
    }
}

/// A reset or an ICMP error from the node: not a timeout, nor the internet's "no route".
#[track_caller]
pub fn assert_refused(sender: &Host, dialled: &BTreeSet<IpAddr>, port: u16) {
    use ErrorKind::{ConnectionRefused, HostUnreachable, PermissionDenied};
    assert!(!dialled.is_empty(), "no address to dial");
    for &address in dialled {
        let error = sender.connect(Tcp, (address, port).into()).unwrap_err();
        assert!(
            [ConnectionRefused, HostUnreachable, PermissionDenied].contains(&error.kind()),
            "{address}: {error}"
        );
    }
}

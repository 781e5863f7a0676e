//! The three nodes, and a partner that must never see any of their own addresses unless they are meant.

use std::{
    io::{self, ErrorKind, Read},
    net::TcpListener,
    ops::{Deref, DerefMut},
};

pub use byway_tests::{
    gateways::{FLOATING, Fleet, config, source},
    lab::{Family::*, PodNetwork::*, Transport::*, addresses::*, *},
};
use socket2::{Socket, Type};

pub const PORT: u16 = 80;

pub struct Scene {
    /// What has reached the partner from the first node's own address, or from a pod's.
    direct: Counter,
    _server: Server,
    fleet: Fleet,
}

impl Scene {
    pub fn new(network: PodNetwork) -> Self {
        let fleet = Fleet::new(Lab::switched(network));
        let Dual { v4, v6 } = PUBLIC;
        let filters = format!(
            "ip daddr {v4} ip saddr {{ {}, {} }}; ip6 daddr {v6} ip6 saddr {{ {}, {} }}",
            NODE.v4, POD_NET.v4, NODE.v6, POD_NET.v6
        );
        Self {
            direct: Counter::new(&fleet.lab.internet, &filters),
            _server: Server::start(&fleet.lab.internet, PUBLIC, PORT),
            fleet,
        }
    }

    pub fn start(mut self, config: &str) -> Self {
        self.fleet = self.fleet.start(config);
        self
    }

    pub fn floating(network: PodNetwork) -> Self {
        Self::new(network).start(&config(&source(FLOATING), ""))
    }

    /// By TCP and UDP, in both families. The partner must see `address`.
    #[track_caller]
    pub fn open(&self, sender: &Host, address: Dual) -> Vec<Connection> {
        let kinds = Family::BOTH
            .into_iter()
            .flat_map(|family| Transport::BOTH.map(|it| (family, it)));
        let open = |(family, transport)| {
            let connection = sender.connect(transport, PUBLIC.at(family, PORT));
            let connection =
                connection.unwrap_or_else(|error| panic!("{family:?} {transport:?}: {error}"));
            assert_eq!(connection.seen.from.ip(), address.of(family));
            connection
        };
        kinds.map(open).collect()
    }

    /// The pod's end and the partner's, of a connection on which nothing is sent yet.
    pub fn both_ends(&self, family: Family, port: u16) -> [Socket; 2] {
        let to = PUBLIC.at(family, port);
        let listener = bind(&self.lab.internet, Type::STREAM, to);
        listener.listen(1).unwrap();
        let client = self.pod.socket(family, Type::STREAM, None);
        client.connect(&to.into()).unwrap();
        [
            client,
            TcpListener::from(listener).accept().unwrap().0.into(),
        ]
    }

    #[track_caller]
    pub fn assert_no_leak(&self) {
        assert_eq!(self.direct.packets(), 0, "packets went direct");
    }
}

/// A datagram may be lost during a failover, so it is sent until it comes back.
#[track_caller]
pub fn assert_alive(connections: &[Connection]) {
    for connection in connections {
        if connection.socket.r#type().unwrap() == Type::STREAM {
            connection.echo(10_000).unwrap();
            continue;
        }
        connection
            .socket
            .set_read_timeout(Some(std::time::Duration::from_millis(200)))
            .unwrap();
        // The partner tells the address and port that it sees, which must not have changed.
        let seen = wait_for("a datagram is answered", || {
            let mut answer = [0; 200];
            connection.socket.send(b"who?").unwrap();
            let len = (&connection.socket).read(&mut answer).ok()?;
            serde_json::from_slice::<Seen>(&answer[..len]).ok()
        });
        assert_eq!(seen.from, connection.seen.from);
    }
}

pub fn is_refused<T>(outcome: io::Result<T>) -> bool {
    outcome.is_err_and(|it| {
        matches!(
            it.kind(),
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset
        )
    })
}

impl Deref for Scene {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut Fleet {
        &mut self.fleet
    }
}

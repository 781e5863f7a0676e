//! The set-up that most tests start from.

use std::net::SocketAddr;

use super::*;

/// Where every [`Scene`]'s servers listen.
pub const PORT: u16 = 80;

/// One pod, the exit `exit0`, a server at [`PRIVATE`] behind it and one at [`PUBLIC`] on the internet.
pub struct Scene {
    // First, so that on a failure it reports while the rest still stands.
    pub byway: Byway,
    pub pod: Pod,
    pub exit: Exit,
    _servers: [Server; 2],
    pub lab: Lab,
}

impl Scene {
    /// With no agent yet.
    pub fn new(network: PodNetwork, kind: ExitKind) -> Self {
        let lab = Lab::new(network);
        let exit = lab.exit(kind, "exit0");
        Self {
            byway: lab.byway(&[]),
            pod: lab.pod(),
            _servers: [
                Server::start(&exit.servers, PRIVATE, PORT),
                Server::start(&lab.internet, PUBLIC, PORT),
            ],
            exit,
            lab,
        }
    }

    /// A routed pod, and an agent that sends [`PRIVATE_NET`] through the exit.
    pub fn running(kind: ExitKind) -> Self {
        Self::new(Routed, kind).start(&private_route("via: tunnel"))
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        let flags = flags.iter().map(|flag| (*flag).to_owned());
        self.byway.flags.extend(flags);
        self
    }

    /// Starts the agent. Its being ready must be enough: nothing else is waited for.
    #[track_caller]
    pub fn start(mut self, config: &str) -> Self {
        self.byway.write_config(config);
        self.byway.start();
        self
    }

    /// Another pod, attached.
    pub fn another_pod(&self) -> Pod {
        let pod = self.lab.pod();
        self.byway.wait_for_pod(&pod);
        pod
    }

    /// Connects the pod to the private server, through the exit.
    #[track_caller]
    pub fn connect(&self, family: Family, transport: Transport) -> Connection {
        through(&self.exit, &self.pod, transport, PRIVATE.at(family, PORT))
    }

    /// A connection of each family and transport.
    #[track_caller]
    pub fn connect_all(&self) -> [Connection; 4] {
        families_and_transports().map(|(family, transport)| self.connect(family, transport))
    }

    /// Both sockets of a TCP connection from the pod, through the exit.
    pub fn both_ends(&self, family: Family) -> [Socket; 2] {
        let listener = bind(&self.exit.servers, Type::STREAM, PRIVATE.at(family, 0));
        listener.listen(1).unwrap();
        let client = self.pod.socket(family, Type::STREAM, None);
        client.connect(&listener.local_addr().unwrap()).unwrap();
        [client, listener.accept().unwrap().0]
    }

    #[track_caller]
    pub fn wait_until_down(&self) {
        wait_until("the exit is down", || {
            let exits = self.byway.exits();
            exits.iter().any(|exit| exit.name == "tunnel" && !exit.up)
        });
    }

    /// The flow that comes from `source`.
    pub fn find_flow(&self, transport: Transport, source: SocketAddr) -> Option<Flow> {
        let protocol = format!("{transport:?}").to_lowercase();
        let mut flows = self.byway.flows().into_iter();
        flows.find(|flow| flow.source == source && flow.protocol == protocol)
    }

    #[track_caller]
    pub fn flow_of(&self, connection: &Connection) -> Flow {
        let is_tcp = connection.socket.r#type().unwrap() == Type::STREAM;
        let flow = self.find_flow(if is_tcp { Tcp } else { Udp }, connection.local());
        flow.expect("the connection is listed as a flow")
    }

    /// TCP, UDP and ping from `sender` reach the private server through the exit, in both families.
    #[track_caller]
    pub fn assert_carries(&self, sender: &Host) {
        for (family, transport) in families_and_transports() {
            let connection = through(&self.exit, sender, transport, PRIVATE.at(family, PORT));
            connection.echo(1000).unwrap();
        }
        for address in PRIVATE.both() {
            sender.ping(address).unwrap();
        }
    }

    /// TCP, UDP and ping from the pod to the private server all fail at once.
    #[track_caller]
    pub fn assert_refuses(&self) {
        for (family, transport) in families_and_transports() {
            assert_refused(self.pod.connect(transport, PRIVATE.at(family, PORT)));
        }
        for address in PRIVATE.both() {
            assert_refused(self.pod.ping(address));
        }
    }

    /// The pod reaches the internet by the uplink.
    #[track_caller]
    pub fn assert_internet_works(&self) {
        for (family, transport) in families_and_transports() {
            direct(&self.pod, transport, PUBLIC.at(family, PORT));
        }
    }

    #[track_caller]
    pub fn assert_no_leak(&self) {
        self.lab.assert_no_leak();
    }

    #[track_caller]
    pub fn wait_for_drop(&self, reason: &str) {
        wait_until(&format!("a drop is counted as {reason}"), || {
            self.byway.drops(reason) > 0
        });
    }
}

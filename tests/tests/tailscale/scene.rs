//! A tailnet with servers in it, a pod that the routes select, and one that they do not.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use byway_tests::{
    dns::Client,
    git::{self, GitClient, GitServer},
    lab::{
        Byway, Connection, Dual, Family, Host, Lab, Pod, Server, Transport, run, wait_for,
        wait_until,
    },
    tailscale::{DEVICE, OFFICE, OFFICE_NET, PEER_NAME, Tailnet, address_on},
};
use serde_json::{Value, json};
use socket2::Type;

pub const PORT: u16 = 7;

pub struct Scene {
    pub selected: Pod,
    pub unselected: Pod,
    client: GitClient,
    git: GitServer,
    _servers: [Server; 2],
    pub tailnet: Tailnet,
    pub lab: Lab,
}

impl Scene {
    pub fn new() -> Self {
        let lab = Lab::default();
        let tailnet = Tailnet::start(&lab);
        let git = GitServer::start_on(&lab, &tailnet.peer, tailnet.peer_address);
        let selected = lab.pod();
        Self {
            client: git.admit(&selected),
            selected,
            unselected: lab.pod(),
            git,
            _servers: [
                Server::start(&tailnet.peer, tailnet.peer_address, PORT),
                Server::start(&tailnet.office, OFFICE, PORT),
            ],
            tailnet,
            lab,
        }
    }

    /// For the selected pod: a public name that leads into the tailnet, MagicDNS, and the subnet.
    pub fn routes(&self, via: &[&str]) -> Value {
        let from = self.selected.address.both().map(|it| it.to_string());
        let matches = [git::NAME, "*.lab.ts.net", "*.office.example", OFFICE_NET];
        json!([{"match": matches, "from": {"cidrs": from}, "via": via}])
    }

    pub fn peer(&self, family: Family) -> SocketAddr {
        self.tailnet.peer_address.at(family, PORT)
    }

    /// Waits until the exit `tailnet` is in the kernel with the device as it is now, and the peer knows of it.
    #[track_caller]
    pub fn wait_for_tunnel(&self, byway: &Byway) -> Dual {
        let node = &self.lab.node;
        let address = wait_for("the node has logged in", || address_on(node));
        wait_until("the exit is up", || {
            let exit = tailnet_exit(byway);
            let addresses = json!(address.both());
            // `/sys` knows no alternative names.
            let link = || node.run(&format!("ip -oneline link show dev {DEVICE}"));
            (exit["up"] == true && exit["login"] == "Running")
                && link().starts_with(&format!("{}: ", exit["index"]))
                && exit["addresses"] == addresses
        });
        wait_until("the node reaches the peer", || {
            gets_through(node, self.peer(Family::V4))
        });
        byway.wait_for_pod(&self.selected);
        address
    }

    /// The git clone and a MagicDNS name. Both arrive from the node's `own` address.
    #[track_caller]
    pub fn assert_peer_is_reached(&self, own: Dual) {
        wait_until("the public name resolves", || {
            !Client::Glibc.lookup(&self.selected, git::NAME).is_empty()
        });
        assert_eq!(self.client.clone_repository().as_deref(), Ok(git::README));
        let log = self.git.log();
        let login = log.lines().rfind(|line| line.starts_with("Accepted"));
        let is_from = |address| login.is_some_and(|it| it.contains(&format!(" from {address} ")));
        assert!(own.both().into_iter().any(is_from), "{log}");

        let peer = self.tailnet.peer_address.of(Family::V4);
        wait_until("MagicDNS answers the pod", || {
            (Client::Glibc.lookup(&self.selected, PEER_NAME)).contains(&peer)
        });
        for family in Family::BOTH {
            for transport in [Transport::Tcp, Transport::Udp] {
                let connection = self.selected.connect(transport, self.peer(family));
                let connection = connection.expect("a connection to the peer");
                assert_eq!(connection.seen.from.ip(), own.of(family));
                connection.echo(1000).expect("an echo");
            }
        }
    }

    #[track_caller]
    pub fn assert_subnet_is_reached(&self, own: Dual) {
        let office = OFFICE.at(Family::V4, PORT);
        let connection = self.selected.connect(Transport::Tcp, office);
        let connection = connection.expect("a connection to the subnet");
        assert_eq!(connection.seen.host, "office");
        assert_eq!(connection.seen.from.ip(), own.v4);
        connection.echo(300_000).expect("an echo");
    }

    #[track_caller]
    pub fn assert_split_dns_applies(&self) {
        let (name, address) = ("wiki.office.example", OFFICE.of(Family::V4));
        self.tailnet.office_dns.set(name, &[address]);
        assert_eq!(Client::Glibc.lookup(&self.selected, name), [address].into());
    }

    /// No packet for the tailnet has taken the default route, and no tailscaled has looked for Tailscale's servers.
    #[track_caller]
    pub fn assert_nothing_strayed(&self) {
        self.lab.assert_no_leak();
        for name in ["controlplane.tailscale.com", "log.tailscale.com"] {
            assert_eq!(self.lab.dns.queries_for(name), 0, "{name}");
        }
    }

    /// Whether the unselected pod can reach the peer by the node's own routing. Many CNIs masquerade
    /// on every device, and only then would the peer accept its packets.
    pub fn lets_unselected_in(&self) -> bool {
        self.lab.node.nft(&format!(
            "add rule inet masquerading postrouting oifname {DEVICE} masquerade"
        ));
        gets_through(&self.unselected, self.peer(Family::V4))
    }

    /// Whether the peer can open a connection to a server of the node's.
    pub fn lets_tailnet_in(&self, own: Dual) -> bool {
        is_open_to(&self.tailnet, &self.lab.node, own)
    }
}

pub fn is_open_to(tailnet: &Tailnet, node: &Host, own: Dual) -> bool {
    let _server = Server::start(node, own, PORT);
    std::thread::scope(|scope| {
        let tries = Family::BOTH
            .map(|family| scope.spawn(move || gets_through(&tailnet.peer, own.at(family, PORT))));
        tries.map(|it| it.join().expect("a try")).contains(&true)
    })
}

pub fn doctors_codes(byway: &Byway) -> Vec<String> {
    let output = byway
        .command("doctor")
        .args(["-o", "json"])
        .output()
        .expect("the doctor");
    let said: Value = serde_json::from_slice(&output.stdout).expect("JSON");
    let findings = said["findings"].as_array().expect("findings").iter();
    findings
        .filter_map(|it| Some(it["code"].as_str()?.to_owned()))
        .collect()
}

/// Gives up sooner than a connection would, since what is dropped never answers.
pub fn gets_through(from: &Host, to: SocketAddr) -> bool {
    let socket = from.socket(Family::of(to.ip()), Type::STREAM, None);
    let patience = Some(Duration::from_secs(4));
    socket.set_write_timeout(patience).expect("a time-out");
    Connection::open(socket, to).is_ok()
}

/// Its row of `byway exits`.
pub fn tailnet_exit(byway: &Byway) -> Value {
    let rows = run(byway.command("exits").args(["-o", "json"]), "");
    let rows: Vec<Value> = serde_json::from_str(&rows).expect(&rows);
    let row = rows.into_iter().find(|row| row["name"] == "tailnet");
    row.unwrap_or_default()
}

pub fn unix_now() -> u64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.expect("a clock after 1970").as_secs()
}

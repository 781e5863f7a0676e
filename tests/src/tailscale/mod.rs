//! A real tailnet: a coordination server, and a peer that is also a subnet router and an exit node.
//!
//! ```text
//!  node                   internet                     peer (`git`)             office
//! ┌────────────┐       ┌───────────────────────┐       ┌─────────────┐       ┌────────────┐
//! │       eth0 ├─veth──┤ coordinator, DERP and ├─veth──┤ eth0 office ├─veth──┤ OFFICE_NET │
//! │            │       │ STUN                  │       │             │       └────────────┘
//! │            │       └───────────────────────┘       │             │
//! │ tailscale0 ╞═══════════════════════════════════════╡ tailscale0  │
//! └────────────┘                                       └─────────────┘
//! ```
//!
//! No tailscaled here uploads logs, or knows of any other server.

mod daemon;
mod pod;

use std::{net::IpAddr, thread};

use serde::Deserialize;

pub use self::{daemon::Tailscaled, pod::TailscalePod};
use crate::{
    http,
    lab::{Dns, Dual, Family, Host, Lab, Process, addresses::PUBLIC, show_tail, wait_until},
};

pub const DEVICE: &str = "tailscale0";
/// The peer's name in MagicDNS.
pub const PEER_NAME: &str = "git.lab.ts.net";
/// The peer's subnet route.
pub const OFFICE_NET: &str = "172.30.0.0/24";
pub const OFFICE: Dual = Dual::new([172, 30, 0, 7], [0xfd00, 0x172, 0x30]);

const COORDINATOR: Dual = PUBLIC.sibling(80);
/// The internet's end of its link to the peer.
const PEER_LINK: Dual = Dual::new([203, 0, 113, 1], [0x2001, 0xdb8, 0x113]);

/// What the internet sees of those who use the peer as their exit node.
pub const EXIT_NODE: Dual = PEER_LINK.sibling(2);

#[derive(Debug, PartialEq, Eq, Deserialize)]
pub struct Device {
    pub id: String,
    pub host: String,
    pub tags: Vec<String>,
}

pub struct Tailnet {
    pub peer: Host,
    /// In the tailnet.
    pub peer_address: Dual,
    pub office: Host,
    /// The tailnet's split DNS names it for `office.example`. The peer asks it for every name.
    pub office_dns: Dns,
    _peers_daemon: Tailscaled,
    coordinator: Option<Process>,
    internet: Host,
}

impl Tailnet {
    /// Anyone may join, until [`Tailnet::accept_only`].
    pub fn start(lab: &Lab) -> Self {
        let internet = lab.internet.clone();
        let mut command = internet.command("coordinator");
        command.arg(COORDINATOR.v4.to_string());
        let mut coordinator = internet.spawn("coordinator", command);
        wait_until("the coordination server listens", || {
            assert_eq!(coordinator.exit_status(), None, "{}", coordinator.log());
            http::connect(&internet, COORDINATOR.at(Family::V4, 80)).is_ok()
        });

        let (peer, office) = (lab.host("git"), lab.host("office"));
        internet.become_gateway("peer", &peer, EXIT_NODE);
        peer.become_gateway("office", &office, OFFICE);
        peer.set_resolv_conf(&format!("nameserver {}\n", OFFICE.v4));
        peer.nft("table inet exit { chain out { type nat hook postrouting priority 100; iifname tailscale0 oifname eth0 masquerade; }; }");
        let daemon = Tailscaled::start(lab, &peer, "/run/peer.sock");
        daemon.up(&format!(
            "--netfilter-mode=off --advertise-exit-node --advertise-routes={OFFICE_NET}"
        ));
        let tailnet = Self {
            peer_address: address_on(&peer).expect("the peer's addresses"),
            _peers_daemon: daemon,
            coordinator: Some(coordinator),
            peer,
            office_dns: Dns::start(&office, OFFICE.at(Family::V4, 53)),
            office,
            internet,
        };
        tailnet.ask(
            "POST /lab/route/git",
            &format!("{OFFICE_NET} 0.0.0.0/0 ::/0"),
        );
        tailnet
    }

    pub fn login_server() -> String {
        format!("http://{}", COORDINATOR.v4)
    }

    /// Every later login needs this auth key.
    pub fn accept_only(&self, key: &str) {
        self.ask("POST /lab/key", key);
    }

    /// Every later login is given a URL, and waits for [`Tailnet::log_in_by_hand`] and [`Tailnet::approve`].
    pub fn require_login_by_hand(&self) {
        self.ask("POST /lab/by-hand", "");
    }

    pub fn log_in_by_hand(&self, url: &str) {
        self.ask("POST /lab/visit", url);
    }

    pub fn approve(&self, host: &str) {
        self.ask(&format!("POST /lab/approve/{host}"), "");
    }

    pub fn set_key_expiry(&self, host: &str, unix_seconds: u64) {
        let request = format!("POST /lab/expiry/{host}");
        self.ask(&request, &unix_seconds.to_string());
    }

    /// Every device that has ever logged in with this host name.
    pub fn devices_of(&self, host: &str) -> Vec<Device> {
        let devices = self.ask("GET /lab/devices", "");
        let mut devices: Vec<Device> = serde_json::from_str(&devices).expect(&devices);
        devices.retain(|device| device.host == host);
        devices
    }

    /// For good, and with it the relay.
    pub fn stop_coordinator(&mut self) {
        self.coordinator = None;
    }

    #[track_caller]
    fn ask(&self, request: &str, body: &str) -> String {
        let stream = http::connect(&self.internet, COORDINATOR.at(Family::V4, 80));
        let answer = stream.and_then(|stream| http::send(stream, request, body));
        let answer = answer.expect(request);
        assert_eq!(answer.status, 200, "{request}: {}", answer.body);
        answer.body
    }
}

/// The tailnet addresses on the host's [`DEVICE`], once it has both.
pub fn address_on(host: &Host) -> Option<Dual> {
    let listing = host.run("ip -oneline address show scope global");
    let on_device = listing.lines().filter(|line| line.contains(DEVICE));
    let addresses: Vec<IpAddr> = on_device
        .filter_map(|line| line.split([' ', '/']).find_map(|word| word.parse().ok()))
        .collect();
    match addresses[..] {
        [IpAddr::V4(v4), IpAddr::V6(v6)] => Some(Dual { v4, v6 }),
        _ => None,
    }
}

fn show_on_panic(title: &str, log: &str) {
    if thread::panicking() {
        show_tail(title, log, 50);
    }
}

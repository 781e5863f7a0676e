//! A real WireGuard tunnel from the node, over the internet, to an exit's router.

use std::{net::SocketAddrV4, path::Path};

use super::{
    ExitKind, Host, Process, addresses::exit_link, exit::put_on_internet, run, wait_until,
};

const PORT: u16 = 51820;

pub(super) struct Tunnel {
    kind: ExitKind,
    endpoint: SocketAddrV4,
    far_device: String,
    far_key: Key,
    node_key: Key,
    _far_daemon: Option<Process>,
}

struct Key {
    private: String,
    public: String,
}

impl Key {
    fn new(host: &Host) -> Self {
        let private = host.run("wg genkey");
        let public = run(host.command("wg").arg("pubkey"), &private);
        Self { private, public }
    }
}

impl Tunnel {
    /// Connects `router` to the internet and starts its end.
    pub fn listen(kind: ExitKind, internet: &Host, router: &Host, number: u8) -> Self {
        // Hosts share /run/wireguard, so device names are unique in the lab.
        let far_device = format!("far{number}");
        let address = put_on_internet(internet, router, number);

        let (far_key, node_key) = (Key::new(router), Key::new(router));
        let link = exit_link(number).sibling(0);
        // Like any real peer, it drops packets that do not come from the node's tunnel address.
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = {PORT}\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = {}/24, {}/64\n",
            far_key.private, node_key.public, link.v4, link.v6
        );
        let daemon = start(kind, router, &far_device, &config);
        router.bring_up(&far_device, exit_link(number));
        wait_until("WireGuard listens", || {
            router.run("ss -Hlun").contains(&format!(":{PORT}"))
        });
        Self {
            kind,
            endpoint: SocketAddrV4::new(address, PORT),
            far_device,
            far_key,
            node_key,
            _far_daemon: daemon,
        }
    }

    /// Starts the node's end, and waits for the handshake.
    pub fn dial(&self, node: &Host, interface: &str, mtu: u16) -> Option<Process> {
        let config = format!(
            "[Interface]\nPrivateKey = {}\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0, ::/0\n\
             Endpoint = {}\nPersistentKeepalive = 25\n",
            self.node_key.private, self.far_key.public, self.endpoint
        );
        let daemon = start(self.kind, node, interface, &config);
        node.ip(&format!("link set dev {interface} mtu {mtu} up"));
        wait_until("the WireGuard handshake", || {
            let latest = node.run(&format!("wg show {interface} latest-handshakes"));
            latest.split_whitespace().nth(1).is_some_and(|at| at != "0")
        });
        daemon
    }

    pub fn far_device(&self) -> &str {
        &self.far_device
    }
}

fn start(kind: ExitKind, host: &Host, device: &str, config: &str) -> Option<Process> {
    let daemon = if kind == ExitKind::KernelWireGuard {
        host.ip(&format!("link add name {device} type wireguard"));
        None
    } else {
        Some(start_daemon(host, device))
    };
    run(
        host.command("wg").args(["setconf", device, "/dev/stdin"]),
        config,
    );
    daemon
}

fn start_daemon(host: &Host, device: &str) -> Process {
    let socket = format!("/run/wireguard/{device}.sock");
    // A killed daemon leaves its socket behind, which would pass for the new one's.
    let _ = host.enter(|| std::fs::remove_file(&socket));
    let mut command = host.command("wireguard-go");
    command.args(["--foreground", device]);
    let mut daemon = host.spawn(device, command);
    wait_until("wireguard-go starts", || {
        assert_eq!(daemon.exit_status(), None, "{}", daemon.log());
        host.enter(|| Path::new(&socket).exists())
            && host.run("wg show interfaces").contains(device)
    });
    daemon
}

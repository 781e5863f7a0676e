//! Reading a wg-quick file.

use std::{collections::BTreeSet, net::IpAddr};

use byway_config::{Server, wording::closest};
use ipnet::IpNet;

use super::{Key, values};

const IPV6_MIN_MTU: u32 = 1280;
const INTERFACE_SETTINGS: [&str; 12] = [
    "PrivateKey",
    "Address",
    "DNS",
    "MTU",
    "ListenPort",
    "FwMark",
    "Table",
    "SaveConfig",
    "PreUp",
    "PostUp",
    "PreDown",
    "PostDown",
];
const AMNEZIA_SETTINGS: [&str; 16] = [
    "Jc", "Jmin", "Jmax", "S1", "S2", "S3", "S4", "H1", "H2", "H3", "H4", "I1", "I2", "I3", "I4",
    "I5",
];
const PEER_SETTINGS: [&str; 5] = [
    "PublicKey",
    "PresharedKey",
    "AllowedIPs",
    "Endpoint",
    "PersistentKeepalive",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tunnel {
    pub private_key: Key,
    /// At most one in each family, and only in those that some peer takes.
    pub addresses: Vec<IpAddr>,
    /// Zero leaves it to the kernel.
    pub listen_port: u16,
    pub fwmark: u32,
    pub mtu: Option<u32>,
    /// The first server under `DNS`.
    pub dns: Option<IpAddr>,
    pub peers: Vec<Peer>,
    /// What the file asks for and byway does not do, but for `DNS`.
    pub ignored: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// Of its `[Peer]`, which is how messages name it.
    pub line: usize,
    pub public_key: Key,
    pub preshared_key: Option<Key>,
    pub allowed_ips: BTreeSet<IpNet>,
    pub endpoint: Option<Endpoint>,
    /// In seconds. Zero is off.
    pub keepalive: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub server: Server,
    pub port: u16,
}

/// It quotes nothing of the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flaw {
    pub line: usize,
    pub message: String,
    pub fix: String,
}

fn flaw<T>(line: usize, (message, fix): (&str, &str)) -> Result<T, Flaw> {
    let (message, fix) = (message.to_owned(), fix.to_owned());
    Err(Flaw { line, message, fix })
}

#[derive(Default)]
struct Reader {
    tunnel: Tunnel,
    interface_line: Option<usize>,
    is_in_peer: bool,
    commands: Vec<&'static str>,
    has_table: bool,
}

impl Tunnel {
    pub fn parse(bytes: &[u8]) -> Result<Self, Flaw> {
        // Malformed bytes are no error, since a comment may be in any encoding.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut reader = Reader::default();
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if !line.is_empty() && !line.starts_with(';') {
                reader.take(number, line)?;
            }
        }
        reader.finish()
    }

    /// The names that it dials.
    pub fn hosts(&self) -> BTreeSet<&str> {
        let endpoints = self.peers.iter().flat_map(|peer| &peer.endpoint);
        endpoints.filter_map(|it| it.server.name()).collect()
    }
}

impl Reader {
    fn take(&mut self, number: usize, line: &str) -> Result<(), Flaw> {
        if let Some(section) = line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            return self.open(number, section.trim());
        }
        if !self.is_in_peer && self.interface_line.is_none() {
            return flaw(
                number,
                ("a wg-quick file starts with `[Interface]`", "add that line"),
            );
        }
        let Some((name, value)) = line.split_once('=') else {
            let message = ("this is not a setting", "write `Name = value` on one line");
            return flaw(number, message);
        };
        let (name, value) = (name.trim(), value.trim());
        let (own, others, other_section): (&[_], &[_], _) = if self.is_in_peer {
            (&PEER_SETTINGS, &INTERFACE_SETTINGS, "[Interface]")
        } else {
            (&INTERFACE_SETTINGS, &PEER_SETTINGS, "[Peer]")
        };
        let among = |names: &[&'static str]| {
            let mut names = names.iter().copied();
            names.find(|known| known.eq_ignore_ascii_case(name))
        };
        if among(&AMNEZIA_SETTINGS).is_some() {
            let message = (
                "this is an AmneziaWG file, whose protocol the kernel's WireGuard does not speak",
                "ask for a plain WireGuard file, or run that tunnel yourself and name it with `interface:`",
            );
            return flaw(number, message);
        }
        let Some(name) = among(own) else {
            let fix = match (among(others), closest(name, own.iter().copied())) {
                (Some(name), _) => {
                    let message = format!("`{name}` belongs under `{other_section}`");
                    return flaw(number, (&message, "move it there"));
                }
                (_, Some(meant)) => format!("did you mean `{meant}`?"),
                _ => format!("this section has {}", own.join(", ")),
            };
            return flaw(number, ("unknown setting", &fix));
        };
        let set = match self.tunnel.peers.last_mut().filter(|_| self.is_in_peer) {
            Some(peer) => set_of_peer(peer, name, value),
            None => self.set_of_interface(name, value),
        };
        set.or_else(|(why, fix)| flaw(number, (&format!("`{name}` {why}"), fix)))
    }

    fn open(&mut self, line: usize, section: &str) -> Result<(), Flaw> {
        self.is_in_peer = section.eq_ignore_ascii_case("Peer");
        if self.is_in_peer {
            self.tunnel.peers.push(Peer {
                line,
                ..Peer::default()
            });
        } else if !section.eq_ignore_ascii_case("Interface") {
            return flaw(line, ("unknown section", "write `[Interface]` or `[Peer]`"));
        } else if self.interface_line.replace(line).is_some() {
            return flaw(
                line,
                ("a second `[Interface]`", "give each key a file of its own"),
            );
        }
        Ok(())
    }

    fn set_of_interface(
        &mut self,
        name: &'static str,
        value: &str,
    ) -> Result<(), values::Complaint> {
        let tunnel = &mut self.tunnel;
        match name {
            "PrivateKey" => tunnel.private_key = values::private_key(value)?,
            "Address" => {
                (tunnel.addresses).extend(values::prefixes(value)?.iter().map(IpNet::addr))
            }
            "DNS" => {
                let first = values::items(value).find_map(|item| item.parse().ok());
                tunnel.dns = tunnel.dns.or(first);
            }
            "MTU" => tunnel.mtu = Some(values::mtu(value)?),
            "ListenPort" => tunnel.listen_port = values::port(value)?,
            "FwMark" => tunnel.fwmark = values::mark(value)?,
            "Table" => self.has_table = !values::is_off(value),
            "SaveConfig" => {}
            command if !self.commands.contains(&command) => self.commands.push(command),
            _ => {}
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Tunnel, Flaw> {
        let Some(line) = self.interface_line else {
            return flaw(1, ("there is no `[Interface]`", "give a wg-quick file"));
        };
        let tunnel = &mut self.tunnel;
        let require = |holds: bool, message| if holds { Ok(()) } else { flaw(line, message) };
        let message = (
            "`[Interface]` has no `PrivateKey`",
            "byway runs no command to fetch one",
        );
        require(tunnel.private_key != Key::default(), message)?;
        let message = (
            "`[Interface]` has no `Address`",
            "add the one that the peer allows for this key",
        );
        require(!tunnel.addresses.is_empty(), message)?;
        check_peers(tunnel, line)?;
        choose_addresses(tunnel);
        let message = (
            "no `Address` is in the IP family of any `AllowedIPs`",
            "add one that is",
        );
        require(!tunnel.addresses.is_empty(), message)?;
        let has_ipv6 = tunnel.addresses.iter().any(IpAddr::is_ipv6);
        let message = (
            "IPv6 needs an `MTU` of 1280",
            "raise it, or remove the IPv6 `Address`",
        );
        require(
            !has_ipv6 || tunnel.mtu.is_none_or(|mtu| mtu >= IPV6_MIN_MTU),
            message,
        )?;
        if !self.commands.is_empty() {
            let commands = self.commands.join("`, `");
            let warning = format!("ignored `{commands}`: byway never runs a file's commands");
            tunnel.ignored.push(warning);
        }
        if self.has_table {
            let warning = "ignored `Table`: byway's routes choose what enters the tunnel";
            tunnel.ignored.push(warning.to_owned());
        }
        Ok(self.tunnel)
    }
}

fn set_of_peer(peer: &mut Peer, name: &str, value: &str) -> Result<(), values::Complaint> {
    match name {
        "PublicKey" => peer.public_key = values::key(value)?,
        // To the kernel, zeros mean none.
        "PresharedKey" => {
            peer.preshared_key = Some(values::key(value)?).filter(|key| *key != Key::default());
        }
        "AllowedIPs" => {
            (peer.allowed_ips).extend(values::prefixes(value)?.iter().map(IpNet::trunc))
        }
        "Endpoint" => peer.endpoint = Some(values::endpoint(value)?),
        _ => peer.keepalive = values::seconds(value)?,
    }
    Ok(())
}

fn check_peers(tunnel: &Tunnel, interface_line: usize) -> Result<(), Flaw> {
    if tunnel.peers.is_empty() {
        return flaw(interface_line, ("there is no `[Peer]`", "add the server's"));
    }
    let (mut keys, mut prefixes) = (BTreeSet::new(), BTreeSet::new());
    for peer in &tunnel.peers {
        let (why, fix) = if peer.public_key == Key::default() {
            ("has no `PublicKey`", "add the server's")
        } else if peer.allowed_ips.is_empty() {
            (
                "has no `AllowedIPs`",
                "list what it leads to, or `0.0.0.0/0, ::/0`",
            )
        } else if peer.endpoint.is_none() && tunnel.listen_port == 0 {
            (
                "has no `Endpoint`",
                "add one, or a `ListenPort` for the peer to dial",
            )
        } else if !keys.insert(&peer.public_key) {
            ("has the `PublicKey` of an earlier one", "join the two")
        } else if !peer.allowed_ips.iter().all(|it| prefixes.insert(it)) {
            (
                "shares a prefix in `AllowedIPs` with an earlier one",
                "give it to one of them, or make two exits",
            )
        } else {
            continue;
        };
        return flaw(peer.line, (&format!("this `[Peer]` {why}"), fix));
    }
    Ok(())
}

/// With no address in a family, an exit refuses it at once. The device would drop it in silence.
fn choose_addresses(tunnel: &mut Tunnel) {
    let mut chosen: Vec<IpAddr> = Vec::new();
    for address in &tunnel.addresses {
        let is_alike = |other: IpAddr| other.is_ipv4() == address.is_ipv4();
        let mut allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
        if !allowed.any(|prefix| is_alike(prefix.addr())) || chosen.contains(address) {
            continue;
        }
        match chosen.iter().find(|it| is_alike(**it)) {
            Some(first) => (tunnel.ignored).push(format!(
                "ignored the `Address` {address}: connections leave from {first}"
            )),
            None => chosen.push(*address),
        }
    }
    tunnel.addresses = chosen;
}

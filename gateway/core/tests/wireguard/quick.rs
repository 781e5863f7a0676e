use std::net::IpAddr;

use byway_config::Server;
use byway_core::exits::wireguard::{Key, Tunnel};
use proptest::prelude::*;

use crate::{file, key, tunnel};

fn texts<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    items.into_iter().map(|it| it.to_string()).collect()
}

#[test]
fn a_byte_order_mark_is_honoured() {
    let text = format!("\u{feff}{}", file(1));
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(encode).collect();
        assert_eq!(Tunnel::parse(&bytes), Ok(tunnel(&file(1))));
    }
}

#[test]
fn a_vendors_file_is_read_whole() {
    let text = format!(
        "\u{feff}# Device: Quiet Otter\r\n[interface]\r\nprivatekey={}\r\n\
         Address = 10.64.0.2/32,fc00::2/64 # both\r\nAddress=10.64.0.3\r\n\
         DNS = corp.example, 10.64.0.1, 10.64.0.9\r\n\tMTU = 1380\r\nListenPort = 51821\r\n\
         FwMark = 0xCA6C\r\nTable = off\r\nSaveConfig = true\r\n\r\n\
         [PEER]\r\n; the office\r\nPublicKey = {}\r\nPresharedKey = {}\r\n\
         AllowedIPs = 10.1.2.3/16, ::/0,\r\nAllowedIPs = 10.9.9.9\r\n\
         Endpoint = VPN.Example.com.:51820\r\nPersistentKeepalive = 15\r\n\
         [Peer]\r\nPublicKey = {}\r\nAllowedIPs = 0.0.0.0/0\r\n\
         Endpoint = [2001:db8::1]:53\r\nPersistentKeepalive = off",
        key(1),
        key(2),
        key(3),
        key(4)
    );
    let read = Tunnel::parse(&[text.as_bytes(), b" # Z\xfcrich"].concat()).unwrap();
    assert_eq!(texts(&read.addresses), ["10.64.0.2", "fc00::2"]);
    assert_eq!(read.dns, Some(IpAddr::from([10, 64, 0, 1])));
    assert_eq!(
        (read.mtu, read.listen_port, read.fwmark),
        (Some(1380), 51821, 0xca6c)
    );
    assert_eq!(
        read.ignored,
        ["ignored the `Address` 10.64.0.3: connections leave from 10.64.0.2"]
    );
    assert_eq!(texts(read.hosts()), ["vpn.example.com"]);
    let [office, rest] = &read.peers[..] else {
        panic!("{read:?}")
    };
    assert_eq!(Some(office.public_key.clone()), Key::from_base64(&key(2)));
    assert_eq!(office.preshared_key, Key::from_base64(&key(3)));
    assert_eq!(
        texts(&office.allowed_ips),
        ["10.1.0.0/16", "10.9.9.9/32", "::/0"]
    );
    assert_eq!((office.keepalive, rest.keepalive), (15, 0));
    let endpoint = rest.endpoint.clone().unwrap();
    let address = Server::Address("2001:db8::1".parse().unwrap());
    assert_eq!((endpoint.server, endpoint.port), (address, 53));
}

#[test]
fn commands_are_named_as_ignored_and_never_quoted() {
    let commands = "PostUp = curl -u me:hunter2 x\npostup = b\nPreDown = c\nTable = 7\n[Peer]";
    let read = tunnel(&file(1).replace("[Peer]", commands));
    assert!(
        read.ignored[0].starts_with("ignored `PostUp`, `PreDown`:"),
        "{read:?}"
    );
    assert!(read.ignored[1].starts_with("ignored `Table`"), "{read:?}");
    assert!(!format!("{read:?}").contains("hunter2"));
}

#[test]
fn an_address_is_left_out_if_no_peer_takes_its_family() {
    let read = tunnel(&file(1).replace("10.0.0.2/24", "fd00::2/64, 10.0.0.2/24"));
    assert_eq!(texts(read.addresses), ["10.0.0.2"]);
}

#[test]
fn a_flaw_has_its_line_and_its_fix() {
    let (good, private) = (file(1), format!("PrivateKey = {}", key(1)));
    let peer = &good[good.find("[Peer]").unwrap()..];
    let edit = |old: &str, new: &str| good.replace(old, new);
    let with_ipv6 = edit("/24", "/24, fd00::2\nMTU = 1200").replace("0.0.0.0/0", "::/0");
    for (text, line, wanted) in [
        (String::new(), 1, "no `[Interface]`"),
        (key(1), 1, "starts with `[Interface]`"),
        ("[\0I\0".to_owned(), 1, "starts with `[Interface]`"),
        (edit(&private, ""), 1, "no `PrivateKey`"),
        (edit(&key(1), &key(1)[1..]), 2, "`PrivateKey` is not a key"),
        (edit(&key(1), &key(0)), 2, "all zeros"),
        (edit("Address = 10.0.0.2/24", ""), 1, "no `Address`"),
        (edit("10.0.0.2/24", "fd00::2"), 1, "IP family"),
        (edit("/24", "/33"), 3, "`Address` is not a list"),
        (edit("Address", "Adress"), 3, "did you mean `Address`"),
        (edit("Address =", "Address"), 3, "`Name = value`"),
        (edit("[Peer]", "Colour = 4\n[Peer]"), 4, "unknown setting"),
        (edit("[Peer]", "Jc = 4\n[Peer]"), 4, "an AmneziaWG file"),
        (edit("[Peer]", "MTU = 9\n[Peer]"), 4, "from 576"),
        (with_ipv6, 1, "1280"),
        (edit("[Peer]", "[Pier]"), 4, "unknown section"),
        (edit("[Peer]", ""), 5, "belongs under `[Peer]`"),
        (edit(peer, ""), 1, "no `[Peer]`"),
        (edit("PublicKey", "#"), 4, "no `PublicKey`"),
        (edit("0.0.0.0/0", ""), 4, "no `AllowedIPs`"),
        (edit("Endpoint", "#"), 4, "no `Endpoint`"),
        (edit(":51820", ""), 7, "a host and a port"),
        (edit(":51820", ":0"), 7, "a host and a port"),
        (good.clone() + peer, 8, "`PublicKey` of an earlier"),
        (
            good.clone() + &peer.replace(&key(200), &key(9)),
            8,
            "shares a prefix",
        ),
        (good.repeat(2), 8, "a file of its own"),
    ] {
        let flaw = Tunnel::parse(text.as_bytes()).expect_err(wanted);
        assert!(
            flaw.line == line && format!("{}; {}", flaw.message, flaw.fix).contains(wanted),
            "{wanted}: {flaw:?}"
        );
    }
}

proptest! {
    #[test]
    fn a_key_pasted_anywhere_is_never_shown(at in 0..150usize, cut in 0..40usize, noise in "[ =:#\n\\[\\]]{0,2}") {
        let secret = "yAnzQTFlXXJEtjiTzlMqcYIJZKNKsGWmHbjGoXJkcmk=";
        let mut text = file(1).replace(&key(1), secret);
        text.replace_range(at..at + cut, &format!("{noise}{secret}{noise}"));
        let shown = match Tunnel::parse(text.as_bytes()) {
            Ok(tunnel) => format!("{tunnel:?}"),
            Err(flaw) => flaw.message + &flaw.fix,
        };
        let (shown, secret) = (shown.to_lowercase(), secret.to_lowercase());
        for start in 0..secret.len() - 6 {
            prop_assert!(!shown.contains(&secret[start..start + 6]), "{}", shown);
        }
    }

    #[test]
    fn no_bytes_cause_a_panic(at in 0..190usize, bytes in prop::collection::vec(1..=255u8, 0..30)) {
        let mut text = file(1).into_bytes();
        text.splice(at..at, bytes);
        if let Err(flaw) = Tunnel::parse(&text) {
            prop_assert!((1..=text.split(|it| *it == b'\n').count()).contains(&flaw.line));
        }
    }
}

//! Whether the node's firewall has a chain. Nothing here changes it.

use std::{
    fs, io,
    net::{Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use rtnetlink::{
    packet_core::{DefaultNla, Emitable, NLM_F_REQUEST, NetlinkHeader},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

const TABLE: &str = "filter";

/// In IPv4's `filter` table, whether nftables holds that or the legacy iptables.
pub fn has_filter_chain(name: &str) -> Result<bool> {
    let found = in_nftables(name).and_then(|found| Ok(found || in_legacy_iptables(name)?));
    found.with_context(|| format!("cannot look for the firewall's chain {name}"))
}

fn terminated(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

fn in_nftables(name: &str) -> io::Result<bool> {
    const NFTA_CHAIN_TABLE: u16 = 1;
    const NFTA_CHAIN_NAME: u16 = 3;
    const NFGENMSG: [u8; 4] = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
    let message_type = |kind: libc::c_int| (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;

    let socket = match Socket::new(NETLINK_NETFILTER) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(false),
        socket => socket?,
    };
    let attributes = [(NFTA_CHAIN_TABLE, TABLE), (NFTA_CHAIN_NAME, name)]
        .map(|(kind, text)| DefaultNla::new(kind, terminated(text)));
    let mut header = NetlinkHeader::default();
    let mut request = vec![0; header.buffer_len()];
    request.extend(NFGENMSG);
    let attributes_at = request.len();
    request.resize(attributes_at + attributes.as_slice().buffer_len(), 0);
    attributes.as_slice().emit(&mut request[attributes_at..]);
    header.length = request.len() as u32;
    (header.message_type, header.flags) = (message_type(libc::NFT_MSG_GETCHAIN), NLM_F_REQUEST);
    header.emit(&mut request);
    socket.send(&request, 0)?;
    // The kernel has answered by now, with the chain or with an error.
    let (reply, _) = socket.recv_from_full()?;
    Ok(reply.get(4..6) == Some(&message_type(libc::NFT_MSG_NEWCHAIN).to_ne_bytes()))
}

fn in_legacy_iptables(name: &str) -> io::Result<bool> {
    // Asking for a table that does not exist would make it.
    let tables = fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
    if !tables.lines().any(|table| table == TABLE) {
        return Ok(false);
    }
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let entries = loop {
        match legacy_entries(&socket) {
            // The table changed its size meanwhile.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            entries => break entries?,
        }
    };
    // A chain starts with an entry that holds its name, in a field that follows padding.
    let field = [&[0], &terminated(name)[..]].concat();
    Ok(entries.windows(field.len()).any(|bytes| bytes == field))
}

/// The layouts are those of `struct ipt_getinfo` and `struct ipt_get_entries`.
fn legacy_entries(socket: &UdpSocket) -> io::Result<Vec<u8>> {
    const IPT_SO_GET_INFO: libc::c_int = 64;
    const IPT_SO_GET_ENTRIES: libc::c_int = 65;
    let ask = |option, buffer: &mut [u8]| {
        buffer[..TABLE.len()].copy_from_slice(TABLE.as_bytes());
        let (fd, mut len) = (socket.as_raw_fd(), buffer.len() as libc::socklen_t);
        let at = buffer.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes.
        match unsafe { libc::getsockopt(fd, libc::SOL_IP, option, at, &raw mut len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    let mut info = [0; 84];
    ask(IPT_SO_GET_INFO, &mut info)?;
    let [.., a, b, c, d] = info;
    let mut entries = vec![0; 40 + u32::from_ne_bytes([a, b, c, d]) as usize];
    entries[32..36].copy_from_slice(&[a, b, c, d]);
    ask(IPT_SO_GET_ENTRIES, &mut entries)?;
    Ok(entries)
}

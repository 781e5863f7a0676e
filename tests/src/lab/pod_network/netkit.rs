//! netkit pairs, which Debian 12's `ip` cannot make.

use std::io::Read;

use rtnetlink::{
    LinkNetkit,
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{RouteNetlinkMessage, link::NetkitMode},
};
use socket2::{Domain, Socket, Type};

use crate::lab::{Host, Pod};

/// As Cilium does it: both ends are made on the node, and the peer then moves.
pub fn wire(node: &Host, pod: &Pod, mode: NetkitMode) {
    let peer = format!("{}-peer", pod.interface);
    let link = LinkNetkit::new(&pod.interface, &peer, mode).build();
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewLink(link));
    request.header.flags = NLM_F_REQUEST | NLM_F_CREATE | NLM_F_ACK;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);

    let socket = node.enter(|| Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, None));
    let mut socket = socket.expect("a netlink socket");
    socket.send(&bytes).expect("asking for a netkit pair");
    let mut reply = [0; 4096];
    let length = socket.read(&mut reply).expect("the kernel's answer");
    let reply = NetlinkMessage::<RouteNetlinkMessage>::deserialize(&reply[..length]);
    match reply.expect("a netlink message").payload {
        NetlinkPayload::Error(error) if error.code.is_none() => {}
        refusal => panic!("cannot make a netkit pair: {refusal:?}"),
    }
    let namespace = pod.netns_path();
    node.ip(&format!("link set {peer} netns {namespace} name eth0"));
}

//! Opening connections, and judging where they went.

use std::{
    fmt::Debug,
    io::{self, ErrorKind, Read},
    net::SocketAddr,
};

use super::*;

/// Each family with each transport.
pub fn families_and_transports() -> [(Family, Transport); 4] {
    [(V4, Tcp), (V4, Udp), (V6, Tcp), (V6, Udp)]
}

#[track_caller]
pub fn connected(sender: &Host, transport: Transport, to: SocketAddr) -> Connection {
    match sender.connect(transport, to) {
        Ok(connection) => connection,
        Err(error) => panic!("{transport:?} from {} to {to}: {error}", sender.name()),
    }
}

/// Connects, and checks that the connection came out of `exit` with the exit's address.
#[track_caller]
pub fn through(exit: &Exit, sender: &Host, transport: Transport, to: SocketAddr) -> Connection {
    let connection = connected(sender, transport, to);
    let Seen { host, from, .. } = &connection.seen;
    assert_eq!(host, exit.servers.name(), "{transport:?} to {to}");
    assert_eq!(from.ip(), exit.address.of(Family::of(to.ip())));
    connection
}

/// Connects, and checks that the connection left by the uplink with the node's address.
#[track_caller]
pub fn direct(sender: &Host, transport: Transport, to: SocketAddr) -> Connection {
    let connection = connected(sender, transport, to);
    let Seen { host, from, .. } = &connection.seen;
    assert_eq!(host, "internet", "{transport:?} to {to}");
    assert_eq!(from.ip(), NODE.of(Family::of(to.ip())));
    connection
}

/// A reset or an ICMP error: not a timeout, nor the internet's "no route".
pub fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, ConnectionReset, HostUnreachable, PermissionDenied};
    matches!(
        error.kind(),
        ConnectionRefused | ConnectionReset | HostUnreachable | PermissionDenied
    )
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: io::Result<T>) {
    let error = outcome.expect_err("it must be refused");
    assert!(is_refusal(&error), "not a refusal: {error}");
}

/// The client, which sends nothing, is told that its connection is gone.
#[track_caller]
pub fn assert_reset_while_idle(connection: &Connection) {
    assert_reset(&connection.socket);
}

#[track_caller]
pub fn assert_reset(mut socket: &Socket) {
    let outcome = socket.read(&mut [0]);
    assert_eq!(
        outcome.map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );
}

/// Sends each end a reset in the other's name, which it ignores.
pub fn send_stray_resets(sender: &Host, server: &Host, connection: &Connection) {
    let Seen { from, to, .. } = connection.seen;
    packet::Packet::stray_reset(connection.local(), to).send_from(sender);
    packet::Packet::stray_reset(to, from).send_from(server);
}

/// Sends a connection's first packet, and does not wait for an answer.
pub fn knock(sender: &Host, transport: Transport, to: SocketAddr) -> Socket {
    let socket = sender.socket(Family::of(to.ip()), transport.socket_type(), None);
    socket.set_nonblocking(true).unwrap();
    // It fails with "in progress", or for want of a route; callers look at what arrives.
    let _ = socket
        .connect(&to.into())
        .and_then(|()| socket.send(b"knock"));
    socket
}

pub fn local_address(socket: &Socket) -> SocketAddr {
    socket.local_addr().unwrap().as_socket().unwrap()
}

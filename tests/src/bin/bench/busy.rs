//! Datagrams spread over many live flows, beside masquerade doing the same.

use std::{io, net::UdpSocket, time::Duration};

use byway_tests::lab::{Family, PATIENCE, bind};
use socket2::Type;

use crate::{
    load::{DATAGRAM, per_second},
    paths::{self, Path, SERVER, kubernetes_node},
    table::{head_of, line, median, ratio, with_commas},
    turns::{Pace, TURNS},
};

const FIRST_PORT: u16 = 2000;
const PER_BURST: usize = 32;
/// A prime, so that steps of this size visit every flow, and none follows its neighbour.
const STRIDE: usize = 7919;

/// Each client has a flow to each server.
struct Mesh {
    clients: Vec<UdpSocket>,
    servers: Vec<UdpSocket>,
    next: usize,
}

pub fn measure(pace: Pace, shrink: u32) -> String {
    let (ours, byway) = paths::byway(kubernetes_node(), &["--max-flows=200000"]);
    let paths = [ours, paths::masquerade(kubernetes_node())];
    let mut text = head_of(
        "Busy flows",
        &["byway, UDP packets/s", "iptables masquerade", "Ratio"],
    );
    for side in [1, (100_000 / shrink as usize).isqrt() + 1] {
        let mut meshes = paths
            .each_ref()
            .map(|path| Mesh::open(path, side).expect("opening flows"));
        let mut rates = [Vec::new(), Vec::new()];
        for turn in 0..usize::from(pace.rounds) * TURNS as usize {
            for index in [turn % 2, 1 - turn % 2] {
                rates[index].push(meshes[index].rate(pace.span / TURNS).expect("datagrams"));
            }
        }
        let flows = (side * side) as u64;
        assert!(byway.status().flows >= flows, "flows have ended");
        let [ours, theirs] = rates.each_ref().map(|it| with_commas(median(it) as u64));
        text += &line(
            &format!("{} at once", with_commas(flows)),
            [ours, theirs, ratio(&rates[0], &rates[1])],
        );
    }
    text
}

impl Mesh {
    fn open(path: &Path, side: usize) -> io::Result<Self> {
        let client = |_| UdpSocket::from(path.client.socket(Family::V4, Type::DGRAM, None));
        let server = |port| UdpSocket::from(bind(&path.server, Type::DGRAM, (SERVER, port).into()));
        let clients = Vec::from_iter((0..side).map(client));
        let servers = Vec::from_iter((FIRST_PORT..).take(side).map(server));
        for socket in clients.iter().chain(&servers) {
            socket.set_read_timeout(Some(PATIENCE))?;
        }
        for client in &clients {
            for (port, server) in (FIRST_PORT..).zip(&servers) {
                client.send_to(&DATAGRAM, (SERVER, port))?;
                server.send_to(&DATAGRAM, server.recv_from(&mut [0])?.1)?;
                client.recv(&mut [0])?;
            }
        }
        Ok(Self {
            clients,
            servers,
            next: 0,
        })
    }

    fn rate(&mut self, span: Duration) -> io::Result<f64> {
        let (side, mut buffer) = (self.servers.len(), DATAGRAM);
        per_second(span, || {
            let flows: [usize; PER_BURST] = std::array::from_fn(|_| {
                self.next = (self.next + STRIDE) % (side * side);
                self.next
            });
            for flow in flows {
                self.clients[flow / side]
                    .send_to(&DATAGRAM, (SERVER, FIRST_PORT + (flow % side) as u16))?;
            }
            for flow in flows {
                self.servers[flow % side].recv(&mut buffer)?;
            }
            Ok(PER_BURST)
        })
    }
}

//! The short path against the full one: the same packet, on the same flow, must have the same effect.

use std::net::SocketAddr;

use byway_ebpf::flow::{Flow, seen};
use byway_tests::lab::tcx::{Direction, Hook, Program};
use etherparse::TcpOptionElement;
use fastrand::Rng;

use crate::support::*;

const PACKETS: usize = 1500;
const REDIRECT: i32 = 7;
const ETHERNET_LEN: usize = 14;

#[test]
fn both_paths_treat_generated_packets_alike_on_an_ethernet_exit() {
    compare(Ethernet);
}

#[test]
fn both_paths_treat_generated_packets_alike_on_the_way_into_a_tunnel() {
    compare(WireGuard);
}

fn compare(kind: ExitKind) {
    let mut scene = Scene::running(kind);
    let (connections, node) = (scene.connect_all(), scene.lab.node.clone());
    let devices = [scene.pod.interface.clone(), scene.exit.interface.clone()];
    let programs = || {
        devices
            .each_ref()
            .map(|it| Hook::new(&node, it, Direction::Ingress).first_program())
    };
    let short = programs();
    // For debugging, the agent loads the programs without the short path.
    scene.byway.stop();
    scene = scene.flags(&["--log=debug"]);
    scene.byway.start();
    let full = programs();
    scene.byway.kill();
    assert_ne!(short[0].size(), full[0].size());

    let (flows, index) = (
        scene.byway.kernel_map("flows/FLOWS"),
        scene.byway.kernel_map("flows/FLOW_INDEX"),
    );
    let read = |slot: &[u8]| bytemuck::pod_read_unaligned::<Flow>(&flows.get(slot));
    let (mut random, mut forwarded) = (Rng::with_seed(19), 0);
    let arrived_by = devices.each_ref().map(|it| node.index_of(it));
    for connection in &connections {
        let is_tcp = connection.socket.r#type().unwrap() == Type::STREAM;
        let mut slots = index.keys().into_iter().map(|key| index.get(&key));
        let is_its =
            |flow: Flow| flow.original.sender() == connection.local() && flow.is_tcp() == is_tcp;
        let slot = slots.find(|slot| is_its(read(slot))).unwrap();
        let (open, server) = (read(&slot), read(&slot).original.receiver());
        for _ in 0..PACKETS {
            // The kernel gives a test's packet an Ethernet header, which a tunnel's replies lack.
            let way = usize::from(kind == Ethernet && random.bool());
            let ends = [[connection.local(), server], [server, connection.seen.from]][way];
            let before = some_state(&mut random, open);
            let (frame, segment_size) = some_packet(&mut random, ends, &before, way);
            let effect = |program: &Program| {
                flows.set(&slot, bytemuck::bytes_of(&before));
                let trial = program.try_frame(&frame, arrived_by[way], segment_size);
                (trial.verdict, trial.frame, read(&slot))
            };
            let [mut by_short, by_full] = node.enter(|| [&short[way], &full[way]].map(effect));
            let case = format!("{frame:02x?} in segments of {segment_size}, on {before:?}");
            // The clock moves between the two.
            assert!(
                by_short.2.expires.abs_diff(by_full.2.expires) < 2_000_000_000,
                "{case}"
            );
            by_short.2.expires = by_full.2.expires;
            assert_eq!(
                format!("{by_short:02x?}"),
                format!("{by_full:02x?}"),
                "{case}"
            );
            forwarded += usize::from(by_short.0 == REDIRECT && by_short.1.len() == frame.len());
        }
    }
    assert!(forwarded > 2 * PACKETS, "only {forwarded} were forwarded");
}

fn some_state(random: &mut Rng, mut flow: Flow) -> Flow {
    if flow.is_tcp() && random.u8(..3) == 0 {
        let mut some = || seen::PACKET | random.u8(..) & (seen::ACK | seen::FIN | seen::FIN_ACK);
        (flow.sent, flow.received) = (some(), some());
    } else if random.u8(..8) == 0 {
        flow.received = 0;
    }
    if random.bool() {
        flow.opened -= 5_000_000_000.min(flow.opened);
    }

    flow.expires += 3_600_000_000_000;
    flow
}

/// Mostly plain, and otherwise odd in one of the ways that the short path must notice. It never opens a connection.
fn some_packet(
    random: &mut Rng,
    ends @ [from, to]: [SocketAddr; 2],
    flow: &Flow,
    way: usize,
) -> (Vec<u8>, u32) {
    let ttl = [0, 1, 2, 64, 64, 64, 255, random.u8(2..)][random.usize(..8)];
    let len = [
        0,
        1,
        random.usize(..100),
        random.usize(..1200),
        random.usize(1200..1600),
        3000,
    ][random.usize(..6)];
    let data = Vec::from_iter((0..len).map(|_| random.u8(..)));
    let (ip, mut frame) = (frame::headers(ends, ttl), Vec::new());
    if flow.is_tcp() {
        let expected = [
            [flow.sent_end, flow.server_end],
            [flow.server_end, flow.sent_end],
        ][way];
        let [sequence, ack] = expected
            .map(|it| [it, it.wrapping_add(random.u32(..2000)), random.u32(..)][random.usize(..3)]);
        let mut tcp = ip.tcp(from.port(), to.port(), sequence, random.u16(..));
        tcp = if random.u8(..16) == 0 {
            tcp
        } else {
            tcp.ack(ack)
        };
        tcp = match random.u8(..12) {
            0 | 1 => tcp.fin(),
            2 => tcp.rst(),
            3 => tcp.psh(),
            4 => tcp.ece().cwr(),
            5 | 6 => tcp.options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap(),
            7 if way == 1 => {
                let mss = TcpOptionElement::MaximumSegmentSize(random.u16(1438..1463));
                let options = [TcpOptionElement::Noop, mss];
                let options = &options[[0, 1, 1, 2][random.usize(..4)]..];
                tcp.syn().ack(ack).options(options).unwrap()
            }
            _ => tcp,
        };
        tcp.write(&mut frame, &data).unwrap();
    } else {
        ip.udp(from.port(), to.port())
            .write(&mut frame, &data)
            .unwrap();
    }
    let l4 = ETHERNET_LEN + if from.is_ipv4() { 20 } else { 40 };
    match random.u8(..20) {
        0 if !flow.is_tcp() => frame[l4 + 6..l4 + 8].fill(0),
        1 if from.is_ipv4() => frame[ETHERNET_LEN + 6] = [0, 0x20][random.usize(..2)],
        2 if from.is_ipv4() => {
            frame[ETHERNET_LEN] += 1;
            frame.splice(l4..l4, [1; 4]);
        }
        3 => frame.truncate(l4 + random.usize(..20)),
        _ => {}
    }
    (
        frame,
        if len == 3000 {
            [0, 1000, 1200, 1448, 1500][random.usize(..5)]
        } else {
            0
        },
    )
}

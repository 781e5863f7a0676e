//! UDP's own matters: short exchanges, first datagrams that race, and answers from another port.

use std::{
    net::UdpSocket,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use crate::support::{packet::Packet, *};

#[test]
fn one_exchange_holds_its_port_for_30_s_and_a_stream_for_longer() {
    let scene = Scene::running(Ethernet);
    let connection = scene.connect(V4, Udp);
    assert!(scene.flow_of(&connection).expires_in_seconds <= 30);
    wait_until("it counts as a stream", || {
        connection.echo(1).unwrap();
        scene.flow_of(&connection).expires_in_seconds > 170
    });
}

#[test]
fn first_datagrams_from_two_threads_at_once_all_arrive() {
    const FLOWS: usize = 300;
    let pods = [POD_NET.v4, POD_NET.v6];
    let route = private_route(&format!("via: tunnel, from: {{cidrs: {pods:?}}}"));
    let scene = Scene::new(Routed, Ethernet).start(&route);
    scene.connect(V4, Udp);
    let arrived = arrivals(&scene.exit.servers, PRIVATE, "udp dport >= 2000");
    let socket = UdpSocket::from(bind(&scene.pod, Type::DGRAM, ANY.at(V4, 0)));
    let ready = AtomicUsize::new(0);
    let send = || {
        for flow in 1..=FLOWS {
            ready.fetch_add(1, Ordering::SeqCst);
            while ready.load(Ordering::SeqCst) < 2 * flow {
                thread::yield_now();
            }
            socket
                .send_to(b"x", PRIVATE.at(V4, 2000 + flow as u16))
                .unwrap();
        }
    };
    thread::scope(|scope| drop([scope.spawn(send), scope.spawn(send)]));
    assert_eq!(scene.byway.drops("unidentified_pod"), 0);
    wait_until("all have arrived", || arrived.packets() == 2 * FLOWS as u64);
}

#[test]
fn an_answer_from_another_port_is_counted_and_goes_nowhere() {
    let scene = Scene::running(WireGuard);
    for (earlier, family) in (0..).zip(Family::BOTH) {
        let server = bind(&scene.exit.servers, Type::DGRAM, PRIVATE.at(family, 69));
        let _client = knock(&scene.pod, Udp, PRIVATE.at(family, 69));
        let peer = server.peek_sender().unwrap().as_socket().unwrap();
        Packet::udp(PRIVATE.at(family, 6900), peer, b"the file").send_from(&scene.exit.servers);
        wait_until("it is counted, and the node's answer dropped", || {
            ["other_port", "flow_gone"].map(|it| scene.byway.drops(it)) == [earlier + 1; 2]
        });
    }
    scene.assert_no_leak();
}

//! Packets that pass because one like them has just passed. Only bursts get there.

use byway_tests::lab::tcx::{Direction, Hook};

use crate::support::*;

const NEXT: i32 = -1;
const REDIRECT: i32 = 7;
const BURST: usize = 32;

/// Every datagram must come back.
fn echo_bursts(connection: &Connection) {
    for round in 0..40u8 {
        for _ in 0..BURST {
            connection.socket.send(&[round; 8]).unwrap();
        }
        for _ in 0..BURST {
            let mut echo = [0; 8];
            std::io::Read::read_exact(&mut &connection.socket, &mut echo).unwrap();
            assert_eq!(echo, [round; 8]);
        }
    }
}

#[test]
fn an_unselected_pods_bursts_go_direct_beside_a_selected_pods() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, Ethernet);
        let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
        add_service(&scene.lab.node, PUBLIC);
        let (other, from) = (scene.lab.pod(), list(scene.pod.address));
        let route = format!("match: {EVERYTHING}, from: {{cidrs: {from}}}, via: tunnel");
        let scene = scene.start(&(cluster() + &config(&[&route])));
        for (family, server) in Family::BOTH
            .into_iter()
            .flat_map(|it| [(it, PUBLIC), (it, SERVICE)])
        {
            let to = server.at(family, PORT);
            let unselected = direct(&other, Udp, to);
            let selected = through(&scene.exit, &scene.pod, Udp, to);
            let on_the_internet = arrivals(&scene.lab.internet, PUBLIC, "udp dport 80");
            std::thread::scope(|scope| {
                scope.spawn(|| echo_bursts(&selected));
                echo_bursts(&unselected);
            });
            assert_eq!(on_the_internet.packets(), 40 * BURST as u64);
        }
    }
}

#[test]
fn a_new_flow_takes_a_tuple_that_has_just_passed() {
    let scene = Scene::running(Ethernet);
    let (node, device) = (&scene.lab.node, &scene.pod.interface);
    let program = Hook::new(node, device, Direction::Ingress).first_program();
    let arrived_by = node.index_of(device);
    for family in Family::BOTH {
        for port in 2000..2050 {
            let ends = [scene.pod.address.at(family, port), PRIVATE.at(family, PORT)];
            let [ack, syn] = [false, true].map(|is_syn| {
                let (tcp, mut frame) = (
                    frame::headers(ends, 64).tcp(port, PORT, 1, 1000),
                    Vec::new(),
                );
                let tcp = if is_syn { tcp.syn() } else { tcp.ack(1) };
                tcp.write(&mut frame, &[]).unwrap();
                frame
            });
            let verdict = |frame| program.try_frame(frame, arrived_by, 0).verdict;
            let after = wait_for("the SYN opens a flow at once", || {
                // The firewall's approval of this one serves the SYN.
                scene.connect(family, Tcp);
                node.enter(|| {
                    assert_eq!([&ack, &ack].map(|it| verdict(it)), [NEXT; 2]);
                    (verdict(&syn) == REDIRECT).then(|| verdict(&ack))
                })
            });
            assert_eq!(after, REDIRECT);
        }
    }
}

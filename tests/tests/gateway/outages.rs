//! Connections that have no other exit ride out a short outage of theirs.

use std::io::Read;

use crate::support::*;

/// Sent during the outage, it arrives after it.
const LATE: &[u8; 4] = b"late";

fn assert_resumed(open: &[Connection; 4]) {
    for (connection, (_, transport)) in open.iter().zip(families_and_transports()) {
        if transport == Tcp {
            let mut echoed = [0; 4];
            (&connection.socket).read_exact(&mut echoed).unwrap();
            assert_eq!(&echoed, LATE);
        }
        connection.echo(100).unwrap();
    }
}

fn send_by_tcp([tcp4, _, tcp6, _]: &[Connection; 4]) {
    for connection in [tcp4, tcp6] {
        connection.socket.send(LATE).unwrap();
    }
}

#[test]
fn of_its_carrier() {
    let scene = Scene::running(Ethernet);
    let (open, far) = (scene.connect_all(), scene.exit.far_device());
    let router = &scene.exit.router;
    router.sysctl("ipv6/conf/all/keep_addr_on_down", "1");
    router.ip(&format!("link set dev {far} down"));
    scene.wait_until_down();
    send_by_tcp(&open);
    scene.assert_refuses();
    router.ip(&format!("link set dev {far} up"));
    scene.byway.wait_for_exit(&scene.exit);
    assert_resumed(&open);
    scene.assert_no_leak();
}

#[test]
fn of_its_device_with_or_without_an_agent() {
    for (kind, has_agent) in [(WireGuard, true), (Ethernet, true), (WireGuard, false)] {
        let mut scene = Scene::running(kind);
        let open = scene.connect_all();
        if !has_agent {
            scene.byway.kill();
        }
        scene.exit.delete();
        scene.wait_until_down();
        send_by_tcp(&open);
        open[1].socket.send(b"lost").unwrap();
        wait_until("they are counted", || {
            scene.byway.drops("exit_missing") >= 3
        });
        if !has_agent {
            scene.byway.start();
        }
        scene.assert_refuses();
        scene.exit.create();
        scene.byway.wait_for_exit(&scene.exit);
        assert_resumed(&open);
        scene.assert_no_leak();
    }
}

#[test]
fn those_that_have_a_backup_move_at_once_even_with_no_agent() {
    let scene = Scene::new(Routed, WireGuard);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _server = Server::start(&spare.servers, PRIVATE, PORT);
    let mut scene = scene.start(&private_route("via: [tunnel, spare]"));
    let [tcp, udp, ..] = scene.connect_all();
    scene.byway.kill();
    scene.exit.delete();
    assert_refused(tcp.echo(1));
    udp.echo(100).unwrap();
    assert_eq!(scene.flow_of(&udp).exit, "spare");
    scene.assert_no_leak();
}

#[test]
#[ignore = "it waits for more than a minute"]
fn a_long_one_resets_them() {
    let mut scene = Scene::running(WireGuard);
    let (open, began) = (scene.connect(V4, Tcp), std::time::Instant::now());
    scene.exit.delete();
    open.socket.set_read_timeout(Some(3 * PATIENCE)).unwrap();
    assert_reset_while_idle(&open);
    assert!(began.elapsed().as_secs() >= 60);
}

//! A flow's life: TCP states, idle expiry, and a full table.

use std::{
    net::{Shutdown, SocketAddr},
    time::Duration,
};

use crate::support::{load::Load, *};

#[track_caller]
fn wait_for_state(scene: &Scene, source: SocketAddr, state: &str) {
    wait_until(&format!("the flow is {state}"), || {
        match scene.find_flow(Tcp, source) {
            Some(flow) => flow.state == state,
            // A closed flow may be swept at any time.
            None => state == "closed",
        }
    });
}

#[test]
fn tcp_goes_from_opening_to_closed() {
    let scene = Scene::running(Ethernet);
    let servers = &scene.exit.servers;
    for family in Family::BOTH {
        let listener = bind(servers, Type::STREAM, PRIVATE.at(family, 81));
        listener.listen(1).unwrap();
        firewall(servers, "input", PRIVATE, "tcp dport 81 drop");
        let client = knock(&scene.pod, Tcp, PRIVATE.at(family, 81));
        let source = local_address(&client);
        wait_for_state(&scene, source, "opening");

        servers.nft("delete table inet firewall");
        let (server, _) = listener.accept().unwrap();
        wait_for_state(&scene, source, "open");
        client.shutdown(Shutdown::Write).unwrap();
        wait_for_state(&scene, source, "closing");

        server.send(b"half open").unwrap();
        client.set_nonblocking(false).unwrap();
        std::io::Read::read_exact(&mut &client, &mut [0; 9]).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        wait_for_state(&scene, source, "closed");
    }
    scene.assert_no_leak();
}

#[test]
fn a_reset_closes_the_flow_and_its_port_can_be_used_again() {
    let scene = Scene::running(Ethernet);
    for family in Family::BOTH {
        let source = scene.pod.address.at(family, 5000);
        for _ in 0..3 {
            let socket = bind(&scene.pod, Type::STREAM, source);
            let connection = Connection::open(socket, PRIVATE.at(family, PORT)).unwrap();
            assert_eq!(scene.flow_of(&connection).state, "open");
            connection.socket.set_linger(Some(Duration::ZERO)).unwrap();
            drop(connection);
            wait_for_state(&scene, source, "closed");
        }
    }
    scene.assert_no_leak();
}

#[test]
fn idle_flows_expire_and_busy_ones_stay() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--tcp-idle", "3", "--udp-idle", "3"]);
    let scene = scene.start(&private_route("via: tunnel"));
    let busy = Transport::BOTH.map(|transport| scene.connect(V4, transport));
    let streams = busy.each_ref().map(Load::numbered_stream);
    let idle = scene.connect_all();
    scene.pod.ping(PRIVATE.of(V4)).unwrap();

    wait_until("only the busy flows are left", || {
        scene.byway.flows().len() == busy.len()
    });
    for (connection, stream) in busy.iter().zip(&streams) {
        stream.advance();
        assert_eq!(
            scene.flow_of(connection).translated_source,
            connection.seen.from
        );
    }
    for (connection, (_, transport)) in idle.iter().zip(families_and_transports()) {
        match transport {
            Tcp => assert_reset_while_idle(connection),
            Udp => connection.echo(1).unwrap(),
        }
    }
    scene.assert_no_leak();
}

#[test]
fn a_pod_gets_its_share_and_a_full_table_keeps_the_open_flows() {
    const ROOM: u64 = 16;
    let scene = Scene::new(Routed, Ethernet).flags(&["--max-flows", &ROOM.to_string()]);
    let mut scene = scene.start(&private_route("via: tunnel"));
    let grab = |pod: &Pod| {
        // Both families count as one.
        let mut families = Family::BOTH.into_iter().cycle();
        let connect = || {
            pod.connect(Tcp, PRIVATE.at(families.next()?, PORT))
                .inspect_err(|it| assert!(is_refusal(it)))
                .ok()
        };
        Vec::from_iter(std::iter::from_fn(connect))
    };
    let mut open = grab(&scene.pod);
    assert_eq!((open.len(), scene.byway.drops("share_used")), (12, 1));
    scene.byway.kill();
    scene.byway.start();
    assert!(
        grab(&scene.pod).is_empty(),
        "a new agent gave it a new share"
    );

    let others = [scene.another_pod(), scene.another_pod()];
    let held = others.each_ref().map(grab);
    assert_eq!(held.each_ref().map(Vec::len), [3, 1]);
    let status = scene.byway.status();
    assert_eq!((status.flows, status.max_flows), (ROOM, ROOM));

    scene.assert_refuses();
    assert!(scene.byway.drops("table_full") >= 6);
    for connection in open.iter().chain(held.iter().flatten()) {
        connection.echo(100).unwrap();
    }
    scene.assert_internet_works();

    for ended in open.drain(8..) {
        ended.socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
    wait_until("the closed flows' places are free", || {
        scene.pod.connect(Tcp, PRIVATE.at(V6, PORT)).is_ok()
    });
    scene.assert_no_leak();
}

#[test]
fn a_deleted_pods_successor_inherits_no_flow() {
    let scene = Scene::running(Ethernet);
    let source = scene.pod.address.at(V4, 5000);
    let open = || Connection::open(bind(&scene.pod, Type::DGRAM, source), PRIVATE.at(V4, PORT));
    open().unwrap();

    scene.pod.unplug();
    wait_until("the pod's flow is gone", || scene.byway.flows().is_empty());
    scene.pod.plug();
    scene.byway.wait_for_pod(&scene.pod);
    let flow = scene.flow_of(&open().unwrap());
    assert_eq!((flow.path.as_str(), flow.traffic.packets_out), ("fast", 1));
}

#[test]
fn a_pods_flows_through_a_service_count_as_its_own() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--max-flows", "16"]);
    let scene = scene.start(&private_route("via: tunnel"));
    add_service(&scene.lab.node, PRIVATE);
    let connect = |pod: &Pod| pod.connect(Tcp, SERVICE.at(V4, PORT));
    let _held = [(); 12].map(|()| connect(&scene.pod).unwrap());
    assert_refused(connect(&scene.pod));
    assert_refused(scene.pod.connect(Tcp, PRIVATE.at(V4, PORT)));
    connect(&scene.another_pod()).unwrap();
}

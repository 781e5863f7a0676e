//! A stalled proxy, very many connections, and no descriptors left.

use std::{
    fs,
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use byway_tests::{
    http,
    lab::{Family, Host, Server, addresses::PRIVATE, wait_until},
    proxies::{API, Puppet, SquidRules},
    vm::{self, Kernel},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::scene::{Real, Scene, config, expect, memory, reset_after, rest, send};

const MANY: usize = 10_000;

/// Leaves out those that are reset before `connect` returns.
fn open(host: &Host, to: SocketAddr, count: usize) -> Vec<TcpStream> {
    host.enter(|| {
        let opened =
            (0..count).map(|_| TcpStream::connect_timeout(&to, byway_tests::lab::PATIENCE));
        // Refused, if it comes just while the listener is turning others away.
        let ends = [ErrorKind::ConnectionReset, ErrorKind::ConnectionRefused];
        let is_turned_away =
            |it: &std::io::Result<_>| it.as_ref().is_err_and(|it| ends.contains(&it.kind()));
        opened
            .filter(|it| !is_turned_away(it))
            .map(Result::unwrap)
            .collect()
    })
}

/// A loop that spins would fill the relay's time, and one that complains the log.
fn assert_calm(scene: &mut Scene) {
    let path = format!("/proc/{}/task", scene.byway.process().id());
    let busy_time = || {
        let threads = fs::read_dir(&path).unwrap().map(|it| it.unwrap().path());
        let mut relay =
            threads.filter(|it| fs::read_to_string(it.join("comm")).unwrap() == "relay\n");
        let text = fs::read_to_string(relay.next().unwrap().join("schedstat")).unwrap();
        // Running, and waiting for a processor.
        text.split(' ')
            .take(2)
            .map(|it| it.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    wait_until("the relay's thread is all but idle", || {
        let before = busy_time();
        thread::sleep(Duration::from_millis(500));
        Duration::from_nanos(busy_time() - before) < Duration::from_millis(50)
    });
    let log = scene.byway.log();
    assert!(log.lines().count() < 30, "{log}");
}

fn assert_reconciles(scene: &Scene, round: u8) {
    let exit = format!("corp: {{proxy: '{}'}}", scene.site.http_url());
    scene.byway.apply(&format!(
        "{}---\nroutes: [{{match: 100.65.{round}.0/24, via: corp}}]",
        config(&exit, "corp")
    ));
}

#[test]
fn a_stalled_proxy_costs_little_and_its_connections_are_reset() {
    let (mut scene, mut squid, server) = Scene::with_real(Real::Squid);
    squid.freeze();
    let (to, before) = (scene.address(API, 443), memory(&mut scene.byway));
    let waiting = open(&scene.pod, to, 1000);
    assert_calm(&mut scene);
    assert_reconciles(&scene, 1);
    let each = memory(&mut scene.byway).saturating_sub(before) / 1000;
    assert!(each < 32, "{each} KiB for each");
    // They still wait, so all that was measured in the stall.
    scene.wait_for_relayed(1000);
    for client in &waiting {
        client
            .set_read_timeout(Some(byway_tests::lab::PATIENCE))
            .unwrap();
        assert_eq!(rest(client), reset_after(""));
    }
    scene.wait_for_failures("proxy_stalled", 1000);
    scene.wait_for_relayed(0);
    assert_calm(&mut scene);

    drop(server);
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    squid.thaw();
    scene.wait_for_connection(443);
}

/// Each takes two of the agent's descriptors. Where the hard limit is below 21,700, the pods'
/// shares end before the last of them, and the rest must be reset.
#[test]
fn ten_thousand_connections_take_little_memory_and_leave_room_for_another_pod() {
    open_ten_thousand();
}

#[test]
#[ignore = "takes minutes; it is for a machine whose limit is too low for the test above to forward all"]
fn all_ten_thousand_are_forwarded_where_the_limit_allows() {
    vm::test_on(Kernel::Linux6_12, || {
        setrlimit(Resource::RLIMIT_NOFILE, 40_000, 40_000).unwrap();
        assert_eq!(open_ten_thousand(), MANY);
    });
}

/// Returns how many were forwarded.
fn open_ten_thousand() -> usize {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let mut scene = Scene::new();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    // They wait in the server's queue, where they need no descriptor of this process.
    scene.site.host.sysctl("core/somaxconn", "20000");
    let server = Puppet::listen(&scene.site.host, PRIVATE.at(Family::V4, 443));
    let _squid = scene.site.squid(SquidRules {
        no_log: true,
        ..SquidRules::default()
    });
    let [second, third, latecomer] = [(); 3].map(|()| scene.lab.pod());
    scene.byway.launcher = ["prlimit", "--nofile=1024:"].map(String::from).into();
    scene.start_with(&scene.site.http_url(), "");
    [&second, &third, &latecomer]
        .into_iter()
        .for_each(|pod| scene.byway.wait_for_pod(pod));
    let (to, before) = (PRIVATE.at(Family::V4, 443), memory(&mut scene.byway));
    let at_server = |scene: &Scene| {
        let line = scene.site.host.run("ss -Hltn sport = 443");
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };

    let slots = scene.json("status")["max_relayed"].as_u64().unwrap() as usize;
    assert!(slots > 9000, "the hard limit on open files is only {hard}");
    let (mut clients, mut forwarded) = (Vec::new(), 0);
    for (pod, count) in [(&scene.pod, 7500), (&second, 2000), (&third, 500)] {
        let (earlier, share) = (forwarded, ((slots - forwarded) * 3).div_ceil(4));
        for batch in 1..=count / 500 {
            clients.extend(open(pod, to, 500));
            forwarded = earlier + share.min(batch * 500);
            wait_until(&format!("{forwarded} have reached the server"), || {
                at_server(&scene) == forwarded
            });
        }
    }
    scene.wait_for_relayed(forwarded);
    scene.wait_for_failures("no_slot", (MANY - forwarded) as u64);
    let each = (memory(&mut scene.byway) - before) as f64 / forwarded as f64;
    println!("{forwarded} connections, {each:.1} KiB each");
    assert!(each < 32.0, "{each} KiB for each");
    assert_calm(&mut scene);
    assert_reconciles(&scene, 1);
    let _late = http::connect(&latecomer, to).unwrap();
    wait_until("the other pod gets through", || {
        at_server(&scene) == forwarded + 1
    });

    clients
        .iter()
        .for_each(|mut client| drop(std::io::Write::write(&mut client, b"still here")));
    expect(&server.accept(), "still here");
    clients.into_iter().for_each(crate::scene::reset);
    scene.wait_for_relayed(1);
    forwarded
}

#[test]
fn with_no_descriptor_left_it_refuses_calmly_and_recovers() {
    let (mut scene, _squid, server) = Scene::with_real(Real::Squid);
    let other = scene.lab.pod();
    scene.byway.wait_for_pod(&other);
    let (to, agent) = (scene.address(API, 443), scene.byway.process().id());
    let limit = |scene: &Scene, soft: usize| {
        scene
            .lab
            .node
            .run(&format!("prlimit --pid {agent} --nofile={soft}:"))
    };

    let leave_slots = |scene: &Scene, slots: usize| {
        limit(scene, 4 * slots);
        wait_until("the relay knows its limit", || {
            scene.json("status")["max_relayed"] == slots
        });
    };

    // One pod gets three quarters.
    leave_slots(&scene, 200);
    let tunnels: Vec<_> = (0..150).map(|_| scene.reach(&server)).collect();
    scene.assert_reset(API, 443);
    scene.wait_for_status("the pod has used up its share of the relay");
    let _other = http::connect(&other, to).unwrap();
    let _asked = server.accept();

    // Every slot is taken, and the rest of the agent has its own descriptors still.
    leave_slots(&scene, 151);
    scene.assert_reset(API, 443);
    scene.wait_for_status("the relay is full");
    assert_reconciles(&scene, 1);

    // Below what is in use already, so that `accept` itself fails.
    limit(&scene, 100);
    for client in open(&scene.pod, to, 200) {
        client
            .set_read_timeout(Some(byway_tests::lab::PATIENCE))
            .unwrap();
        assert_eq!(rest(&client), reset_after(""));
    }
    wait_until("the loop has met the limit too", || {
        scene.byway.log().contains("cannot write")
    });
    assert_calm(&mut scene);
    let (client, far) = &tunnels[74];
    send(client, "still here");
    expect(far, "still here");

    limit(&scene, 4000);
    scene.reach(&server);
    assert_reconciles(&scene, 2);
    assert!(scene.byway.is_ready());
    let log = scene.byway.log();
    assert_eq!(log.matches("refusing connections").count(), 1, "{log}");
}

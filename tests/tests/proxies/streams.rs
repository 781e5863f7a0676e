//! Each end sees what the other did.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    time::Duration,
};

use byway_tests::{
    lab::{
        Counter, Family, Host,
        addresses::{NODE, PRIVATE},
        wait_until,
    },
    proxies::{API, Authority, HTTPS_PORT, Puppet, SOCKS_PORT, Site, SquidRules},
};

use crate::scene::{
    ESTABLISHED, Real, Scene, config, expect, finished, memory, reset, reset_after, rest, send,
};

#[test]
fn a_greeting_that_arrives_with_the_proxys_reply_is_kept() {
    let (scene, puppet) = Scene::with_puppet();
    let client = scene.dial(API, 22);
    send(&client, "early");
    let (proxy, head) = puppet.next_request();
    assert!(
        head.starts_with("CONNECT api.example.net:22 HTTP/1.1\r\nHost: api.example.net:22\r\n"),
        "{head}"
    );
    send(&proxy, &format!("{ESTABLISHED}SSH-2.0-first\r\n"));
    expect(&client, "SSH-2.0-first\r\n");
    expect(&proxy, "early");

    let socks = Puppet::listen(&scene.site.host, scene.site.at(SOCKS_PORT));
    scene.byway.apply(&config(
        &format!("corp: {{proxy: '{}'}}", scene.site.socks_url()),
        "corp",
    ));
    assert_eq!(rest(&socks.accept()), finished(""), "byway's first check");
    let client = scene.dial(API, 22);
    let proxy = socks.accept();
    expect(&proxy, "\x05\x01\x00");
    send(&proxy, "\x05\x00");
    expect(&proxy, "\x05\x01\x00\x03\x0fapi.example.net\x00\x16");
    send(&proxy, "\x05\x00\x00\x03\x02ab\x00\x00SSH-2.0-first\r\n");
    expect(&client, "SSH-2.0-first\r\n");
}

/// `open` gives the pod's end and the far one.
fn half_closes_are_passed_on(open: impl Fn() -> (TcpStream, TcpStream)) {
    let swap = |(pod, far)| (far, pod);
    for (first, second) in [open(), swap(open())] {
        send(&first, "question");
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(rest(&second), finished("question"));
        send(&second, "answer after the half-close");
        drop(second);
        assert_eq!(rest(&first), finished("answer after the half-close"));
    }
}

#[test]
fn a_fin_stays_a_fin_and_a_reset_a_reset() {
    let (scene, puppet) = Scene::with_puppet();
    half_closes_are_passed_on(|| scene.tunnel(&puppet));

    let (client, proxy) = scene.tunnel(&puppet);
    send(&client, "last words");
    reset(client);
    assert_eq!(rest(&proxy), reset_after("last words"));

    let (client, proxy) = scene.tunnel(&puppet);
    send(&proxy, "last words");
    reset(proxy);
    assert_eq!(rest(&client), reset_after("last words"));

    // Nothing reads a socket after its FIN, and its reset must be noticed all the same.
    let (client, proxy) = scene.tunnel(&puppet);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(&proxy), finished(""));
    reset(client);
    wait_until("the proxy is reset", || {
        proxy.take_error().unwrap().is_some()
    });
    scene.wait_for_relayed(0);
    scene.wait_for_failures("server_reset", 1);
}

#[test]
fn half_closes_pass_through_dante() {
    let (scene, _dante, server) = Scene::with_real(Real::Dante);
    half_closes_are_passed_on(|| scene.reach(&server));
    scene.assert_reset(API, 25);
    scene.wait_for_failures("proxy_403", 1);
}

#[test]
fn a_fin_that_waits_behind_the_last_bytes_leaves_with_them() {
    let (mut scene, puppet) = Scene::with_puppet();
    let [(client, proxy), (other_client, other_proxy)] = [(); 2].map(|()| scene.tunnel(&puppet));
    let both = Counter::new(&scene.pod, "tcp flags & fin != 0 ip length > 60");
    scene.byway.process().freeze();
    let (short, long) = ("last words".repeat(10), "last words".repeat(3000));
    for (end, words) in [(&proxy, &short), (&other_proxy, &long)] {
        send(end, words);
        wait_until("the node has it all", || {
            queues(
                &scene.site.host,
                &format!("dst {}", end.peer_addr().unwrap()),
            ) == [(0, 0)]
        });
    }
    proxy.shutdown(Shutdown::Write).unwrap();
    reset(other_proxy);
    scene.byway.process().thaw();
    assert_eq!(rest(&client), finished(&short));
    assert_eq!(rest(&other_client), reset_after(&long));
    assert_eq!(both.packets(), 1);
}

/// What waits to be read and to be acknowledged, for each connection that `filter` gives `ss`.
fn queues(host: &Host, filter: &str) -> Vec<(usize, usize)> {
    let listing = host.run(&format!("ss -Htn state established {filter}"));
    let queues_on = |line: &str| {
        let mut numbers = line.split_whitespace().map(|it| it.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    };
    listing.lines().map(queues_on).collect()
}

fn greetings_and_endings_pass_through(proxy: Real) {
    let (mut scene, mut process, server) = Scene::with_real(proxy);
    let (node, site) = (scene.lab.node.clone(), scene.site.host.clone());
    let to_proxy = format!("dst {}", scene.site.address.v4);

    // The server is deaf until the relay has asked and is frozen. So it reads the reply and the greeting at once.
    site.nft("table inet deaf { chain input { type filter hook input priority 0; tcp dport 443 drop; }; }");
    let client = scene.dial(API, 443);
    wait_until("the proxy dials the server", || {
        !site.run("ss -Htn state syn-sent dport = 443").is_empty()
    });
    scene.byway.process().freeze();
    site.nft("delete table inet deaf");
    let (far, greeting) = (server.accept(), "SSH-2.0-first".repeat(20));
    send(&far, &greeting);
    wait_until("both wait for the relay", || {
        queues(&node, &to_proxy)
            .iter()
            .any(|it| it.0 > greeting.len())
    });
    scene.byway.process().thaw();
    expect(&client, &greeting);

    let [fins, resets] = ["fin", "rst"].map(|flag| scene.count_at_proxy(flag));
    drop(client);
    assert_eq!(rest(&far), finished(""));
    drop(far);
    scene.wait_for_relayed(0);
    assert!(fins.packets() > 0 && resets.packets() == 0);

    let (client, _far) = scene.reach(&server);
    let fins_before = fins.packets();
    reset(client);
    wait_until("the proxy is reset", || resets.packets() > 0);
    assert_eq!(fins.packets(), fins_before);

    // A proxy that dies with unread bytes resets its clients.
    let (client, _far) = scene.reach(&server);
    process.freeze();
    send(&client, "unread");
    wait_until("the proxy's kernel has it", || {
        queues(&site, &format!("dst {}", NODE.v4)) == [("unread".len(), 0)]
    });
    drop(process);
    assert_eq!(rest(&client), reset_after(""));
    scene.wait_for_failures("server_reset", 1);
}

#[test]
fn greetings_and_endings_pass_through_squid() {
    greetings_and_endings_pass_through(Real::Squid);
}

#[test]
fn greetings_and_endings_pass_through_dante() {
    greetings_and_endings_pass_through(Real::Dante);
}

const PERIOD: usize = 251;

/// Writes until the stream has taken nothing for a while, and says how much it took.
fn fill(mut stream: &TcpStream) -> usize {
    let pattern = (0..PERIOD as u8).collect::<Vec<_>>().repeat(1000);
    stream
        .set_write_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    let mut sent = 0;
    loop {
        assert!(sent < 200 << 20, "nothing pushes back");
        match stream.write(&pattern[sent % PERIOD..]) {
            Ok(length) => sent += length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return sent,
            Err(error) => panic!("{error}"),
        }
    }
}

/// `open` gives the pod's end and the far one.
fn readers_hold_writers_back(scene: &mut Scene, open: impl Fn(&Scene) -> (TcpStream, TcpStream)) {
    let (client, far) = open(scene);
    let before = memory(&mut scene.byway);
    for (writer, mut reader) in [(&client, &far), (&far, &client)] {
        let sent = fill(writer);
        let held = memory(&mut scene.byway).saturating_sub(before);
        assert!(held < 1024, "the agent took {held} KiB for {sent} bytes");
        // Others are not held up meanwhile.
        open(scene);
        let mut received = vec![0; sent];
        reader.read_exact(&mut received).unwrap();
        let period: Vec<u8> = (0..PERIOD as u8).collect();
        assert!(received.chunks(PERIOD).all(|it| period.starts_with(it)));
    }
}

#[test]
fn a_reader_that_stops_holds_the_writer_back_and_loses_nothing() {
    let (mut scene, puppet) = Scene::with_puppet();
    readers_hold_writers_back(&mut scene, |scene| scene.tunnel(&puppet));

    let (client, proxy) = scene.tunnel(&puppet);
    fill(&proxy);
    reset(proxy);
    wait_until("the pod that does not read is reset", || {
        client.take_error().unwrap().is_some()
    });

    let (ca, name) = (Authority::new("corp"), "proxy.corp.test");
    let site = Site::new(&scene.lab, 2);
    let server = Puppet::listen(&site.host, PRIVATE.at(Family::V4, 443));
    let _squid = site.squid(SquidRules {
        certificate: Some(&ca.issue(name)),
        ..SquidRules::default()
    });
    scene.lab.dns.set(name, &site.address.both());
    let file = scene.file("corp.pem", &ca.certificate);
    let exit = format!(
        "secure: {{proxy: 'https://{name}:{HTTPS_PORT}', tls: {{file: {}}}}}",
        file.display()
    );
    scene.byway.apply(&config(&exit, "secure"));
    wait_until("the proxy is up", || scene.byway.exits()[0].up);
    readers_hold_writers_back(&mut scene, |scene| scene.reach(&server));
    let (client, far) = scene.reach(&server);
    send(&far, "goodbye");
    drop(far);
    assert_eq!(rest(&client), finished("goodbye"));
}

#[test]
fn back_pressure_passes_through_squid_and_dante() {
    for proxy in [Real::Squid, Real::Dante] {
        let (mut scene, _process, server) = Scene::with_real(proxy);
        readers_hold_writers_back(&mut scene, |scene| scene.reach(&server));
    }
}

#[test]
fn an_urgent_byte_neither_stalls_the_stream_nor_is_lost() {
    let (mut scene, puppet) = Scene::with_puppet();
    let (client, proxy) = scene.tunnel(&puppet);
    // So that all three are queued when the relay reads.
    scene.byway.process().freeze();
    send(&client, "before");
    socket2::SockRef::from(&client)
        .send_out_of_band(b"!")
        .unwrap();
    send(&client, "after");
    scene.byway.process().thaw();
    expect(&proxy, "before!after");
}

#[test]
fn a_connection_that_lasts_has_keepalive_towards_both_ends() {
    let (scene, puppet) = Scene::with_puppet();
    let _tunnel = scene.tunnel(&puppet);
    let client = scene.dial(API, 80);
    send(&client, "GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    let _forwarded = puppet.next_request();
    wait_until("all four sockets have the timer", || {
        let sockets = scene.lab.node.run("ss -Htno state established");
        sockets.matches("timer:(keepalive").count() == 4
    });
}

//! With the agent dead or stopping, proxied routes are refused and never leak.

use std::{
    io::{ErrorKind, Read, Write},
    net::Shutdown,
    thread,
    time::Duration,
};

use byway_tests::{
    http,
    lab::{Family, Process, addresses::PRIVATE, wait_for, wait_until},
    proxies::{API, Puppet},
};
use nix::sys::signal::Signal;

use crate::scene::{Real, Scene, expect, finished, reset_after, resolve, rest, send};

#[test]
fn with_the_agent_dead_connections_are_reset_and_new_ones_refused() {
    let (mut scene, _squid, server) = Scene::with_real(Real::Squid);
    let (client, _far) = scene.reach(&server);
    let resets = scene.count_at_proxy("rst");
    let mut destinations = resolve(&scene.pod, API, 443);
    destinations.extend(Family::BOTH.map(|family| PRIVATE.at(family, 443)));
    scene.byway.kill();
    assert_eq!(rest(&client), reset_after(""));
    wait_until("the proxy is reset", || resets.packets() > 0);
    for to in destinations {
        assert_eq!(
            http::connect(&scene.pod, to).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    }
    scene.lab.assert_no_leak();
    scene.byway.start();
    scene.reach(&server);
}

fn with_drain(seconds: &str) -> (Scene, Process, Puppet) {
    let mut scene = Scene::new();
    let server = Puppet::listen(&scene.site.host, PRIVATE.at(Family::V4, 443));
    let dante = scene.site.dante();
    scene
        .byway
        .flags
        .extend(["--drain".to_owned(), seconds.to_owned()]);
    scene.byway.write_config(&crate::scene::config(
        &format!("corp: {{proxy: '{}'}}", scene.site.socks_url()),
        "corp",
    ));
    (scene, dante, server)
}

#[test]
fn on_sigterm_open_connections_drain_while_the_next_agent_takes_over() {
    let (mut scene, _dante, server) = with_drain("600");
    let mut old = scene.byway.spawn_agent();
    wait_until("the agent is ready", || scene.byway.is_ready());
    let (client, far) = scene.reach(&server);
    let to = scene.address(API, 443);
    old.signal(Signal::SIGTERM);
    wait_until("it drains", || {
        scene
            .byway
            .log()
            .contains("giving 1 proxied connections up to 600 s")
    });
    assert_eq!(
        http::connect(&scene.pod, to).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    send(&client, "with no agent");
    expect(&far, "with no agent");

    scene.byway.start();
    wait_until("the new agent has the health port", || {
        scene.get("/readyz").is_ok_and(|it| it.status == 200)
    });
    scene.reach(&server);
    wait_until("the old agent has let the port go", || {
        !scene
            .lab
            .node
            .run("ss -Hltnp")
            .contains(&format!("pid={},", old.id()))
    });
    send(&far, "with both");
    drop(far);
    assert_eq!(rest(&client), finished("with both"));
    assert_eq!(old.exit_status(), None);
    drop(client);
    assert!(wait_for("the old agent ends", || old.exit_status()).success());
    scene.lab.assert_no_leak();
}

#[test]
fn at_the_deadline_what_is_still_open_is_reset() {
    let (mut scene, _dante, server) = with_drain("1");
    scene.byway.start();
    let (client, _far) = scene.reach(&server);
    let resets = scene.count_at_proxy("rst");
    scene.byway.stop();
    assert_eq!(rest(&client), reset_after(""));
    wait_until("the proxy is reset", || resets.packets() > 0);
}

#[test]
fn a_frozen_agent_counts_as_down() {
    let (mut scene, puppet) = Scene::with_puppet();
    let to = scene.address(API, 443);
    scene.byway.process().freeze();
    wait_until("status says so", || {
        scene.byway.status().is_blocked_by("agent_frozen", "")
    });
    assert!(!scene.byway.exits()[0].up);
    wait_until("connections are refused", || {
        http::connect(&scene.pod, to).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    });
    scene.byway.process().thaw();
    wait_until("it is ready", || scene.byway.is_ready());
    drop(puppet);
}

#[test]
fn a_newer_agent_takes_over_and_no_connection_fails() {
    // Squid does not pass half-closes on.
    let (mut scene, _dante, server) = Scene::with_real(Real::Dante);
    let (client, far) = scene.reach(&server);
    client.shutdown(Shutdown::Write).unwrap();
    let (stalled, mut writer) = scene.reach(&server);
    writer
        .set_write_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    let (bytes, mut sent) = (Vec::from_iter((0..251).cycle().take(64 << 20)), 0);
    while let Ok(count @ 1..) = writer.write(&bytes[sent..]) {
        sent += count;
    }
    let (pod, to) = ((*scene.pod).clone(), scene.address(API, 443));
    scene.byway.flags.push("--generation=2".to_owned());
    let mut old = thread::scope(|scope| {
        let rollout = scope.spawn(|| {
            let mut old = scene.byway.roll_out();
            old.signal(Signal::SIGTERM);
            old
        });
        while !rollout.is_finished() {
            let client = http::connect(&pod, to).unwrap();
            send(&server.accept(), "!");
            expect(&client, "!");
        }
        rollout.join().unwrap()
    });
    scene.reach(&server);
    assert!(wait_for("the old agent ends", || old.exit_status()).success());

    // Nothing was lost of what was on its way, and a tunnel that is half closed stays so.
    let mut received = vec![0; sent];
    (&stalled).read_exact(&mut received).unwrap();
    assert!(received == bytes[..sent]);
    send(&far, "still there");
    drop(far);
    assert_eq!(rest(&client), finished("still there"));
    scene.lab.assert_no_leak();
}

#[test]
fn an_older_agent_waits_for_a_newer_one() {
    let (mut scene, _dante, server) = with_drain("1");
    scene.byway.flags.push("--generation=2".to_owned());
    scene.byway.start();
    scene.byway.flags.pop();
    let _older = scene.byway.spawn_agent();
    wait_until("it waits", || {
        scene.byway.log().contains("waiting for the other agent")
    });
    scene.reach(&server);
    assert!(!scene.byway.log().contains("handing over"));
}

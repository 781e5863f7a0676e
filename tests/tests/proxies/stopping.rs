//! With the agent dead or stopping, proxied routes are refused and never leak.

use std::io::ErrorKind;

use byway_tests::{
    http,
    lab::{Family, addresses::PRIVATE, wait_for, wait_until},
    proxies::{API, HTTP_PORT, Puppet},
};
use nix::sys::signal::Signal;

use crate::scene::{Scene, expect, finished, reset_after, resolve, rest, send};

#[test]
fn with_the_agent_dead_connections_are_reset_and_new_ones_refused() {
    let (mut scene, puppet) = Scene::with_puppet();
    let (client, proxy) = scene.tunnel(&puppet);
    let mut destinations = resolve(&scene.pod, API, 443);
    destinations.extend(Family::BOTH.map(|family| PRIVATE.at(family, 443)));
    scene.byway.kill();
    assert_eq!(
        [rest(&client), rest(&proxy)],
        [reset_after(""), reset_after("")]
    );
    for to in destinations {
        assert_eq!(
            http::connect(&scene.pod, to).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    }
    assert_eq!(scene.lab.leaked(), 0);
    scene.byway.start();
    scene.tunnel(&puppet);
}

fn with_drain(seconds: &str) -> (Scene, Puppet) {
    let mut scene = Scene::new();
    let puppet = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT));
    scene
        .byway
        .flags
        .extend(["--drain".to_owned(), seconds.to_owned()]);
    scene.byway.write_config(&crate::scene::config(
        &format!("corp: {{proxy: '{}'}}", scene.site.http_url()),
        "corp",
    ));
    (scene, puppet)
}

#[test]
fn on_sigterm_open_connections_drain_while_the_next_agent_takes_over() {
    let (mut scene, puppet) = with_drain("600");
    let mut old = scene.byway.spawn_agent();
    wait_until("the agent is ready", || scene.byway.is_ready());
    let (client, proxy) = scene.tunnel(&puppet);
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
    expect(&proxy, "with no agent");

    scene.byway.start();
    wait_until("the new agent has the health port", || {
        scene.get("/readyz").is_ok_and(|it| it.status == 200)
    });
    scene.tunnel(&puppet);
    wait_until("the old agent has let the port go", || {
        !scene
            .lab
            .node
            .run("ss -Hltnp")
            .contains(&format!("pid={},", old.id()))
    });
    send(&proxy, "with both");
    drop(proxy);
    assert_eq!(rest(&client), finished("with both"));
    assert_eq!(old.exit_status(), None);
    drop(client);
    assert!(wait_for("the old agent ends", || old.exit_status()).success());
    assert_eq!(scene.lab.leaked(), 0);
}

#[test]
fn at_the_deadline_what_is_still_open_is_reset() {
    let (mut scene, puppet) = with_drain("1");
    scene.byway.start();
    let (client, proxy) = scene.tunnel(&puppet);
    scene.byway.stop();
    assert_eq!(
        [rest(&client), rest(&proxy)],
        [reset_after(""), reset_after("")]
    );
}

//! Port 80, through a proxy that allows CONNECT only to 443.

use std::{
    io::Write,
    net::{Shutdown, TcpStream},
};

use byway_tests::{
    lab::{Family, addresses::PRIVATE},
    proxies::{API, HTTP_PORT, Puppet, Squid, SquidRules, read_head},
};

use crate::scene::{ESTABLISHED, Scene, expect, finished, reset, reset_after, rest, send};

const LOGIN: &str = "Proxy-Authorization: Basic dXNlcjpwYXNz\r\n";

fn with_squid() -> (Scene, Squid, Puppet) {
    let mut scene = Scene::new();
    let server = Puppet::listen(&scene.site.host, PRIVATE.at(Family::V4, 80));
    let squid = scene.site.squid(SquidRules {
        login: Some(("user", "pass")),
        ..SquidRules::default()
    });
    scene.start_with(&scene.site.http_url(), &scene.credentials("user:pass"));
    (scene, squid, server)
}

/// Takes a request that begins with `line`. Squid gets no connection to reuse.
#[track_caller]
fn take(server: &Puppet, line: &str) -> TcpStream {
    let (stream, head) = server.next_request();
    assert!(
        head.starts_with(line) && head.contains("Host: api.example.net\r\n"),
        "{head}"
    );
    assert!(!head.contains("Proxy-Authorization"), "{head}");
    stream
}

fn answer(server: TcpStream, body: &str) {
    send(
        &server,
        &format!(
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ),
    );
}

#[track_caller]
fn expect_answer(client: &TcpStream, status: &str, body: &str) {
    let head = read_head(client).unwrap();
    assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{head}");
    expect(client, body);
}

fn read_chunks(stream: &TcpStream) -> String {
    let text = read_head(stream).unwrap();
    text.split("\r\n").skip(1).step_by(2).collect()
}

#[test]
fn one_connection_forwards_pipelines_bodies_chunks_expect_and_an_upgrade_through_squid() {
    let (scene, squid, server) = with_squid();
    let client = scene.dial(API, 80);
    send(
        &client,
        "GET /1 HTTP/1.1\r\nHost: a\r\n\r\nHEAD /2 HTTP/1.1\r\nHost: a\r\n\r\nPOST /3 HTTP/1.1\r\nContent-Length: 4\r\n\r\nbody",
    );
    answer(take(&server, "GET /1 "), "one");
    expect_answer(&client, "200", "one");
    send(
        &take(&server, "HEAD /2 "),
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 99\r\n\r\n",
    );
    expect_answer(&client, "200", "");
    let origin = take(&server, "POST /3 ");
    expect(&origin, "body");
    // The server's own 403 is the pod's to see.
    send(
        &origin,
        "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno",
    );
    expect_answer(&client, "403", "no");

    send(
        &client,
        "PUT /4 HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n",
    );
    let origin = take(&server, "PUT /4 ");
    send(&origin, "HTTP/1.1 100 Continue\r\n\r\n");
    expect_answer(&client, "100", "");
    send(&client, "3;x=y\r\nabc\r\n2\r\nde\r\n0\r\n\r\n");
    assert_eq!(read_chunks(&origin), "abcde");
    send(
        &origin,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nfg\r\n0\r\n\r\n",
    );
    expect_answer(&client, "200", "");
    assert_eq!(read_chunks(&client), "fg");

    let large = "0123456789a".repeat(300_000);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let origin = take(&server, "POST /5 ");
            expect(&origin, &large);
            answer(origin, &large);
        });
        send(
            &client,
            &format!(
                "POST /5 HTTP/1.1\r\nContent-Length: {}\r\n\r\n{large}",
                large.len()
            ),
        );
        expect_answer(&client, "200", &large);
    });

    let upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    send(&client, &format!("GET /6 HTTP/1.1\r\n{upgrade}"));
    let origin = take(&server, "GET /6 ");
    send(
        &origin,
        &format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}hello"),
    );
    expect_answer(&client, "101", "hello");
    send(&client, "\x01 not HTTP");
    expect(&origin, "\x01 not HTTP");
    squid.wait_for_request("POST http://api.example.net/5 200");
    // Squid logs a tunnel only when it has ended.
    drop((client, origin));
    scene.wait_for_relayed(0);
    assert!(!squid.requests().concat().contains("CONNECT"));
}

#[test]
fn squids_own_refusals_reset_the_pod_and_a_late_request_still_works() {
    let (scene, squid, server) = with_squid();
    let client = scene.dial("denied.example.net", 80);
    send(
        &client,
        "GET http://api.example.net/ HTTP/1.1\r\nHost: api.example.net\r\n\r\n",
    );
    assert_eq!(rest(&client), reset_after(""));
    squid.wait_for_request("GET http://denied.example.net/ 403");
    scene.wait_for_failures("proxy_403", 1);

    let client = scene.dial(API, 80);
    squid.wait_for_request("CONNECT api.example.net:80 403");
    send(&client, "GET /late HTTP/1.0\r\n\r\n");
    client.shutdown(Shutdown::Write).unwrap();
    send(
        &take(&server, "GET /late "),
        "HTTP/1.0 200 OK\r\n\r\nto the end",
    );
    expect_answer(&client, "200", "");
    assert_eq!(rest(&client), finished("to the end"));

    scene.credentials("user:wrong");
    byway_tests::lab::wait_until("the wrong password is in use", || {
        let client = scene.dial(API, 80);
        send(
            &client,
            "OPTIONS / HTTP/1.1\r\nMax-Forwards: 1\r\nHost: a\r\nConnection: close\r\n\r\n",
        );
        scene.failures("proxy_407") > 0
    });
}

#[test]
fn a_request_cannot_choose_its_host_or_smuggle_another() {
    let mut scene = Scene::new();
    let puppet = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT));
    scene.start_with(&scene.site.http_url(), &scene.credentials("user:pass"));
    let ours = format!("HTTP/1.1\r\nHost: api.example.net\r\n{LOGIN}");
    let client = scene.dial(API, 80);
    send(
        &client,
        "GET http://me@other.test:81?q HTTP/1.1\nhost: other.test\nProxy-Authorization: mine\nA:b\n\n",
    );
    let (proxy, head) = puppet.next_request();
    assert_eq!(
        head,
        format!("GET http://api.example.net/?q {ours}A: b\r\n\r\n")
    );
    send(&proxy, "HTTP/1.1 204 None\r\n\r\n");
    expect_answer(&client, "204", "");

    // An upgrade that the server declines opens no tunnel to the proxy.
    send(
        &client,
        "GET / HTTP/1.1\r\nUpgrade: x\r\n\r\nGET http://other.test/ HTTP/1.1\r\n\r\nCONNECT other.test:443 HTTP/1.1\r\n\r\n",
    );
    for fields in ["Upgrade: x\r\n", ""] {
        expect(
            &proxy,
            &format!("GET http://api.example.net/ {ours}{fields}\r\n"),
        );
        send(&proxy, "HTTP/1.1 204 None\r\n\r\n");
    }
    assert_eq!(rest(&proxy), reset_after(""));

    let refused = [
        "TRACE / HTTP/1.1\r\nMax-Forwards: 0\r\n\r\n",
        "GET @other.test/ HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nA: b\rC: d\r\n\r\n",
        "GET / HTTP/1.1\r\nA: b\r\n Host: other.test\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nConnection: content-length\r\n\r\n",
    ];
    for request in refused {
        let client = scene.dial(API, 80);
        send(&client, request);
        assert_eq!(rest(&client), reset_after(""), "{request}");
    }
    scene.wait_for_failures("bad_request", 1 + refused.len() as u64);
}

#[test]
fn what_is_not_http_gets_a_tunnel() {
    let (scene, puppet) = Scene::with_puppet();
    for first in [
        "",
        "SSH-2.0-x\r\n",
        "PRI * HTTP/2.0\r\n\r\n",
        "PING",
        "CONNECT other.test:443 HTTP/1.1\r\n\r\n",
    ] {
        let client = scene.dial(API, 80);
        send(&client, first);
        let (proxy, head) = puppet.next_request();
        assert!(head.starts_with("CONNECT api.example.net:80 "), "{head}");
        send(&proxy, &format!("{ESTABLISHED}220 hello"));
        expect(&client, "220 hello");
        expect(&proxy, first);
    }
}

#[test]
fn an_unmarked_error_page_that_quotes_the_credentials_never_reaches_the_pod() {
    let mut scene = Scene::new();
    let puppet = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT));
    // In base64, `dTo+Pj4/Pz8=`.
    scene.start_with(&scene.site.http_url(), &scene.credentials("u:>>>???"));
    let ask = || {
        let client = scene.dial(API, 80);
        send(&client, "GET / HTTP/1.0\r\n\r\n");
        let (proxy, head) = puppet.next_request();
        assert!(head.contains("Basic dTo+Pj4/Pz8="), "{head}");
        (client, proxy)
    };
    let page = |body: &str| {
        format!(
            "HTTP/1.1 503 No\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let long = "x".repeat(70_000);
    for body in [
        "Basic dTo+Pj4/Pz8=",
        "mailto:?body=Basic%20dTo%2BPj4%2FPz8%3D",
        &long,
    ] {
        let (client, mut proxy) = ask();
        let _ = proxy.write_all(page(body).as_bytes());
        assert_eq!(rest(&client), reset_after(""));
    }
    scene.wait_for_status("the proxy or the server answered 503: the page is withheld");
    let (client, proxy) = ask();
    send(&proxy, &page("the server's own"));
    assert_eq!(rest(&client), finished(&page("the server's own")));

    let (client, proxy) = ask();
    reset(proxy);
    assert_eq!(rest(&client), reset_after(""));
    scene.wait_for_failures("proxy_error", 2);
    assert_eq!(scene.failures("server_reset"), 0);
}

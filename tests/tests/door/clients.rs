//! Tools that are set up for a proxy.

use std::fs;

use byway_tests::{
    git::{self, GitServer},
    http,
    proxies::Authority,
};

use crate::scene::*;

#[test]
fn curl_gets_through_in_each_dialect() {
    let scene = scene(Routed, WireGuard).start(&config(&[
        &format!("match: {NAME}, ports: 8080, door: true, via: tunnel"),
        "match: closed.example.com, via: tunnel",
    ]));
    let Scene { pod, exit, lab, .. } = &scene;
    lab.dns
        .set("closed.example.com", &PRIVATE.sibling(8).both());
    let web = Web::start(&exit.servers, ANY.at(V4, 8080));
    pod.set_resolv_conf(&format!("nameserver {}\n", RESOLVER.v4));
    let (url, page) = (
        format!("http://{NAME}:8080/a?b"),
        format!("behind-exit0 saw {}\n", exit.address.v4),
    );
    for family in Family::BOTH {
        for proxy in [
            "-x socks5h://",
            "-4 -x socks5://",
            "-p -x http://",
            "-x http://",
        ] {
            // With -4, curl reaches its proxy by IPv4 too.
            let door = door(if proxy.starts_with("-4") { V4 } else { family });
            assert_eq!(
                curl(pod, &format!("{proxy}{door} {url}")).as_ref(),
                Ok(&page),
                "{proxy}{door}"
            );
        }
    }
    for head in web.heads() {
        assert!(
            head.starts_with(&format!("GET /a?b HTTP/1.1\r\nHost: {NAME}:8080\r\n")),
            "{head}"
        );
    }

    // One connection to the explicit proxy, with a request for another server among its others.
    let closed = "http://closed.example.com:8080/";
    let pages = curl(
        pod,
        &format!(
            "-w %{{num_connects}}; -x http://{} {url} {url} {closed}",
            door(V4)
        ),
    );
    let refusal = "byway: no route with `door: true` takes this pod there\n";
    assert_eq!(pages, Ok(format!("{page}1;{page}0;{refusal}0;")));
    assert_eq!(web.heads().len(), 10);
    scene.assert_no_leak();
}

#[test]
fn curl_fetches_https_with_no_resolver_of_its_own() {
    let route = format!("match: {NAME}, ports: 443, door: true, via: tunnel");
    let scene = scene(Routed, WireGuard).start(&config(&[&route]));
    let ca = Authority::new("ca");
    let _server = ca.serve_https(&scene.exit.servers, NAME);
    scene.pod.set_resolv_conf("");
    for scheme in ["socks5h", "http"] {
        let (ca, door) = (ca.file(), door(V4));
        let line = format!(
            "--cacert {} -x {scheme}://{door} https://{NAME}",
            ca.display()
        );
        let page = curl(&scene.pod, &line).expect(scheme);
        assert!(page.contains("s_server"), "{page}");
    }
    scene.assert_no_leak();
}

#[test]
fn git_clones_over_ssh_with_a_proxy_command() {
    let scene = scene(Bridged, WireGuard);
    scene.lab.node.sysctl("ipv4/conf/all/rp_filter", "1");
    let git = GitServer::start(&scene.lab, &scene.exit);
    let scene = scene.start(&config(&[&format!(
        "match: {NAME}, ports: 22, door: true, via: tunnel"
    )]));
    // The pod can resolve no name, so only the explicit proxy can take it there.
    scene.pod.set_resolv_conf("");
    let client = git.admit(&scene.pod);
    assert!(client.clone_repository().is_err());
    for dialect in ["5", "connect"] {
        let text = format!("ProxyCommand nc -X {dialect} -x {} %h %p\n", door(V4));
        let path = client.home().join(".ssh/config");
        scene.pod.enter(|| fs::write(path, text)).unwrap();
        assert_eq!(client.clone_repository().as_deref(), Ok(git::README));
    }
    let login = format!("Accepted publickey for git from {}", scene.exit.address.v4);
    assert_eq!(git.log().matches(&login).count(), 2, "{}", git.log());
    assert_eq!(scene.byway.routes()[0].flows, 0);
}

#[test]
fn a_service_may_lead_to_the_explicit_proxy_and_both_families_go_on() {
    let scene = scene(Routed, Ethernet).start(&private_route("door: true, via: tunnel"));
    scene.lab.node.nft(&format!(
        "table ip service {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                ip daddr {} tcp dport 1055 dnat to {}
            }}
        }}",
        SERVICE.v4,
        door(V4)
    ));
    for family in Family::BOTH {
        let stream = http::connect(&scene.pod, SERVICE.at(V4, 1055)).unwrap();
        let connection = socks_on(stream, &PRIVATE.of(family).to_string(), PORT).unwrap();
        assert_eq!(connection.seen.from.ip(), scene.exit.address.of(family));
        connection.echo(1 << 20).unwrap();
    }
}

//! TLS towards a proxy, with a private CA and a client certificate.

use std::fs;

use byway_tests::{
    lab::{Server, addresses::PRIVATE, wait_until},
    proxies::{API, Authority, KeyPair, SquidRules},
};

use crate::scene::Scene;

const PROXY: &str = "proxy.corp.test";

#[test]
fn certificates_rotate_with_no_restart_and_the_last_good_pair_stays() {
    let mut scene = Scene::new();
    let (ca, outsider) = (Authority::new("corp"), Authority::new("other"));
    let (good, foreign) = (ca.issue("node"), outsider.issue("node"));
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _squid = scene.site.squid(SquidRules {
        certificate: Some(&ca.issue(PROXY)),
        client_ca: Some(&ca.certificate),
        ..SquidRules::default()
    });
    scene.lab.dns.set(PROXY, &scene.site.address.both());
    let directory = scene
        .file("tls/ca.crt", &outsider.certificate)
        .with_file_name("");
    let install = |scene: &Scene, pair: &KeyPair| {
        scene.file("tls/tls.crt", &pair.certificate);
        scene.file("tls/tls.key", &pair.key);
    };
    scene.file("tls/tls.crt", &foreign.certificate);
    let tls = format!("tls: {{file: {}}}", directory.display());
    scene.start_with(&format!("https://{PROXY}:3129"), &tls);
    scene
        .byway
        .wait_for_code_with("secret_unusable", "tls.key is missing");
    assert!(!scene.byway.exits()[0].up);

    install(&scene, &foreign);
    scene
        .byway
        .wait_for_code_with("proxy_check_failed", "UnknownIssuer");
    scene.file("tls/ca.crt", &ca.certificate);
    wait_until("the proxy refuses the client's certificate", || {
        assert!(scene.connect(API, 443).is_err());
        scene.text("status").contains("check tls.crt and tls.key")
    });

    install(&scene, &good);
    let open = scene.wait_for_connection(443);
    open.echo(3_000_000).unwrap();
    scene.wait_for_no_problem();

    let stays = |words: &str| {
        scene.wait_for_status(&format!(
            "the last good certificates stay in use: {}: {words}",
            directory.display()
        ));
        scene.connect(API, 443).unwrap().echo(10).unwrap();
    };
    scene.file("tls/tls.key", &foreign.key);
    stays("tls.key does not match tls.crt");
    fs::remove_file(directory.join("tls.key")).unwrap();
    stays("tls.key is missing");
    scene.file("tls/tls.key", &good.key[..100]);
    stays("tls.key holds no private key");
    let emptied = scene.lab.dir().join("emptied");
    fs::rename(&directory, &emptied).unwrap();
    fs::create_dir(&directory).unwrap();
    stays("it has none of");
    scene.file("tls/ca.crt", &ca.certificate);
    open.echo(10).unwrap();
    let all = scene.all_output();
    assert!(
        !all.contains(&good.key[30..60]) && !all.contains(&foreign.key[60..90]),
        "{all}"
    );

    // The certificate does not bear the address.
    install(&scene, &good);
    let by_address = format!("corp: {{proxy: 'https://{}', {tls}}}", scene.site.at(3129));
    scene
        .byway
        .apply(&crate::scene::config(&by_address, "corp"));
    scene.wait_for_status("certificate not valid for name");
}

#[test]
fn with_no_tls_setting_the_systems_cas_are_trusted_and_no_other() {
    let mut scene = Scene::new();
    let ca = Authority::new("corp");
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _squid = scene.site.squid(SquidRules {
        certificate: Some(&ca.issue(PROXY)),
        ..SquidRules::default()
    });
    scene.lab.dns.set(PROXY, &scene.site.address.both());
    let url = format!("https://{PROXY}:3129");
    scene.start_with(&url, "");
    scene.wait_for_status("invalid peer certificate: UnknownIssuer");

    scene.byway.stop();
    let trusted = format!("SSL_CERT_FILE={}", ca.file().display());
    scene.byway.launcher = vec!["env".into(), trusted];
    scene.start_with(&url, "");
    scene.wait_for_connection(443).echo(10).unwrap();
}

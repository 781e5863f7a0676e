//! Credentials and certificates from Secrets, on a real API server that lets the agent read only those.

use byway_tests::{
    in_cluster::{self, NAMESPACE},
    kube::Cluster,
    lab::{Server, addresses::PRIVATE},
    proxies::{API, Authority, HTTPS_PORT, KeyPair, SquidRules},
};
use serde_json::{Value, json};

use crate::scene::{PASSWORD, Scene, USER, config};

const PROXY: &str = "proxy.corp.test";

fn secret(name: &str, kind: &str, data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": NAMESPACE, "name": name},
        "type": kind,
        "stringData": data,
    })
}

#[test]
fn secrets_are_followed_and_outlast_the_api_server() {
    let mut scene = Scene::new();
    let ca = Authority::new("corp");
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _squid = scene.site.squid(SquidRules {
        login: Some((USER, PASSWORD)),
        certificate: Some(&ca.issue(PROXY)),
        client_ca: Some(&ca.certificate),
        ..SquidRules::default()
    });
    scene.lab.dns.set(PROXY, &scene.site.address.both());
    let mut cluster = Cluster::start(&scene.lab);
    in_cluster::install(&scene.lab, &cluster);
    let mut rules = in_cluster::rules();
    rules.push(json!({
        "apiGroups": [""],
        "resources": ["secrets"],
        "resourceNames": ["corp", "corp-tls"],
        "verbs": ["get", "list", "watch"],
    }));
    in_cluster::allow_only(&cluster, &rules);
    let set_password = |password: &str| {
        let data = json!({"username": USER, "password": password});
        cluster.apply(&secret("corp", "kubernetes.io/basic-auth", data));
    };
    let set_pair = |KeyPair { certificate, key }: &KeyPair| {
        let data = json!({"ca.crt": ca.certificate, "tls.crt": certificate, "tls.key": key});
        cluster.apply(&secret("corp-tls", "kubernetes.io/tls", data));
    };
    let exits = format!(
        "corp: {{proxy: 'https://{PROXY}:{HTTPS_PORT}', credentials: {{secret: corp}}, tls: {{secret: corp-tls}}}}"
    );
    cluster.apply_routes(NAMESPACE, "routes", &[("a.yaml", &config(&exits, "corp"))]);
    set_password("wrong");
    scene.byway = in_cluster::byway(&scene.lab);
    scene.byway.start();
    scene.byway.wait_for_pod(&scene.pod);
    scene
        .byway
        .wait_for_code_with("secret_unusable", "Secret corp-tls");

    let good = ca.issue("node");
    set_pair(&good);
    scene.wait_for_no_problem();
    scene.assert_reset(API, 443);
    scene.wait_for_failures("proxy_407", 1);
    set_password(PASSWORD);
    scene.wait_for_connection(443).echo(100_000).unwrap();

    set_pair(&KeyPair {
        key: ca.issue("node").key,
        ..good
    });
    scene
        .byway
        .wait_for_code_with("secret_outdated", "tls.key does not match");
    cluster.kill_api_server();
    scene.connect(API, 443).unwrap().echo(10).unwrap();
}

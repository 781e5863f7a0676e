//! The page through a real API server's pod proxy, and TLS from a Secret.

use std::env;
use std::path::Path;

use byway_tests::chart::render;
use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::{Cluster, KUBECTL_PROXY, NODE_NAME};
use byway_tests::lab::addresses::{ANY, NODE, PRIVATE};
use byway_tests::lab::{
    Byway, Dual, Exit, ExitKind, Host, Lab, Pod, Process, Server, Transport, Worker, run,
    wait_until,
};
use byway_tests::node::outcome;
use byway_tests::scenarios;
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::scene::{HOSTILE_NAME, PORT, curl};
use crate::tls::{Pair, assert_probes_work};

const ROUTES: &str = "
exits:
  tailnet: {interface: tailscale0}
  office: {interface: wg-office}
routes:
  - {name: git, match: git.example.com, via: tailnet}
  - {name: registry, match: registry.example.com, via: [office, tailnet]}
  - {name: billing, match: 100.64.9.0/24, via: office}
";

scenarios! {
    behind_the_api_server: in_turn(start) {
        the_page_has_pods_rates_refusals_and_answers,
        a_hostile_name_stays_text,
        the_page_links_to_the_other_node,
        the_api_servers_name_must_be_listed,
        a_secret_is_followed,
        the_page_and_its_links_use_tls after [a_secret_is_followed],
    }
}

struct Scene {
    browser: Browser,
    _proxy: Process,
    _other_node: (Byway, Host),
    byway: Byway,
    /// The agent's, without the chart's.
    own_flags: Vec<String>,
    pods: [Pod; 4],
    cluster: Cluster,
    _server: Server,
    _tunnel: Exit,
    lab: Lab,
}

fn page(pod: &str) -> String {
    format!("http://{KUBECTL_PROXY}/behind/api/v1/namespaces/byway/pods/{pod}:9943/proxy/")
}

/// Two agents, and a browser on the page of the first.
fn start() -> Scene {
    let lab = Lab::default();
    let tunnel = lab.exit(ExitKind::Ethernet, "tailscale0");
    let everywhere = Dual {
        v4: ANY.v4,
        ..PRIVATE
    };
    let _server = Server::start(&tunnel.servers, everywhere, PORT);
    let cluster = Cluster::start(&lab);
    in_cluster::install(&lab, &cluster);
    cluster.apply_routes(NAMESPACE, "egress", &[("routes", ROUTES)]);
    for (name, host) in [("git.example.com", 7), ("registry.example.com", 8)] {
        lab.dns.set(name, &[PRIVATE.sibling(host).v4.into()]);
    }
    let pods = [
        "argocd/repo-server",
        "ci/runner-7f9c4",
        "shop/checkout",
        "shop/web",
    ]
    .map(|id| {
        let pod = lab.pod();
        declare(&cluster, id, NODE_NAME, &pod.address.both(), false);
        pod
    });
    let mut byway = in_cluster::byway(&lab);
    byway.flags.push("--uplink=node2".to_owned());
    let own_flags = byway.flags.clone();
    byway.flags.extend(install_chart(&cluster, ""));
    byway.start();

    // A second node, which the API server dials from its own address.
    let (mut other, host) = in_cluster::other_node(&lab, 2);
    let other_address = [10, 0, 2, 2].into();
    lab.node.ip(&format!(
        "route add {other_address} dev node2 src {}",
        NODE.v4
    ));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": host.name()}}));
    other.flags.push("--listen=:9943".to_owned());
    other.start();
    declare(
        &cluster,
        "byway/byway-one",
        NODE_NAME,
        &[NODE.v4.into()],
        true,
    );
    declare(
        &cluster,
        "byway/byway-two",
        host.name(),
        &[other_address],
        true,
    );

    let _proxy = cluster.start_proxy(&["--api-prefix=/behind/"]);
    wait_until("the proxy works", || {
        curl(&lab.node, &[&page("byway-one")]).is_ok_and(|it| it.status == 200)
    });

    let mut browser = Browser::start(&lab);
    browser.open(&page("byway-one"));
    Scene {
        browser,
        _proxy,
        _other_node: (other, host),
        byway,
        own_flags,
        pods,
        cluster,
        _server,
        _tunnel: tunnel,
        lab,
    }
}

/// The API server parses the page and writes it anew.
fn a_hostile_name_stays_text(
    Scene {
        browser, cluster, ..
    }: &mut Scene,
) {
    let hostile =
        format!("routes: [{{name: {HOSTILE_NAME:?}, match: 100.64.8.0/24, via: office}}]");
    cluster.apply_routes(NAMESPACE, "hostile", &[("routes", &hostile)]);
    browser.wait_for_text("#routes td", HOSTILE_NAME);
    assert!(browser.text(".item title").contains(HOSTILE_NAME));
    browser.explain(HOSTILE_NAME, HOSTILE_NAME);
    assert_eq!(
        browser.evaluate("document.forms[0].source.value"),
        HOSTILE_NAME
    );
    browser.assert_nothing_was_injected();
    browser.assert_stayed_under(&page("byway-one"));
}

fn the_page_links_to_the_other_node(Scene { browser, .. }: &mut Scene) {
    assert_eq!(browser.text("nav a"), "node1\nnode2");
    browser.evaluate("document.querySelector('nav a:not([aria-current])').click()");
    browser.wait_for_text("h1", "on node2");
    assert_eq!(browser.evaluate("location.href"), page("byway-two"));
    browser.wait_for_text("#overview", "exit tailnet is down");
}

fn the_page_and_its_links_use_tls(Scene { browser, .. }: &mut Scene) {
    browser.open(&page("https:byway-one"));
    browser.wait_for_text("h1", "on node1");
    let link = browser.evaluate("document.querySelector('nav a:not([aria-current])').href");
    assert_eq!(link, page("https:byway-two"));
}

/// From here on the agents have only the chart's rights. Gives the flags that the chart adds.
fn install_chart(cluster: &Cluster, secret: &str) -> Vec<String> {
    let manifests = render(json!({
        "health": {"address": ""},
        "page": {"expose": true, "hosts": ["api.example.com"]},
        "tls": {"secret": secret},
    }));
    let mut apply = cluster.command();
    apply.args([
        "apply",
        "--validate=strict",
        "--server-side",
        "--force-conflicts",
        "--filename=-",
    ]);
    run(&mut apply, &manifests.unwrap());
    let arguments = cluster.kubectl("get daemonset byway --namespace byway --output jsonpath={.spec.template.spec.containers[0].args[2:]}");
    arguments.split(' ').map(String::from).collect()
}

/// The proxy passes on the `Host` by which it was reached.
fn the_api_servers_name_must_be_listed(Scene { lab, cluster, .. }: &Scene) {
    let [listed, other] = ["api.example.com", "other.example.com"].map(|name| {
        lab.dns.set(name, &[NODE.v4.into()]);
        let mut get = cluster.command();
        get.args([
            &format!("--server=https://{name}:6443"),
            "--tls-server-name=kubernetes",
        ]);
        outcome(get.args([
            "get",
            "--raw=/api/v1/namespaces/byway/pods/byway-one:9943/proxy/v1/exits",
        ]))
    });
    assert!(listed.unwrap().contains("tailscale0"));
    let refusal = other.unwrap_err();
    assert!(
        refusal.contains("--allow-host other.example.com"),
        "{refusal}"
    );
}

/// With `BYWAY_SCREENSHOTS` set to a folder, it also saves the pictures for the docs.
fn the_page_has_pods_rates_refusals_and_answers(Scene { browser, pods, .. }: &mut Scene) {
    browser.wait_for_text(
        ".name",
        "argocd/repo-server\nci/runner-7f9c4\nshop/checkout\nshop/web",
    );
    let _traffic =
        [(0, 7, 2_000), (1, 7, 100), (1, 8, 60_000), (1, 8, 60_000)].map(|(pod, host, size)| {
            let connection =
                pods[pod].connect(Transport::Tcp, (PRIVATE.sibling(host).v4, PORT).into());
            let connection = connection.expect("a connection through the tunnel");
            Worker::repeat(move || {
                connection.echo(size).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(20));
            })
        });
    let answer = browser.explain("ci/runner", "registry.example.com:443");
    assert!(answer.contains("carried through exit tailnet"), "{answer}");
    assert!(
        pods[2]
            .connect(Transport::Tcp, ([100, 64, 9, 1], 443).into())
            .is_err()
    );
    browser.wait_for_text(
        "#refusals td",
        "shop/checkout\n100.64.9.1:443\negress/billing\nexit_down",
    );
    browser.wait_for_text(
        ".busy .name",
        "argocd/repo-server\nci/runner-7f9c4\negress/git\negress/registry\ntailnet",
    );
    browser.wait_for_text(".rate", "iB/s");
    if let Some(folder) = env::var_os("BYWAY_SCREENSHOTS") {
        for scheme in ["dark", "light"] {
            browser.prefer(scheme);
            browser.save_screenshot(
                "#refusals",
                &Path::new(&folder).join(format!("page-{scheme}.png")),
            );
        }
    }
}

fn a_secret_is_followed(scene: &mut Scene) {
    let Scene {
        lab,
        cluster,
        byway,
        own_flags,
        ..
    } = scene;
    byway.stop();
    byway.flags = [own_flags.clone(), install_chart(cluster, "byway-tls")].concat();
    byway.start();
    let (first, second) = (Pair::new(lab, "first"), Pair::new(lab, "second"));
    let put = |certificate: &str, key: &str| {
        cluster.apply(&json!({
            "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls",
            "metadata": {"namespace": NAMESPACE, "name": "byway-tls"},
            "stringData": {"tls.crt": certificate, "tls.key": key},
        }));
    };
    let serves = |pair: &Pair| pair.serves(&lab.internet, 9942, "/metrics");
    let problem = byway
        .wait_for_code_with("certificate_unusable", "there is no certificate")
        .message;
    assert!(problem.contains("byway-tls"), "{problem}");
    assert_probes_work(&lab.node);

    for request in [
        "get secret/other",
        "list secrets",
        "update secret/byway-tls",
    ] {
        let mut ask = cluster.command();
        ask.args([
            "auth",
            "can-i",
            "--namespace",
            NAMESPACE,
            "--as",
            in_cluster::USER,
        ]);
        let answer = ask.args(request.split(' ')).output().unwrap();
        assert_eq!(answer.stdout, b"no\n", "{request}");
    }

    put(&first.certificate, &first.key);
    wait_until("the Secret is served", || serves(&first));

    put(&second.certificate, &first.key);
    byway.wait_for_code_with(
        "certificate_unusable",
        "Secret byway-tls: tls.key does not match tls.crt",
    );
    assert!(serves(&first));
    put(&second.certificate, &second.key);
    wait_until("the new pair is served", || serves(&second));
    wait_until("the error goes", || !byway.has_code("certificate_unusable"));

    cluster.kubectl("delete secret byway-tls --namespace byway");
    byway.wait_for_code_with("certificate_unusable", "last good");
    assert!(serves(&second));
    assert_probes_work(&lab.node);
}

/// No kubelet runs here, so the test writes the Pod and its status.
fn declare(
    cluster: &Cluster,
    id: &str,
    node: &str,
    addresses: &[std::net::IpAddr],
    is_agent: bool,
) {
    let (namespace, name) = id.split_once('/').unwrap();
    let labels = if is_agent {
        json!({"app.kubernetes.io/name": "byway", "app.kubernetes.io/component": "agent"})
    } else {
        json!({})
    };
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": namespace, "name": "default"}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": labels},
         "spec": {"nodeName": node, "hostNetwork": is_agent, "containers": [{"name": "main", "image": "none"}]}},
    ]}));
    let addresses: Vec<Value> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    let status =
        json!({"status": {"phase": "Running", "podIP": addresses[0]["ip"], "podIPs": addresses}});
    let mut patch = cluster.command();
    patch.args([
        "patch",
        "pod",
        name,
        "--namespace",
        namespace,
        "--subresource=status",
        "--patch",
    ]);
    run(patch.arg(status.to_string()), "");
}

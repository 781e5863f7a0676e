//! Three nodes share a pool. A claim needs no device, so this runs on any kernel.

use std::{collections::BTreeSet, path::Path};

use byway_tests::{
    kube::{self, Cluster},
    lab::{Byway, Dual, Host, Lab, all_that_shows, run, wait_for, wait_until},
    scenarios,
};
use serde_json::{Value, json};

use crate::{
    api::{self, LEASES},
    files::{assert_no_key, key, secret},
};

const EXHAUSTED: &str = "wireguard_pool_exhausted";
const ONE_EXIT: &str = "exits: {office: {wireguard: {secret: pool}}}";

struct Node {
    name: String,
    byway: Byway,
    host: Host,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lease {
    holder: String,
    name: String,
    version: String,
    owner: String,
}

fn file(seed: u8) -> String {
    format!(
        "[Interface]\nPrivateKey = {}\nAddress = 100.65.1.{seed}/32\n\
         [Peer]\nPublicKey = {}\nAllowedIPs = 100.64.0.0/16\nEndpoint = 198.51.100.7:51820\n",
        key(seed),
        key(200)
    )
}

fn join(lab: &Lab, kubeconfig: &Path, number: u8) -> Node {
    let name = format!("worker{number}");
    let host = lab.host(&name);
    let address = Dual::new([10, 7, number, 2], [0xfd00, 7, number.into()]);
    lab.node.become_gateway(&name, &host, address);
    let mut byway = Byway::on(
        &host,
        lab,
        &["--kube", "--node-name", &name, "--log", "debug"],
    );
    byway.launcher = kube::launcher(kubeconfig);
    byway.start();
    Node { name, byway, host }
}

fn leases(cluster: &Cluster) -> BTreeSet<Lease> {
    let list: Value = cluster
        .kubectl(&format!("get --raw {LEASES}"))
        .parse()
        .expect("JSON");
    let text = |value: &Value| value.as_str().expect("text").to_owned();
    let lease = |it: &Value| Lease {
        holder: text(&it["spec"]["holderIdentity"]),
        name: text(&it["metadata"]["name"]),
        version: text(&it["metadata"]["resourceVersion"]),
        owner: text(&it["metadata"]["ownerReferences"][0]["uid"]),
    };
    list["items"]
        .as_array()
        .expect("a list")
        .iter()
        .map(lease)
        .collect()
}

fn lease_of(cluster: &Cluster, node: &Node) -> Option<Lease> {
    leases(cluster)
        .into_iter()
        .find(|it| it.holder == node.name)
}

fn uid_of(cluster: &Cluster, node: &Node) -> String {
    cluster.kubectl(&format!(
        "get node {} -o jsonpath={{.metadata.uid}}",
        node.name
    ))
}

fn file_of(node: &Node) -> Option<String> {
    node.byway.exits().pop()?.key_file
}

/// The one of `nodes` that has no key, once each of the others has its own.
#[track_caller]
fn settled(nodes: &[Node]) -> usize {
    wait_for("all nodes but one have a key of their own", || {
        let files: Vec<_> = nodes.iter().map(file_of).collect();
        let waiting = files.iter().position(Option::is_none)?;
        let are_distinct = files.iter().collect::<BTreeSet<_>>().len() == nodes.len();
        (are_distinct && nodes[waiting].byway.has_code(EXHAUSTED)).then_some(waiting)
    })
}

struct Pool {
    /// Once there are two keys, the first two have them.
    nodes: [Node; 3],
    cluster: Cluster,
    lab: Lab,
}

impl Pool {
    fn new() -> Self {
        let lab = Lab::default();
        let (cluster, kubeconfig) = api::install(&lab, &["worker1", "worker2", "worker3"]);
        configure(&cluster, "exits: {office: {wireguard: {secret: unlisted}}}");
        let nodes = [1, 2, 3].map(|number| join(&lab, &kubeconfig, number));
        Self {
            nodes,
            cluster,
            lab,
        }
    }
}

fn configure(cluster: &Cluster, text: &str) {
    cluster.apply_routes("byway", "exits", &[("a.yaml", text)]);
}

#[track_caller]
fn says(node: &Node, code: &str, words: &str) {
    node.byway.wait_for_code_with(code, words);
}

scenarios! {
    on_three_nodes: in_turn(Pool::new) {
        a_forbidden_missing_or_empty_secret_is_reported,
        two_keys_in_three_files_serve_two_nodes,
        a_dead_agent_keeps_its_key_and_has_it_again_after_a_reboot
            after [two_keys_in_three_files_serve_two_nodes],
        the_key_of_a_node_that_is_gone_is_picked_up
            after [two_keys_in_three_files_serve_two_nodes],
        a_deleted_lease_is_made_again_by_the_node_that_has_its_key
            after [two_keys_in_three_files_serve_two_nodes],
        an_outage_of_the_api_server_takes_no_key_away
            after [the_key_of_a_node_that_is_gone_is_picked_up],
        a_new_key_is_picked_up_and_a_removed_one_given_back
            after [an_outage_of_the_api_server_takes_no_key_away],
        a_second_exit_on_the_pool_gets_none_of_the_keys_in_use
            after [two_keys_in_three_files_serve_two_nodes],
        no_key_shows
            after [two_keys_in_three_files_serve_two_nodes],
        an_uninstall_leaves_no_lease
            after [two_keys_in_three_files_serve_two_nodes],
    }
}

fn a_forbidden_missing_or_empty_secret_is_reported(Pool { nodes, cluster, .. }: &mut Pool) {
    says(
        &nodes[0],
        "secret_unusable",
        "add it to the chart's `secrets`",
    );
    configure(cluster, ONE_EXIT);
    says(&nodes[0], "secret_unusable", "does not exist");
    cluster.apply(&secret(&[]));
    says(&nodes[0], EXHAUSTED, "is empty");
}

fn two_keys_in_three_files_serve_two_nodes(Pool { nodes, cluster, .. }: &mut Pool) {
    configure(cluster, ONE_EXIT);
    let (a, b) = (file(1), file(2));
    cluster.apply(&secret(&[("a", &a), ("b", &b), ("copy", &a)]));
    let waiting = settled(nodes);
    nodes.swap(waiting, 2);
    let first = &nodes[0];
    says(first, "wireguard_duplicate_key", "copy in Secret pool");
    let before = leases(cluster);
    assert_eq!(before.len(), 2, "{before:?}");
    let firsts = lease_of(cluster, first).expect("a Lease");
    assert_eq!(firsts.owner, uid_of(cluster, first));
}

fn a_dead_agent_keeps_its_key_and_has_it_again_after_a_reboot(
    Pool { nodes, cluster, .. }: &mut Pool,
) {
    let [first, _, third] = nodes;
    let before = leases(cluster);
    let firsts_file = file_of(first);
    first.byway.kill();
    first.byway.cleanup();
    // A new agent searches at once, and says so only when it has.
    third.byway.stop();
    third.byway.cleanup();
    third.byway.start();
    says(third, EXHAUSTED, "");
    first.byway.start();
    wait_until("the key is back", || file_of(first) == firsts_file);
    assert_eq!(leases(cluster), before, "a Lease was written");
}

fn the_key_of_a_node_that_is_gone_is_picked_up(Pool { nodes, cluster, .. }: &mut Pool) {
    let [first, _, third] = nodes;
    let (firsts, firsts_file) = (lease_of(cluster, first).expect("a Lease"), file_of(first));
    assert!(firsts_file.is_some());
    first.byway.kill();
    first.byway.cleanup();
    cluster.kubectl(&format!("delete node {}", first.name));
    wait_until("the third node has the key", || {
        file_of(third) == firsts_file
    });
    assert_eq!(
        lease_of(cluster, third).map(|it| it.name),
        Some(firsts.name)
    );
}

fn a_deleted_lease_is_made_again_by_the_node_that_has_its_key(
    Pool { nodes, cluster, .. }: &mut Pool,
) {
    let second = &nodes[1];
    let seconds = lease_of(cluster, second).expect("a Lease");
    cluster.kubectl(&format!("delete --raw {LEASES}/{}", seconds.name));
    let anew = wait_for("the Lease is back", || lease_of(cluster, second));
    assert_eq!(anew.name, seconds.name);
}

fn an_outage_of_the_api_server_takes_no_key_away(Pool { nodes, cluster, .. }: &mut Pool) {
    let [first, second, _] = nodes;
    let seconds_file = file_of(second);
    cluster.apply(&api::node(&first.name));
    first.byway.start();
    says(first, EXHAUSTED, "");
    cluster.kill_api_server();
    says(second, "api_failing", "ConfigMaps");
    says(first, "wireguard_lease_failed", "");
    assert_eq!(file_of(second), seconds_file);
    cluster.start_api_server();
}

fn a_new_key_is_picked_up_and_a_removed_one_given_back(Pool { nodes, cluster, .. }: &mut Pool) {
    let (first, [a, b, c]) = (&nodes[0], [1, 2, 3].map(file));
    cluster.apply(&secret(&[("a", &a), ("b", &b), ("c", &c)]));
    wait_until("the new key is in use", || {
        file_of(first).as_deref() == Some("c")
    });
    cluster.apply(&secret(&[("a", &a), ("b", &b)]));
    wait_until("its Lease is gone", || lease_of(cluster, first).is_none());
    says(first, EXHAUSTED, "");
}

fn a_second_exit_on_the_pool_gets_none_of_the_keys_in_use(Pool { nodes, cluster, .. }: &mut Pool) {
    let second = &nodes[1];
    let before = leases(cluster);
    configure(
        cluster,
        "exits: {office: {wireguard: {secret: pool}}, a: {wireguard: {secret: pool}}}",
    );
    says(second, EXHAUSTED, "`a` is down");
    assert_eq!(leases(cluster), before);
}

fn no_key_shows(Pool { nodes, cluster, .. }: &mut Pool) {
    let mut shown = cluster.kubectl("get events,leases --namespace byway -o json");
    for node in nodes {
        shown += &all_that_shows(&node.byway, &node.host);
    }
    assert_no_key(&shown, 1..=3);
}

fn an_uninstall_leaves_no_lease(
    Pool {
        nodes,
        cluster,
        lab,
    }: &mut Pool,
) {
    for node in nodes {
        node.byway.stop();
        node.byway.cleanup();
        assert!(!node.host.run("ip link").contains("bywg"));
    }
    // No controller runs here to say that the nodes are clean.
    let status = json!({"status": {"observedGeneration": 9}});
    cluster.kubectl(&format!(
        "patch daemonset byway -n byway --subresource=status --type=merge -p {status}"
    ));
    let mut uninstall = lab.byway(&[]);
    uninstall.launcher = kube::launcher(&api::kubeconfig_of(cluster, "byway-uninstall"));
    run(&mut uninstall.command("uninstall"), "");
    assert_eq!(leases(cluster), BTreeSet::new());
}

#[test]
fn an_exit_that_cannot_come_up_says_why() {
    let lab = Lab::default();
    let path = lab.dir().join("office.conf");
    std::fs::write(&path, file(1).replace("Address", "Adress")).expect("the file");
    let byway = lab.agent(&format!(
        "exits: {{office: {{wireguard: {{file: {}}}}}, far: {{wireguard: {{secret: pool}}}}}}",
        path.display()
    ));
    byway.wait_for_code_with(
        "wireguard_file_invalid",
        "office.conf, line 3: unknown setting",
    );
    byway.wait_for_code_with("secret_unusable", "--kube");

    let mut trial = lab.internet.command("ip");
    let trial = trial
        .args(["link", "add", "trial", "type", "wireguard"])
        .output();
    let (code, words) = if trial.expect("running ip").status.success() {
        ("wireguard_no_handshake", "")
    } else {
        ("wireguard_device_failed", "run wireguard-go")
    };
    std::fs::write(&path, file(1)).expect("the file");
    byway.wait_for_code_with(code, words);
    assert!(byway.exits().iter().all(|exit| !exit.up));
}

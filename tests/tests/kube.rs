//! The agent, run from ConfigMaps in a real API server.

use std::io::ErrorKind;

use byway_tests::git::{self, GitServer};
use byway_tests::kube::Cluster;
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{
    Byway, Dual, Exit, ExitKind, Family, Host, Lab, Pod, Server, Transport, wait_until,
};
use serde_json::json;

const NAMESPACE: &str = "byway";
const EXITS: &str = "exits:\n  tunnel: {interface: wg0}\n";
const PORT: u16 = 7;

struct Node {
    byway: Byway,
    cluster: Cluster,
    pod: Pod,
    tunnel: Exit,
    lab: Lab,
}

impl Node {
    /// A ready agent, in a cluster that has no routes yet.
    fn new() -> Self {
        let lab = Lab::default();
        let (pod, tunnel) = (lab.pod(), lab.exit(ExitKind::WireGuard, "wg0"));
        let cluster = Cluster::start(&lab);
        cluster.kubectl(&format!("create namespace {NAMESPACE}"));
        let mut byway = cluster.byway(&lab, NAMESPACE);
        byway.start();
        byway.wait_for_pod(&pod);
        Self {
            byway,
            cluster,
            pod,
            tunnel,
            lab,
        }
    }

    /// Waits until the routes with destinations in the kernel are exactly `ids`.
    #[track_caller]
    fn wait_for_routes(&self, ids: &[&str]) {
        wait_until(&format!("the routes are {ids:?}"), || {
            let routes = self.byway.routes().into_iter();
            let in_force = routes.filter(|route| !route.destinations.is_empty());
            let mut found: Vec<_> = in_force.map(|route| route.id).collect();
            found.sort();
            found == ids
        });
    }

    fn serve(&self, address: Dual) -> Server {
        Server::start(&self.tunnel.servers, address, PORT)
    }

    #[track_caller]
    fn assert_routed(&self, server: Dual) {
        let connection = self
            .pod
            .connect(Transport::Tcp, server.at(Family::V4, PORT));
        assert_eq!(
            connection.expect("a routed connection").seen.from.ip(),
            self.tunnel.address.v4
        );
    }

    /// The internet answers "no route" for what is behind the tunnel.
    #[track_caller]
    fn assert_left_alone(&self, server: Dual) {
        let connection = self
            .pod
            .connect(Transport::Tcp, server.at(Family::V4, PORT));
        assert_eq!(
            connection.expect_err("no route").kind(),
            ErrorKind::NetworkUnreachable
        );
    }
}

fn route(name: &str, server: Dual) -> String {
    format!(
        "routes:\n  - name: {name}\n    match: {}\n    via: tunnel\n",
        server.v4
    )
}

#[test]
fn a_pod_clones_through_the_tunnel_while_the_configmap_exists() {
    let node = Node::new();
    let server = GitServer::start(&node.lab, &node.tunnel);
    let client = server.admit(&node.pod);
    let refusal = client
        .clone_repository()
        .expect_err("a clone with no route");
    assert!(refusal.contains("unreachable"), "{refusal}");

    let config = format!(
        "{EXITS}routes:\n  - match: {}\n    via: tunnel\n",
        git::NAME
    );
    node.cluster
        .apply_routes(NAMESPACE, "git", &[("routes.yaml", &config)]);
    wait_until("both of the name's addresses are routed", || {
        node.byway
            .routes()
            .iter()
            .any(|route| route.destinations.len() == 2)
    });
    let leaked = node.lab.leaked();
    count_forwarded_ssh(&node.lab.node);
    assert_eq!(
        client.clone_repository().as_deref(),
        Ok(git::README),
        "{}",
        server.log()
    );

    let from_tunnel = node
        .tunnel
        .address
        .both()
        .map(|address| format!("for git from {address} "));
    assert!(
        from_tunnel.iter().any(|login| server.log().contains(login)),
        "{}",
        server.log()
    );
    assert_eq!(node.lab.leaked(), leaked);
    let route = node.byway.routes().remove(0);
    assert_eq!((route.id.as_str(), route.flows), ("git/git.example.com", 1));
    assert!(
        route.traffic.packets_out > 10 && route.traffic.packets_in > 10,
        "{route:?}"
    );
    assert_eq!(node.byway.flows()[0].path, "fast");
    assert_eq!(forwarded(&node.lab.node, "first"), 1);
    assert_eq!(forwarded(&node.lab.node, "later"), 0);

    node.cluster
        .kubectl(&format!("delete configmap git --namespace {NAMESPACE}"));
    node.wait_for_routes(&[]);
    let refusal = client
        .clone_repository()
        .expect_err("a clone with the route deleted");
    assert!(refusal.contains("unreachable"), "{refusal}");
}

fn count_forwarded_ssh(node: &Host) {
    node.nft(
        "table inet forwarded {
            counter first { }
            counter later { }
            chain ssh {
                type filter hook forward priority filter
                tcp dport 22 tcp flags == syn counter name first accept
                tcp dport 22 counter name later
                tcp sport 22 counter name later
            }
        }",
    );
}

fn forwarded(node: &Host, counter: &str) -> u64 {
    let listing = node.run(&format!("nft --json list counter inet forwarded {counter}"));
    let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
    listing["nftables"][1]["counter"]["packets"]
        .as_u64()
        .unwrap()
}

#[test]
fn labelled_configmaps_of_the_own_namespace_merge_and_no_others() {
    let node = Node::new();
    let addresses = [1, 2, 3, 4, 5].map(|host| PRIVATE.sibling(host));
    let _servers = addresses.map(|address| node.serve(address));
    let [first, second, third, unlabelled, foreign] = addresses;

    // These come first, so an agent that took them would have done so before the rest.
    node.cluster
        .apply_routes("default", "foreign", &[("routes", &route("e", foreign))]);
    node.cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": NAMESPACE, "name": "unlabelled"},
        "data": {"routes": route("d", unlabelled)},
    }));
    let keys = [
        ("a.yaml", &*route("a", first)),
        ("any-key", &*route("b", second)),
    ];
    node.cluster.apply_routes(NAMESPACE, "one", &keys);
    node.cluster.apply_routes(
        NAMESPACE,
        "two",
        &[("c", &route("c", third)), ("exits", EXITS)],
    );

    node.wait_for_routes(&["one/a", "one/b", "two/c"]);
    node.byway.wait_for_exit(&node.tunnel);
    for server in [first, second, third] {
        node.assert_routed(server);
    }
    node.assert_left_alone(unlabelled);
    node.assert_left_alone(foreign);

    let label = |arguments| {
        node.cluster
            .kubectl(&format!("label configmap -n {NAMESPACE} {arguments}"))
    };
    label("unlabelled byway/routes=true");
    label("one byway/routes-");
    node.wait_for_routes(&["two/c", "unlabelled/d"]);
    node.assert_routed(unlabelled);
    node.assert_left_alone(first);
}

#[test]
fn a_broken_edit_keeps_the_last_good_route_across_a_restart() {
    let mut node = Node::new();
    let _server = node.serve(PRIVATE);
    let good = route("git", PRIVATE);
    node.cluster
        .apply_routes(NAMESPACE, "team", &[("exits", EXITS), ("git.yaml", &good)]);
    node.wait_for_routes(&["team/git"]);

    let broken = good.replace("match", "mtach");
    node.cluster.apply_routes(
        NAMESPACE,
        "team",
        &[("exits", EXITS), ("git.yaml", &broken)],
    );
    let assert_reported_and_routed = |node: &Node| {
        let problem = node.byway.wait_for_code_with("unknown_field", "mtach");
        assert_eq!(problem.configmap.as_deref(), Some("byway/team"));
        assert_eq!(
            (problem.key.as_deref(), problem.line),
            (Some("git.yaml"), Some(3))
        );
        assert!(
            problem.message.contains("did you mean `match`"),
            "{problem:?}"
        );
        node.assert_routed(PRIVATE);
    };
    assert_reported_and_routed(&node);
    node.byway.kill();
    node.byway.start();
    assert_reported_and_routed(&node);

    node.cluster
        .apply_routes(NAMESPACE, "team", &[("exits", EXITS), ("git.yaml", &good)]);
    wait_until("the problem is gone", || {
        node.byway
            .status()
            .problems
            .iter()
            .all(|problem| problem.configmap.is_none())
    });
    node.lab.assert_no_leak();
}

#[test]
fn an_agent_that_starts_with_the_api_server_down_leaves_routes_in_force() {
    let mut node = Node::new();
    let _server = node.serve(PRIVATE);
    let routes = route("git", PRIVATE);
    let before = node.byway.status().revision;
    node.cluster
        .apply_routes(NAMESPACE, "team", &[("exits", EXITS), ("git", &routes)]);
    node.wait_for_routes(&["team/git"]);
    wait_until("the edit is stored", || {
        node.byway.status().revision > before
    });

    node.byway.kill();
    node.cluster.kill_api_server();
    let agent = node.byway.spawn_agent();
    wait_until("the agent says that it is cut off", || {
        let status = node.byway.status();
        status.running && status.has_code("api_failing")
    });
    node.assert_routed(PRIVATE);
    node.lab.assert_no_leak();

    node.cluster.start_api_server();
    node.byway.adopt(agent);
    let before = node.byway.status().revision;
    node.cluster
        .kubectl(&format!("delete configmap team --namespace {NAMESPACE}"));
    node.wait_for_routes(&[]);
    wait_until("the edit is in force", || {
        node.byway.status().revision > before
    });
    node.assert_left_alone(PRIVATE);
}

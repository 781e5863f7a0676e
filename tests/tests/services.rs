//! Routes from ExternalName Services in a real API server.

#[macro_use(test)]
extern crate byway_tests;

use std::io::ErrorKind;

use byway_tests::dns::Client;
use byway_tests::kube::{Cluster, NODE_NAME};
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{
    Byway, Dual, Exit, ExitKind, Family, Lab, Pod, Server, Transport, wait_until,
};
use byway_tests::{harness::main, scenarios};
use serde_json::{Value, json};

const OWN: &str = "byway";
const TEAM: &str = "team";
const DOMAIN: &str = "k8s.example";
const SERVICE_FLAGS: [&str; 2] = ["--services", "--tailnet-exit=tailnet"];
const PORT: u16 = 7;
const SHARED: Dual = PRIVATE;
const TEAMS: Dual = PRIVATE.sibling(8);
const MAGIC_NAME: &str = "db.tail1234.ts.net";

struct Scene {
    byway: Byway,
    cluster: Cluster,
    member: Pod,
    stranger: Pod,
    tunnel: Exit,
    _servers: [Server; 2],
    _lab: Lab,
}

impl Scene {
    /// With an exit that lets [`TEAM`] reach [`TEAMS`]. No agent runs yet.
    fn new(start_cluster: fn(&Lab) -> Cluster) -> Self {
        let lab = Lab::default();
        let (member, stranger) = (lab.pod(), lab.pod());
        let tunnel = lab.exit(ExitKind::Ethernet, "tail0");
        let servers = [SHARED, TEAMS].map(|at| Server::start(&tunnel.servers, at, PORT));
        lab.dns.set(MAGIC_NAME, &[TEAMS.v4.into()]);

        let cluster = start_cluster(&lab);
        cluster.kubectl(&format!("create namespace {OWN}"));
        cluster.kubectl(&format!("create namespace {TEAM}"));
        for (namespace, pod) in [(TEAM, &member), ("default", &stranger)] {
            register(&cluster, namespace, pod);
            pod.set_resolv_conf(&format!("search {namespace}.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN}\nnameserver {}\noptions ndots:5\n", lab.dns.address.ip()));
        }
        delegate(&cluster, TEAM);

        let mut byway = cluster.byway(&lab, OWN);
        let flags = ["--cluster-domain", DOMAIN]
            .into_iter()
            .chain(SERVICE_FLAGS);
        byway.flags.extend(flags.map(str::to_owned));
        Self {
            byway,
            cluster,
            member,
            stranger,
            tunnel,
            _servers: servers,
            _lab: lab,
        }
    }

    fn start(&mut self) {
        self.byway.start();
        self.byway.wait_for_pod(&self.member);
        self.byway.wait_for_pod(&self.stranger);
    }

    fn apply_service(&self, namespace: &str, name: &str, annotations: Value) {
        self.cluster.apply(&json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
            "spec": {"type": "ExternalName", "externalName": "placeholder"},
        }));
    }

    /// One for every pod, and one of the team's in the Tailscale operator's form.
    fn apply_both_services(&self) {
        let ours = json!({"byway/to": SHARED.v4, "byway/via": "tailnet"});
        self.apply_service(OWN, "git", ours);
        let tailscales = json!({"tailscale.com/tailnet-fqdn": format!("{MAGIC_NAME}.")});
        self.apply_service(TEAM, "db", tailscales);
    }

    /// Each as `id match standing`.
    fn routes(&self) -> Vec<String> {
        let routes = self.byway.routes().into_iter();
        let mut found: Vec<_> = routes
            .map(|it| format!("{} {} {}", it.id, it.matches.concat(), it.standing))
            .collect();
        found.sort();
        found
    }

    fn reaches(&self, pod: &Pod, server: Dual) -> bool {
        match pod.connect(Transport::Tcp, server.at(Family::V4, PORT)) {
            Ok(connection) => connection.seen.from.ip() == self.tunnel.address.v4,
            Err(_) => false,
        }
    }

    #[track_caller]
    fn wait_for_the_team(&self) {
        wait_until("the team's pod is routed", || {
            self.reaches(&self.member, TEAMS)
        });
    }

    /// The internet answers "no route" for what is behind the tunnel.
    fn is_left_alone(&self, pod: &Pod, server: Dual) -> bool {
        pod.connect(Transport::Tcp, server.at(Family::V4, PORT))
            .is_err_and(|error| error.kind() == ErrorKind::NetworkUnreachable)
    }
}

fn delegate(cluster: &Cluster, namespaces: &str) {
    let exit = format!(
        "interface: tail0, delegateTo: [{namespaces}], allow: {}",
        TEAMS.v4
    );
    cluster.apply_routes(
        OWN,
        "exits",
        &[("exits.yaml", &format!("exits: {{tailnet: {{{exit}}}}}"))],
    );
}

fn register(cluster: &Cluster, namespace: &str, pod: &Pod) {
    cluster.kubectl(&format!("-n {namespace} create serviceaccount default"));
    cluster.apply(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": "client"},
        "spec": {"nodeName": NODE_NAME, "containers": [{"name": "c", "image": "c"}]},
    }));
    let status = json!({"status": {"phase": "Running", "podIPs": [{"ip": pod.address.v4}]}});
    cluster.kubectl(&format!(
        "-n {namespace} patch pod client --subresource=status --type=merge -p {status}"
    ));
}

const GIT_ROUTE: &str = "Service/git git.byway.svc.k8s.example current";

fn db_route(standing: &str) -> String {
    format!("team/Service/db db.team.svc.k8s.example {standing}")
}

scenarios! {
    annotated_services: in_turn(with_services) {
        are_routes_under_the_teams_rules,
        are_found_by_their_names,
        are_explained_by_their_names,
        of_the_operator_serve_every_delegated_namespace,
        keep_the_last_good_route_after_an_edit_past_allow,
        lose_their_route_when_deleted,
        are_stored_for_an_outage_unless_switched_off
            after [keep_the_last_good_route_after_an_edit_past_allow, lose_their_route_when_deleted],
    }
}

/// With a ready agent, two Services that are routes, and two that are not.
fn with_services() -> Scene {
    let mut scene = Scene::new(Cluster::start);
    scene.apply_both_services();
    scene.apply_service(OWN, "plain", json!({"other": "annotation"}));
    scene.cluster.apply(&json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"namespace": OWN, "name": "inner", "annotations": {"byway/to": "a.example"}},
        "spec": {"ports": [{"port": 80}]},
    }));
    scene.start();
    scene
}

fn are_routes_under_the_teams_rules(scene: &Scene) {
    assert_eq!(scene.routes(), [GIT_ROUTE, &db_route("current")]);
    assert!(scene.reaches(&scene.member, SHARED) && scene.reaches(&scene.stranger, SHARED));
    scene.wait_for_the_team();
    assert!(scene.is_left_alone(&scene.stranger, TEAMS));
}

fn are_found_by_their_names(scene: &Scene) {
    scene.wait_for_the_team();
    // Cluster DNS knows none of these names.
    for (pod, name, server) in [
        (&scene.member, "db", Some(TEAMS)),
        (&scene.member, "git.byway", Some(SHARED)),
        (&scene.stranger, "git.byway.svc.k8s.example", Some(SHARED)),
        (&scene.stranger, "db.team", None),
    ] {
        let wanted = server.iter().map(|it| it.of(Family::V4)).collect();
        assert_eq!(Client::Glibc.lookup(pod, name), wanted, "{name}");
        assert!(server.is_none_or(|server| scene.reaches(pod, server)));
    }
}

fn are_explained_by_their_names(scene: &Scene) {
    scene.wait_for_the_team();
    for (name, full) in [
        ("db", "db.team"),
        ("git.byway", "git.byway"),
        ("db.team.svc", "db.team"),
    ] {
        let mut explain = scene.byway.command("explain");
        explain.args([
            scene.member.address.v4.to_string(),
            format!("{name}:{PORT}"),
        ]);
        let said = byway_tests::lab::run(&mut explain, "");
        assert!(
            said.contains(&format!("{full}.svc.{DOMAIN}:{PORT}/tcp: carried")),
            "{said}"
        );
    }
}

fn of_the_operator_serve_every_delegated_namespace(scene: &Scene) {
    delegate(&scene.cluster, &format!("{TEAM}, default"));
    wait_until("the other namespace's pod finds and reaches it", || {
        Client::Glibc.lookup(&scene.stranger, "db.team") == [TEAMS.of(Family::V4)].into()
            && scene.reaches(&scene.stranger, TEAMS)
    });
    delegate(&scene.cluster, TEAM);
    wait_until("it is left alone again", || {
        scene.is_left_alone(&scene.stranger, TEAMS)
    });
}

fn keep_the_last_good_route_after_an_edit_past_allow(scene: &Scene) {
    scene.wait_for_the_team();
    scene.apply_service(TEAM, "db", json!({"tailscale.com/tailnet-ip": SHARED.v4}));
    let complaint = "Service team/db, annotation tailscale.com/tailnet-ip: `100.64.0.7` is outside";
    wait_until("the Service has an Event", || {
        let list = "-n team get events --field-selector involvedObject.kind=Service,reason=Refused";
        scene
            .cluster
            .kubectl(&format!("{list} -o jsonpath={{..message}}"))
            .contains(complaint)
    });
    assert_eq!(scene.routes(), [GIT_ROUTE, &db_route("last_good")]);
    assert!(scene.reaches(&scene.member, TEAMS));
}

fn lose_their_route_when_deleted(scene: &Scene) {
    assert!(scene.reaches(&scene.stranger, SHARED));
    scene.cluster.kubectl("-n byway delete service git");
    wait_until("its route is gone", || {
        scene.is_left_alone(&scene.stranger, SHARED)
    });
}

fn are_stored_for_an_outage_unless_switched_off(scene: &mut Scene) {
    scene.byway.stop();
    scene.cluster.kill_api_server();
    let agent = scene.byway.spawn_agent();
    scene.byway.wait_for_code_with("api_failing", "Services");
    assert_eq!(scene.routes(), [db_route("last_good")]);
    drop(agent);
    scene
        .byway
        .flags
        .retain(|flag| !SERVICE_FLAGS.contains(&flag.as_str()));
    let _agent = scene.byway.spawn_agent();
    wait_until("the team's route is gone", || {
        scene.is_left_alone(&scene.member, TEAMS)
    });
}

#[test]
fn services_are_routes_where_the_api_server_cannot_select_them_by_type() {
    let mut scene = Scene::new(Cluster::start_oldest);
    let annotations = json!({"byway/to": SHARED.v4, "byway/via": "tailnet"});
    scene.apply_service(OWN, "git", annotations.clone());
    scene.cluster.apply(&json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"namespace": OWN, "name": "inner", "annotations": annotations},
        "spec": {"ports": [{"port": 80}]},
    }));
    scene.start();
    assert_eq!(
        scene.routes(),
        ["Service/git git.byway.svc.k8s.example current"]
    );
    assert!(scene.reaches(&scene.stranger, SHARED));
    assert!(scene.byway.log().contains("from the whole list"));
    assert!(!scene.byway.has_code("api_failing"));

    let retype =
        json!({"spec": {"type": "ClusterIP", "externalName": null, "ports": [{"port": 80}]}});
    scene
        .cluster
        .kubectl(&format!("-n {OWN} patch service git -p {retype}"));
    wait_until("its route is gone", || scene.routes().is_empty());
}

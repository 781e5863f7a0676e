//! Edits to the configuration, good and bad, while the agent runs.

use std::fs;

use crate::support::*;

#[test]
fn an_edit_that_keeps_the_exit_keeps_open_connections() {
    let scene = Scene::running(Ethernet);
    let open = scene.connect_all();
    let renamed = format!(
        "name: narrower, match: {}, ports: {PORT}, via: [spare, tunnel]",
        list(PRIVATE)
    );
    scene
        .byway
        .apply(&config(&["match: 100.64.9.9, via: spare", &renamed]));
    for connection in &open {
        connection.echo(100).unwrap();
        assert_eq!(
            scene.flow_of(connection).translated_source,
            connection.seen.from
        );
    }
    scene.assert_no_leak();
}

#[test]
fn moving_a_route_to_another_exit_resets_open_connections() {
    let scene = Scene::new(Routed, WireGuard);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _server = Server::start(&spare.servers, PRIVATE, PORT);
    let scene = scene.start(&private_route("via: tunnel"));
    let open = Family::BOTH.map(|family| scene.connect(family, Tcp));

    scene.byway.apply(&private_route("via: spare"));
    for (family, transport) in families_and_transports() {
        through(&spare, &scene.pod, transport, PRIVATE.at(family, PORT));
    }
    open.iter().for_each(assert_reset_while_idle);
    scene.assert_no_leak();
}

#[test]
fn deleting_a_route_resets_its_connections_and_frees_its_destinations() {
    let scene = Scene::new(Routed, WireGuard);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let scene = scene.start(&config(&[&format!("match: {}, via: tunnel", list(PUBLIC))]));
    let open =
        Family::BOTH.map(|family| through(&scene.exit, &scene.pod, Tcp, PUBLIC.at(family, PORT)));

    scene.byway.apply(&private_route("via: tunnel"));
    scene.assert_internet_works();
    open.iter().for_each(assert_reset_while_idle);
}

#[test]
fn a_broken_edit_keeps_the_last_good_route_also_across_a_restart() {
    let mut scene = Scene::running(Ethernet);
    let open = scene.connect(V4, Tcp);
    scene.byway.apply(&private_route("via: tunnel, prots: 22"));
    for _ in 0..2 {
        let problems = scene.byway.status().problems;
        let problem = problems
            .iter()
            .find(|it| it.message.contains("prots"))
            .expect("the typo");
        assert!(problem.message.contains("ports"), "{problem:?}");
        assert!(
            problem.file.as_ref().unwrap().ends_with("routes.yaml"),
            "{problem:?}"
        );
        assert_eq!(
            (problem.severity.as_str(), problem.line),
            ("error", Some(5))
        );
        assert_eq!(scene.byway.routes()[0].standing, "last_good");
        scene.assert_carries(&scene.pod);
        open.echo(100).unwrap();

        scene.byway.kill();
        scene.byway.start();
    }
    scene.byway.apply(&private_route("via: tunnel"));
    assert_eq!(scene.byway.routes()[0].standing, "current");
    assert!(
        scene
            .byway
            .status()
            .problems
            .iter()
            .all(|it| it.severity != "error")
    );
    scene.assert_no_leak();
}

#[test]
fn a_file_that_no_longer_parses_keeps_its_routes() {
    let scene = Scene::running(Ethernet);
    scene.byway.apply("routes: [{match: \t\"");
    assert!(
        scene
            .byway
            .status()
            .problems
            .iter()
            .any(|it| it.severity == "error")
    );
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn a_route_that_never_was_good_refuses_and_spares_the_others() {
    let scene = Scene::new(Routed, Ethernet);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let scene = scene.start(&config(&[
        &format!("name: bad, match: {PRIVATE_RANGES}, via: nowhere"),
        &format!("name: good, match: {}, via: tunnel", list(PUBLIC)),
    ]));
    scene.assert_refuses();
    assert!(scene.byway.drops("broken_route") >= 6);
    let routes = scene.byway.routes();
    assert_eq!(
        routes.iter().find(|it| it.name == "bad").unwrap().standing,
        "broken"
    );
    through(&scene.exit, &scene.pod, Tcp, PUBLIC.at(V4, PORT));
    scene.assert_no_leak();
}

#[test]
fn files_in_a_folder_merge_and_are_followed() {
    let mut scene = Scene::new(Routed, Ethernet);
    let folder = scene.lab.dir().join("folder");
    fs::create_dir(&folder).unwrap();
    fs::write(
        folder.join("exits.yaml"),
        config(&["match: 100.64.9.9, via: tunnel"]),
    )
    .unwrap();
    scene.byway.config_file = folder.clone();
    scene.byway.start();

    let route = format!("routes: [{{match: {PRIVATE_RANGES}, via: tunnel}}]");
    fs::write(folder.join("more.yaml"), route).unwrap();
    wait_until("the new file is in force", || {
        scene.byway.routes().len() == 2
    });
    scene.assert_carries(&scene.pod);

    fs::remove_file(folder.join("more.yaml")).unwrap();
    wait_until("the deleted file's route is gone", || {
        scene.byway.routes().len() == 1
    });
}

#[test]
fn an_agent_that_cannot_read_its_configuration_leaves_the_old_routes_in_force() {
    let mut scene = Scene::running(Ethernet);
    scene.byway.stop();
    let mut command = scene.byway.command("agent");
    command.args(["--config", "/no/such/routes.yaml"]);
    let _agent = scene.lab.node.spawn("mistyped", command);
    wait_until("the missing file is reported", || {
        let status = scene.byway.status();
        status.running && status.has_code("unreadable_file")
    });
    assert!(!scene.byway.is_ready());
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

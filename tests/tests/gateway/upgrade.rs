//! One agent follows another under traffic, or finds that it cannot and leaves all as it is.

use std::{env, fs, path::PathBuf};

use crate::support::{bpf::PinnedMap, load::Load, *};

const LICENCE: &[u8] = b"Dual MIT/GPL\0";

/// Connections whose every message must come back, for as long as this lasts.
struct Traffic {
    streams: [Load; 4],
    connections: [Connection; 4],
    _new_flows: Load,
}

impl Traffic {
    fn start(scene: &Scene) -> Self {
        let connections = scene.connect_all();
        Self {
            streams: connections.each_ref().map(Load::numbered_stream),
            connections,
            _new_flows: Load::new_flows(&scene.pod, PRIVATE),
        }
    }

    fn goes_on(&self, scene: &Scene) {
        self.streams.iter().for_each(Load::advance);
        scene.assert_carries(&scene.pod);
        scene.assert_no_leak();
    }

    fn has_its_first_flows(&self, scene: &Scene) {
        for connection in &self.connections {
            assert_eq!(
                scene.flow_of(connection).translated_source,
                connection.seen.from
            );
        }
    }
}

/// What an agent says as it gives up.
fn failed_start(byway: &Byway) -> String {
    let earlier = byway.log().len();
    let mut agent = byway.spawn_agent();
    assert_eq!(
        wait_for("the agent gives up", || agent.exit_status()).code(),
        Some(1)
    );
    byway.log().split_off(earlier)
}

#[test]
#[ignore = "needs BYWAY_OLD_BIN, the binary of an earlier release"]
fn this_release_takes_over_from_an_earlier_one_and_gives_way_to_it() {
    let old = PathBuf::from(env::var_os("BYWAY_OLD_BIN").expect("BYWAY_OLD_BIN"));
    for attach in ["auto", "tc"] {
        let mut scene = Scene::new(Routed, WireGuard).flags(&["--attach", attach]);
        scene.byway.binary = old.clone();
        let mut scene = scene.start(&private_route("via: tunnel"));
        let traffic = Traffic::start(&scene);
        for next in [binary(), old.clone(), binary()] {
            scene.byway.binary = next;
            let next = scene.byway.spawn_agent();
            traffic.goes_on(&scene);
            scene.byway.stop();
            scene.byway.adopt(next);
            traffic.goes_on(&scene);
            traffic.has_its_first_flows(&scene);
        }
    }
}

#[test]
fn another_size_of_the_flow_table_waits_for_a_cleanup_and_says_so() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--max-flows=50000"]);
    let mut scene = scene.start(&private_route("via: tunnel"));
    let traffic = Traffic::start(&scene);
    scene.byway.stop();
    *scene.byway.flags.last_mut().unwrap() = "--max-flows=100".into();
    scene.byway.start();
    traffic.goes_on(&scene);
    traffic.has_its_first_flows(&scene);
    let status = scene.byway.status();
    let words = "50000; --max-flows 100 applies after `byway cleanup`";
    scene
        .byway
        .wait_for_code_with("flow_table_size_kept", words);
    assert_eq!(status.max_flows, 50_000);

    drop(traffic);
    scene.byway.stop();
    scene.byway.cleanup();
    scene.byway.start();
    let status = scene.byway.status();
    assert_eq!(
        (status.max_flows, status.has_code("flow_table_size_kept")),
        (100, false)
    );
}

#[test]
fn flows_of_an_unknown_format_are_left_running() {
    let mut scene = Scene::running(Ethernet);
    let traffic = Traffic::start(&scene);
    scene.byway.stop();
    let header = PinnedMap::open(
        &scene.lab.node,
        &scene.byway.pin_dir.join("flows/FLOW_TABLE"),
    );
    let set_format = |format: u32| {
        let mut value = header.get(&[0; 4]);
        value[..4].copy_from_slice(&format.to_ne_bytes());
        header.set(&[0; 4], &value);
    };
    set_format(77);
    let said = failed_start(&scene.byway);
    assert!(
        said.contains("have format 77") && said.contains("`byway cleanup`"),
        "{said}"
    );
    traffic.goes_on(&scene);

    set_format(1);
    scene.byway.start();
    traffic.has_its_first_flows(&scene);
}

#[test]
fn a_program_that_the_verifier_refuses_leaves_the_old_ones_running() {
    let mut scene = Scene::running(Ethernet);
    let traffic = Traffic::start(&scene);
    // Under another licence, the programs may not call one of their helpers.
    let patched = scene.lab.dir().join("refused");
    let places = run(
        scene
            .lab
            .node
            .command("grep")
            .args(["-aboF", "Dual MIT/GPL"])
            .arg(binary()),
        "",
    );
    let mut bytes = fs::read(binary()).unwrap();
    for place in places.lines() {
        let place: usize = place.split_once(':').unwrap().0.parse().unwrap();
        if bytes[place..].starts_with(LICENCE) {
            bytes[place] = b'X';
        }
    }
    fs::write(patched.with_extension("bytes"), bytes).unwrap();
    // By another process: a child of this one could inherit the open file, and make it busy.
    run(
        scene
            .lab
            .node
            .command("install")
            .arg(patched.with_extension("bytes"))
            .arg(&patched),
        "",
    );

    scene.byway.stop();
    scene.byway.binary = patched;
    let said = failed_start(&scene.byway);
    assert!(
        said.contains("the kernel refused byway_from_pod") && said.contains("GPL"),
        "{said}"
    );
    scene.byway.binary = binary();
    traffic.goes_on(&scene);
    traffic.has_its_first_flows(&scene);
}

//! The agent guards its pins against removal, a second agent, and a filesystem that covers them.

use crate::support::{
    load::Load,
    tcx::{Direction, Hook},
    *,
};

fn programs_on_uplink(scene: &Scene) -> usize {
    let hook = Hook::new(&scene.lab.node, "eth0", Direction::Egress);
    hook.programs().unwrap().len()
}

fn cover_pins(scene: &mut Scene) {
    scene.byway.kill();
    let bpffs = scene.lab.bpffs().display();
    scene.lab.node.run(&format!("mount -t bpf bpf {bpffs}"));
}

#[test]
fn removed_ones_are_made_again_and_no_packet_is_lost() {
    let mut scene = Scene::running(Ethernet);
    let connection = scene.connect(V4, Udp);
    let loads = [
        Load::numbered_stream(&connection),
        Load::new_flows(&scene.pod, PRIVATE),
    ];
    let pins = scene.byway.pin_dir.display().to_string();
    let listing = |scene: &Scene| {
        let found = scene.lab.node.command("find").arg(&pins).output().unwrap();
        std::collections::BTreeSet::from_iter(
            String::from_utf8(found.stdout)
                .unwrap()
                .lines()
                .map(str::to_owned),
        )
    };
    let before = listing(&scene);
    for part in ["/links", "/flows", ""] {
        scene.byway.process().freeze();
        scene.lab.node.run(&format!("rm -r {pins}{part}"));
        loads.iter().for_each(Load::advance);
        scene.byway.process().thaw();
        wait_until("the pins are back", || listing(&scene) == before);
    }
    scene.byway.kill();
    loads.iter().for_each(Load::advance);
    scene.byway.start();
    assert_eq!(
        scene.flow_of(&connection).translated_source,
        connection.seen.from
    );
    scene.assert_no_leak();
}

#[test]
fn a_second_agent_waits_whatever_its_state_directory() {
    let mut scene = Scene::running(Ethernet);
    let mut second = scene.lab.byway(&[]);
    second.state_dir.set_file_name("other-state");
    let waiting = second.spawn_agent();
    let words = format!("uses {} to stop", second.pin_dir.display());
    wait_until("it says that it waits", || waiting.log().contains(&words));
    scene.byway.stop();
    second.adopt(waiting);
    scene.assert_carries(&scene.pod);
}

#[test]
fn programs_and_flows_whose_pins_are_hidden_are_taken_over() {
    let mut scene = Scene::running(Ethernet);
    let open = scene.connect_all();
    cover_pins(&mut scene);
    scene.byway.start();
    assert_eq!(programs_on_uplink(&scene), 1);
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
fn an_agent_that_may_not_reach_them_says_so_until_a_privileged_container_has() {
    let mut scene = Scene::running(Ethernet);
    cover_pins(&mut scene);
    scene.byway.launcher = ["setpriv", "--bounding-set=-sys_admin"]
        .map(String::from)
        .into();
    let blocked = scene.byway.spawn_agent();
    wait_until("it is not ready", || {
        scene
            .byway
            .status()
            .is_blocked_by("pins_hidden", "mountBpffs")
    });
    let _waiting = knock(&scene.pod, Tcp, PRIVATE.at(V4, PORT));
    blocked.terminate();

    // As the chart's init container does.
    let (binary, bpffs) = (scene.byway.binary.display(), scene.lab.bpffs().display());
    scene.lab.node.run(&format!("{binary} mount-bpffs {bpffs}"));
    scene.byway.start();
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
    assert_eq!(programs_on_uplink(&scene), 1);
}

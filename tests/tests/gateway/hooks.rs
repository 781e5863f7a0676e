//! Other tc programs on the same hooks, and hooks that someone removes.

use crate::support::{
    tcx::{Direction, Hook, Verdict},
    *,
};

fn scene(attach: &str) -> Scene {
    Scene::new(Routed, Ethernet).flags(&["--attach", attach])
}

fn hook_points(scene: &Scene) -> [(String, Direction); 3] {
    [
        (scene.pod.interface.clone(), Direction::Ingress),
        ("eth0".into(), Direction::Egress),
        ("exit0".into(), Direction::Ingress),
    ]
}

fn assert_fast_and_tight(scene: &Scene) {
    for connection in scene.connect_all() {
        connection.echo(1000).unwrap();
        assert_eq!(scene.flow_of(&connection).path, "fast");
    }
    scene.assert_internet_works();
    scene.assert_no_leak();
}

/// With a program that drops everything behind byway's, only byway's own traffic passes.
fn assert_the_rest_reaches_the_other_program(scene: &Scene, open: &Connection, remove: impl Fn()) {
    let arrived = arrivals(&scene.lab.internet, PUBLIC, "meta l4proto udp");
    knock(&scene.pod, Udp, PUBLIC.at(V4, PORT));
    open.echo(100).unwrap();
    assert_eq!(arrived.packets(), 0);
    remove();
    direct(&scene.pod, Udp, PUBLIC.at(V4, PORT));
    assert_eq!(arrived.packets(), 1);
}

/// Resolves the neighbours, whose ARP a program that drops everything would stop.
fn warmed_up(attach: &str) -> (Scene, Connection) {
    let scene = scene(attach).start(&private_route("via: tunnel"));
    scene.assert_internet_works();
    let open = scene.connect(V4, Udp);
    (scene, open)
}

mod tcx {
    use super::*;

    fn hooks(scene: &Scene) -> [Hook; 3] {
        hook_points(scene).map(|(device, direction)| Hook::new(&scene.lab.node, &device, direction))
    }

    #[track_caller]
    fn wait_until_first(hook: &Hook, programs: usize) {
        wait_until("byway's program is first", || {
            let found = hook.programs().unwrap();
            found.len() == programs && found[0].link != 0
        });
    }

    #[test]
    fn is_chosen_where_the_kernel_has_it() {
        let scene = Scene::running(Ethernet);
        assert_eq!(scene.byway.status().attach.as_deref(), Some("tcx"));
        assert!(!scene.lab.node.run("tc qdisc").contains("clsact"));
    }

    #[test]
    fn byway_goes_before_a_program_that_was_there() {
        let scene = scene("tcx");
        let _others = hooks(&scene).map(|hook| hook.attach_first(Verdict::Pass));
        assert_fast_and_tight(&scene.start(&private_route("via: tunnel")));
    }

    #[test]
    fn byway_overtakes_a_later_program_and_hands_it_the_rest() {
        let (scene, open) = warmed_up("tcx");
        for hook in &hooks(&scene)[..2] {
            let other = hook.attach_first(Verdict::Drop);
            wait_until_first(hook, 2);
            assert_the_rest_reaches_the_other_program(&scene, &open, || hook.detach(&other));
        }
        for hook in hooks(&scene) {
            hook.attach_first(Verdict::Pass);
            wait_until_first(&hook, 2);
        }
        assert_fast_and_tight(&scene);
    }

    #[test]
    fn detached_links_are_repaired() {
        let (scene, open) = warmed_up("tcx");
        for hook in hooks(&scene) {
            hook.detach_links();
            wait_until_first(&hook, 1);
        }
        open.echo(100).unwrap();
        assert_fast_and_tight(&scene);
    }
}

mod classic {
    use super::*;

    type Point = (String, Direction);

    const OTHER: &str = "protocol all pref 1 handle 0x777 bpf";

    fn filter(
        scene: &Scene,
        verb: &str,
        (device, direction): &Point,
        rest: &str,
    ) -> std::process::Command {
        let mut tc = scene.lab.node.command("tc");
        let line = format!("filter {verb} dev {device} {direction:?} {rest}").to_lowercase();
        tc.args(line.split_whitespace());
        tc
    }

    /// The newest filter of the first priority runs first.
    fn attach_first(scene: &Scene, point: &Point, verdict: Verdict) {
        let mut tc = filter(
            scene,
            "add",
            point,
            &format!("{OTHER} direct-action bytecode"),
        );
        run(tc.arg(format!("1,6 0 0 {}", verdict as u32)), "");
    }

    #[track_caller]
    fn wait_until_first(scene: &Scene, point: &Point, programs: usize) {
        wait_until("byway's filter is first", || {
            let listing = run(&mut filter(scene, "show", point, ""), "");
            let found: Vec<_> = listing
                .lines()
                .filter(|line| line.contains("handle"))
                .collect();
            found.len() == programs && !found[0].contains("bytecode")
        });
    }

    #[test]
    fn byway_goes_before_a_filter_that_was_there() {
        let scene = scene("tc");
        for point in hook_points(&scene) {
            scene
                .lab
                .node
                .run(&format!("tc qdisc add dev {} clsact", point.0));
            attach_first(&scene, &point, Verdict::Pass);
        }
        let scene = scene.start(&private_route("via: tunnel"));
        assert_eq!(scene.byway.status().attach.as_deref(), Some("tc"));
        assert_fast_and_tight(&scene);
    }

    #[test]
    fn byway_overtakes_a_later_filter_and_hands_it_the_rest() {
        let (scene, open) = warmed_up("tc");
        for point in &hook_points(&scene)[..2] {
            attach_first(&scene, point, Verdict::Drop);
            wait_until_first(&scene, point, 2);
            assert_the_rest_reaches_the_other_program(&scene, &open, || {
                run(&mut filter(&scene, "delete", point, OTHER), "");
            });
        }
        for point in hook_points(&scene) {
            attach_first(&scene, &point, Verdict::Pass);
            wait_until_first(&scene, &point, 2);
        }
        assert_fast_and_tight(&scene);
    }

    #[test]
    fn deleted_filters_and_qdiscs_are_repaired() {
        let (scene, open) = warmed_up("tc");
        for point in hook_points(&scene) {
            run(&mut filter(&scene, "delete", &point, ""), "");
            wait_until_first(&scene, &point, 1);
            scene
                .lab
                .node
                .run(&format!("tc qdisc delete dev {} clsact", point.0));
            wait_until_first(&scene, &point, 1);
        }
        open.echo(100).unwrap();
        assert_fast_and_tight(&scene);
    }
}

//! Who is behind an address: before the API server says so, and after it has changed hands.

use std::{
    fs,
    io::{BufRead, BufReader},
};

use crate::support::*;

/// Waits for the server of a [`knock`], and returns the name of its host.
#[track_caller]
fn answered_by(socket: &Socket) -> String {
    socket.set_nonblocking(false).unwrap();
    let mut greeting = String::new();
    BufReader::new(socket).read_line(&mut greeting).unwrap();
    serde_json::from_str::<Seen>(&greeting).unwrap().host
}

#[test]
fn a_first_connection_waits_for_the_pods_identity_and_then_takes_the_right_path() {
    for network in [Routed, Bridged] {
        let mut scene = Scene::new(network);
        scene.start(&for_git_pods());
        let sides = [&scene.lab.internet, &scene.exit.router];
        let arrived = sides.map(|host| arrivals(host, PUBLIC, ""));
        let dial = |pod: &Pod, to: Dual| {
            scene.assert_held(2, || {
                Family::BOTH.map(|family| knock(pod, Tcp, to.at(family, PORT)))
            })
        };
        let selected = scene.lab.pod();
        let routed = [dial(&selected, PRIVATE), dial(&selected, PUBLIC)];
        let other = scene.lab.pod();
        let unrouted = dial(&other, PUBLIC);
        scene.assert_direct(&other, SECOND);
        assert_eq!(arrived.each_ref().map(Counter::packets), [0, 0]);

        scene.declare(&selected, &scene.blue, "git");
        scene.declare(&other, &scene.blue, "web");
        for socket in routed.as_flattened() {
            assert_eq!(answered_by(socket), scene.exit.servers.name());
        }
        for socket in &unrouted {
            assert_eq!(answered_by(socket), "internet");
        }
        scene.assert_no_leak();
    }
}

#[test]
fn the_runtimes_record_names_a_pod_whose_address_is_not_in_the_api() {
    let mut scene = Scene::new(Bridged);
    scene.start(&for_git_pods());
    let [misplaced, selected, other] =
        ["git", "git", "web"].map(|app| (scene.lab.pod(), scene.schedule(&scene.blue, app)));
    let mut result = misplaced.0.cni_result();
    result["interfaces"][0]["name"] = "elsewhere".into();
    scene.record(&misplaced.1, result);
    fs::write(scene.cni_results.join("half-written"), r#"{"kind": "cni"#).unwrap();
    for (pod, object) in [&selected, &other] {
        scene.record(object, pod.cni_result());
        scene.wait_for_identity(pod, object);
    }
    scene.assert_routed(&selected.0, PRIVATE);
    scene.assert_direct(&other.0, PUBLIC);
    assert_eq!(scene.byway.drops("unidentified_pod"), 0);

    scene.byway.wait_for_pod(&misplaced.0);
    scene.assert_held(1, || knock(&misplaced.0, Udp, PRIVATE.at(V4, PORT)));
    scene.assert_no_leak();
}

/// A UDP socket with the same ports in every pod that has `pod`'s address.
fn fixed_socket(pod: &Pod, family: Family) -> Socket {
    bind(pod, Type::DGRAM, pod.address.at(family, 5000))
}

/// A selected pod's address goes to an unselected pod, while the API server still lists the old one.
struct Handover {
    old: Pod,
    old_object: PodObject,
    new: Pod,
    /// At the exit's far end, and on the internet.
    arrived: [Counter; 2],
}

impl Handover {
    /// The old pod has open flows.
    fn prepare(scene: &mut Scene) -> Self {
        scene.start(&for_git_pods());
        let (old, old_object) = scene.pod(&scene.blue, "git");
        let mut new = scene.lab.unplugged_pod();
        new.address = old.address;
        for family in Family::BOTH {
            let flow = Connection::open(fixed_socket(&old, family), PUBLIC.at(family, PORT));
            assert_eq!(flow.unwrap().seen.host, scene.exit.servers.name());
        }
        let sides = [&scene.exit.router, &scene.lab.internet];
        Self {
            arrived: sides.map(|host| arrivals(host, PUBLIC, "meta l4proto { tcp, udp }")),
            old,
            old_object,
            new,
        }
    }

    fn swap(&self) {
        self.old.unplug();
        self.new.plug();
    }

    #[track_caller]
    fn assert_new_pod_is_held(&self, scene: &Scene) {
        scene.assert_held(2, || {
            for family in Family::BOTH {
                let to = PUBLIC.at(family, PORT).into();
                let socket = fixed_socket(&self.new, family);
                socket.send_to(b"the same ports", &to).unwrap();
            }
        });
        assert_eq!(self.arrived.each_ref().map(Counter::packets), [0, 0]);
    }

    #[track_caller]
    fn assert_agent_does_not_mistake_it(&self, scene: &Scene) {
        scene.byway.wait_for_pod(&self.new);
        assert_eq!(scene.identity_of(&self.new), None);
        self.assert_new_pod_is_held(scene);
        wait_until("the old flows are gone", || scene.byway.flows().is_empty());
    }

    /// The API server lists the new pod, and only then deletes the old one.
    #[track_caller]
    fn finish(&self, scene: &Scene) {
        let object = scene.declare(&self.new, &scene.blue, "web");
        scene.wait_for_identity(&self.new, &object);
        for family in Family::BOTH {
            let flow = Connection::open(fixed_socket(&self.new, family), PUBLIC.at(family, PORT));
            assert_eq!(flow.unwrap().seen.host, "internet");
        }
        scene.api.delete(&self.old_object.path);
        // The pod that follows shows that the agent has seen the delete.
        scene.pod(&scene.green, "web");
        scene.assert_direct(&self.new, PUBLIC);
        assert_eq!(self.arrived[0].packets(), 0);
    }
}

#[test]
fn a_reused_address_inherits_nothing_when_the_delete_is_late() {
    for network in [Routed, Bridged] {
        let mut scene = Scene::new(network);
        let handover = Handover::prepare(&mut scene);
        handover.swap();
        handover.assert_new_pod_is_held(&scene);
        handover.assert_agent_does_not_mistake_it(&scene);
        if network == Bridged {
            scene.byway.kill();
            scene.byway.start();
            handover.assert_agent_does_not_mistake_it(&scene);
        }
        handover.finish(&scene);
    }
}

#[test]
fn an_address_reused_with_the_agent_and_the_api_server_down_inherits_nothing() {
    let mut scene = Scene::new(Routed);
    let handover = Handover::prepare(&mut scene);
    let (bystander, _) = scene.pod(&scene.blue, "git");
    scene.take_api_server_down();
    scene.byway.kill();
    handover.swap();
    handover.assert_new_pod_is_held(&scene);

    let agent = scene.byway.spawn_agent();
    handover.assert_agent_does_not_mistake_it(&scene);
    scene.assert_routed(&bystander, PRIVATE);

    scene.restore_api_server();
    scene.byway.adopt(agent);
    assert_eq!(scene.identity_of(&handover.new), None);
    handover.assert_new_pod_is_held(&scene);
    handover.finish(&scene);
    scene.assert_no_leak();
}

#[test]
fn a_selected_successor_must_pass_the_firewall_itself() {
    let mut scene = Scene::new(Routed);
    let Handover { old, new, .. } = &Handover::prepare(&mut scene);
    let (node, to) = (&scene.lab.node, PRIVATE.at(V4, PORT));
    firewall(
        node,
        "forward",
        PRIVATE,
        &format!("iifname {} reject", new.interface),
    );

    // An admission is remembered for a second, so this comes last.
    through(&scene.exit, old, Udp, to);
    old.unplug();
    new.plug();
    let object = scene.declare(new, &scene.blue, "git");
    scene.wait_for_identity(new, &object);
    assert_refused(new.connect(Udp, to));

    node.nft("delete table inet firewall");
    scene.assert_routed(new, PRIVATE);
    scene.assert_no_leak();
}

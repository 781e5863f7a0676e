//! What one pod can do to another's lookups.

use byway_tests::lab::Transport;

use crate::scene::*;

#[test]
fn knocking_on_a_pods_port_53_does_not_make_it_a_dns_server() {
    let scene = Scene::new();
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    // The neighbour is not selected, or byway would answer its query itself.
    let route = format!("{}, {}", corp_route(), from(&[&scene.pod]));
    let scene = scene.start(&[&route]);
    let (neighbour, port_53) = (scene.lab.pod(), scene.pod.address.at(V4, 53));

    assert!(neighbour.connect(Transport::Tcp, port_53).is_err());
    scene.assert_routed("first.corp.example.com", OTHER, &scene.exit);

    let mut dig = neighbour.command("dig");
    dig.args([
        "+tries=1",
        &format!("@{}", port_53.ip()),
        "second.corp.example.com",
    ]);
    assert!(!dig.output().unwrap().status.success());
    scene.assert_routed("second.corp.example.com", OTHER, &scene.exit);
    scene.assert_no_leak();
}

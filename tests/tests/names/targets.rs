//! Names that cluster DNS knows nothing of: `to`, and an exit's own resolver.

use hickory_proto::rr::{RData, rdata::TXT};

use crate::scene::*;

#[test]
fn to_needs_no_record_and_follows_a_name_that_moves() {
    let scene = Scene::new();
    let (pod, mirror) = (scene.pod.clone(), "mirror.example.net");
    scene.lab.dns.set(mirror, &PRIVATE.both());
    let scene = scene.start(&[
        &format!("match: four.example.com, to: {}, via: tunnel", PUBLIC.v4),
        &format!(
            r#"match: "*.six.example.com", to: "{}", via: tunnel"#,
            PUBLIC.v6
        ),
        &format!("match: registry.example.com, to: {mirror}, via: tunnel"),
        &format!("match: stable.example.com, to: {mirror}, address: virtual, via: tunnel"),
    ]);
    for client in Client::ALL {
        for (name, family) in [("four.example.com", V4), ("any.six.example.com", V6)] {
            let found = client.lookup(&pod, name);
            assert_eq!(found, [PUBLIC.of(family)].into(), "{client:?}, {name}");
            assert_through(&scene.exit, &pod, &found, PUBLIC);
        }
    }

    let stub = scene.stub();
    let virtual_ips = stub.resolve("stable.example.com");
    scene.assert_routed("registry.example.com", PRIVATE, &scene.exit);
    assert_through(&scene.exit, &pod, &virtual_ips, PRIVATE);

    scene.lab.dns.set(mirror, &OTHER.both());
    wait_until("both names follow the move", || {
        stub.resolve("registry.example.com") == set(OTHER)
            && scene.listed("stable.example.com").targets == set(OTHER)
    });
    scene.assert_routed("registry.example.com", OTHER, &scene.exit);
    assert_eq!(stub.resolve("stable.example.com"), virtual_ips);
    assert_through(&scene.exit, &pod, &virtual_ips, OTHER);
    scene.assert_no_leak();
}

#[test]
fn an_exits_resolver_is_asked_through_the_exit_and_no_one_else_is() {
    let mut scene = Scene::new();
    // As in a cluster that cannot resolve outside names.
    scene.lab.dns.set_failing(true);
    let office = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    let (fresh, large) = ("wiki.corp.example.com", "many.corp.example.com");
    office.set(GIT, &PRIVATE.both());
    office.add(
        GIT,
        RData::TXT(TXT::try_new([*b"hello"].into_iter()).unwrap()),
    );
    office.set(fresh, &OTHER.both());
    let many: Vec<_> = (1..=200).map(|host| [100, 64, 9, host].into()).collect();
    office.set(large, &many);
    let exit = format!(
        "tunnel: {{interface: exit0, resolver: {}}}",
        office.address.ip()
    );
    scene
        .byway
        .write_config(&config_with(&exit, &[&corp_route()]));
    scene.byway.start();

    for client in Client::ALL {
        assert_eq!(client.lookup(&scene.pod, GIT), set(PRIVATE), "{client:?}");
        assert_eq!(client.lookup(&scene.pod, fresh), set(OTHER), "{client:?}");
    }
    scene.assert_routed(GIT, PRIVATE, &scene.exit);
    scene.assert_routed(fresh, OTHER, &scene.exit);
    assert_eq!(Client::Glibc.lookup(&scene.pod, large).len(), 200);
    assert_eq!(scene.stub().ask(GIT, RecordType::TXT).answers.len(), 1);
    assert_eq!(scene.stub().code("missing.corp.example.com"), NXDomain);
    assert_eq!(scene.listed(fresh).resolver.as_deref(), Some("tunnel"));
    scene.assert_passes(UNROUTED);
    assert_eq!(office.queries_for(UNROUTED), 0);

    let late = "late.corp.example.com";
    office.set(late, &OTHER.both());
    scene.exit.delete();
    assert_eq!(insist(&scene.pod, late, A).metadata.response_code, ServFail);
    scene.exit.create();
    scene.byway.wait_for_exit(&scene.exit);
    wait_until("the resolver is back", || {
        scene.stub().code(late) == NoError
    });
    scene.assert_routed(late, OTHER, &scene.exit);

    for name in [GIT, fresh, large, late] {
        assert_eq!(
            scene.lab.dns.queries_for(name),
            0,
            "{name} was asked outside"
        );
    }
    scene.assert_no_leak();
}

//! Without byway, so that the other tests' checks are known to be able to fail.

use crate::scene::*;

#[test]
fn without_byway_clients_hear_cluster_dns_and_their_traffic_leaks() {
    let scene = Scene::with(Routed, ClusterDns::with_autopath);
    let (pod, dns) = (&scene.pod, &scene.lab.dns);
    dns.alias("alias.example.com", GIT);
    let many: Vec<_> = (1..=200).map(|host| PRIVATE.sibling(host).of(V4)).collect();
    dns.set("many.example.com", &many);
    dns.break_name("broken.example.com");

    for client in Client::ALL {
        assert_eq!(client.lookup(pod, "Alias.example.com"), set(PRIVATE));
        assert_eq!(client.lookup(pod, "web"), set(WEB_ADDRESS));
        assert_eq!(client.lookup(pod, "missing.example.com"), [].into());
    }
    assert_eq!(Client::Glibc.lookup(pod, "many.example.com.").len(), 200);
    assert_eq!(scene.stub().code("broken.example.com"), ServFail);
    scene.assert_passes(GIT);

    let by_autopath = scene
        .stub()
        .resolve("git.example.com.default.svc.cluster.local");
    assert_eq!(by_autopath, set(PRIVATE));
    let _cache = node_local_cache(&scene.lab);
    let node_local = Stub::new(pod, (NODE_LOCAL, 53).into());
    assert_eq!(node_local.resolve(GIT), set(PRIVATE));

    pod.connect(Tcp, PRIVATE.at(V4, PORT)).unwrap_err();
    assert!(scene.lab.leaked() > 0);
}

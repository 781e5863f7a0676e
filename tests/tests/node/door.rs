//! The door, behind the chart's Service.

use byway_tests::git;

use crate::scene::Scene;

/// The chart must have `door.enabled`.
pub fn git_clones_through_the_service(scene: &Scene) {
    // git clones through the door's Service, for the pods of a route with `door: true` alone.
    let node = &scene.node;
    let routes =
        "routes: {match: git.example.com, from: {namespaces: web}, via: tailnet, door: true}";
    scene.apply_routes("door", routes);
    let script = format!(
        r#"cd $(mktemp -dp /)
        export GIT_SSH_COMMAND='ssh -o ProxyCommand="nc.openbsd -X 5 -x byway.byway:1055 %h %p"'
        git clone -q {}; cat repo/README"#,
        git::URL
    );
    let cloned = node.wait_for("the clone works", || {
        node.exec(&scene.outsider, &script).ok()
    });
    assert_eq!(cloned, git::README);
    let complaint = node.exec(&scene.selected, &script).expect_err("a refusal");
    assert!(complaint.contains("not allowed"), "{complaint}");

    // explain works with the agent's own privileges.
    let said = node.kubectl(
        "-n byway exec daemonset/byway -- byway explain web/outsider git.example.com:22 --probe",
    );
    assert!(
        said.contains("with `door: true`") && said.contains("connected to"),
        "{said}"
    );
    node.kubectl("-n byway delete configmap door");
}

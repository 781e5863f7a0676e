//! A proxy exit, with the privileges that the chart gives the agent.

use byway_tests::lab::Server;
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::proxies::{API, Site, SquidRules};
use serde_json::json;

use crate::scene::Scene;

pub fn a_pod_reaches_a_name_that_only_the_proxy_knows(scene: &Scene) {
    let (node, site) = (&scene.node, Site::new(&scene.lab, 1));
    let _server = Server::start(&site.host, PRIVATE, 443);
    let squid = site.squid(SquidRules {
        names_only: true,
        ..SquidRules::default()
    });
    let routes = format!(
        "exits: {{corp: {{proxy: '{}'}}}}\nroutes: {{match: {API}, via: corp}}",
        site.http_url()
    );
    node.apply(&json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": "byway", "name": "proxy", "labels": {"byway/routes": "true"}},
        "data": {"routes.yaml": routes},
    }));
    let script = format!("nc.openbsd -w 1 {API} 443 </dev/null");
    node.wait_until("the server greets the pod", || {
        let heard = node.exec(&scene.outsider, &script);
        heard.is_ok_and(|it| it.contains(site.host.name()))
    });
    squid.wait_for_request(&format!("CONNECT {API}:443 200"));
    node.kubectl("-n byway delete configmap proxy");
}

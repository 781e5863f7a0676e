//! A proxy exit, with the privileges that the chart gives the agent.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::{fs, thread};

use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Family, PATIENCE, Server, Transport};
use byway_tests::proxies::{API, Authority, Site, SquidRules};
use byway_tests::{
    guides,
    lab::find_program,
    node::{image, pod},
};
use serde_json::{Value, json};

use crate::{install::PACE, scene::Scene};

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
    scene.apply_routes("proxy", &routes);
    let script = format!("nc.openbsd -w 1 {API} 443 </dev/null");
    node.wait_until("the server greets the pod", || {
        let heard = node.exec(&scene.outsider, &script);
        heard.is_ok_and(|it| it.contains(site.host.name()))
    });
    squid.wait_for_request(&format!("CONNECT {API}:443 200"));
    node.kubectl("-n byway delete configmap proxy");
}

pub fn the_node_pulls_an_image_as_the_recipe_says(scene: &Scene) {
    const REGISTRY: &str = "registry.example.net";
    let (node, site, dir) = (
        &scene.node,
        Site::new(&scene.lab, 3),
        scene.lab.dir().join("registry"),
    );
    let squid = site.squid(SquidRules {
        names_only: true,
        ..SquidRules::default()
    });
    let authority = Authority::new("Registry");
    let pair = authority.issue(REGISTRY);
    let tls = json!({"certificate": dir.join("tls.crt"), "key": dir.join("tls.key")});
    let config =
        json!({"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": ":443", "tls": tls}});
    fs::create_dir(&dir).expect("a folder");
    for (file, text) in [
        ("tls.crt", pair.certificate),
        ("tls.key", pair.key),
        ("config.yml", config.to_string()),
    ] {
        fs::write(dir.join(file), text).expect(file);
    }
    let mut serve = site.host.command("docker-registry");
    serve.arg("serve").arg(dir.join("config.yml"));
    let _registry = site.host.spawn("registry", serve);
    node.wait_until("the registry listens", || site.host.is_listening(443));
    let image = format!("{REGISTRY}/small:1");
    fs::create_dir(dir.join("image")).expect("a folder");
    fs::copy(find_program("busybox"), dir.join("image/busybox")).expect("a copy of busybox");
    let archive = image::pack(&dir, &image, &json!({"Cmd": ["/busybox", "true"]}));
    site.host.run(&format!(
        "env NO_PROXY=* skopeo --insecure-policy copy --dest-tls-verify=false docker-archive:{} docker://{image}",
        archive.display()
    ));
    node.trust_registry(REGISTRY, &authority.certificate);

    let recipe = guides::all()
        .into_iter()
        .find(|it| it.name == "Image pulls through a proxy");
    let Some(guides::Step::Yaml(values)) = recipe.expect("the recipe").steps.into_iter().next()
    else {
        panic!("the recipe has no values");
    };
    let values = values.replace("http://proxy.corp.example.com:3128", &site.http_url());
    let values: Value = serde_saphyr::from_str(&values).expect("YAML");
    scene.apply_routes("pulls", &values["config"].to_string());
    node.wait_until("the node resolves the registry", || {
        scene
            .lab
            .node
            .command("getent")
            .args(["ahostsv4", REGISTRY])
            .output()
            .is_ok_and(|it| it.status.success())
    });
    let mut pod = pod::manifest("web", "pulled", &[]);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod["spec"]["containers"] =
        json!([{"name": "main", "image": image, "imagePullPolicy": "Always"}]);
    node.apply(&pod);
    node.wait_until("the pod has run", || {
        node.kubectl("-n web get pod pulled -o jsonpath={.status.phase}") == "Succeeded"
    });
    node.kubectl("-n byway delete configmap pulls");
    squid.wait_for_request(&format!("CONNECT {REGISTRY}:443 200"));
}

/// The chart must have `door.enabled`.
pub fn an_upgrade_breaks_no_proxied_connection(scene: &Scene) {
    let (node, pod, site) = (&scene.node, &scene.outsider, Site::new(&scene.lab, 2));
    let server = PRIVATE.sibling(30);
    let _server = Server::start(&site.host, server, 443);
    let _squid = site.squid(SquidRules::default());
    let (to, url) = (server.at(Family::V4, 443), site.http_url());
    scene.apply_routes(
        "proxy",
        &format!(
            "exits: {{corp: {{proxy: '{url}'}}}}\nroutes: {{match: {}, via: corp, door: true}}",
            server.v4
        ),
    );
    let open = || pod.connect(Transport::Tcp, to);
    let door = node.kubectl("-n byway get service byway -o jsonpath={.spec.clusterIP}:1055");
    let through_the_door = || {
        let mut stream = pod.enter(|| TcpStream::connect(&door)).expect("the door");
        stream.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        write!(stream, "CONNECT {to} HTTP/1.1\r\n\r\n").expect("a request");
        let answer = BufReader::new(stream)
            .lines()
            .next()
            .expect("an answer")
            .expect("a line");
        assert!(answer.contains(" 200 "), "{answer}");
    };
    let download = node.wait_for("the route is in force", || open().ok());
    assert_eq!(download.seen.host, site.host.name());
    let leaked = scene.lab.leaked();

    thread::scope(|scope| {
        let upgrade = scope.spawn(|| {
            scene
                .helm(
                    "upgrade",
                    &["--reuse-values", "--set=podAnnotations.again=yes"],
                )
                .expect("helm upgrade");
            scene.wait_for_rollout();
        });
        while !upgrade.is_finished() {
            download.echo(20_000).expect("the download");
            open().expect("a new connection");
            through_the_door();
            thread::sleep(PACE);
        }
    });

    download
        .echo(20_000)
        .expect("the download, with the old agent gone");
    through_the_door();
    assert_eq!(scene.lab.leaked(), leaked);
    node.kubectl("-n byway delete configmap proxy");
}

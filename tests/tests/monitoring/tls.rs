//! TLS from a folder. `cluster.rs` has it from a Secret.

use std::fs;
use std::path::PathBuf;

use byway_tests::lab::addresses::NODE;
use byway_tests::lab::{Host, Lab, wait_until};
use byway_tests::proxies::{Authority, KeyPair};

use crate::scene::{Scene, curl, status_of};

const NAME: &str = "byway.example";

/// For [`NAME`], from an authority of its own. In PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
    authority_file: PathBuf,
}

impl Pair {
    pub fn new(lab: &Lab, label: &str) -> Self {
        let (authority, authority_file) = (Authority::new(label), lab.dir().join(label));
        fs::write(&authority_file, &authority.certificate).unwrap();
        let KeyPair { certificate, key } = authority.issue(NAME);
        Self {
            certificate,
            key,
            authority_file,
        }
    }

    /// Whether a client that trusts only its authority can read `path` from the node.
    pub fn serves(&self, client: &Host, port: u16, path: &str) -> bool {
        let (resolve, url) = (
            format!("{NAME}:{port}:{}", NODE.v4),
            format!("https://{NAME}:{port}{path}"),
        );
        let authority = self.authority_file.to_str().unwrap();
        let answer = curl(
            client,
            &["--cacert", authority, "--resolve", &resolve, &url],
        );
        answer.is_ok_and(|answer| answer.status == 200 && answer.body.contains("byway"))
    }
}

/// As the kubelet asks.
#[track_caller]
pub fn assert_probes_work(node: &Host) {
    for path in ["healthz", "readyz"] {
        assert_eq!(
            status_of(node, &[&format!("http://{}:9942/{path}", NODE.v4)]),
            200
        );
    }
}

#[test]
fn a_certificate_is_followed_through_good_and_bad_rotations() {
    let mut scene = Scene::new(&["--health-listen=:9942", "--listen=:9943"]);
    let (first, second) = (
        Pair::new(&scene.lab, "first"),
        Pair::new(&scene.lab, "second"),
    );
    let folder = scene.lab.dir().join("tls");
    scene
        .byway
        .flags
        .push(format!("--tls-dir={}", folder.display()));
    scene.byway.start();
    let (byway, node, neighbour) = (&scene.byway, &scene.lab.node, &scene.lab.internet);
    let put = |name: &str, text: &str| fs::write(folder.join(name), text).unwrap();
    let plain_metrics = format!("http://{}:9942/metrics", NODE.v4);

    byway.wait_for_code("certificate_unusable");
    assert_probes_work(node);
    assert_eq!(status_of(neighbour, &[&plain_metrics]), 403);

    fs::create_dir(&folder).unwrap();
    put("tls.crt", &first.certificate);
    byway.wait_for_code_with("certificate_unusable", "tls.key is missing");
    put("tls.key", &first.key);
    wait_until("the error goes", || !byway.has_code("certificate_unusable"));
    assert!(first.serves(neighbour, 9942, "/metrics") && first.serves(node, 9943, "/"));
    assert!(!first.serves(neighbour, 9943, "/"));
    assert_eq!(status_of(neighbour, &[&plain_metrics]), 403);
    assert_eq!(
        status_of(node, &[&format!("http://{}:9943/", NODE.v4)]),
        403
    );
    // A port-forward.
    scene.get("/v1/flows");

    put("tls.crt", &second.certificate);
    let problem = byway
        .wait_for_code_with("certificate_unusable", "tls.key does not match tls.crt")
        .message;
    assert!(
        problem.contains("last good") && problem.contains(folder.to_str().unwrap()),
        "{problem}"
    );
    assert!(first.serves(neighbour, 9942, "/metrics"));
    assert_probes_work(node);

    put("tls.key", &second.key);
    wait_until("the new pair is served", || {
        second.serves(neighbour, 9942, "/metrics")
    });
    assert!(!first.serves(neighbour, 9942, "/metrics"));
    wait_until("the error goes", || !byway.has_code("certificate_unusable"));
    assert!(!byway.log().contains(second.key.lines().nth(1).unwrap()));
}

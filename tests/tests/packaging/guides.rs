//! Each guide's commands, as typed, on an API server that has never had byway.

use std::fs;

use byway_tests::{
    guides::{self, Step},
    kube::Cluster,
    lab::{Lab, run},
    node::outcome,
};
use serde_json::json;

/// No controller runs here to empty and finish a namespace.
const FORGET: &str = r#"
    helm uninstall byway -n byway --no-hooks --ignore-not-found
    kubectl delete crd routesets.egress.byway --ignore-not-found
    kubectl delete secrets,configmaps -n byway --all
    kubectl label nodes --all role-
    for name in $(kubectl get namespace byway byway-tailscale --ignore-not-found -o name); do
        kubectl delete "$name" --wait=false
        echo '{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "'"${name#*/}"'"}}' |
            kubectl replace --raw "/api/v1/namespaces/${name#*/}/finalize" -f -
    done
    test -z "$(kubectl get namespace byway --ignore-not-found -o name)"
"#;

#[test]
fn every_guide_works_on_a_new_cluster() {
    let lab = Lab::default();
    let (cluster, dir) = (Cluster::start(&lab), lab.dir().join("reader"));
    guides::prepare(&dir);
    for (kind, name) in [
        ("Node", "worker-1"),
        ("Node", "worker-2"),
        ("Namespace", "argocd"),
        ("Namespace", "shop"),
    ] {
        cluster.apply(&json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}));
    }
    let shell = || {
        let mut shell = lab.node.command("bash");
        shell
            .args(["-eo", "pipefail", "-c", r#"cd "$0"; eval "$1""#])
            .arg(&dir);
        shell
            .env("KUBECONFIG", cluster.kubeconfig())
            .env("HOME", &dir)
            .env("NO_PROXY", "*");
        shell
    };
    let mut installs = 0;
    // The `node` suite follows that one.
    for guide in guides::all()
        .into_iter()
        .filter(|it| it.name != "gitops.md")
    {
        let mut has_installed = false;
        for step in guide.steps {
            let command = match step {
                Step::Yaml(text) if text.contains("\nkind: ") => {
                    fs::write(dir.join("objects.yaml"), text).unwrap();
                    "kubectl wait --for=condition=Established crd --all; kubectl apply -f objects.yaml".to_owned()
                }
                Step::Yaml(text) => {
                    fs::write(dir.join("values.yaml"), text).unwrap();
                    continue;
                }
                Step::Command(it)
                    if guides::needs_an_agent(&it)
                        || guides::runs_until_interrupted(&it)
                        || guides::removes_byway(&it) =>
                {
                    continue;
                }
                Step::Command(command) => command,
            };
            outcome(shell().arg(&command))
                .unwrap_or_else(|why| panic!("{}: {command}: {why}", guide.name));
            has_installed |= command.starts_with("helm ");
        }
        if has_installed {
            installs += 1;
            run(shell().arg(FORGET), "");
        }
    }
    assert!(installs >= 16, "only {installs} guides installed byway");
}

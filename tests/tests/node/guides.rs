//! The tutorial as typed, and the other guides' commands that need a running agent.

use std::{collections::BTreeSet, fs};

use byway_tests::{
    guides::{self, Step},
    kube::NODE_NAME,
    node::outcome,
    plugin,
};

use crate::scene::Scene;

pub fn the_tutorial_and_the_commands_that_need_an_agent_work(scene: &Scene) {
    let (node, dir) = (&scene.node, scene.lab.dir().join("reader"));
    guides::prepare(&dir);
    node.kubectl("-n byway delete configmap git --ignore-not-found");

    let attempt = |command: &str| {
        let mut shell = node.client("bash");
        plugin::install(scene.lab.dir(), &mut shell);
        outcome(
            shell
                .args(["-eo", "pipefail", "-c", r#"cd "$0"; eval "$1""#])
                .arg(&dir)
                .arg(command),
        )
    };
    // A reader is slower than a node.
    let eventually = |command: &str| {
        if byway_tests::lab::eventually(|| attempt(command).ok()).is_none() {
            attempt(command).expect(command);
        }
    };
    for step in guides::of("tutorial.md").steps {
        match step {
            Step::Yaml(text) => fs::write(dir.join("routes.yaml"), text).expect("a file"),
            Step::Command(it) if guides::runs_until_interrupted(&it) => {}
            Step::Command(it) if guides::needs_an_agent(&it) => eventually(&it),
            Step::Command(it) if it.starts_with("helm uninstall") => {
                let agent = scene.agent_pod()["metadata"]["name"].clone();
                for mut command in commands_for_agents() {
                    // This node has no NRI, so the doctor rightly exits with 1.
                    if command.ends_with(" doctor") {
                        command = format!("found=$({command} || true); [[ $found == *NRI* ]]");
                    }
                    eventually(
                        &command
                            .replace("worker-1", NODE_NAME)
                            .replace("argocd/argocd-repo-server", "ci/selected")
                            .replace("argocd/repo-server", "ci/selected")
                            .replace("AGENT_POD", &agent.to_string()),
                    );
                }
                attempt(&it).expect(&it);
            }
            // No controller runs here to finish that.
            Step::Command(it) if it.contains("delete namespace") => {
                drop(attempt(&format!("{it} --wait=false")).expect(&it))
            }
            Step::Command(it) => drop(attempt(&it).expect(&it)),
        }
    }
}

/// The `route_sets` suite waits for a RouteSet.
fn commands_for_agents() -> BTreeSet<String> {
    let steps = guides::all()
        .into_iter()
        .filter(|it| it.name != "gitops.md")
        .flat_map(|guide| guide.steps);
    let commands = steps.filter_map(|step| match step {
        Step::Command(it) => Some(it.split(" #").next()?.trim().to_owned()),
        Step::Yaml(_) => None,
    });
    let is_left_out = |it: &str| {
        guides::runs_until_interrupted(it) || guides::removes_byway(it) || it.contains("routeset/")
    };
    let chosen =
        BTreeSet::from_iter(commands.filter(|it| guides::needs_an_agent(it) && !is_left_out(it)));
    assert!(chosen.len() >= 6, "{chosen:?}");
    chosen
}

//! The examples in `--help` and the man pages.

use clap::Command;

/// What it is for, and the line to type.
type Example = (&'static str, &'static str);

#[rustfmt::skip]
const EXAMPLES: &[(&str, &[Example])] = &[
    ("byway", &[
        ("Check a file", "byway check routes.yaml"),
        ("Route this machine's pods by it", "byway agent --config routes.yaml"),
        ("See whether that works", "byway status"),
    ]),
    ("byway agent", &[
        ("Run from a directory, with no cluster", "byway agent --config /etc/byway"),
        ("Run from ConfigMaps, with probes and metrics", "byway agent --kube --namespace byway --health-listen :9942"),
    ]),
    ("byway check", &[
        ("Check a file and a directory as one configuration", "byway check routes.yaml teams/"),
        ("Check what a cluster holds", "kubectl get configmaps -A -l byway/routes=true -o yaml | byway check -n byway -"),
    ]),
    ("byway status", &[
        ("See problems, and drops by reason", "byway status"),
        ("List the interfaces that the agent found", "byway status -o json | jq .interfaces"),
    ]),
    ("byway routes", &[
        ("See each route and its traffic", "byway routes"),
        ("Read another agent's routes", "byway routes --state-dir /run/other --pin-dir /sys/fs/bpf/other"),
    ]),
    ("byway exits", &[("See which exits are up, and why not", "byway exits")]),
    ("byway names", &[("See what pods are told for routed names", "byway names")]),
    ("byway flows", &[
        ("List one route's open flows", "byway flows --route git"),
        ("Watch one pod's connections", "byway flows -f --pod argocd/repo-server"),
        ("Watch refusals, as lines of JSON", "byway flows -f --verdict refused -o json"),
    ]),
    ("byway explain", &[
        ("Ask about a pod on this node", "byway explain argocd/repo-server git.example.com:22"),
        ("Also try the connection through the exit", "byway explain argocd/repo-server git.example.com:22 --probe"),
        ("Ask by address, about UDP", "byway explain 10.244.1.7 100.64.0.53:53/udp -o json"),
        ("Ask about a file before it is applied", "byway explain argocd/x git.example.com:22 --config routes.yaml --labels app=repo-server"),
    ]),
    ("byway doctor", &[
        ("Examine this node", "byway doctor"),
        ("Judge a file against it, before any agent runs", "byway doctor --config routes.yaml"),
    ]),
    ("byway bugreport", &[
        ("Write an archive into this directory", "byway bugreport"),
        ("See what it would hold", "byway bugreport - | tar -tz"),
    ]),
    ("byway cleanup", &[("With the agent stopped, leave the node as it was", "byway cleanup")]),
    ("byway uninstall", &[("Clean every node before deleting the manifests", "byway uninstall --namespace byway")]),
    ("byway keys", &[("Give each node a tagged key", "byway keys --oauth-dir /var/run/oauth --tag tag:k8s")]),
    ("byway completion", &[
        ("For bash", "byway completion bash > ~/.local/share/bash-completion/completions/byway"),
        ("For fish", "byway completion fish > ~/.config/fish/completions/byway.fish"),
    ]),
    ("byway man", &[("Install the pages for yourself", "byway man ~/.local/share/man/man1")]),
    ("kubectl byway", &[
        ("See whether every node is ready", "kubectl byway status"),
        ("Find out why a pod cannot reach a server", "kubectl byway explain argocd/repo-server git.example.com:22"),
    ]),
    ("kubectl byway status", &[
        ("See every node of another cluster", "kubectl byway status --context staging"),
        ("See one node in full", "kubectl byway status --node worker-1"),
    ]),
    ("kubectl byway routes", &[
        ("See whether an edit has reached every node", "kubectl byway routes"),
        ("List only the disagreements", "kubectl byway routes -o json | jq .disagreements"),
    ]),
    ("kubectl byway doctor", &[("Look for problems on every node", "kubectl byway doctor")]),
    ("kubectl byway exits", &[("See where an exit is down", "kubectl byway exits")]),
    ("kubectl byway names", &[("Compare two nodes' answers", "kubectl byway names --node worker-1 --node worker-2")]),
    ("kubectl byway flows", &[
        ("List one pod's open flows", "kubectl byway flows --pod argocd/repo-server"),
        ("Watch refusals on every node", "kubectl byway flows -f --verdict refused"),
    ]),
    ("kubectl byway explain", &[
        ("Ask the node that runs a pod", "kubectl byway explain argocd/repo-server git.example.com:22"),
        ("Ask every node about its own image pulls", "kubectl byway explain host registry.example.com:443"),
    ]),
    ("kubectl byway ui", &[
        ("Open one node's page", "kubectl byway ui --node worker-1"),
        ("Only forward it, from a fixed port", "kubectl byway ui --port 9943 --no-browser"),
    ]),
    ("kubectl byway cleanup", &[
        ("Take byway off one node", "kubectl byway cleanup --node worker-1"),
        ("Take it off all, after an upgrade to a broken image", "kubectl byway cleanup --all-nodes --image registry.example.com/byway:0.1.0"),
    ]),
    ("kubectl byway completion", &[
        ("Complete `kubectl-byway`; for `kubectl byway`, link the program as kubectl_complete-byway", "kubectl byway completion bash > ~/.local/share/bash-completion/completions/kubectl-byway"),
    ]),
];

/// `command` is as it is typed, such as `kubectl byway status`.
pub fn of(command: &str) -> &'static [Example] {
    let found = EXAMPLES.iter().find(|(name, _)| *name == command);
    found.map_or(&[], |(_, examples)| examples)
}

pub fn add_to(program: Command) -> Command {
    let name = program.get_bin_name().unwrap_or(program.get_name());
    let name = name.to_owned();
    let add = |command: Command, key: &str| {
        let lines = (of(key).iter()).map(|(purpose, line)| format!("  # {purpose}\n  {line}"));
        match lines.collect::<Vec<_>>().join("\n\n") {
            lines if lines.is_empty() => command,
            lines => command.after_help(format!("Examples:\n{lines}")),
        }
    };
    add(program, &name).mut_subcommands(|command| {
        let key = format!("{name} {}", command.get_name());
        add(command, &key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::programs;

    #[test]
    fn every_command_has_examples_and_every_example_parses() {
        let mut checked = 0;
        for (name, program) in ["byway", "kubectl byway"].into_iter().zip(programs::all()) {
            let shown = program.get_subcommands().filter(|it| !it.is_hide_set());
            for command in shown.map(|it| Some(it.get_name())).chain([None]) {
                let key = command.map_or(name.to_owned(), |it| format!("{name} {it}"));
                assert!(!of(&key).is_empty(), "`{key}` has no example");
                for (_, line) in of(&key) {
                    let mut parts = line.split(['|', '>']).map(str::trim);
                    let own = parts.find_map(|it| it.strip_prefix(name)).expect(line);
                    let words = shlex::split(own).expect(line);
                    let parser = program.clone().no_binary_name(true);
                    let parsed = parser.try_get_matches_from(words);
                    let parsed = parsed.unwrap_or_else(|error| panic!("{line}: {error}"));
                    assert!(
                        command.is_none() || parsed.subcommand_name() == command,
                        "{line}"
                    );
                }
                checked += 1;
            }
        }
        assert_eq!(checked, EXAMPLES.len(), "examples of no command");
    }
}

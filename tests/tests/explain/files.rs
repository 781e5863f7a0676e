//! `--config`.

use std::{fs, process::Command};

use crate::asking::*;

/// Makes the command, for a file that lasts as long as the result.
fn explaining(routes: &[&str]) -> impl Fn() -> Command + use<> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("routes.yaml"), config(routes)).unwrap();
    move || {
        let mut command = Command::new(binary());
        command
            .args(["explain", "--pin-dir=/nonexistent", "--config"])
            .arg(dir.path().join("routes.yaml"));
        command
    }
}

#[test]
fn it_answers_from_files_with_no_node() {
    let routes = [
        "name: \"git\", match: git.example.com, ports: 22, from: {namespaces: argocd, labels: app=repo}, via: tunnel",
        "name: canary, match: 100.64.0.0/24, nodes: pool=ci, from: {cidrs: 10.244.1.0/24}, via: spare",
        "name: typo, match: typo.example.com, via: tunel",
    ];
    let command = &explaining(&routes);
    let canary = "web/x git.example.com:22 --resolves-to 100.64.0.7";
    for (arguments, verdict, cause, words) in [
        (
            "argocd/x git.example.com:22 --labels app=repo,a=b",
            "carried",
            "routed",
            "line 5), by git.example.com",
        ),
        (
            "argocd/x git.example.com:22",
            "direct",
            "pod_not_selected",
            "its labels do not match `app=repo`",
        ),
        (
            "web/x git.example.com:22 --labels app=repo",
            "direct",
            "pod_not_selected",
            "namespace web is not in",
        ),
        (
            "argocd/x git.example.com:443 --labels app=repo",
            "direct",
            "port_not_listed",
            "`ports: [22]`",
        ),
        (
            "10.244.1.2 git.example.com:22",
            "delayed",
            "unidentified_pod",
            "give the source as NAMESPACE/POD",
        ),
        (
            "argocd/x www.example.com",
            "direct",
            "no_route",
            "give --resolves-to",
        ),
        (
            "argocd/x typo.example.com",
            "refused",
            "broken_route",
            "did you mean `tunnel`?",
        ),
        (canary, "direct", "pod_not_selected", "give --pod-address"),
        (
            &format!("{canary} --pod-address 10.244.1.2"),
            "carried",
            "routed",
            "through exit spare",
        ),
        (
            "10.244.1.2 100.64.0.7/ping --node-labels pool=web",
            "direct",
            "other_node",
            "`nodes: pool=ci`",
        ),
    ] {
        ask(command, arguments).is(verdict, cause, words);
    }
    assert_eq!(ask(command, "host a.example --probe").code, Some(2));
}

#[test]
fn it_tells_from_files_who_answers_a_name_and_where_a_ping_goes() {
    let routes = [
        "match: '*.example.com', via: tunnel",
        "match: www.example.com, via: direct",
        "match: 100.64.0.9, to: '100.64.0.7:2222', via: tunnel",
    ];
    let command = &explaining(&routes);
    let json = |destination| ask(command, &format!("web/x {destination}")).json;
    assert_eq!(json("git.example.com")["dns"]["by_byway"], true);
    assert_eq!(json("www.example.com")["dns"]["by_byway"], false);
    assert_eq!(json("100.64.0.9:22")["server"], "100.64.0.7:2222");
    assert_eq!(json("100.64.0.9/ping")["server"], "100.64.0.7");
}

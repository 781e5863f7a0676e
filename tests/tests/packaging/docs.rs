//! The examples and the links in the manual.

use std::{
    fs,
    path::{Path, PathBuf},
};

use byway_tests::{chart::helm, dist::checkout, lab::run};

use crate::chart::valid_routes;

/// For an example that shows only routes, or only that exit.
const CHARTS_EXIT: &str = "exits: {tailnet: {interface: tailscale0}}\n";
const CHARTS_ROUTE: &str = "routes: [{match: git.example.com, via: tailnet}]\n";

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(checkout("docs")).unwrap();
    let paths = docs.map(|entry| entry.unwrap().path());
    paths
        .chain(["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(checkout))
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn top_keys(yaml: &str) -> Vec<&str> {
    let indent = &yaml[..yaml.len() - yaml.trim_start().len()];
    let outermost = yaml.lines().filter_map(|it| it.strip_prefix(indent));
    let keys = outermost.filter(|it| it.starts_with(char::is_alphabetic));
    keys.filter_map(|it| Some(it.split_once(':')?.0)).collect()
}

/// Helm must accept the values. Their routes, if they have any, are in one ConfigMap.
fn routes_of_values(values: &str) -> Option<String> {
    let rendered = run(helm("template").arg("--values=-"), values);
    let mut documents = rendered.split("\n---\n");
    let own = documents.find(|it| it.contains("byway/routes: "));
    own.filter(|_| values.contains("routes:"))
        .map(str::to_owned)
}

#[test]
fn every_yaml_example_passes_byway_check() {
    let mut routes = 0;
    for (path, page) in pages() {
        for block in page.split("```yaml\n").skip(1) {
            let example = block.split("```").next().unwrap();
            eprintln!("{}:\n{example}", path.display());
            let keys = top_keys(example);
            let is_config = |key: &&str| ["cluster", "exits", "routes"].contains(key);
            let config = match keys[..] {
                ["routes"] => Some(format!("{CHARTS_EXIT}{example}")),
                ["exits"] => Some(format!("{example}{CHARTS_ROUTE}")),
                // `check` does not read Services.
                _ if example.contains("kind: Service") => None,
                _ if keys.iter().all(is_config) || keys.contains(&"kind") => {
                    Some(example.to_owned())
                }
                _ => routes_of_values(example),
            };
            routes += config.map_or(0, |it| valid_routes(&it));
        }
    }
    assert!(routes >= 20, "only {routes} routes were checked");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let targets = page
            .split("](")
            .skip(1)
            .filter_map(|it| it.split(')').next());
        for target in targets.filter(|it| !it.starts_with("https://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = match file {
                "" => path.clone(),
                _ => path.with_file_name(file),
            };
            if !file.exists() || !(anchor.is_empty() || has_heading(&file, anchor)) {
                broken.push(format!("{}: {target}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

fn has_heading(file: &Path, anchor: &str) -> bool {
    let page = fs::read_to_string(file).unwrap();
    let mut headings = page.lines().filter(|line| line.starts_with('#'));
    headings.any(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words
            .replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "")
            .replace(' ', "-")
            == anchor
    })
}

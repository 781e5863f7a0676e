//! The commands and files of the manual's guides.

use std::{fs, os::unix::fs::symlink, path::Path};

use crate::dist::checkout;

/// What a reader types or saves, in the page's order.
pub enum Step {
    Command(String),
    Yaml(String),
}

pub struct Guide {
    pub name: String,
    pub steps: Vec<Step>,
}

/// The pages that the index lists as guides. Each recipe is one, and ends with the commands that they all share.
pub fn all() -> Vec<Guide> {
    let index = page("README.md");
    let listed = index
        .split("\n## ")
        .find(|it| it.starts_with("How-to"))
        .expect("the list of guides");
    let names = listed
        .split("](")
        .skip(1)
        .filter_map(|it| it.split(')').next());
    let mut guides = Vec::from_iter(names.filter(|it| *it != "recipes.md").map(of));
    let recipes = page("recipes.md");
    let (shared, recipes) = recipes.split_once("\n## ").expect("a recipe");
    for recipe in recipes.split("\n## ").filter(|it| it.contains("```")) {
        let name = recipe.lines().next().expect("a heading").to_owned();
        // Objects that a recipe only shows are there already.
        let steps = steps(&format!("{recipe}{shared}")).into_iter();
        let steps = steps.filter(|it| !matches!(it, Step::Yaml(text) if text.contains("\nkind: ")));
        guides.push(Guide {
            name,
            steps: steps.collect(),
        });
    }
    guides
}

pub fn of(name: &str) -> Guide {
    Guide {
        name: name.to_owned(),
        steps: steps(&page(name)),
    }
}

fn page(name: &str) -> String {
    fs::read_to_string(checkout("docs").join(name)).expect(name)
}

/// Of the commands, only those for a cluster. The others are for a build, a server or a pod.
fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').expect("a block");
        let indent = &text[..text.len() - text.trim_start().len()];
        let lines = text
            .lines()
            .map(|line| line.strip_prefix(indent).unwrap_or(line));
        let text = Vec::from_iter(lines).join("\n").replace("\\\n", "");
        let is_for_cluster =
            |line: &&str| line.starts_with("kubectl ") || line.starts_with("helm ");
        match language {
            "yaml" => steps.push(Step::Yaml(text)),
            "sh" => steps.extend(
                text.lines()
                    .filter(is_for_cluster)
                    .map(|it| Step::Command(it.into())),
            ),
            _ => {}
        }
    }
    steps
}

pub fn needs_an_agent(command: &str) -> bool {
    let words = ["kubectl byway ", " exec ", " rollout status ", " wait "];
    words.iter().any(|it| command.contains(it))
}

/// The `plugin` and `monitoring` suites run such commands.
pub fn runs_until_interrupted(command: &str) -> bool {
    let words = [
        "flows -f",
        "byway ui",
        "port-forward",
        "kubectl proxy",
        " -it ",
    ];
    words.iter().any(|it| command.contains(it))
}

/// The `node` suite has a scenario for each way to do that.
pub fn removes_byway(command: &str) -> bool {
    ["uninstall", " delete ", " cleanup "]
        .iter()
        .any(|it| command.contains(it))
}

/// A folder with the checkout's `deploy`, and the files that a reader brings along.
pub fn prepare(dir: &Path) {
    fs::create_dir_all(dir.join("keys")).expect("a folder");
    symlink(checkout("deploy"), dir.join("deploy")).expect("a link");
    for file in [
        "auth-key.txt",
        "ca.crt",
        "client_id",
        "client_secret",
        "keys/1.conf",
        "password.txt",
        "vendor.conf",
    ] {
        fs::write(dir.join(file), "the reader's").expect(file);
    }
}

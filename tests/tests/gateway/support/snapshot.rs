//! Everything about a node that byway could change.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{
    tcx::{Direction, Hook},
    *,
};

/// One line for each fact.
pub struct Snapshot(BTreeSet<String>);

impl Snapshot {
    pub fn of_sysctls(node: &Host) -> Self {
        Self(node.enter(|| {
            // The read-only ones are counters, or belong to the machine.
            let is_setting = |path: &PathBuf| {
                fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o200 != 0)
            };
            let settings = tree(Path::new("/proc/sys/net"))
                .into_iter()
                .filter(is_setting);
            let line = |path: PathBuf| {
                let value = fs::read_to_string(&path).ok()?;
                Some(format!("{} = {}", path.display(), value.trim()))
            };
            settings.filter_map(line).collect()
        }))
    }

    pub fn of_node(scene: &Scene) -> Self {
        let node = &scene.lab.node;
        let mut facts = Self::of_sysctls(node).0;
        let devices = node.run("ls /sys/class/net");
        let mut commands: Vec<String> = [
            "ip -oneline link",
            "ip -oneline address",
            "ip -4 rule",
            "ip -6 rule",
            "ip -4 route show table all",
            "ip -6 route show table all",
            "ip neighbour show nud permanent",
            "tc qdisc",
            "nft --stateless list ruleset",
        ]
        .map(String::from)
        .into();
        for device in devices.lines() {
            for direction in [Direction::Ingress, Direction::Egress] {
                commands.push(format!("tc filter show dev {device} {direction:?}").to_lowercase());
                let programs = Hook::new(node, device, direction).programs();
                let programs = programs.unwrap_or_default();
                facts.extend(
                    programs
                        .iter()
                        .map(|it| format!("tcx {device} {direction:?}: {it:?}")),
                );
            }
        }
        for command in commands {
            facts.extend(
                node.run(&command)
                    .lines()
                    .map(|line| format!("{command}: {line}")),
            );
        }
        for dir in [scene.lab.bpffs(), &scene.byway.state_dir, Path::new("/run")] {
            let files = node.enter(|| tree(dir));
            facts.extend(files.iter().map(|path| format!("file {}", path.display())));
        }
        Self(facts)
    }

    /// What is gone, after `-`, and what is new, after `+`.
    pub fn changes_since(&self, before: &Self) -> Vec<String> {
        let gone = before.0.difference(&self.0).map(|fact| format!("- {fact}"));
        let new = self.0.difference(&before.0).map(|fact| format!("+ {fact}"));
        gone.chain(new).collect()
    }
}

/// All that lies below `dir`.
fn tree(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let with_contents = |entry: fs::DirEntry| [vec![entry.path()], tree(&entry.path())].concat();
    entries.flat_map(with_contents).collect()
}

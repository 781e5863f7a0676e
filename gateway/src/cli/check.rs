//! `byway check`: validates configuration with no agent and no cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use byway_agent::sources::{files, files::Files};
use byway_api::text::counted;
use byway_config::{
    self, Exit, Loaded, Route, Standing,
    problem::{Problem, Severity},
};
use byway_core::{
    codes::{self, warning},
    policy::plan::Plan,
};
use serde::Serialize;

use super::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// Files, directories or ConfigMap manifests, checked as one configuration; `-` is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The namespace that byway runs in; ConfigMaps of other namespaces are then checked as teams'
    #[arg(short, long, value_name = "NAMESPACE", value_parser = byway_config::parse_namespace)]
    namespace: Option<String>,
}

#[derive(Serialize)]
struct Verdict<'a> {
    ok: bool,
    routes: &'a [Route],
    exits: &'a BTreeMap<String, Exit>,
    cluster: Vec<String>,
    problems: &'a [Problem],
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    let Loaded {
        config,
        mut problems,
        accepted,
        ..
    } = gather(&args.paths).load_afresh(args.namespace.as_deref());
    if args.namespace.is_none() {
        problems.extend(several_namespaces(accepted.keys()));
    }
    problems.extend(Plan::of_configuration(&config).overlap.problem());
    let ok = !problems.iter().any(Problem::is_error);
    if ok && config.routes.is_empty() {
        let fix = "they go under `routes`, in a file or in a labelled ConfigMap (of a directory, \
                   only *.yaml, *.yml and *.json are read)";
        problems.push(warning(codes::NO_ROUTES, "found no routes").with_fix(fix));
    }
    let verdict = Verdict {
        ok,
        routes: &config.routes,
        exits: &config.exits,
        cluster: config.cluster.iter().map(ToString::to_string).collect(),
        problems: &problems,
    };
    let mut lines: Vec<_> = problems.iter().map(output::problem_line).collect();
    lines.push(summary(&verdict));
    output::show(format, &verdict, &lines.join("\n"))?;
    Ok(output::exit_code(ok))
}

fn several_namespaces<'a>(configmaps: impl Iterator<Item = &'a String>) -> Option<Problem> {
    let namespaces: BTreeSet<&str> = configmaps
        .filter_map(|configmap| Some(configmap.split_once('/')?.0))
        .collect();
    let count = namespaces.len();
    let message = format!(
        "the ConfigMaps are in {count} namespaces, and all were checked as the administrator's"
    );
    let fix = "name byway's own with `--namespace` to check the others as teams'";
    (count > 1).then(|| warning(codes::SEVERAL_NAMESPACES, message).with_fix(fix))
}

pub(super) fn gather(paths: &[PathBuf]) -> Files {
    let mut all = Files::default();
    for path in paths.iter().collect::<BTreeSet<_>>() {
        if path == Path::new("-") {
            all.add_stream(Path::new("stdin"), io::stdin().lock());
        } else if let Some(pipe) = open_shell_pipe(path) {
            all.add_stream(path, pipe);
        } else {
            let found = files::read(path);
            all.sources.extend(found.sources);
            all.unreadable.extend(found.unreadable);
        }
    }
    all
}

/// What a shell passes for `<(command)`. Unlike a named FIFO, it has its writer already.
fn open_shell_pipe(path: &Path) -> Option<File> {
    let is_inherited = ["/dev/fd", "/proc/self/fd", "/dev/stdin"]
        .iter()
        .any(|prefix| path.starts_with(prefix));
    let is_pipe = is_inherited && fs::metadata(path).ok()?.file_type().is_fifo();
    is_pipe.then(|| File::open(path).ok())?
}

fn summary(verdict: &Verdict) -> String {
    let routes = (verdict.routes.iter()).filter(|it| it.standing == Standing::Current);
    let mut parts = vec![
        counted(routes.count(), "valid route"),
        counted(verdict.exits.len(), "exit"),
    ];
    for (severity, noun) in [(Severity::Error, "error"), (Severity::Warning, "warning")] {
        let problems = verdict.problems.iter().filter(|it| it.severity == severity);
        if let count @ 1.. = problems.count() {
            parts.push(counted(count, noun));
        }
    }
    let outcome = if verdict.ok { "ok" } else { "failed" };
    format!("{outcome}: {}", parts.join(", "))
}

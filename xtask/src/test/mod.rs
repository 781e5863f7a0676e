//! `cargo xtask test`: builds and installs what the chosen tests need, and runs them.

mod needs;
mod packages;
mod request;

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{Run, announce, is_root, require_root};
use crate::setup::{Need, aim_at, provide};
use crate::tasks::{LAB_PURPOSE, assignments, built, cargo, lab_variables};
use crate::tools::{Tools, remove_folder};
use needs::Table;
use packages::{Package, Target};
use request::Request;

/// The crate whose integration tests are the suites.
const LAB: &str = "byway-tests";

/// The options that choose crates and targets for one call of `cargo test`.
type Selection = Vec<String>;

pub fn run(tools: &Tools, arguments: &[&str]) -> Result<()> {
    run_on(tools, "debug", arguments)
}

pub fn run_in_guests(tools: &Tools) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(tools, &[Need::Build])?;
    announce("Building for release, since the guests are slow");
    cargo(tools, "build --locked --release --workspace --bin byway").run()?;
    let arguments = "--test gateway -- --ignored other_kernels::linux";
    run_on(tools, "release", &Vec::from_iter(arguments.split(' ')))
}

pub fn run_on_arm64(tools: &Tools) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(tools, &[Need::Build, Need::Vm, Need::Arm64])?;
    announce("Building for arm64");
    let mut build = cargo(
        tools,
        "build --locked --workspace --bin byway --test gateway --message-format=json-render-diagnostics",
    );
    let target = aim_at("aarch64", &mut build)?;
    let printed = build.read()?;
    let artifacts = printed
        .lines()
        .filter_map(|line| line.parse::<Value>().ok());
    let mut suites = artifacts.filter(|it| it["target"]["kind"][0] == "test");
    let suite = suites
        .find_map(|it| Some(it["executable"].as_str()?.to_owned()))
        .context("the suite was not built")?;
    // The test that boots the guest finds it there.
    fs::copy(suite, built(&format!("{target}/debug"), "gateway-suite")?)?;
    let arguments = "--test gateway -- --ignored other_kernels::arm64";
    run_on(tools, "debug", &Vec::from_iter(arguments.split(' ')))
}

/// The tests themselves are a debug build, whichever `profile` the product has.
fn run_on(tools: &Tools, profile: &str, arguments: &[&str]) -> Result<()> {
    let (request, table) = (Request::parse(arguments)?, Table::read()?);
    if request.is_for_everything() {
        require_root(LAB_PURPOSE)?;
        provide(tools, &[Need::Build])?;
        // The same selection as the tests', so that features unify alike and nothing compiles twice.
        let build = cargo(tools, "build --locked --workspace --all-targets");
        provide_while_building(tools, table.all(), Some(build))?;
        let everything = vec!["--workspace".to_owned()];
        return test(tools, &request, &[everything], Some(profile));
    }

    let workspace = packages::read(tools)?;
    let (selections, chosen) = select(&request, &workspace);
    if chosen.iter().any(|it| it.needs_ebpf_toolchain(&workspace)) {
        provide(tools, &[Need::Build])?;
    }
    if request.options.contains(&"--doc") {
        return test(tools, &request, &selections, None);
    }
    announce("Building the tests");
    let (mut needs, mut runs_a_suite, mut matches) = (BTreeSet::new(), false, 0);
    for selection in &selections {
        for (suite, program) in build_tests(tools, &request, selection)? {
            for name in list(&program, &request.harness)? {
                matches += 1;
                if let Some(suite) = &suite {
                    runs_a_suite = true;
                    needs.extend(table.of(suite, &name)?);
                }
            }
        }
    }
    ensure!(
        matches > 0 || request.filters.is_empty(),
        "no test to run has `{}` in its name; an ignored one needs `-- --ignored`",
        request.filters.join("` or `")
    );
    if !runs_a_suite || request.harness.contains(&"--list") {
        return test(tools, &request, &selections, None);
    }

    require_root(LAB_PURPOSE)?;
    let mut build = None;
    if profile == "debug" && env::var_os("BYWAY_BIN").is_none() {
        provide(tools, &[Need::Build])?;
        build = Some(cargo(tools, "build --locked --workspace --bin byway"));
    }
    provide_while_building(tools, needs, build)?;
    test(tools, &request, &selections, Some(profile))
}

/// Also gives the crates whose tests are then built.
fn select<'a>(request: &Request, workspace: &'a [Package]) -> (Vec<Selection>, Vec<&'a Package>) {
    let is_named =
        |it: &&Package| request.packages.is_empty() || request.packages.contains(&&*it.name);
    let named = workspace.iter().filter(is_named);
    let is_known = |name: &&str| workspace.iter().any(|it| it.name == *name);
    let is_all_known = request.packages.iter().all(is_known);
    if request.chooses_targets() || request.filters.is_empty() || !is_all_known {
        // A pattern is cargo's to match, so it may choose anything.
        let is_suite = |it: &Target| {
            let fits = |name: &&str| *name == it.name || name.contains(['*', '?', '[']);
            it.kind == "test" && request.suites.iter().any(fits)
        };
        let has_a_target = |it: &&Package| {
            request.has_other_targets
                || request.suites.is_empty()
                || it.targets.iter().any(is_suite)
        };
        let selection = selection(&request.packages, &request.suites);
        return (vec![selection], named.filter(has_a_target).collect());
    }

    let may_match = |it: &&Target| request.filters.iter().any(|filter| it.may_have(filter));
    let (mut selections, mut chosen) = (Vec::new(), Vec::new());
    for package in named {
        let targets = package.targets.iter().filter(may_match);
        let (suites, others): (Vec<_>, Vec<_>) = targets.partition(|it| it.kind == "test");
        let suites = Vec::from_iter(suites.iter().map(|it| &*it.name));
        let mut options = Vec::new();
        for target in others {
            match &*target.kind {
                "lib" => options.push("--lib".to_owned()),
                "bin" => options.push(format!("--bin={}", target.name)),
                _ => {}
            }
        }
        if suites.is_empty() && options.is_empty() {
            continue;
        }
        if package.name != LAB {
            selections.push([selection(&[&package.name], &suites), options].concat());
        } else {
            // With the whole workspace's features, the suites share their build with a full run.
            selections.extend((!suites.is_empty()).then(|| selection(&[], &suites)));
            selections
                .extend((!options.is_empty()).then(|| [selection(&[LAB], &[]), options].concat()));
        }
        chosen.push(package);
    }
    (selections, chosen)
}

fn selection(packages: &[&str], suites: &[&str]) -> Selection {
    let all = packages.is_empty().then(|| "--workspace".to_owned());
    let packages = packages.iter().map(|name| format!("--package={name}"));
    let suites = suites.iter().map(|name| format!("--test={name}"));
    all.into_iter().chain(packages).chain(suites).collect()
}

/// Gives the test programs, each with its name if it is one of the lab's suites.
fn build_tests(
    tools: &Tools,
    request: &Request,
    selection: &Selection,
) -> Result<Vec<(Option<String>, String)>> {
    let mut build = cargo(
        tools,
        "test --locked --no-run --message-format=json-render-diagnostics",
    );
    let printed = build.args(selection).args(&request.options).read()?;
    let program = |line: &str| {
        let artifact: Value = line.parse().ok()?;
        let (target, package) = (&artifact["target"], artifact["package_id"].as_str()?);
        let is_suite = target["kind"][0] == "test" && package.contains(&format!("#{LAB}@"));
        let suite = target["name"].as_str().filter(|_| is_suite);
        let path = artifact["executable"].as_str()?;
        (artifact["profile"]["test"] == true).then(|| (suite.map(str::to_owned), path.to_owned()))
    };
    Ok(printed.lines().filter_map(program).collect())
}

/// The tests that `program` would run.
fn list(program: &str, arguments: &[&str]) -> Result<BTreeSet<String>> {
    let names = |more: &[&str]| -> Result<BTreeSet<String>> {
        let mut list = Command::new(program);
        let own = arguments.iter().filter(|it| **it != "--list");
        let printed = list.args(own).arg("--list").args(more).read()?;
        let names = printed
            .lines()
            .filter_map(|line| line.strip_suffix(": test"));
        Ok(names.map(str::to_owned).collect())
    };
    if arguments.contains(&"--ignored") || arguments.contains(&"--include-ignored") {
        return names(&[]);
    }
    Ok(&names(&[])? - &names(&["--ignored"])?)
}

/// Fetching tools leaves the processors mostly idle.
fn provide_while_building(
    tools: &Tools,
    needs: BTreeSet<Need>,
    build: Option<Command>,
) -> Result<()> {
    thread::scope(|scope| {
        let provided = scope.spawn(|| provide(tools, &Vec::from_iter(needs)));
        let built = build.map_or(Ok(()), |mut build| {
            announce("Building");
            build.run()
        });
        let provided = provided.join().unwrap_or_else(|panic| resume_unwind(panic));
        provided.and(built)
    })
}

/// With the `profile` of a product, the tests run as root and have the lab's variables.
fn test(
    tools: &Tools,
    request: &Request,
    selections: &[Selection],
    profile: Option<&str>,
) -> Result<()> {
    announce("Testing");
    let (mut variables, mut runner) = (Vec::new(), Vec::new());
    if let Some(profile) = profile {
        if env::var_os("BYWAY_BIN").is_none() {
            // The suites that test packaging build over `debug/byway`, while other tests run the product.
            let tested = built("tested", "")?;
            remove_folder(&tested)?;
            fs::create_dir(&tested)?;
            fs::hard_link(built(profile, "byway")?, tested.join("byway"))?;
        }
        variables.extend(lab_variables(tools, "tested")?);
        if !is_root() {
            runner = vec!["--config".to_owned(), sudo_runner(&variables)];
        }
    }
    let mut outcome = Ok(());
    for selection in selections {
        let mut test = cargo(tools, "test --locked --no-fail-fast");
        test.args(&runner).args(selection).args(&request.options);
        test.arg("--").args(&request.harness);
        outcome = outcome.and(test.envs(variables.clone()).run());
    }
    outcome
}

fn sudo_runner(variables: &[(&str, String)]) -> String {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut kept: Vec<String> = names.filter(|name| name.starts_with("BYWAY_")).collect();
    kept.extend(["CARGO_MANIFEST_DIR", "RUST_BACKTRACE", "RUSTUP_TOOLCHAIN"].map(String::from));
    let preserve = format!("--preserve-env={}", kept.join(","));
    let mut runner = vec!["sudo".to_owned(), preserve, "env".to_owned()];
    runner.extend(assignments(variables));
    format!("target.'cfg(unix)'.runner={runner:?}")
}

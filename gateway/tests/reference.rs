//! The manual's tables of flags, chart values, problem codes, drop reasons and metrics come from the code.
//! Each test fails if its page is stale, or rewrites the page if `BYWAY_UPDATE_DOCS` is set.

use std::{env, fs, os::unix::process::CommandExt, path::PathBuf, process::Command};

use byway_ebpf::reason::Reason;

const UPDATE: &str = "BYWAY_UPDATE_DOCS=1 cargo test -p byway --test reference";
const END: &str = "<!-- End of the generated part. -->";

fn checkout(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

fn read(path: &str) -> String {
    fs::read_to_string(checkout(path)).expect(path)
}

fn assert_generated(path: &str, generated: &str) {
    let start = format!("<!-- Generated. To update, run: {UPDATE} -->");
    let page = read(path);
    let (head, rest) = page.split_once(&start).expect("the start marker");
    let (_, tail) = rest.split_once(END).expect("the end marker");
    let current = format!("{head}{start}\n\n{generated}{END}{tail}");
    if env::var_os("BYWAY_UPDATE_DOCS").is_some() {
        fs::write(checkout(path), current).expect(path);
    } else {
        assert!(page == current, "{path} is stale; run: {UPDATE}");
    }
}

fn table<const N: usize>(heads: [&str; N], rows: &[[String; N]]) -> String {
    assert!(!rows.is_empty(), "no rows for {heads:?}");
    let mut text = format!("| {} |\n{}|\n", heads.join(" | "), "|---".repeat(N));
    for row in rows {
        let cells = row.each_ref().map(|cell| cell.replace('|', "\\|"));
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text + "\n"
}

/// What `-h` prints for one command. The binary has no library, so its clap tree is out of reach.
struct Help(String);

impl Help {
    fn of(program: &str, command: Option<&str>) -> Self {
        let mut binary = Command::new(env!("CARGO_BIN_EXE_byway"));
        // Help shows the values of the variables that flags read.
        binary.arg0(program).env_clear().args(command).arg("-h");
        Self(String::from_utf8(binary.output().unwrap().stdout).unwrap())
    }

    /// The term and the description of each line under a heading, without clap's own entries.
    fn section(&self, heading: &str) -> Vec<(&str, &str)> {
        let lines = self.0.lines().skip_while(|line| *line != heading).skip(1);
        lines
            .take_while(|line| !line.is_empty())
            .map(|line| line.trim().split_once("  ").expect(line))
            .map(|(term, description)| (term, description.trim()))
            .filter(|(term, _)| !["help", "-h, --help", "-V, --version"].contains(term))
            .collect()
    }

    fn flags(&self) -> Vec<[String; 3]> {
        let entries = [self.section("Arguments:"), self.section("Options:")].concat();
        entries.into_iter().map(flag_row).collect()
    }
}

fn flag_row((term, description): (&str, &str)) -> [String; 3] {
    let mut parts = description.split(" [");
    let mut meaning = format!("{}.", parts.next().unwrap());
    let mut default = String::new();
    for note in parts {
        match note.trim_end_matches(']').split_once(": ").expect(note) {
            ("default", words) if words.contains(' ') => default = words.into(),
            ("default", value) => default = format!("`{value}`"),
            ("env", name) => meaning += &format!(" Also set by `${}`.", name.trim_end_matches('=')),
            ("possible values", list) => {
                meaning += &format!(" One of `{}`.", list.replace(", ", "`, `"));
            }
            _ => panic!("an unknown note in the help for {term}: {note}"),
        }
    }
    [format!("`{term}`"), default, meaning]
}

#[test]
fn flags() {
    const HEADS: [&str; 3] = ["Argument", "Default", "Meaning"];
    let mut text = String::new();
    for program in ["byway", "kubectl-byway"] {
        let (help, typed) = (Help::of(program, None), program.replace('-', " "));
        let (commands, global) = (help.section("Commands:"), help.flags());
        let rows =
            (commands.iter()).map(|(name, about)| [format!("`{name}`"), format!("{about}.")]);
        text += &format!("## `{typed}`\n\n");
        text += &table(["Command", "Purpose"], &rows.collect::<Vec<_>>());
        text += &format!("Every `{typed}` command takes these flags:\n\n");
        text += &table(HEADS, &global);
        for (name, _) in commands {
            let help = Help::of(program, Some(name));
            let mut own = help.flags();
            own.retain(|row| !global.contains(row));
            if !own.is_empty() {
                let usage = help.0.lines().find_map(|it| it.strip_prefix("Usage: "));
                text += &format!("### `{typed} {name}`\n\n`{}`\n\n", usage.unwrap());
                text += &table(HEADS, &own);
            }
        }
    }
    assert_generated("docs/commands.md", &text);
}

/// A key with a comment is a value, and whatever is nested in it is its default.
#[test]
fn chart_values() {
    let yaml = read("deploy/helm/byway/values.yaml");
    let mut rows: Vec<[String; 3]> = Vec::new();
    let (mut comment, mut path) = (Vec::new(), Vec::new());
    // How long `path` is at the value that is being read.
    let mut value_depth = None;
    for line in yaml.lines() {
        let text = line.trim_start();
        if text.is_empty() {
            comment.clear();
            continue;
        } else if let Some(words) = text.strip_prefix("# ") {
            comment.push(words);
            continue;
        }
        let (key, default) = match text.strip_prefix("- ") {
            Some(_) => ("", text),
            None => text.split_once(':').expect(line),
        };
        path.truncate((line.len() - text.len()) / 2);
        path.push(key);
        value_depth = value_depth.filter(|depth| *depth < path.len());
        if !comment.is_empty() {
            let name = format!("`{}`", path.join("."));
            rows.push([name, String::new(), comment.join(" ")]);
            comment.clear();
            value_depth = Some(path.len());
        }
        if !default.is_empty() {
            let depth = value_depth.unwrap_or_else(|| panic!("no comment for {path:?}"));
            let nested = path[depth..].join(".");
            let colon = if nested.is_empty() { "" } else { ": " };
            let cell = &mut rows.last_mut().unwrap()[1];
            *cell += if cell.is_empty() { "" } else { "<br>" };
            *cell += &format!("`{nested}{colon}{}`", default.trim());
        }
    }
    let text = table(["Value", "Default", "Meaning"], &rows);
    assert_generated("docs/values.md", &text);
}

#[test]
fn problem_codes() {
    let rows = |codes: &[(&str, &str)]| {
        let row = |(code, meaning): &(&str, &str)| [format!("`{code}`"), format!("{meaning}.")];
        let mut rows: Vec<_> = codes.iter().map(row).collect();
        rows.sort();
        rows
    };
    let of_configuration = byway_config::codes::ALL;
    let of_node = [byway_core::codes::ALL, byway_core::reconcile::codes::ALL].concat();
    let all = [of_configuration, &of_node].concat();
    let distinct: std::collections::BTreeSet<_> = all.iter().map(|(code, _)| code).collect();
    assert_eq!(distinct.len(), all.len(), "a code has two meanings");
    let text = format!(
        "## Problems in the configuration\n\n{}## Problems on a node\n\n{}",
        table(["Code", "Meaning"], &rows(of_configuration)),
        table(["Code", "Meaning"], &rows(&of_node))
    );
    assert_generated("docs/problems.md", &text);
}

/// The eBPF programs decide this, in code that a host cannot run.
fn answer_to(reason: Reason) -> &'static str {
    use Reason::*;
    match reason {
        ExitDown | BrokenRoute | NoTarget | NotAllowed | Exclusive | ProxyTcpOnly | TableFull
        | ShareUsed | NoFreePort | FlowGone => "A refusal",
        DnsUnroutable => "SERVFAIL, or a refusal",
        TooBig => "An ICMP error with the MTU",
        OtherProtocol => "An ICMP \"protocol unreachable\" error",
        NoRoute => "An ICMP \"no route\" error",
        UnidentifiedPod | UplinkUnhooked | PodUnhooked | StaleConntrack | DnsFlood | DnsHeld
        | GatewayForged | GatewayUnready | ExitMissing | OtherPort | StrayFragment | Malformed
        | TtlExpired | KernelRefused => "Nothing",
    }
}

#[test]
fn drop_reasons() {
    let row = |reason: &Reason| {
        let name = format!("`{}`", reason.name());
        [name, reason.meaning().into(), answer_to(*reason).into()]
    };
    let mut rows: Vec<_> = Reason::ALL.iter().map(row).collect();
    rows.sort();
    let text = table(["Reason", "Meaning", "The sender gets"], &rows);
    assert_generated("docs/drop-reasons.md", &text);
}

/// From the source, since a scrape needs root and leaves out the metrics that have no sample.
/// The monitoring suite checks the page against a real scrape.
#[test]
fn metrics() {
    let source = ["mod", "namespaces"]
        .map(|it| read(&format!("gateway/agent/src/admin/metrics/{it}.rs")))
        .concat();
    // Code and string literals alternate.
    let pieces: Vec<&str> = source.split('"').collect();
    let mut rows = Vec::new();
    for window in pieces.windows(4).step_by(2) {
        let &[before, name, between, help] = window else {
            unreachable!()
        };
        if between.trim() == "," && help.ends_with('.') {
            let (suffix, kind) = match before.trim_end().ends_with(".counter(") {
                true => ("_total", "Counter"),
                false => ("", "Gauge"),
            };
            rows.push([format!("`byway_{name}{suffix}`"), kind.into(), help.into()]);
        }
    }
    rows.sort();
    let text = table(["Metric", "Type", "Meaning and labels"], &rows);
    assert_generated("docs/metrics.md", &text);
}

//! `cargo xtask bench`: byway beside its alternatives. docs/performance.md gives the method.

mod api_load;
mod cluster;
mod edits;
mod failover;
mod idle;
mod load;
mod names;
mod paths;
mod proxy;
mod relays;
mod socks;
mod table;

use std::fs;
use std::time::Duration;

use byway_tests::scratch;
use clap::Parser;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use load::Measure;
use paths::Path;
use table::Row;

/// Below the ephemeral range.
const FIRST_PORT: u16 = 10_000;

/// Measures byway beside its alternatives, and prints Markdown tables.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Measure only DNS lookups
    #[arg(long)]
    names: bool,
    /// Measure only how long new connections take to move to a backup exit
    #[arg(long)]
    failover: bool,
    /// Measure only the relay of proxy exits, beside redsocks
    #[arg(long)]
    proxy: bool,
    /// With --proxy: over how many idle connections memory is measured
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=2000))]
    idle: u16,
    /// How often each path is measured
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// How long one measurement lasts
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=1000))]
    milliseconds: u64,
    /// Measure only how long a ConfigMap's edit takes to reach the kernel
    #[arg(long)]
    edits: bool,
    /// Measure only one agent's load on the API server, and idle for this long
    #[arg(long, value_name = "SECONDS", conflicts_with = "edits", value_parser = clap::value_parser!(u64).range(..=3000))]
    api_load: Option<u64>,
}

fn main() {
    let options = Options::parse();
    let span = Duration::from_millis(options.milliseconds);
    scratch::keep_in_memory();
    if options.names {
        pin_to_one_core();
        return print!("{}", names::measure(options.rounds, span));
    }
    if options.proxy {
        pin_to_one_core();
        println!("{}", proxy::measure(options.rounds, span, options.idle));
        return print_conditions(&options);
    }
    if options.failover {
        return print!("{}", failover::measure(options.rounds));
    }
    if let Some(idle) = options.api_load {
        return print!("{}", api_load::measure(Duration::from_secs(idle)));
    }
    eprintln!("==> Editing a ConfigMap");
    println!("{}", edits::measure(options.rounds));
    if options.edits {
        return;
    }
    pin_to_one_core();

    eprintln!("==> Building a lab for each path");
    let paths = paths::all();
    let mut rows: Vec<Row> = paths.iter().map(|path| Row::new(path.name)).collect();
    // A new port each time, so that no measurement meets an earlier one's closed connections.
    let mut ports = FIRST_PORT..;
    for round in 0..=options.rounds {
        match round {
            0 => eprintln!("==> Warming up"),
            _ => eprintln!("==> Round {round} of {}", options.rounds),
        }
        for (column, measure) in Measure::ALL.into_iter().enumerate() {
            let port = ports.next().expect("a port");
            for turn in 0..paths.len() {
                // Each path takes its turn at going first.
                let index = (turn + usize::from(round)) % paths.len();
                let rate = rate(&paths[index], measure, port, span);
                rows[index].samples[column].extend(rate.filter(|_| round > 0));
            }
        }
    }
    paths.iter().for_each(Path::check_use);

    println!("{}", table::medians(&rows));
    println!("{}", table::ratios(&rows, paths::BYWAY));
    drop(paths);
    println!("{}", names::measure(options.rounds, span));
    print_conditions(&options);
}

fn print_conditions(options: &Options) {
    println!(
        "{} rounds of {} ms on one core of {}.",
        options.rounds,
        options.milliseconds,
        machine()
    );
}

fn rate(path: &Path, measure: Measure, port: u16, span: Duration) -> Option<f64> {
    if measure == Measure::Datagrams && !path.carries_udp() {
        return None;
    }
    let rate = measure.run(path, port, span);
    Some(rate.unwrap_or_else(|error| panic!("{}, {}: {error}", path.name, measure.heading())))
}

/// Threads and programs started later inherit the core, so a rate reflects the whole path's cost.
fn pin_to_one_core() {
    let this = Pid::from_raw(0);
    let allowed = sched_getaffinity(this).expect("the allowed cores");
    let last = (0..CpuSet::count()).rfind(|core| allowed.is_set(*core) == Ok(true));
    let mut one = CpuSet::new();
    one.set(last.expect("a core")).expect("a valid core");
    sched_setaffinity(this, &one).expect("pinning to a core");
}

fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or("an unnamed processor", |(_, name)| name);
    format!(
        "{model}, Linux {}",
        read("/proc/sys/kernel/osrelease").trim()
    )
}

//! `cargo xtask bench`: byway beside its alternatives. docs/performance.md gives the method.

mod api_load;
mod busy;
mod chart;
mod cluster;
mod cores;
mod crowd;
mod edits;
mod failover;
mod floor;
mod flow_log;
mod gateways;
mod growth;
mod hooks;
mod idle;
mod load;
mod names;
mod new_names;
mod paths;
mod proxy;
mod relays;
mod scale;
mod socks;
mod table;
mod tunnels;
mod turns;
mod unrouted;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use byway_tests::scratch;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use turns::Pace;

/// Measures byway beside its alternatives, and prints Markdown tables.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    #[command(flatten, next_help_heading = "Parts [default: all but the last seven]")]
    parts: Parts,
    /// Run every part but --api-load
    #[arg(long, help_heading = None)]
    all: bool,
    /// How often each path is measured
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..=1000), help_heading = None)]
    rounds: u16,
    /// How long each path is measured in a round
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=1000), help_heading = None)]
    milliseconds: u64,
    /// Divide the sizes in --growth, --scale, --busy, --crowd and --new-names by this, for a quick try
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100), help_heading = None)]
    shrink: u32,
    /// With --proxy: over how many idle connections memory is measured
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=2000), help_heading = None)]
    idle: u16,
    /// With --paths: draw the results into this SVG file
    #[arg(long, value_name = "FILE", help_heading = None)]
    chart: Option<PathBuf>,
}

#[derive(clap::Args, Default, PartialEq)]
struct Parts {
    /// How long a ConfigMap's edit takes to reach the kernel
    #[arg(long)]
    edits: bool,
    /// The agent's start, edits, memory and idle time, at 1, 10 and 100 times a usual size
    #[arg(long)]
    growth: bool,
    /// byway beside bare wire, the floor, masquerade, a proxy pod and a sidecar
    #[arg(long)]
    paths: bool,
    /// Two cores against one, and latency under load
    #[arg(long)]
    cores: bool,
    /// Packets spread over many flows, beside masquerade
    #[arg(long)]
    busy: bool,
    /// A pod beside the node itself, through WireGuard and Tailscale
    #[arg(long)]
    tunnels: bool,
    /// What traffic that no route matches loses
    #[arg(long)]
    unrouted: bool,
    /// Each hook's time for a packet
    #[arg(long)]
    hooks: bool,
    /// A crowded node beside an empty one
    #[arg(long)]
    scale: bool,
    /// Many connections to one server and port, at once and in a row
    #[arg(long)]
    crowd: bool,
    /// DNS lookups
    #[arg(long)]
    names: bool,
    /// A new name's first lookup among few and among many, and many exact names at rest
    #[arg(long)]
    new_names: bool,
    /// A netkit pod beside masquerade, in an emulated guest
    #[arg(long)]
    netkit: bool,
    /// The relay of proxy exits, beside redsocks
    #[arg(long)]
    proxy: bool,
    /// How long new connections take to move to a backup exit
    #[arg(long)]
    failover: bool,
    /// A gateway exit beside VXLAN and SNAT, and its pauses when the address moves
    #[arg(long)]
    gateways: bool,
    /// New connections with the flow log and without
    #[arg(long)]
    flow_log: bool,
    /// One agent's load on the API server, with this long an idle time
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(..=3000))]
    api_load: Option<u64>,
}

fn main() {
    let options = Options::parse();
    let (parts, rounds, shrink) = (&options.parts, options.rounds, options.shrink);
    let span = Duration::from_millis(options.milliseconds);
    let pace = Pace { rounds, span };
    let usual = *parts == Parts::default();
    let part = |is_wanted: bool, title: &str, measure: &dyn Fn() -> String| {
        if is_wanted || options.all {
            eprintln!("==> {title}");
            println!("{}", measure());
        }
    };
    scratch::keep_in_memory();
    // redsocks inherits it too, and takes its own limit on connections from it.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("the limit of open files");
    setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("a higher limit");
    part(usual || parts.edits, "Editing a ConfigMap", &|| {
        edits::measure(rounds)
    });
    part(usual || parts.growth, "Growing the configuration", &|| {
        growth::measure(rounds, shrink)
    });
    part(parts.new_names, "Learning names", &|| {
        new_names::measure(shrink)
    });
    part(parts.failover, "Failing over", &|| {
        failover::measure(rounds)
    });
    part(parts.gateways, "Moving a gateway's address", &|| {
        gateways::measure_pauses(rounds)
    });
    part(parts.flow_log, "Logging flows", &|| flow_log::measure(pace));
    if let Some(idle) = parts.api_load {
        println!("{}", api_load::measure(Duration::from_secs(idle)));
    }
    part(usual || parts.cores, "On two cores", &|| {
        cores::measure(pace)
    });
    part(parts.netkit, "On netkit", &|| {
        if byway_tests::vm::is_guest() {
            cores::pin_to(0);
        }
        paths::measure_on_netkit(pace)
    });
    cores::pin_to(cores::allowed().pop().expect("a core"));
    part(usual || parts.busy, "Many busy flows", &|| {
        busy::measure(pace, shrink)
    });
    part(usual || parts.paths, "Comparing paths", &|| {
        paths::measure(pace, options.chart.as_deref())
    });
    part(usual || parts.tunnels, "Through real tunnels", &|| {
        tunnels::measure(pace)
    });
    part(usual || parts.unrouted, "Unrouted traffic", &|| {
        unrouted::measure(pace)
    });
    part(usual || parts.hooks, "Timing the hooks", &hooks::measure);
    part(usual || parts.scale, "A crowded node", &|| {
        scale::measure(pace, shrink)
    });
    part(usual || parts.crowd, "Many connections", &|| {
        crowd::measure(shrink)
    });
    part(usual || parts.names, "Looking up names", &|| {
        names::measure(pace)
    });
    part(parts.gateways, "Through a gateway", &|| {
        gateways::measure(pace)
    });
    part(parts.proxy, "Through proxies", &|| {
        proxy::measure(pace, options.idle)
    });
    println!(
        "{rounds} rounds of {} ms on {}.",
        options.milliseconds,
        machine()
    );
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

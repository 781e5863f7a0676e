//! `byway agent`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    num::NonZeroU64,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use byway_agent::{
    resolver, run,
    run::{Input, Options},
};
use byway_api::text::plain;
use byway_config::ServiceSettings;
use byway_core::endpoints::devices::Attach;
use byway_io::data::DataDir;
use clap::{
    builder::{PossibleValue, PossibleValuesParser, TypedValueParser},
    value_parser,
};
use ipnet::IpNet;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::{Node, block_on, output::Format, serving, uninstall};

const DEFAULT_POOLS: [&str; 2] = ["198.18.0.0/15", "fd62:7977:6179::/64"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true).args(["config", "kube"]))]
pub struct Args {
    /// Run from a file or a directory, and apply edits as they are saved
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// Run from the ConfigMaps labelled byway/routes=true, in a pod or with KUBECONFIG
    #[arg(long)]
    kube: bool,
    /// The namespace of the ConfigMaps [default: the pod's or the context's]
    #[arg(long, conflicts_with = "config")]
    namespace: Option<String>,
    /// Also read teams' routes, from the labelled ConfigMaps of other namespaces
    #[arg(long, conflicts_with = "config")]
    teams: bool,
    /// Also create routes from annotated ExternalName Services
    #[arg(long, conflicts_with = "config")]
    services: bool,
    /// The exit for Services that have the Tailscale operator's annotations
    #[arg(long, value_name = "NAME", requires = "services", value_parser = parse_exit)]
    tailnet_exit: Option<String>,
    /// The key of the taint that a ready agent removes from its Node
    #[arg(long, value_name = "KEY", default_value = "byway/not-ready", conflicts_with = "config", value_parser = parse_taint_key)]
    not_ready_taint: String,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = byway_config::parse_name)]
    cluster_domain: String,
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "NODE_NAME")]
    node_name: Option<String>,
    /// The container runtime's CNI result cache, which identifies a pod before its containers start
    #[arg(long, value_name = "PATH", default_value = "/var/lib/cni/results")]
    cni_results: PathBuf,
    /// The DNS server for routed names [default: cluster DNS, else resolv.conf]
    #[arg(long, value_name = "ADDR", value_parser = parse_resolver)]
    resolver: Option<SocketAddr>,
    #[command(flatten)]
    serving: serving::Args,
    /// A search domain that pods have besides the cluster's; may be repeated [default: those of resolv.conf]
    #[arg(long, value_name = "DOMAIN", value_parser = byway_config::parse_name)]
    search_domain: Vec<String>,
    /// The range for virtual IPs; may be given once for each IP family [default: 198.18.0.0/15 and fd62:7977:6179::/64]
    #[arg(long, value_name = "CIDR", value_parser = parse_pool)]
    virtual_pool: Vec<IpNet>,
    /// Keep routing an address that has left its name's DNS answer for this long after its last use
    #[arg(long, value_name = "SECONDS", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    name_grace: u32,
    /// On SIGTERM, give proxied connections this long to end
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    drain: u16,
    /// Take over from a running agent that has a lower number, instead of waiting for it to stop
    #[arg(long, env = "BYWAY_GENERATION", value_name = "N", default_value = "1", value_parser = parse_generation)]
    generation: u64,
    /// After such a takeover, give this agent's proxied connections this long from SIGTERM to end
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    handover_drain: u32,
    /// Install an NRI plugin there, usually /opt/nri, which puts the routes in force when no agent runs
    #[arg(long, env = "BYWAY_NRI_DIR", value_name = "PATH")]
    nri_dir: Option<PathBuf>,
    /// The agents' DaemonSet; an agent that is stopped because that was deleted cleans its node
    #[arg(long, value_name = "NAME", conflicts_with = "config")]
    daemonset: Option<String>,
    /// Run from the last agent's data, until another starts
    #[arg(long, hide = true)]
    standby: bool,
    /// Serve the explicit SOCKS5 and HTTP proxy at IP:PORT, or at :PORT on every address
    #[arg(long, value_name = "ADDR")]
    proxy_listen: Option<byway_agent::admin::Listen>,
    /// The size of the flow table; a change applies after `cleanup` or a reboot
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    max_flows: u32,
    /// End a TCP flow after this much silence
    #[arg(long, value_name = "SECONDS", default_value_t = 86_400, value_parser = value_parser!(u32).range(1..))]
    tcp_idle: u32,
    /// End a UDP flow after this much silence
    #[arg(long, value_name = "SECONDS", default_value_t = 180, value_parser = value_parser!(u32).range(1..))]
    udp_idle: u32,
    /// How to attach the programs; auto uses tcx if the kernel has it
    #[arg(long, default_value = "auto", value_parser = attach_parser())]
    attach: Attach,
    /// Treat this interface as an uplink and not as a pod's; may be repeated
    #[arg(long, value_name = "NAME")]
    uplink: Vec<String>,
    /// Another tailscaled to ask for its login state, besides /var/run/tailscale/tailscaled.sock; may be repeated
    #[arg(long, value_name = "PATH")]
    tailscale_socket: Vec<PathBuf>,
    /// Append a JSON line to this file for each flow that ends or is refused; - is standard output
    #[arg(long, value_name = "PATH")]
    flow_log: Option<PathBuf>,
    /// The log level: error, warn, info or debug; debug also logs each new flow and each drop, and slows packets down
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: Level,
    /// How to write the log, which goes to stderr
    #[arg(long, value_name = "FORMAT", value_enum, default_value = "text")]
    log_format: Format,
}

pub fn run(mut args: Args, node: Node, data: DataDir) -> Result<ExitCode> {
    // Last good routes are stored by path, which must not depend on how it was typed.
    args.config = args.config.map(std::path::absolute).transpose()?;
    // Libraries stay quiet: their failures reach the report, and their debug lines may hold secrets.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), args.log);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry()
        .with(match args.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        })
        .with(ours)
        .init();
    let on_node = (args.node_name.iter()).map(|name| format!(" on {}", plain(name)));
    let on_node = String::from_iter(on_node);
    tracing::info!("byway {} is starting{on_node}", env!("CARGO_PKG_VERSION"));
    let node_name = (args.node_name.filter(|name| !name.is_empty())).unwrap_or_else(host_name);
    let cluster = || {
        Input::Cluster(byway_kube::Settings {
            namespace: args.namespace,
            node_name: node_name.clone(),
            not_ready_taint: args.not_ready_taint,
            teams: args.teams,
            services: args.services.then(|| ServiceSettings {
                cluster_domain: args.cluster_domain.clone(),
                tailnet_exit: args.tailnet_exit,
            }),
        })
    };
    let is_v4 = |pool: &IpNet| pool.addr().is_ipv4();
    let mut default_pools: Vec<IpNet> = DEFAULT_POOLS.into_iter().flat_map(str::parse).collect();
    default_pools.retain(|pool| args.virtual_pool.iter().all(|it| is_v4(it) != is_v4(pool)));
    let mut admin = args.serving.into_settings(node_name.clone());
    if args.standby {
        // Its probes would be taken for those of the agent's pod.
        (admin.health_listen, admin.tls) = (None, None);
        args.generation = run::STANDBY_GENERATION;
        node.pins
            .root()
            .parent()
            .map(uninstall::mount_bpffs)
            .transpose()?;
    }
    let options = Options {
        input: args.config.map_or_else(cluster, Input::Files),
        admin,
        resolver: args.resolver,
        cluster_domain: args.cluster_domain,
        cni_results: args.cni_results,
        search_domains: if args.search_domain.is_empty() {
            resolver::search_domains_of_resolv_conf()
        } else {
            args.search_domain
        },
        // Of two pools in one family, the first is used until it is full.
        virtual_pools: [&args.virtual_pool[..], &default_pools].concat(),
        name_grace: Duration::from_secs(args.name_grace.into()),
        proxy_listen: args.proxy_listen,
        drain: Duration::from_secs(args.drain.into()),
        handover_drain: Duration::from_secs(args.handover_drain.into()),
        generation: args.generation,
        is_standby: args.standby,
        data,
        nri_dir: args.nri_dir,
        daemonset: args.daemonset,
        flow_log: args.flow_log,
        attach: args.attach,
        uplinks: args.uplink,
        tailscale_sockets: args.tailscale_socket,
        datapath: byway_datapath::Options {
            max_flows: args.max_flows,
            tcp_idle_seconds: args.tcp_idle,
            udp_idle_seconds: args.udp_idle,
            debug: args.log >= Level::DEBUG,
            door_port: args.proxy_listen.map(byway_agent::admin::Listen::port),
        },
    };
    match block_on(run::run(options, node.state, node.pins)) {
        Err(error) if args.log_format == Format::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

/// In lower case, as the kubelet names its Node.
fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().to_lowercase()
}

/// The chart gives it a label of the pod, which is empty for a pod that no DaemonSet made.
fn parse_generation(text: &str) -> Result<u64, &'static str> {
    let number = if text.is_empty() {
        Ok(NonZeroU64::MIN)
    } else {
        text.parse()
    };
    number
        .map(NonZeroU64::get)
        .map_err(|_| "give a number from 1 up")
}

fn parse_exit(text: &str) -> Result<String, String> {
    byway_config::check_exit_name(text)?;
    Ok(text.to_owned())
}

fn parse_taint_key(text: &str) -> Result<String, &'static str> {
    byway_config::is_qualified_name(text)
        .then(|| text.to_owned())
        .ok_or("give a taint's key with no value or effect, such as example.com/not-ready")
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = text
        .parse()
        .map(|address: IpAddr| SocketAddr::new(address, resolver::PORT));
    bare.or_else(|_| text.parse())
        .map_err(|_| "give an address such as 10.96.0.10, 10.96.0.10:53 or [fd00::a]:53")
}

fn parse_pool(text: &str) -> Result<IpNet, &'static str> {
    let is_fit =
        |pool: &IpNet| *pool == pool.trunc() && pool.max_prefix_len() - pool.prefix_len() >= 2;
    text.parse()
        .ok()
        .filter(is_fit)
        .ok_or("give a range of at least four addresses with no host bits, such as 198.18.0.0/15")
}

fn attach_parser() -> impl TypedValueParser<Value = Attach> {
    let values = [
        PossibleValue::new("auto").help("tcx where the kernel has it"),
        PossibleValue::new("tcx"),
        PossibleValue::new("tc").help("Classic tc filters"),
    ];
    PossibleValuesParser::new(values).map(|value| match value.as_str() {
        "tcx" => Attach::Tcx,
        "tc" => Attach::Tc,
        _ => Attach::Auto,
    })
}

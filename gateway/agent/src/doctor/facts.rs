//! All that the checks know of a node, and reading it. Nothing here changes the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use byway_api::{
    basis::Definitions,
    report::{Report, Setup},
    stored::NodeChanges,
    views::NameRow,
};
use byway_config::{Config, Exit, ExitKind, problem::Problem};
use byway_core::{
    cluster::ClusterView,
    endpoints::{
        devices::{DeviceRoles, Role},
        network::{Link, Network},
    },
    exits::{Environment, Exits, Health},
};
use byway_datapath::{
    self, Occupant, Pins,
    net::{ClassicTc, Direction, HookPoint, Netlink},
};
use byway_io::clock;
use ipnet::IpNet;
use rustix::{fs::Access, io::Errno};
use serde::Serialize;

use crate::{sources::files, views, views::Node};

pub struct Facts {
    pub(crate) system: System,
    pub(crate) agent: Agent,
    /// The agent's, or those of the files that the doctor was given.
    pub(crate) defined: Definitions,
    /// Those of such files.
    pub(crate) config_problems: Option<Vec<Problem>>,
    /// Each one's addresses, or why it is down. A proxy has none, and takes both families.
    /// Those that only an agent can try are left out.
    pub(crate) exits: BTreeMap<String, Result<Vec<IpAddr>, Problem>>,
    /// The names that the kernel answers.
    pub(crate) names: Vec<NameRow>,
    /// Empty if it could not be read.
    pub(crate) network: Network,
    pub(crate) devices: DeviceRoles,
    /// The prefixes of tailscaled's routes that the node's ip rules pass over.
    pub(crate) unused_routes: BTreeSet<IpNet>,
    /// The pod and Service ranges that the API server told the agent.
    pub(crate) cluster_ranges: Vec<IpNet>,
    /// The addresses and pod ranges of its Node.
    pub(crate) node_ranges: Vec<IpNet>,
    /// Those on which byway belongs. None while nothing is installed.
    pub(crate) hooks: Vec<Hook>,
    /// Why parts of the node could not be read.
    pub(crate) unread: Vec<anyhow::Error>,
}

#[derive(Serialize)]
pub(crate) struct System {
    pub(crate) kernel_release: String,
    /// The doctor's effective ones, as bits. In the agent's pod they are the agent's too.
    pub(crate) capabilities: u64,
    pub(crate) is_in_user_namespace: bool,
    pub(crate) has_tcx: bool,
    pub(crate) programs: Programs,
    pub(crate) pin_dir: PathBuf,
    pub(crate) bpffs: Bpffs,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Programs {
    /// The running agent has loaded them.
    InUse,
    Accepted,
    Refused(String),
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bpffs {
    Writable,
    ReadOnly,
    Absent,
}

pub(crate) struct Agent {
    pub(crate) is_running: bool,
    pub(crate) is_in_force: bool,
    /// The last one's, if none is running.
    pub(crate) report: Report,
    pub(crate) setup: Setup,
    pub(crate) used_pin_dir: Option<PathBuf>,
}

#[derive(Serialize)]
pub(crate) struct Hook {
    pub(crate) interface: String,
    pub(crate) role: Role,
    /// For each direction, in the order in which they run.
    pub(crate) occupants: BTreeMap<String, Vec<Occupant>>,
}

impl Facts {
    pub(super) fn links(&self, role: Role) -> impl Iterator<Item = &Link> {
        let indexes = self.devices.with_role(role);
        indexes.filter_map(|index| self.network.links.get(&index))
    }
}

#[derive(Default)]
struct Unread(Vec<anyhow::Error>);

impl Unread {
    fn or_default<T: Default>(&mut self, outcome: Result<T>) -> T {
        let noted = outcome.map_err(|error| self.0.push(error));
        noted.unwrap_or_default()
    }
}

/// With `config`, its routes and exits take the place of the agent's.
pub async fn gather(node: &Node, config: Option<&Path>) -> Facts {
    let mut unread = Unread::default();
    let agent = Agent {
        is_running: node.state.is_agent_running(),
        is_in_force: unread.or_default(node.pins.are_in_use()),
        report: unread.or_default(node.state.read()),
        setup: unread.or_default(node.state.read()),
        used_pin_dir: unread.or_default(node.state.read::<NodeChanges>()).pin_dir,
    };
    let system = system(&node.pins, &agent, &mut unread);
    let network = unread.or_default(async { Netlink::connect()?.network().await }.await);
    let view: ClusterView = unread.or_default(node.state.read());
    let unused_routes = unread.or_default(unused_routes(&network).await);
    let mut defined: Definitions = unread.or_default(node.state.read());
    if let Some(node) = &view.node {
        defined.routes.retain(|it| it.nodes.matches(&node.labels));
    }
    let mut devices = assign_roles(&network, &defined, &agent);
    let (mut hooks, mut exits, mut config_problems) = (Vec::new(), BTreeMap::new(), None);
    let mut names = Vec::new();
    if agent.is_in_force {
        names = unread.or_default(views::names(node));
        hooks = unread.or_default(hooks_on(node, &network, &devices).await);
    }
    if let Some(path) = config {
        let loaded = files::read(path).load_afresh(None);
        defined = Definitions::from(&loaded.config);
        devices = assign_roles(&network, &defined, &agent);
        exits = exits_by_device(&loaded.config, &network);
        config_problems = Some(loaded.problems);
    } else if agent.is_in_force {
        for row in unread.or_default(views::exits(node).await) {
            exits.insert(row.name, row.problem.map_or(Ok(row.addresses), Err));
        }
    }
    Facts {
        system,
        agent,
        defined,
        config_problems,
        exits,
        names,
        network,
        devices,
        unused_routes,
        cluster_ranges: view.ranges().collect(),
        node_ranges: view.node.map(|node| node.ranges).unwrap_or_default(),
        hooks,
        unread: unread.0,
    }
}

async fn unused_routes(network: &Network) -> Result<BTreeSet<IpNet>> {
    let (netlink, mut unused) = (Netlink::connect()?, BTreeSet::new());
    let tailscale = network.tailscale_device().map(|it| it.index);
    for route in network
        .routes
        .iter()
        .filter(|it| Some(it.ifindex) == tailscale)
    {
        // An address from the documentation's ranges stands for the internet.
        let address = match route.prefix {
            IpNet::V4(net) if net.prefix_len() == 0 => [203, 0, 113, 254].into(),
            IpNet::V6(net) if net.prefix_len() == 0 => {
                [0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1].into()
            }
            net => net.hosts().nth(2).unwrap_or(net.addr()),
        };
        if netlink.way_out(address).await? != tailscale {
            unused.insert(route.prefix);
        }
    }
    Ok(unused)
}

fn system(pins: &Pins, agent: &Agent, unread: &mut Unread) -> System {
    let has_loaded = agent.is_running && agent.is_in_force && agent.report.attach.is_some();
    let programs = if has_loaded {
        Programs::InUse
    } else {
        byway_datapath::try_loading().map_or_else(
            |error| Programs::Refused(error.root_cause().to_string()),
            |()| Programs::Accepted,
        )
    };
    let writing = rustix::fs::access(pins.nearest_existing(), Access::WRITE_OK);
    // A kernel built without user namespaces has no such file.
    let user_ids = fs::read_to_string("/proc/self/uid_map").ok();
    System {
        kernel_release: rustix::system::uname().release().to_string_lossy().into(),
        capabilities: unread.or_default(capabilities()),
        is_in_user_namespace: user_ids
            .is_some_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"])),
        has_tcx: byway_datapath::has_tcx(),
        programs,
        pin_dir: pins.root().to_owned(),
        bpffs: match (pins.check_filesystem(), writing) {
            (Err(_), _) => Bpffs::Absent,
            (_, Err(Errno::ROFS)) => Bpffs::ReadOnly,
            _ => Bpffs::Writable,
        },
    }
}

fn capabilities() -> Result<u64> {
    const STATUS: &str = "/proc/self/status";
    let status = fs::read_to_string(STATUS).unwrap_or_default();
    let bits = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    (bits.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok()))
        .with_context(|| format!("cannot read {STATUS}; mount /proc"))
}

fn assign_roles(network: &Network, defined: &Definitions, agent: &Agent) -> DeviceRoles {
    let exits: BTreeSet<&str> = defined.exits.values().filter_map(Exit::device).collect();
    let Report { interfaces, .. } = &agent.report;
    // To the agent, an uplink stays one when it loses its routes.
    let known = (interfaces.iter().filter(|it| it.role == Role::Uplink))
        .filter_map(|it| network.links.get(&it.index))
        .map(|link| &link.name);
    let uplinks: Vec<String> = known.chain(&agent.setup.uplinks).cloned().collect();
    DeviceRoles::of(network, &exits, &uplinks)
}

async fn hooks_on(node: &Node, network: &Network, devices: &DeviceRoles) -> Result<Vec<Hook>> {
    let netlink = Netlink::connect()?;
    let classic = ClassicTc::read(&netlink, &node.state).await?;
    let mut hooks = Vec::new();
    'links: for link in network.links.values() {
        let Some(&role) = devices.roles.get(&link.index) else {
            continue;
        };
        let mut hook = Hook {
            interface: link.name.clone(),
            role,
            occupants: BTreeMap::new(),
        };
        for direction in [Direction::Ingress, Direction::Egress] {
            let ifindex = link.index;
            let point = HookPoint { ifindex, direction };
            let found = byway_datapath::occupants(&node.pins, &classic, point).await;
            match found.with_context(|| format!("cannot list the programs on {}", link.name))? {
                Some(occupants) => hook.occupants.insert(direction.to_string(), occupants),
                None => continue 'links,
            };
        }
        hooks.push(hook);
    }
    Ok(hooks)
}

/// As a new agent would find them, before any probe.
fn exits_by_device(
    config: &Config,
    network: &Network,
) -> BTreeMap<String, Result<Vec<IpAddr>, Problem>> {
    let env = Environment {
        network,
        is_hooked: &|_| true,
        relay_port: None,
        now: clock::now(),
    };
    let mut health = Health::default();
    Exits::judge(config, &mut health, &env);
    let mut exits = BTreeMap::new();
    for (name, exit) in &config.exits {
        if let ExitKind::Interface(device) = &exit.kind {
            let link = network.link_named(device).into_iter();
            let addresses = link
                .flat_map(|it| byway_core::exits::sources(exit, it, network))
                .collect();
            let state = health.why_down(name).map_or(Ok(addresses), Err);
            exits.insert(name.clone(), state);
        }
    }
    exits
}

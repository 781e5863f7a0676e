//! Whether the agent is ready, and what is wrong.

use std::{
    collections::BTreeMap,
    mem::take,
    net::{IpAddr, SocketAddr},
};

use byway_config::{Mode, Route, Via, codes::HOST_LOOKUPS, problem::Problem};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Now, Reconciler, codes::*, degradation, name_status, schedule::Step, update};
use crate::{
    codes::{WIREGUARD_SETTING_IGNORED, error, warning},
    endpoints::devices::{Attach, Role},
    exits::tailscale::split_dns::SplitDns,
    names::{FailedOver, Scope},
    policy::plan::MAX_TEAM_RULES,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Why the agent is not ready. It is ready when there are none.
    pub blockers: Vec<String>,
    /// The same, with their codes and fixes.
    pub blocked_by: Vec<Problem>,
    /// What keeps some route from working as it is written.
    pub degraded_by: Vec<Problem>,
    pub problems: Vec<Problem>,
    /// What a sound set-up may have too.
    pub notes: Vec<Problem>,
    pub attach: Option<Attach>,
    pub interfaces: Vec<Interface>,
    /// Grows each time changed configuration text is in the kernel.
    pub revision: u64,
    /// When the agent last knew itself in sync with the API server, in Unix seconds.
    pub last_sync_at: Option<u64>,
    /// How many queries have found no virtual IP free, since the agent started.
    pub virtual_ip_refusals: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub role: Role,
    /// A pod's verified addresses.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// `namespace/name`, once it is known.
    #[serde(default)]
    pub pod: Option<String>,
}

/// A stored format. It changes with each pod, so it is kept apart from the routes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    pub never_captured: Vec<IpNet>,
    pub scope: Scope,
    pub node_labels: BTreeMap<String, String>,
    /// The agent's own.
    pub resolvers: Vec<SocketAddr>,
    /// Those that pods ask.
    pub cluster_dns: Vec<SocketAddr>,
    pub failed_over: FailedOver,
    pub split_dns: SplitDns,
    /// That of the exits' Secrets.
    pub namespace: Option<String>,
}

#[derive(Default)]
pub struct Status {
    pub report: Report,
    pub bounds: Bounds,
    pub revision: u64,
    pub serving_problems: Vec<Problem>,
    pub persistence_problems: Vec<Problem>,
    /// Those that take a pass over every destination. Kept while only time passes.
    pub destination_problems: Option<Vec<Problem>>,
    /// Since the report's list of them was made.
    pub may_have_other_interfaces: bool,
}

impl Status {
    pub fn resume(revision: u64) -> Self {
        let report = Report {
            revision,
            ..Report::default()
        }
        .starting();
        Self {
            report,
            revision,
            ..Self::default()
        }
    }
}

impl Report {
    /// What a new agent says in the place of this report of the last one's.
    pub fn starting(&self) -> Self {
        Self {
            revision: self.revision,
            last_sync_at: self.last_sync_at,
            ..Self::default()
        }
        .blocked_by(vec![error(STARTING, "the agent is starting")])
    }

    pub fn blocked_by(self, blocked_by: Vec<Problem>) -> Self {
        Self {
            blockers: blocked_by.iter().map(Problem::text).collect(),
            blocked_by,
            ..self
        }
    }
}

/// Gives the report if it has changed.
pub fn renew(state: &mut Reconciler, now: Now) -> Option<Report> {
    if state.status.destination_problems.is_none() {
        let (devices, network) = (&state.endpoints.devices, &state.endpoints.network);
        let obstacles = devices.obstacles(network, |net| state.planning.plan.captured_within(net));
        state.status.destination_problems =
            Some([name_status::of_routes(state), obstacles].concat());
    }
    let (mut blockers, mut problems) = (Vec::new(), problems(state, now));
    for (step, why) in &state.schedule.failures {
        match failure(*step, why) {
            (problem, true) => blockers.push(problem),
            (problem, false) => problems.push(problem),
        }
    }
    add_blockers(state, &mut blockers);
    problems.sort();
    problems.dedup();
    let is_note =
        |it: &mut Problem| it.code == HOST_LOOKUPS || it.code == WIREGUARD_SETTING_IGNORED;
    let report = Report {
        notes: problems.extract_if(.., is_note).collect(),
        degraded_by: degradation::causes(state),
        problems,
        attach: Some(state.settings.attach),
        revision: state.status.revision,
        last_sync_at: state.cluster.contact.last_sync(),
        virtual_ip_refusals: state.naming.virtual_ip_refusals,
        ..Report::default()
    }
    .blocked_by(blockers);
    let mut listed = take(&mut state.status.report.interfaces);
    let has_other_interfaces =
        take(&mut state.status.may_have_other_interfaces) && update(&mut listed, interfaces(state));
    let has_changed = update(&mut state.status.report, report) || has_other_interfaces;
    state.status.report.interfaces = listed;
    has_changed.then(|| state.status.report.clone())
}

/// And whether it keeps the agent from being ready.
fn failure(step: Step, why: &str) -> (Problem, bool) {
    use Step::*;
    let problem = match step {
        ReadNetwork | WriteTables | TakeOver | Hook | Publish | Revalidate | RouteFallback | WriteAnswers => {
            return (error(KERNEL_REFUSED, why), true);
        }
        StoreNames | StoreConfiguration | StoreIdentities | StoreCluster | StoreHealth | StoreBounds | StoreReport => {
            error(STATE_UNWRITABLE, format!("{why}, so the next agent may not know all that this one does")).with_fix("make room in the state directory, and check its permissions")
        }
        ProvideRelay => error(RELAY_UNAVAILABLE, why),
        ProvideGateways => error(KERNEL_REFUSED, why),
        DeleteConntrack => warning(CONNTRACK_UNREACHABLE, format!("a new pod may inherit the firewall's verdict on the last pod with its address: {why}")).with_fix("load the kernel module nf_conntrack_netlink"),
        ReadCilium => warning(CILIUM_UNREADABLE, format!("{why}, so byway may drop what Cilium's L7 proxy dials, or route a NodePort's UDP replies")).with_fix("use a byway that knows this release of Cilium"),
        _ => warning(KERNEL_REFUSED, why),
    };
    (problem, false)
}

fn add_blockers(state: &Reconciler, blockers: &mut Vec<Problem>) {
    let (configuration, naming) = (&state.configuration, &state.naming);
    if state.settings.is_standby {
        let message = "no agent is running, and a standby keeps its last routes in force";
        blockers.push(error(STANDING_BY, message).with_fix("look at the agent's pod"));
    } else {
        if !configuration.is_synced {
            blockers.push(error(STARTING, "the configuration has not been read yet"));
        }
        blockers.extend(state.cluster.blockers().map(|it| error(STARTING, it)));
    }
    let unsettled = naming.names.unsettled();
    // Once ready, an edit that brings a new name is no reason to stop being so.
    if let Some(name) = &unsettled
        && !state.status.report.blockers.is_empty()
    {
        blockers.push(error(STARTING, format!("{name} has not been resolved yet")));
    }
    if state.schedule.is_due(Step::Publish) {
        return blockers.push(error(STARTING, "the programs are not attached yet"));
    }
    // A pod with no hook is still caught at the uplink; an uplink with none catches nothing.
    for (name, why) in hook_failures(state, false) {
        blockers.push(error(HOOK_FAILED, format!("cannot hook {name}: {why}")));
    }
    if let Some(ifindex) = state
        .kernel
        .hooks
        .as_ref()
        .and_then(|it| it.remnants.first())
    {
        let message = format!(
            "an earlier agent's programs on {} drop routed connections, and their pins are hidden",
            state.endpoints.name_of(*ifindex)
        );
        let fix = "set the chart's mountBpffs=true, or start the agent once with CAP_SYS_ADMIN";
        blockers.push(error(PINS_HIDDEN, message).with_fix(fix));
    }
    if !state.endpoints.devices.has_way_out() {
        let message = "found no interface by which traffic leaves the node";
        blockers.push(error(UPLINK_UNKNOWN, message).with_fix("name it with --uplink"));
    }
    if let Some(uplink) = state.bypass() {
        let message = format!(
            "pods' traffic can leave by {uplink} without ever leaving Open vSwitch, where byway cannot see it, \
             so routed connections are dropped"
        );
        let fix = "with OVN-Kubernetes use its local gateway mode (routingViaHost), and with another CNI whose \
             traffic does pass the node's stack, name the switch's own port with --uplink";
        blockers.push(error(NODE_BYPASSED, message).with_fix(fix));
    }
    let is_meant_to_capture = |route: &Route| {
        route.team.is_none() && route.mode == Mode::Enforce && route.via != Via::Direct
    };
    let has_routes = configuration.has_lost_every_route()
        || configuration.routes.iter().any(is_meant_to_capture);
    // A name that does not exist has nothing to leak. One that cannot be resolved may have.
    let may_leak = || !state.planning.answers_names || naming.names.has_unresolved_name();
    if blockers.is_empty()
        && has_routes
        && unsettled.is_none()
        && state.planning.plan.captured().next().is_none()
        && may_leak()
    {
        blockers.push(
            error(NOTHING_CAPTURED, "no route captures any address").with_fix("see the problems"),
        );
    }
}

/// Each interface's name, and why it has no hook.
fn hook_failures(state: &Reconciler, of_pods: bool) -> impl Iterator<Item = (&str, &String)> {
    let is_pod = |ifindex: &u32| state.endpoints.devices.roles.get(ifindex) == Some(&Role::Pod);
    let failures = state.kernel.hooks.iter().flat_map(|hooks| &hooks.failures);
    let failures = failures.filter(move |(ifindex, _)| is_pod(ifindex) == of_pods);
    failures.map(|(ifindex, why)| (state.endpoints.name_of(*ifindex), why))
}

fn problems(state: &Reconciler, now: Now) -> Vec<Problem> {
    let (configuration, endpoints) = (&state.configuration, &state.endpoints);
    let (kernel, status) = (&state.kernel, &state.status);
    let found = [
        &configuration.problems,
        &status.serving_problems,
        &status.persistence_problems,
        &state.exits.problems,
        &endpoints.devices.problems,
    ];
    let found = found.into_iter().chain(&status.destination_problems);
    let mut problems: Vec<Problem> = found.flatten().cloned().collect();
    problems.extend(state.cluster.contact.problems());
    problems.extend(selector_problems(state, now));
    problems.extend(name_status::limits(state, now.monotonic));
    problems.extend(state.planning.plan.overlap.problem());
    for team in &state.planning.plan.over_budget {
        let message = format!(
            "the routes of namespace {team} need more than {MAX_TEAM_RULES} kernel rules, \
             so what they match is refused"
        );
        let fix = "use fewer port ranges, or fewer routes that overlap";
        problems.push(warning(TEAM_OVER_BUDGET, message).with_fix(fix));
    }
    for (name, why) in hook_failures(state, true) {
        let message = format!("cannot hook {name}, so its pod takes the slower path: {why}");
        problems.push(warning(HOOK_FAILED, message));
    }
    for ifindex in kernel.hooks.iter().flat_map(|hooks| &hooks.outranked) {
        let name = endpoints.name_of(*ifindex);
        let message =
            format!("another tc filter on {name} has priority 1 and can keep packets from byway");
        problems.push(warning(HOOK_OUTRANKED, message).with_fix("give it a later priority"));
    }

    let [wanted, actual] = state.settings.max_flows;
    if wanted != actual {
        let fix = format!("--max-flows {wanted} applies after `byway cleanup` or a reboot");
        let message = format!("the flow table keeps its size of {actual}");
        problems.push(warning(FLOW_TABLE_SIZE_KEPT, message).with_fix(fix));
    }
    if configuration.is_synced && configuration.config.routes.is_empty() {
        let message = "there are no routes, so nothing is captured";
        problems.push(warning(NOTHING_CAPTURED, message));
    }
    problems
}

fn selector_problems(state: &Reconciler, now: Now) -> Vec<Problem> {
    if state.cluster.exists {
        let mut routes = state.configuration.routes.iter();
        let are_needed =
            routes.any(|route| route.mode == Mode::Enforce && route.from.needs_identity());
        let (endpoints, pods) = (&state.endpoints, state.cluster.pods());
        return endpoints.identity_problems(pods, are_needed, now.unix_seconds);
    }
    let problem = |route: &Route| {
        let lacks = |fields: &str, effect: &str| {
            let message = format!(
                "route `{}`: {fields} --kube: without a cluster, {effect}",
                route.name
            );
            Problem::error(NEEDS_CLUSTER, route.place.clone(), message)
        };
        if route.from.needs_identity() {
            let effect = "no pod is identified, so what it matches is dropped";
            return Some(
                lacks("selecting pods by anything but their address needs", effect)
                    .with_fix("use `from.cidrs`"),
            );
        }
        (!route.nodes.is_empty())
            .then(|| lacks("`nodes` needs", "this node counts as having no labels"))
    };
    let routes = state.configuration.config.routes.iter();
    routes.filter_map(problem).collect()
}

fn interfaces(state: &Reconciler) -> Vec<Interface> {
    let endpoints = &state.endpoints;
    let mut addresses: BTreeMap<u32, Vec<IpAddr>> = BTreeMap::new();
    for (address, owner) in endpoints.owners.iter() {
        addresses.entry(owner.ifindex).or_default().push(address);
    }
    let interface = |&index: &u32| {
        let addresses = addresses.remove(&index).unwrap_or_default();
        let pod = addresses
            .iter()
            .rev()
            .find_map(|it| endpoints.identities.pod_at(*it));
        Some(Interface {
            name: endpoints.name_of(index).to_owned(),
            index,
            role: *endpoints.devices.roles.get(&index)?,
            pod: pod.map(|pod| pod.full_name()),
            addresses,
        })
    };
    let hooked = state.kernel.hooks.iter().flat_map(|hooks| &hooks.complete);
    hooked.filter_map(interface).collect()
}

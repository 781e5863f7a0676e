//! An explanation from configuration alone. Nothing is resolved, and every exit is taken to be up.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use byway_api::explain::{Dns, ExitState, Explanation, Origin};
use byway_config::{
    Config, Server,
    matching::{Answers, Sender},
};
use byway_core::{
    names::{NameIndex, Scope},
    policy::evaluate::{Attempt, Dialled, Outcome, World},
};

use super::{Destination, Source, about, conclude, host_and_port, rank};

/// What an agent would know, and files do not say.
#[derive(Debug, Default)]
pub struct Assumptions {
    pub labels: BTreeMap<String, String>,
    pub namespace_labels: BTreeMap<String, String>,
    pub service_account: String,
    pub pod_address: Option<IpAddr>,
    /// `None`: every route applies.
    pub node_labels: Option<BTreeMap<String, String>>,
    pub resolves_to: Option<IpAddr>,
    pub cluster_domain: String,
}

pub fn suppose(
    config: &Config,
    source: &Source,
    destination: &Destination,
    given: &Assumptions,
) -> Explanation {
    let (origin, sender) = sender_of(source, given);
    let scope = Scope {
        cluster_domain: given.cluster_domain.clone(),
        answers_host: true,
        ..Scope::default()
    };
    let world = World {
        routes: &config.routes,
        node_labels: given.node_labels.as_ref(),
        scope: &scope,
        never_captured: &config.cluster,
    };
    let (dialled, names) = match (&destination.server, given.resolves_to) {
        (Server::Address(address), _) => (Dialled::Address(*address), Answers::new()),
        (Server::Name(name), address) => {
            let names = [(name.clone(), BTreeSet::from_iter(address))];
            (Dialled::Name(name, address), names.into())
        }
    };
    let port = destination.port_for(&world, &sender, dialled, &names);
    let attempt = Attempt {
        sender: &sender,
        dialled,
        names: &names,
        protocol: destination.protocol,
        port,
    };
    let evaluation = world.evaluate(&attempt);
    let rule = evaluation.rule();
    let mut it = about(origin, destination, port);
    let winner = rank(&mut it, &rule, &evaluation.entries, &attempt);
    it.address = dialled.address();
    if let Some(route) = winner {
        let state = |name: &String| ExitState::of(name, config.exits.get(name));
        it.exits = route.exits().iter().map(state).collect();
        it.exit = route.exits().first().cloned();
        let server = route.to_server().unwrap_or(&destination.server).clone();
        // A ping has no port to replace.
        let to_port = route.to_port().filter(|_| port != 0);
        it.server = Some(host_and_port(server, to_port.or(Some(port))));
    }
    conclude(&mut it, Outcome::of(&rule, true, &evaluation.entries));

    if let Some(name) = destination.server.name() {
        let mut here = config.routes.clone();
        here.retain(|it| {
            given
                .node_labels
                .iter()
                .all(|labels| it.nodes.matches(labels))
        });
        let index = NameIndex::new(&here, &scope);
        let view = index.view_for(name, &sender);
        let viewer = view.and_then(|view| index.viewer(name, view)).flatten();
        it.dns = Some(Dns {
            by_byway: viewer.is_some(),
            virtual_ip: viewer.is_some_and(|it| it.is_virtual()),
            addresses: given.resolves_to.into_iter().collect(),
            error: None,
        });
        let routes = config.routes.iter();
        let mut matches = routes.flat_map(|route| route.matches.iter().chain(&route.except));
        if given.resolves_to.is_none() && matches.any(|it| !it.is_name()) {
            it.notes.push(format!(
                "{name} is not resolved here, so CIDRs play no part; give --resolves-to"
            ));
        }
    }
    let routes = || evaluation.entries.iter().map(|entry| entry.route);
    let mut note = |is_due: bool, note: &str| it.notes.extend(is_due.then(|| note.to_owned()));
    note(
        given.node_labels.is_none() && routes().any(|route| !route.nodes.is_empty()),
        "every route is taken to apply to the node; give --node-labels",
    );
    note(
        matches!(source, Source::Pod { .. })
            && given.pod_address.is_none()
            && routes().any(|route| !route.from.cidrs.is_empty()),
        "the pod's address is not known, and `from.cidrs` needs it; give --pod-address",
    );
    note(
        matches!(sender, Sender::KnownPod { .. })
            && given.labels.is_empty()
            && routes().any(|route| !route.from.labels.is_empty()),
        "the pod is taken to have no labels; give --labels",
    );
    note(
        given.namespace_labels.is_empty()
            && routes().any(|route| !route.from.namespace_selector.is_empty()),
        "the namespace is taken to have no labels; give --namespace-labels",
    );
    note(
        evaluation.is_undecided,
        "give the source as NAMESPACE/POD, with --labels",
    );
    it
}

fn sender_of(source: &Source, given: &Assumptions) -> (Origin, Sender) {
    let mut origin = Origin::default();
    let namespace = match source {
        Source::Host => {
            origin.host = true;
            return (origin, Sender::Host);
        }
        Source::Address(address) => {
            origin.address = Some(*address);
            None
        }
        Source::Pod { namespace, name } => {
            (origin.pod, origin.address) = (Some(format!("{namespace}/{name}")), given.pod_address);
            Some(namespace.clone())
        }
    };
    let address = origin.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let sender = match namespace {
        None if given.labels.is_empty() => Sender::Pod { address },
        namespace => Sender::KnownPod {
            address,
            namespace: namespace.unwrap_or_else(|| "default".to_owned()),
            labels: given.labels.clone(),
            namespace_labels: Some(given.namespace_labels.clone()),
            service_account: Some(given.service_account.clone()),
        },
    };
    (origin, sender)
}

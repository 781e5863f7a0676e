//! What the agent tells the CLI, through the state directory.

use std::net::IpAddr;

use byway_config::{
    Addressing, Config, LabelSelector, Mode, OnFailure, Route, Selector, Server, Standing, Via,
    problem::{Place, Problem},
};
use byway_core::endpoints::devices::{Attach, Role};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Why the agent is not ready. It is ready when there are none.
    pub blockers: Vec<String>,
    pub problems: Vec<Problem>,
    pub attach: Option<Attach>,
    pub interfaces: Vec<Interface>,
    /// Grows each time changed configuration text is in the kernel.
    pub revision: u64,
    /// When the agent last knew itself in sync with the API server, in Unix seconds.
    pub last_sync_at: Option<u64>,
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

/// How the agent was started, as far as the doctor must know.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub version: String,
    pub uplinks: Vec<String>,
    pub virtual_pools: Vec<IpNet>,
}

/// The words for the numbers in the kernel's maps.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Labels {
    pub routes: Vec<RouteLabel>,
    pub exits: Vec<ExitLabel>,
    pub cluster: Vec<IpNet>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteLabel {
    pub id: String,
    pub name: String,
    #[serde(rename = "match")]
    pub matches: Vec<String>,
    pub except: Vec<String>,
    pub ports: Vec<String>,
    pub from: Selector,
    pub to: Option<String>,
    pub to_server: Option<Server>,
    pub address: Addressing,
    /// The exit whose resolver is asked for its names.
    pub resolver: Option<String>,
    pub via: Vec<String>,
    pub on_failure: OnFailure,
    pub standing: Standing,
    pub mode: Mode,
    pub nodes: LabelSelector,
    pub place: Place,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExitLabel {
    pub name: String,
    pub interface: String,
    pub proxy: Option<String>,
    pub exclusive: bool,
    pub place: Place,
}

impl From<&Config> for Labels {
    fn from(config: &Config) -> Self {
        let exits = config.exits.iter().map(|(name, exit)| ExitLabel {
            name: name.clone(),
            interface: exit.device().unwrap_or_default().to_owned(),
            proxy: exit.proxy().map(ToString::to_string),
            exclusive: exit.exclusive,
            place: exit.place.clone(),
        });
        Self {
            routes: config.routes.iter().map(RouteLabel::from).collect(),
            exits: exits.collect(),
            cluster: config.cluster.clone(),
        }
    }
}

impl From<&Route> for RouteLabel {
    fn from(route: &Route) -> Self {
        Self {
            id: route.id.clone(),
            name: route.name.clone(),
            matches: route.matches.iter().map(ToString::to_string).collect(),
            except: route.except.iter().map(ToString::to_string).collect(),
            ports: route.ports.iter().map(ToString::to_string).collect(),
            from: route.from.clone(),
            to: route.to.as_ref().map(ToString::to_string),
            via: match &route.via {
                Via::Direct => vec!["direct".to_owned()],
                Via::Exits(exits) => exits.clone(),
            },
            to_server: route.to.as_ref().map(|to| to.server.clone()),
            address: route.address,
            resolver: route.resolver.clone(),
            on_failure: route.on_failure,
            standing: route.standing,
            mode: route.mode,
            nodes: route.nodes.clone(),
            place: route.place.clone(),
        }
    }
}

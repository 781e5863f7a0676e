//! What the agent tells the CLI, through the state directory.

use byway_config::{
    Addressing, LabelSelector, Mode, OnFailure, Route, Selector, Server, Standing, Via,
    problem::Place,
};
pub use byway_core::reconcile::{Interface, Report};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// How the agent was started, as far as the doctor must know.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub version: String,
    pub uplinks: Vec<String>,
    pub virtual_pools: Vec<IpNet>,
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

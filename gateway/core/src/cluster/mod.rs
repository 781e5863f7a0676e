//! What the agent knows of the cluster, and what it tells it.

mod contact;
pub mod route_sets;
mod verdicts;
mod view;

pub use self::{
    contact::{Condition, Contact, Subject},
    verdicts::{Announced, Kind, Verdict},
    view::{ClusterView, ConfigMap, ConfigMaps, Content, Discovery, NodeFacts, RouteSets, Update},
};

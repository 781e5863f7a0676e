//! The agent's side of the state directory.

use anyhow::Result;
use byway_api::{
    basis::Definitions,
    report::{Report, Setup},
    stored::NodeChanges,
};
use byway_core::{
    cluster::{ClusterView, Contact},
    reconcile::{Document, Inherited},
};
use byway_datapath::{Inspector, Pins};
use byway_io::{name_log::NameLog, state::StateDir};

use super::{Input, Options};
use crate::sources::cloud;

/// Reads what the last agent left, and says that this one is starting. With the API server down,
/// an agent carries on from what the last one saw.
pub fn begin(options: &Options, state: &StateDir, pins: &Pins) -> Result<Inherited> {
    let is_restored = options.data.restore(state).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        false
    });
    let has_datapath = pins.are_in_use()?;
    let has_rebooted = is_restored && !has_datapath;
    let report: Report = state.read_or_set_aside();
    let setup = Setup {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        uplinks: options.uplinks.clone(),
        virtual_pools: options.virtual_pools.clone(),
    };
    state.read_or_set_aside::<NodeChanges>();
    let noted =
        state.update(|changes: &mut NodeChanges| changes.pin_dir = Some(pins.root().to_owned()));
    // The loop reports a full directory, and routes without it.
    let noted = noted.and(state.write(&report.starting()));
    if let Err(error) = noted.and(state.write(&setup)) {
        tracing::error!("{error:#}");
    }
    let (mut view, mut contact) = (ClusterView::default(), Contact::default());
    if let Input::Cluster(settings) = &options.input {
        view = state.read_or_set_aside();
        if has_rebooted {
            view.forget_pod_addresses();
        }
        view.take_service_settings(settings.services.as_ref());
        contact = Contact::resume(
            report.last_sync_at,
            settings.services.is_some(),
            settings.not_ready_taint.clone(),
        );
    }
    view.cloud_services = cloud::service_addresses();
    Ok(Inherited {
        has_datapath,
        has_rebooted,
        last_good: state.read_or_set_aside(),
        names: NameLog::new(state).read_or_set_aside(),
        remains: Inspector::open(pins)
            .map(|it| it.remains_of_names())
            .unwrap_or_default(),
        identities: state.read_or_set_aside(),
        health: state.read_or_set_aside(),
        revision: report.revision,
        view,
        contact,
        ..Inherited::default()
    })
}

/// A file that fails does not keep the others from being written.
pub fn write(state: &StateDir, names: &NameLog, document: Document) -> Result<()> {
    match document {
        Document::Configuration(last_good, config) => {
            (state.write(&last_good)).and(state.write(&Definitions::from(&*config)))
        }
        Document::Names(records) => names.append(&records),
        Document::Identities(identities) => state.write(&identities),
        Document::Cluster(view, announced) => state
            .write(&*view)
            .and(announced.map_or(Ok(()), |it| state.write(&it))),
        Document::Health(health) => state.write(&health),
        Document::Bounds(bounds) => state.write(&bounds),
        Document::Report(report) => state.write(&report),
    }
}

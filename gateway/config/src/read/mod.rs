//! From text to entries, each judged by itself.

mod address;
mod cache;
mod exit;
mod fields;
mod labels;
mod manifest;
mod port;
mod proxy;
mod reader;
mod route;
mod secret;
mod selector;
mod service;
mod team;

use std::collections::BTreeSet;

pub use address::{name as parse_name, target as parse_target};
pub use cache::ParseCache;
pub use exit::{ExitEntry, check_name as check_exit_name};
use fields::Fields;
pub use manifest::{CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE};
use reader::{Lines, Reader};
pub use route::RouteEntry;
pub use secret::secret_name as parse_secret_name;
pub use selector::namespace as parse_namespace;
pub use service::read as service;
pub use team::{TeamText, read as team};

use crate::{
    Source,
    last_good::ClusterRanges,
    problem::Place,
    report::Report,
    schema::DOCUMENT,
    source::SourceSet,
    yaml,
    yaml::{Budget, Node},
};

/// All that the sources say, in the order of their places.
#[derive(Default)]
pub struct Written {
    pub cluster: Vec<ClusterEntry>,
    pub exits: Vec<ExitEntry>,
    pub routes: Vec<RouteEntry>,
    /// The sources that exist.
    pub present: SourceSet,
    /// The sources with a part that could not be made out. What is missing from one of them may be
    /// in that part, so it does not count as deleted.
    pub incomplete: SourceSet,
    /// The ConfigMaps that were given, or found labelled in manifests, as [`Place::configmap`] names them.
    pub configmaps: BTreeSet<String>,
    /// If known, it tells which of those in manifests are teams'.
    pub administrator_namespace: Option<String>,
    pub team_texts: Vec<TeamText<'static>>,
}

#[derive(Clone)]
pub struct ClusterEntry {
    pub readable: ClusterRanges,
    pub is_broken: bool,
}

fn source(source: &Source, written: &mut Written, report: &mut Report) {
    let mut reader = Reader::new(source.origin.place(), Lines::After(0), written, report);
    text(&mut reader, &source.text, &mut Budget::default());
}

fn text(reader: &mut Reader, text: &str, budget: &mut Budget) {
    reader.written.present.add(&reader.source);
    for parsed in yaml::parse(text, budget) {
        match parsed {
            Ok(node) if node.is_null() => {}
            Ok(node) if manifest::is_manifest(&node) => manifest::read(reader, &node, budget),
            Ok(node) => document(reader, &node),
            Err(error) => {
                let place = Place {
                    line: error.line.map(|line| reader.lines.locate(line)),
                    ..reader.source.clone()
                };
                reader.report.error(place, error.why);
                reader.mark_incomplete();
            }
        }
    }
}

fn document(reader: &mut Reader, node: &Node) {
    let errors_before = reader.errors;
    let fields = reader.fields(node, &DOCUMENT);
    if reader.errors > errors_before {
        reader.mark_incomplete();
    }
    if let Some(node) = administrators_field(reader, &fields, "cluster") {
        cluster(reader, node);
    }
    if let Some(node) = administrators_field(reader, &fields, "exits") {
        exit::read_all(reader, node);
    }
    for node in fields.get("routes").into_iter().flat_map(Node::items) {
        route::read(reader, node);
    }
}

fn administrators_field<'n>(
    reader: &mut Reader,
    fields: &Fields<'n>,
    field: &str,
) -> Option<&'n Node> {
    let node = fields.get(field)?;
    if reader.team.is_some() {
        let why = diagnostic!(
            ADMINISTRATOR_ONLY: "only byway's administrator can set `{field}`";
            "remove it, and keep `routes`"
        );
        reader.error(node, why);
        // Routes may be indented under it.
        reader.skip(node);
        return None;
    }
    Some(node)
}

fn cluster(reader: &mut Reader, node: &Node) {
    let errors_before = reader.errors;
    let ranges = reader.list("cluster", node, address::cidr);
    reader.written.cluster.push(ClusterEntry {
        readable: ClusterRanges {
            place: reader.source.clone(),
            ranges,
        },
        is_broken: reader.errors > errors_before,
    });
}

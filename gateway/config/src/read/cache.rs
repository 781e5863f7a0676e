//! What each source was read as, so that an edit costs the parsing of one source and not of all.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use super::Written;
use crate::{Source, report::Report};

#[derive(Default)]
pub struct ParseCache {
    /// If known, it tells which of the ConfigMaps in manifests are teams'.
    pub administrator_namespace: Option<String>,
    readings: BTreeMap<Source, (Written, Report)>,
}

impl ParseCache {
    /// What `sources` say. It forgets all other sources.
    pub fn read(&mut self, sources: BTreeSet<&Source>, report: &mut Report) -> Written {
        let mut written = Written::default();
        let mut before = take(&mut self.readings);
        for source in sources {
            let (source, reading) = before.remove_entry(source).unwrap_or_else(|| {
                let (mut own, mut problems) = (Written::default(), Report::default());
                own.administrator_namespace = self.administrator_namespace.clone();
                super::source(source, &mut own, &mut problems);
                (source.clone(), (own, problems))
            });
            written.add(&reading.0);
            report.add_all(&reading.1);
            self.readings.insert(source, reading);
        }
        written
    }
}

impl Written {
    fn add(&mut self, other: &Self) {
        let Self {
            cluster,
            exits,
            routes,
            present,
            incomplete,
            configmaps,
            administrator_namespace: _,
            team_texts,
        } = other;
        self.cluster.extend_from_slice(cluster);
        self.exits.extend_from_slice(exits);
        self.routes.extend_from_slice(routes);
        self.present.add_all(present);
        self.incomplete.add_all(incomplete);
        self.configmaps.extend(configmaps.iter().cloned());
        self.team_texts.extend_from_slice(team_texts);
    }
}

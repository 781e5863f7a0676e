//! What each source was read as, so that an edit costs the parsing of one source and not of all.

use std::{collections::BTreeMap, mem::take};

use super::Written;
use crate::{Source, report::Report};

#[derive(Default)]
pub struct Memory(BTreeMap<Source, (Written, Report)>);

impl Memory {
    /// Adds what `sources` say to `written`, and forgets all other sources. A memory serves one
    /// [`Written::administrator_namespace`].
    pub fn read<'a>(
        &mut self,
        sources: impl IntoIterator<Item = &'a Source>,
        written: &mut Written,
        report: &mut Report,
    ) {
        let mut before = take(&mut self.0);
        for source in sources {
            let (source, reading) = before.remove_entry(source).unwrap_or_else(|| {
                let mut own = Written {
                    administrator_namespace: written.administrator_namespace.clone(),
                    ..Written::default()
                };
                let mut problems = Report::default();
                super::source(source, &mut own, &mut problems);
                (source.clone(), (own, problems))
            });
            written.add(&reading.0);
            report.add_all(&reading.1);
            self.0.insert(source, reading);
        }
    }
}

impl Written {
    fn add(&mut self, other: &Self) {
        let Self {
            cluster,
            exits,
            routes,
            present,
            doubts,
            configmaps,
            administrator_namespace: _,
            team_texts,
        } = other;
        self.cluster.extend_from_slice(cluster);
        self.exits.extend_from_slice(exits);
        self.routes.extend_from_slice(routes);
        self.present.add_all(present);
        self.doubts.add_all(doubts);
        self.configmaps.extend(configmaps.iter().cloned());
        self.team_texts.extend_from_slice(team_texts);
    }
}

//! The ConfigMaps of one team's namespace.

use std::borrow::Cow;

use super::{
    Written,
    reader::{Lines, Reader},
};
use crate::{Diagnostic, Origin, Source, problem::Place, report::Report, yaml::Budget};

/// How far aliases may expand a team's text, as a multiple of its quota.
const MAX_EXPANSION: usize = 2;

/// One key of a ConfigMap outside the administrator's namespace, not yet parsed.
#[derive(Clone)]
pub struct TeamText<'a> {
    pub namespace: String,
    pub place: Place,
    pub text: Cow<'a, str>,
    pub(super) lines: Lines,
}

impl<'a> TeamText<'a> {
    pub fn of(source: &'a Source, report: &mut Report) -> Option<Self> {
        let Origin::ConfigMap { namespace, .. } = &source.origin else {
            let why = diagnostic!(
                ADMINISTRATOR_ONLY: "a team's routes go in a ConfigMap"; "move them to one"
            );
            report.error(source.origin.place(), why);
            return None;
        };
        Some(Self {
            namespace: namespace.clone(),
            place: source.origin.place(),
            text: source.text.as_str().into(),
            lines: Lines::After(0),
        })
    }
}

/// `quota` is the namespace's, in bytes.
pub fn read(texts: &[&TeamText], quota: usize, report: &mut Report) -> Result<Written, Diagnostic> {
    let mut written = Written::default();
    let mut budget = Budget::within(quota, MAX_EXPANSION * quota);
    for each in texts {
        let mut reader = Reader::new(each.place.clone(), each.lines, &mut written, report);
        reader.team = Some(&each.namespace);
        super::text(&mut reader, &each.text, &mut budget);
        if budget.is_spent() {
            return Err(diagnostic!(
                OVER_QUOTA: "with aliases expanded, this namespace's text is over its quota";
                "use fewer aliases"
            ));
        }
    }
    Ok(written)
}

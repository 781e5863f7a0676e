//! `explain` over HTTP. It never probes.

use std::sync::Arc;

use byway_api::explain::Explanation;
use hyper::{StatusCode, Uri};

use super::Shared;
use crate::views::explain::{self, Destination, NotHere, Source};

/// As it was typed.
#[derive(Default)]
pub struct Question {
    pub source: String,
    pub destination: String,
    has_probe: bool,
}

impl Question {
    pub fn of(uri: &Uri) -> Self {
        let mut question = Self::default();
        for (key, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            match &*key {
                "source" => value.trim().clone_into(&mut question.source),
                "destination" => value.trim().clone_into(&mut question.destination),
                "probe" => question.has_probe = true,
                _ => {}
            }
        }
        question
    }

    pub fn is_blank(&self) -> bool {
        self.source.is_empty() && self.destination.is_empty()
    }

    pub async fn answer(&self, shared: &Shared) -> Result<Explanation, (StatusCode, String)> {
        let parsed = self.parse().map_err(|why| (StatusCode::BAD_REQUEST, why));
        let (source, destination) = parsed?;
        let node = Arc::clone(&shared.node);
        let job = async move { explain::gather(&node, &source, &destination).await };
        shared.explainer.run(job).await.map_err(|error| {
            let status = match error.is::<NotHere>() {
                true => StatusCode::NOT_FOUND,
                false => StatusCode::SERVICE_UNAVAILABLE,
            };
            (status, format!("{error:#}"))
        })
    }

    fn parse(&self) -> Result<(Source, Destination), String> {
        if self.has_probe {
            let why = "no probe is made over HTTP; run `byway explain --probe` as root on the node";
            return Err(why.into());
        }
        let source = (self.source.parse()).map_err(|why| format!("`source`: {why}"))?;
        if self.destination.is_empty() {
            return Err("`destination`: give a name or an address, with an optional :PORT".into());
        }
        let destination =
            (self.destination.parse()).map_err(|why| format!("`destination`: {why}"))?;
        Ok((source, destination))
    }
}

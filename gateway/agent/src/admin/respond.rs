//! Which request gets which answer. None changes how traffic is routed.

use std::{net::IpAddr, sync::Arc, time::Instant};

use anyhow::Result;
use byway_core::access::{Content, Visit};
use hyper::{
    Method, StatusCode,
    body::Bytes,
    header,
    http::{request::Parts, uri::Authority},
};
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Shared,
    certificate::Certificate,
    explain::Question,
    metrics, page,
    reply::{self, HTML, JSON, Reply, TEXT},
};
use crate::{
    doctor,
    views::{self, Node, events},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    /// `--health-listen`
    Health,
    /// `--listen`
    Page,
}

pub struct Caller {
    pub port: Port,
    pub from: IpAddr,
    pub to: IpAddr,
    /// `None` in plain HTTP.
    pub shown: Option<Arc<Certificate>>,
}

pub async fn respond(request: &Parts, caller: &Caller, shared: &Arc<Shared>) -> Reply {
    if !matches!(request.method, Method::GET | Method::HEAD) {
        let why = "nothing can be changed over HTTP";
        return reply::error(StatusCode::METHOD_NOT_ALLOWED, why);
    }
    let path = request.uri.path();
    let content = match (path, caller.port) {
        ("/healthz" | "/readyz", _) => Content::Probe,
        ("/metrics", _) => Content::Metrics,
        (_, Port::Page) => Content::Private,
        (_, Port::Health) => {
            let why = "only /healthz, /readyz and /metrics are served here";
            return reply::error(StatusCode::NOT_FOUND, why);
        }
    };
    let authority = authority_of(request);
    let host = (authority.as_ref()).map(|it| it.host().trim_matches(['[', ']']));
    let client = Visit {
        from: caller.from,
        to: caller.to,
        host,
        is_tls: caller.shown.is_some(),
        is_certified_host: (caller.shown.as_ref().zip(host))
            .is_some_and(|(it, host)| it.is_for(host)),
    };
    if let Err(denial) = shared.policy.borrow().admit(content, &client) {
        return reply::error(StatusCode::FORBIDDEN, &denial.to_string());
    }
    let answer = match content {
        Content::Probe => {
            let (status, text) = shared.health.answer(path, Instant::now());
            // A blocker can have a routed name in it.
            let may_know = status.is_success() || shared.policy.borrow().is_reader(&client);
            let text = if may_know { &text } else { "not ready\n" };
            Ok(reply::new(status, TEXT, text.to_owned()))
        }
        Content::Private if is_embedded_elsewhere(request) => {
            let why = "another site may not ask for this";
            Ok(reply::error(StatusCode::FORBIDDEN, why))
        }
        Content::Metrics => scrape(shared).await,
        Content::Private => private(request, shared).await,
    };
    answer.unwrap_or_else(|why| reply::error(StatusCode::SERVICE_UNAVAILABLE, &format!("{why:#}")))
}

/// A web site cannot read the answer, but could still have the agent look names up.
fn is_embedded_elsewhere(request: &Parts) -> bool {
    let value = |name| request.headers.get(name).map(|it| it.as_bytes());
    matches!(value("sec-fetch-site"), Some(b"cross-site" | b"same-site"))
        && value("sec-fetch-dest") != Some(b"document")
}

fn authority_of(request: &Parts) -> Option<Authority> {
    let host = request.headers.get(header::HOST)?;
    Authority::try_from(host.as_bytes()).ok()
}

async fn scrape(shared: &Arc<Shared>) -> Result<Reply> {
    let own = Arc::clone(shared);
    let job = async move { own.metrics.scrape(&own.node).await };
    let text = shared.worker.run(job).await?;
    Ok(reply::ok(metrics::CONTENT_TYPE, text))
}

/// Only the end of the path counts, so a proxy in front need not strip its prefix.
async fn private(request: &Parts, shared: &Arc<Shared>) -> Result<Reply> {
    let (directory, file) = request.uri.path().rsplit_once('/').unwrap_or_default();
    if let Some((kind, content)) = page::asset(file) {
        return Ok(reply::ok(kind, content));
    }
    let body = match (directory.ends_with("/v1"), file) {
        (false, "") => return Ok(reply::ok(HTML, page::render(request, shared).await?)),
        (true, "status") => json(shared, |node| async move { views::status(&node) }).await?,
        (true, "routes") => json(shared, |node| async move { views::routes(&node) }).await?,
        (true, "names") => json(shared, |node| async move { views::names(&node) }).await?,
        (true, "exits") => json(shared, |node| async move { views::exits(&node).await }).await?,
        (true, "doctor") => {
            let examine = |node: Arc<Node>| async move {
                Ok(doctor::diagnose(&doctor::gather(&node, None).await))
            };
            json(shared, examine).await?
        }
        (true, "events") => {
            let mut query = form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes());
            let after = query.find(|(key, _)| key == "after");
            match after.map(|(_, cursor)| cursor.parse()).transpose() {
                Ok(after) => return listing(shared, move |node| events::follow(node, after)).await,
                Err(why) => return Ok(reply::error(StatusCode::BAD_REQUEST, why)),
            }
        }
        (true, "explain") => match Question::of(&request.uri).answer(shared).await {
            Ok(explanation) => serde_json::to_vec(&explanation)?,
            Err((status, why)) => return Ok(reply::error(status, &why)),
        },
        (true, "flows") => return listing(shared, views::flows).await,
        _ => {
            let why = "no such page; try /, /metrics, or /v1/ and status, routes, exits, names, flows, events, explain or doctor";
            return Ok(reply::error(StatusCode::NOT_FOUND, why));
        }
    };
    Ok(reply::ok(JSON, body))
}

async fn json<T: Serialize, Job: Future<Output = Result<T>> + Send + 'static>(
    shared: &Shared,
    gather: impl FnOnce(Arc<Node>) -> Job,
) -> Result<Vec<u8>> {
    let view = gather(Arc::clone(&shared.node));
    let job = async move { Ok(serde_json::to_vec(&view.await?)?) };
    shared.worker.run(job).await
}

async fn listing<T: Serialize>(
    shared: &Shared,
    gather: impl FnOnce(&Node) -> Result<T> + Send + 'static,
) -> Result<Reply> {
    let turn = Arc::clone(&shared.flow_listings).acquire_owned().await?;
    let json = json(shared, |node| async move { gather(&node) }).await?;
    let body = Bytes::from_owner(Listing { json, _turn: turn });
    Ok(reply::ok(JSON, body))
}

/// A full table is tens of megabytes, so it holds its turn until the client has read it.
struct Listing {
    json: Vec<u8>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Listing {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

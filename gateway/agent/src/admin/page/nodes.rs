//! Links to other nodes' pages, inside the pod proxy that the reader came by.

use std::time::{Duration, Instant};

use byway_api::text::plain;
use byway_kube::{agents, agents::AgentPod};
use maud::{Markup, html};
use tokio::{sync::Mutex, time::timeout};

const MAX_LINKS: u32 = 200;
const KEPT_FOR: Duration = Duration::from_secs(30);
/// The page is wanted most when the API server is in trouble.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// The `[scheme:]pod[:port]` of `/api/v1/namespaces/NS/pods/…/proxy/`.
#[derive(Debug, PartialEq, Eq)]
pub struct Proxied<'a> {
    scheme: &'static str,
    pod: &'a str,
    port: Option<u16>,
}

impl<'a> Proxied<'a> {
    /// The API server puts the path that it was asked for in `X-Forwarded-Uri`.
    pub fn parse(forwarded_uri: &'a str) -> Option<Self> {
        let (start, target) = forwarded_uri.strip_suffix("/proxy/")?.rsplit_once('/')?;
        let (scheme, pod, port) = match target.split(':').collect::<Vec<_>>()[..] {
            _ if !start.ends_with("/pods") => return None,
            [pod] => ("", pod, ""),
            [pod, port] => ("", pod, port),
            ["http", pod, port] => ("http:", pod, port),
            ["https", pod, port] => ("https:", pod, port),
            _ => return None,
        };
        let port = port.parse().ok();
        Some(Self { scheme, pod, port })
    }

    /// Relative, so that the API server leaves it alone, and it keeps a prefix that nobody told us of.
    fn link_to(&self, pod: &str) -> String {
        let port = match self.port {
            Some(port) => format!(":{port}"),
            None if self.scheme.is_empty() => String::new(),
            None => ":".to_owned(),
        };
        format!("../../{}{pod}{port}/proxy/", self.scheme)
    }
}

type Listing = Result<Vec<AgentPod>, String>;

#[derive(Default)]
pub struct Nodes(Mutex<Option<(Instant, Listing)>>);

impl Nodes {
    pub async fn menu(&self, namespace: &str, here: &Proxied<'_>) -> Markup {
        let mut kept = self.0.lock().await;
        kept.take_if(|(at, _)| at.elapsed() > KEPT_FOR);
        let (_, listing) = match &mut *kept {
            Some(kept) => kept,
            none => {
                let listing = timeout(LIST_TIMEOUT, agents::list(namespace, MAX_LINKS)).await;
                let listing = listing.unwrap_or_else(|_| Err("no answer".to_owned()));
                none.insert((Instant::now(), listing))
            }
        };
        html! {
            nav aria-label="Nodes" {
                @match listing {
                    Ok(agents) => @for agent in agents.iter() {
                        a href=(here.link_to(&agent.pod)) aria-current=[(agent.pod == here.pod).then_some("page")] {
                            (plain(&agent.node))
                        }
                    },
                    Err(why) => span .quiet { "Cannot list the other nodes: " (plain(why)) },
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_keeps_the_scheme_and_the_port() {
        for (target, link) in [
            ("pods/a", Some("../../b/proxy/")),
            ("pods/a:9943", Some("../../b:9943/proxy/")),
            ("pods/https:a:9943", Some("../../https:b:9943/proxy/")),
            ("pods/https:a:", Some("../../https:b:/proxy/")),
            ("pods/javascript:a:1", None),
            ("services/a:9943", None),
        ] {
            let uri = format!("/api/v1/namespaces/byway/{target}/proxy/");
            let found = Proxied::parse(&uri).map(|here| here.link_to("b"));
            assert_eq!(found.as_deref(), link, "{target}");
        }
    }
}

//! What the key controller reads and writes in the cluster.

mod follow;
mod objects;

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
pub use byway_kube::proxy::choose as choose_proxy;
use byway_kube::{
    client::{self, Connection, Failure},
    events,
};
use k8s_openapi::api::core::v1::{self as api, Secret};
use kube::{
    Api,
    api::{DeleteParams, Patch, PostParams},
};
use serde_json::json;

use self::objects::{MARKER, RECORDS};
pub(crate) use self::{
    follow::{Watched, follow},
    objects::TailscaledPod,
};
use crate::decisions::{History, Node};

const FORBIDDEN_FIX: &str = "allow it in the key controller's role";
/// How often a write is tried while others write too.
const TRIES: usize = 8;

pub struct Places {
    /// Of the keys' Secret and of the tailscaled pods.
    pub namespace: String,
    pub secret: String,
    pub pod_selector: String,
    /// Holds a state Secret for each node, under the node's name.
    pub state_namespace: String,
}

/// The pod's or the context's. Fails if there are no credentials.
pub async fn own_namespace() -> Result<String> {
    Ok(client::connect().await?.default_namespace().to_owned())
}

/// A node as the API server has it now.
pub(crate) struct Snapshot {
    pub history: History,
    pub node: Node,
    state_version: Option<String>,
}

pub(crate) struct Store<'a> {
    places: &'a Places,
    connection: Connection,
}

impl<'a> Store<'a> {
    pub fn new(places: &'a Places) -> Self {
        Self {
            places,
            connection: Connection::default(),
        }
    }

    pub async fn read(&mut self, name: &str, has_pod: bool) -> Result<Snapshot> {
        let (_, history) = self.history().await?;
        let get = async |client| Api::<api::Node>::all(client).get_metadata(name).await;
        let node = found(self.connection.ask(get).await).context("cannot read the Node")?;
        let state = self.secret(&self.places.state_namespace, name).await;
        let state = state.context("cannot read its state Secret")?;
        Ok(Snapshot {
            node: Node {
                name: name.to_owned(),
                presence: follow::presence(node.is_some(), has_pod),
                key: history.keys.get(name).cloned(),
                state: state.as_ref().map(objects::state).unwrap_or_default(),
            },
            history,
            state_version: state.and_then(|it| it.metadata.resource_version),
        })
    }

    /// Applies `edit` to the newest history, and returns the result. `None` if `edit` declines.
    pub async fn update(
        &mut self,
        node: &str,
        edit: impl Fn(&mut History) -> bool,
    ) -> Result<Option<History>> {
        let (namespace, name) = (&self.places.namespace, &self.places.secret);
        for _ in 0..TRIES {
            let (mut secret, mut history) = self.history().await?;
            if !edit(&mut history) {
                return Ok(None);
            }
            objects::write_history(&mut secret, &history, node)?;
            let params = PostParams::default();
            let put = async |api: Api<Secret>| api.replace(name, &params, &secret).await;
            match self.connection.ask_in(namespace, put).await {
                Ok(_) => return Ok(Some(history)),
                Err(failure) if failure.code == Some(409) => {}
                Err(mut failure) => {
                    // An admission rule may quote what it refuses.
                    let keys = history.keys.values().map(|key| key.expose());
                    for key in keys.filter(|key| !key.is_empty()) {
                        for form in [key, &BASE64_STANDARD.encode(key)] {
                            failure.message = failure.message.replace(form, "[secret]");
                        }
                    }
                    let place = format!("cannot write the Secret {namespace}/{name}");
                    return Err(with_fix(failure).context(place));
                }
            }
        }
        bail!("something else keeps writing the Secret {namespace}/{name}")
    }

    async fn secret(&mut self, namespace: &str, name: &str) -> Result<Option<Secret>> {
        let get = async |api: Api<Secret>| api.get(name).await;
        found(self.connection.ask_in(namespace, get).await)
    }

    async fn history(&mut self) -> Result<(Secret, History)> {
        let (namespace, name) = (&self.places.namespace, &self.places.secret);
        let place = format!("the Secret {namespace}/{name}");
        let secret = (self.secret(namespace, name).await)
            .with_context(|| format!("cannot read {place}"))?
            .with_context(|| format!("{place} is missing; create it empty, as the chart does"))?;
        let history = objects::history(&secret).with_context(|| {
            format!(
                "{RECORDS} in {place} is damaged; restore it, or remove that entry, after which the \
                 present devices are never deleted"
            )
        })?;
        Ok((secret, history))
    }

    pub async fn delete_state(&mut self, node: &str) -> Result<()> {
        let namespace = &self.places.state_namespace;
        let delete = async |api: Api<Secret>| api.delete(node, &DeleteParams::default()).await;
        let outcome = found(self.connection.ask_in(namespace, delete).await);
        outcome.map(drop).context("cannot delete its state Secret")
    }

    /// False if the state Secret has changed since the snapshot.
    pub async fn withdraw_marker(&mut self, snapshot: &Snapshot) -> Result<bool> {
        let change = Patch::Merge(json!({
            "metadata": {"resourceVersion": snapshot.state_version},
            "data": {MARKER: null},
        }));
        let (namespace, name) = (&self.places.state_namespace, &snapshot.node.name);
        let patch = async |api: Api<Secret>| api.patch(name, &Default::default(), &change).await;
        match self.connection.ask_in(namespace, patch).await {
            Ok(_) => Ok(true),
            Err(failure) if matches!(failure.code, Some(404 | 409)) => Ok(false),
            Err(failure) => Err(with_fix(failure).context("cannot change its state Secret")),
        }
    }

    /// On the pod, or with none on the keys' Secret.
    pub async fn post_event(
        &mut self,
        pod: Option<&TailscaledPod>,
        is_warning: bool,
        reason: &str,
        message: &str,
    ) -> Result<()> {
        let namespace = &self.places.namespace;
        let name = pod.map_or(&self.places.secret, |pod| &pod.name);
        let event = json!({
            "metadata": {"generateName": "byway-keys-"},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": if pod.is_some() { "Pod" } else { "Secret" },
                "namespace": namespace,
                "name": name,
                "uid": pod.map(|pod| &pod.uid),
            },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": "byway-keys"},
        });
        let posted = events::post(&mut self.connection, namespace, event).await;
        posted.map_err(with_fix)
    }
}

fn found<T>(outcome: Result<T, Failure>) -> Result<Option<T>> {
    match outcome {
        Ok(object) => Ok(Some(object)),
        Err(failure) if failure.code == Some(404) => Ok(None),
        Err(failure) => Err(with_fix(failure)),
    }
}

fn with_fix(failure: Failure) -> anyhow::Error {
    if failure.is_forbidden() && failure.message.contains(" cannot ") {
        return anyhow!("{failure}; {FORBIDDEN_FIX}");
    }
    anyhow!("{failure}")
}

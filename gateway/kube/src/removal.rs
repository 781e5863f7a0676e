//! Telling whether an agent is stopped because byway is being removed.
//!
//! Deleting the manifests runs no hook, and often deletes the agent's account and roles first. So a
//! refusal counts too, if the same request was allowed before.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Namespace};
use kube::Api;
use tokio::{
    sync::SetOnce,
    time::{Instant, sleep, timeout},
};

use crate::client::{Connection, Failure};

/// A DaemonSet that is back within this time was only replaced.
const COMEBACK: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Installation {
    namespace: String,
    daemonset: String,
    has_been_seen: Arc<SetOnce<()>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Finding {
    Present,
    Gone,
    Refused,
    Unknown,
}

impl Installation {
    pub fn follow(namespace: String, daemonset: String) -> Self {
        let installation = Self {
            namespace,
            daemonset,
            has_been_seen: Arc::default(),
        };
        let own = installation.clone();
        tokio::spawn(async move {
            while own.look().await[0] != Finding::Present {
                sleep(RETRY).await;
            }
            let _ = own.has_been_seen.set(());
        });
        installation
    }

    /// In any doubt it is not, and the routes stay in force.
    pub async fn is_removed(&self) -> bool {
        use Finding::*;
        let deadline = Instant::now() + COMEBACK;
        while self.has_been_seen.initialized() {
            let is_removed = match self.look().await {
                [Gone, _] | [_, Gone] | [Refused, Refused] => true,
                // The other role may be next to go.
                [Refused, _] => false,
                [Present | Unknown, _] => break,
            };
            if Instant::now() >= deadline {
                return is_removed;
            }
            sleep(Duration::from_secs(1)).await;
        }
        false
    }

    /// At the DaemonSet and at its namespace.
    async fn look(&self) -> [Finding; 2] {
        let mut connection = Connection::default();
        let set = connection.ask_in(&self.namespace, async |api: Api<DaemonSet>| {
            api.get_metadata(&self.daemonset).await
        });
        let set = timeout(ANSWER_TIME, set).await;
        let namespace = connection.ask(async |client| {
            Api::<Namespace>::all(client)
                .get_metadata(&self.namespace)
                .await
        });
        let namespace = timeout(ANSWER_TIME, namespace).await;
        let answers = [
            set.map(|it| it.map(|it| it.metadata)),
            namespace.map(|it| it.map(|it| it.metadata)),
        ];
        answers.map(|answer| match answer {
            Ok(Ok(metadata)) if metadata.deletion_timestamp.is_none() => Finding::Present,
            Ok(
                Ok(_)
                | Err(Failure {
                    code: Some(404), ..
                }),
            ) => Finding::Gone,
            Ok(Err(Failure {
                code: Some(401 | 403),
                ..
            })) => Finding::Refused,
            _ => Finding::Unknown,
        })
    }
}

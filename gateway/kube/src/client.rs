//! Making a client, and making it anew when a request fails.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use byway_api::text::first_cause;
use byway_core::cluster::Condition;
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Config, Resource,
    config::{Kubeconfig, KubeconfigError},
};
use tokio::time::timeout;

pub(crate) use crate::proxy::host_of;
use crate::{kubeconfig, proxy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Short enough that an edit applies within a minute of the end of an outage that swallows packets.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// What kubectl's flags of these names choose.
#[derive(Default)]
pub struct Choice {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

/// A client with the credentials as they are now: from `KUBECONFIG`, else the pod's.
pub async fn connect() -> Result<Client> {
    connect_to(&Choice::default()).await
}

pub(crate) async fn connect_to(choice: &Choice) -> Result<Client> {
    Client::try_from(config_of(choice).await?).context("cannot use the cluster's credentials")
}

pub(crate) async fn config() -> Result<Config> {
    config_of(&Choice::default()).await
}

async fn config_of(choice: &Choice) -> Result<Config> {
    let file = (choice.kubeconfig.as_ref()).map_or_else(Kubeconfig::read, Kubeconfig::read_from);
    let (mut config, own_proxy) = match file {
        Ok(mut file) => {
            if let Some(context) = &choice.context {
                ensure!(
                    file.contexts.iter().any(|it| it.name == *context),
                    "the kubeconfig has no context {context}; see `kubectl config get-contexts`"
                );
                file.current_context = Some(context.clone());
            }
            kubeconfig::settings(file).context("cannot use the kubeconfig")?
        }
        // Other errors are left out, since they may quote the file, and so a token.
        Err(error) if choice.kubeconfig.is_some() || choice.context.is_some() => match error {
            KubeconfigError::ReadConfig(why, path) => {
                bail!("cannot read the kubeconfig {}: {why}", path.display())
            }
            _ => bail!("cannot use the kubeconfig; `kubectl config view` says what is wrong"),
        },
        Err(_) => {
            let config = Config::incluster().context(
                "found no cluster: set KUBECONFIG to a readable kubeconfig, or run this in a pod",
            );
            (config?, None)
        }
    };
    config.proxy_url = proxy::choose(own_proxy, &config.cluster_url)?;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers retry, at their own pace.
    config.default_retry = false;
    let user_agent = concat!("byway/", env!("CARGO_PKG_VERSION"));
    config
        .headers
        .push((hyper::header::USER_AGENT, user_agent.try_into()?));
    Ok(config)
}

/// A client that is made anew after a failure, which follows rotated credentials and authorities.
#[derive(Default)]
pub struct Connection(Option<Client>);

impl Connection {
    pub async fn ask<T>(
        &mut self,
        request: impl AsyncFnOnce(Client) -> kube::Result<T>,
    ) -> Result<T, Failure> {
        let client = match self.0.take() {
            Some(client) => client,
            None => connect()
                .await
                .map_err(|error| Failure::other(format!("{error:#}")))?,
        };
        let answer = timeout(ANSWER_TIMEOUT, request(client.clone()))
            .await
            .map_err(|_| Failure::other(format!("no answer in {ANSWER_TIMEOUT:?}")))?
            .map_err(Failure::from);
        if let Ok(_) | Err(Some(404 | 409 | 422 | 429)) = answer.as_ref().map_err(|it| it.code) {
            self.0 = Some(client);
        }
        answer
    }

    /// The same for one kind of object in one namespace.
    pub async fn ask_in<K, T>(
        &mut self,
        namespace: &str,
        request: impl AsyncFnOnce(Api<K>) -> kube::Result<T>,
    ) -> Result<T, Failure>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        let request = async |client| request(Api::namespaced(client, namespace)).await;
        self.ask(request).await
    }
}

/// For a command, which has one client for its whole life.
pub(crate) async fn answer<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = timeout(ANSWER_TIMEOUT, request).await;
    let answer = answer.context("the API server does not answer")?;
    answer.map_err(|error| anyhow!("{}", Failure::from(error)))
}

#[derive(Debug)]
pub struct Failure {
    /// The HTTP status, if the API server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl Failure {
    pub fn other(message: impl Into<String>) -> Self {
        Self {
            code: None,
            message: message.into(),
        }
    }

    /// The wording depends on whether the resource has selectable fields of its own.
    pub(crate) fn is_unknown_field(&self) -> bool {
        let wordings = ["not a known field selector", "field label not supported"];
        self.code == Some(400) && wordings.iter().any(|it| self.message.contains(it))
    }

    /// Whether what was asked for is forbidden or not there, so that asking again soon is no use.
    pub(crate) fn is_unavailable(&self) -> bool {
        matches!(self.code, Some(403 | 404))
    }

    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self {
                code: Some(status.code),
                message: status.message,
            };
        }
        Self::other(first_cause(&error))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<&Failure> for Condition {
    fn from(failure: &Failure) -> Self {
        if failure.is_forbidden() {
            Self::Forbidden(failure.to_string())
        } else {
            Self::Failing(failure.to_string())
        }
    }
}

//! Reaching an agent's loopback port by a port-forward.

use std::{fmt::Display, pin::pin};

use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::Portforwarder};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, copy_bidirectional};

use super::{Agent, AgentsClient, Failure};

/// Several times a listing of the default flow table.
const MAX_ANSWER_BYTES: usize = 256 << 20;
const MAX_ERROR_CHARS: usize = 500;

/// kube's task would outlive its handle.
struct Forward(Portforwarder);

impl Drop for Forward {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl AgentsClient {
    /// One of the agent's JSON views. A failure has a code only if it is the API server's.
    pub async fn ask<T: DeserializeOwned>(&self, agent: &Agent, path: &str) -> Result<T, Failure> {
        let exchange = async {
            let (mut forward, stream) = self.open(agent).await?;
            let error = forward.0.take_error(agent.port);
            let why = match get(stream, path).await {
                Ok(answer) => return Ok(answer),
                Err(why) => why,
            };
            // The runtime says on a channel of its own that it could not connect.
            drop(forward);
            let error = match error {
                Some(error) => error.await,
                None => None,
            };
            let (port, why) = (agent.port, error.unwrap_or(why));
            let message = format!("its agent did not answer on loopback, port {port}: {why}");
            Err(Failure::other(message))
        };
        let (status, body) = self.in_time(exchange).await?;
        if status == StatusCode::OK {
            return serde_json::from_slice(&body).map_err(|error| {
                let advice = "do the plugin and the agent have the same version?";
                Failure::other(format!("its answer cannot be read ({error}); {advice}"))
            });
        }
        let text = String::from_utf8_lossy(&body);
        let text: String = text.trim().chars().take(MAX_ERROR_CHARS).collect();
        Err(Failure::other(text))
    }

    /// Joins `local` to a new connection to the agent, until that ends.
    pub async fn relay(
        &self,
        agent: &Agent,
        local: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), Failure> {
        let (_forward, mut stream) = self.in_time(self.open(agent)).await?;
        // Browsers drop connections as they please.
        let _ = copy_bidirectional(local, &mut stream).await;
        Ok(())
    }

    async fn open(&self, agent: &Agent) -> Result<(Forward, DuplexStream), Failure> {
        if let Some(trouble) = &agent.trouble {
            return Err(Failure::other(trouble));
        }
        let pods = Api::<Pod>::namespaced(self.client.clone(), &agent.namespace);
        let opened = pods.portforward(&agent.pod, &[agent.port]).await;
        let mut forward = Forward(opened.map_err(|error| {
            let mut failure = Failure::from(error);
            failure.message = if failure.is_forbidden() {
                format!("{failure}; reading the agents takes `get` and `create` on pods/portforward in the namespace {}", agent.namespace)
            } else {
                format!("the port-forward failed: {failure}")
            };
            failure
        })?);
        let stream = forward.0.take_stream(agent.port);
        let stream = stream.ok_or_else(|| Failure::other("the port-forward has no stream"))?;
        Ok((forward, stream))
    }
}

async fn get(stream: DuplexStream, path: &str) -> Result<(StatusCode, Bytes), String> {
    fn words(error: impl Display) -> String {
        error.to_string()
    }
    let request = Request::get(path).header(HOST, "localhost");
    let request = request.body(Empty::<Bytes>::new()).map_err(words)?;
    let handshake = http1::handshake(TokioIo::new(stream)).await;
    let (mut sender, connection) = handshake.map_err(words)?;
    let mut answer = pin!(async {
        let (head, body) = (sender.send_request(request).await.map_err(words)?).into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
        Ok((head.status, body.map_err(words)?.to_bytes()))
    });
    tokio::select! {
        answer = &mut answer => answer,
        // It has handed over all that it read, or its error.
        _ = connection => answer.await,
    }
}

//! The names for which the API server has a certificate.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kube::client::ConfigExt;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use webpki::EndEntityCert;

use crate::client::{self, host_of};

const HANDSHAKE_TIME: Duration = Duration::from_secs(2);

/// In lower case, with no wildcard. Through a proxy there are none.
pub async fn names() -> Result<Vec<String>> {
    let config = client::config().await?;
    if config.proxy_url.is_some() {
        return Ok(Vec::new());
    }
    let (host, port) = (
        host_of(&config.cluster_url),
        config.cluster_url.port_u16().unwrap_or(443),
    );
    let expected = config
        .tls_server_name
        .as_deref()
        .unwrap_or(host)
        .to_owned()
        .try_into()?;
    let connector = TlsConnector::from(Arc::new(config.rustls_client_config()?));
    let connect = async {
        connector
            .connect(expected, TcpStream::connect((host, port)).await?)
            .await
    };
    let stream = timeout(HANDSHAKE_TIME, connect).await??;
    let own = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first);
    let certificate = EndEntityCert::try_from(own.context("it showed no certificate")?)?;
    let names = certificate
        .valid_dns_names()
        .filter(|it| !it.starts_with('*'));
    Ok(names.map(str::to_ascii_lowercase).collect())
}

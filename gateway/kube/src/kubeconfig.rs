//! A client's settings from a kubeconfig.
//!
//! kube's own loader fails on a `NO_PROXY` that kubectl takes, such as one that ends in a comma.

use anyhow::{Context, Result};
use kube::{
    Config,
    config::{ExecAuthCluster, Kubeconfig},
};
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};

/// Those of the current context, and its `proxy-url`.
pub fn settings(file: Kubeconfig) -> Result<(Config, Option<String>)> {
    let name = file.current_context.context("it has no current context")?;
    let context = file.contexts.into_iter().find(|it| it.name == name);
    let context =
        (context.and_then(|it| it.context)).with_context(|| format!("it has no context {name}"))?;
    let cluster = file
        .clusters
        .into_iter()
        .find(|it| it.name == context.cluster);
    let cluster = cluster.and_then(|it| it.cluster);
    let cluster = cluster.with_context(|| format!("it has no cluster {}", context.cluster))?;
    let user = file
        .auth_infos
        .into_iter()
        .find(|it| Some(&it.name) == context.user.as_ref());

    let server = cluster
        .server
        .as_deref()
        .context("its cluster has no server")?;
    let mut config = Config::new(
        server
            .parse()
            .context("its cluster's server is not a URL")?,
    );
    // This also reads the authority, from the kubeconfig or from its file.
    let for_plugin = ExecAuthCluster::try_from(&cluster)?;
    if let Some(pem) = &for_plugin.certificate_authority_data {
        let roots = CertificateDer::pem_slice_iter(pem).map(|it| it.map(|der| der.to_vec()));
        let roots = roots.collect::<Result<_, _>>();
        config.root_cert = Some(roots.context("its cluster's certificate authority is not PEM")?);
    }
    config.auth_info = user.and_then(|it| it.auth_info).unwrap_or_default();
    if let Some(plugin) = config
        .auth_info
        .exec
        .as_mut()
        .filter(|it| it.provide_cluster_info)
    {
        plugin.cluster = Some(for_plugin);
    }
    config.default_namespace = context.namespace.unwrap_or(config.default_namespace);
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.disable_compression = cluster.disable_compression.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name;
    Ok((config, cluster.proxy_url))
}

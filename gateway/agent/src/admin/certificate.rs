//! The certificate that both ports show.

use std::sync::Arc;

use byway_config::{
    Diagnostic, SecretSource,
    problem::{Place, Problem},
};
use byway_core::codes;
use byway_io::{secret_data::SecretData, tls};
use rustls::{
    ServerConfig,
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_rustls::TlsAcceptor;

use super::Shared;
use crate::sources::secrets::{LastGood, Secrets};

pub struct Certificate {
    config: Arc<ServerConfig>,
    leaf: Option<CertificateDer<'static>>,
}

impl Certificate {
    fn of(data: &SecretData) -> Result<Self, Diagnostic> {
        let chain = data.get("tls.crt");
        Ok(Self {
            config: Arc::new(tls::server_config(data)?),
            leaf: chain.and_then(|pem| CertificateDer::from_pem_slice(pem).ok()),
        })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.config).into()
    }

    pub fn is_for(&self, host: &str) -> bool {
        let leaf = self
            .leaf
            .iter()
            .find_map(|it| ParsedCertificate::try_from(it).ok());
        leaf.zip(ServerName::try_from(host).ok())
            .is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
    }
}

/// A failure here is a problem, and never a blocker: the routes work without a certificate.
pub async fn follow(source: SecretSource, secrets: Secrets, shared: Arc<Shared>) {
    let mut known = LastGood::follow(&secrets, &source, Certificate::of);
    loop {
        known.changed().await;
        let effect = match known.value() {
            Some(_) => "the metrics and the page keep their last good certificate",
            None => {
                "there is no certificate, so the metrics and the page are served only on loopback"
            }
        };
        let problem = |why: &Diagnostic| Problem {
            code: codes::CERTIFICATE_UNUSABLE,
            ..why.clone().about(effect).error_at(Place::default())
        };
        shared.certificate.send_replace(known.value());
        shared.report("--tls", known.error().map(problem));
    }
}

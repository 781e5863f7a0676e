//! Certificates from a Secret or a directory.

use std::sync::Arc;

use byway_config::{Diagnostic, diagnostic};
use rustls::{
    ClientConfig, InconsistentKeys, RootCertStore, ServerConfig,
    client::Resumption,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::secret_data::SecretData;

const CA: &str = "ca.crt";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

/// Serves `tls.crt` with `tls.key`.
pub fn server_config(data: &SecretData) -> Result<ServerConfig, Diagnostic> {
    let missing = || diagnostic!(SECRET_UNUSABLE: "it has no {CERTIFICATE} and no {KEY}"; "give a kubernetes.io/tls Secret, or a directory with both");
    let pair = key_pair(data)?.ok_or_else(missing)?;
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder
        .with_safe_default_protocol_versions()
        .map_err(|it| diagnostic!(SECRET_UNUSABLE: "{it}"))?;
    Ok(builder.with_no_client_auth().with_cert_resolver(pair))
}

/// Trusts `ca.crt` alone, or else the public CAs, and shows `tls.crt` if there is one.
pub fn client_config(data: &SecretData) -> Result<ClientConfig, Diagnostic> {
    let pair = key_pair(data)?;
    let entries: Vec<_> = data.iter().collect();
    let roots = match (data.get(CA), &entries[..]) {
        (Some(pem), _) => roots_in(CA, pem)?,
        // A single file, under any name.
        (None, [(name, pem)]) => roots_in(name, pem)?,
        (None, _) if pair.is_none() => {
            return Err(
                diagnostic!(SECRET_UNUSABLE: "it has none of {CA}, {CERTIFICATE} and {KEY}"; "add them, or rename its keys"),
            );
        }
        (None, _) => public_roots(),
    };
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder
        .with_safe_default_protocol_versions()
        .map_err(|it| diagnostic!(SECRET_UNUSABLE: "{it}"))?;
    let builder = builder.with_root_certificates(roots);
    Ok(match pair {
        Some(pair) => {
            let mut config = builder.with_client_cert_resolver(pair);
            // A Squid that demands a certificate offers sessions, and fails each attempt to resume one.
            config.resumption = Resumption::disabled();
            config
        }
        None => builder.with_no_client_auth(),
    })
}

pub fn public_client_config() -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions()?;
    Ok(builder
        .with_root_certificates(public_roots())
        .with_no_client_auth())
}

/// Mozilla's CAs, which are built in since the image has none, and the system's or `SSL_CERT_FILE`'s.
fn public_roots() -> RootCertStore {
    let system = rustls_native_certs::load_native_certs();
    if let Some(error) = system.errors.first() {
        tracing::warn!("cannot read all trusted CAs: {error}; see SSL_CERT_FILE");
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    roots.add_parsable_certificates(system.certs);
    roots
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the one provider in the binary"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// No error quotes the PEM parser's, which can hold a line of the key.
fn key_pair(data: &SecretData) -> Result<Option<Arc<SingleCertAndKey>>, Diagnostic> {
    let (chain, key) = match (data.get(CERTIFICATE), data.get(KEY)) {
        (None, None) => return Ok(None),
        (Some(_), None) => {
            return Err(
                diagnostic!(SECRET_UNUSABLE: "{KEY} is missing"; "add the key of {CERTIFICATE}"),
            );
        }
        (None, Some(_)) => {
            return Err(
                diagnostic!(SECRET_UNUSABLE: "{CERTIFICATE} is missing"; "add the certificate of {KEY}"),
            );
        }
        (Some(chain), Some(key)) => (certificates_in(CERTIFICATE, chain)?, key),
    };
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| diagnostic!(SECRET_UNUSABLE: "{KEY} holds no private key"; "give one in PEM, with no passphrase"))?;
    let key = provider()
        .key_provider
        .load_private_key(key)
        .map_err(|_| diagnostic!(SECRET_UNUSABLE: "{KEY} cannot be used"; "give RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"))?;
    let pair = CertifiedKey::new(chain, key);
    match pair.keys_match() {
        Ok(()) | Err(rustls::Error::InconsistentKeys(InconsistentKeys::Unknown)) => {
            Ok(Some(Arc::new(pair.into())))
        }
        Err(rustls::Error::InconsistentKeys(_)) => Err(
            diagnostic!(SECRET_UNUSABLE: "{KEY} does not match {CERTIFICATE}"; "give the key of its first certificate"),
        ),
        Err(error) => Err(
            diagnostic!(SECRET_UNUSABLE: "{CERTIFICATE} cannot be used ({error})"; "give an X.509 version 3 certificate"),
        ),
    }
}

fn certificates_in(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Diagnostic> {
    let read: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = read.ok().filter(|all| !all.is_empty());
    found.ok_or_else(
        || diagnostic!(SECRET_UNUSABLE: "{name} holds no whole certificate"; "give one in PEM"),
    )
}

fn roots_in(name: &str, pem: &[u8]) -> Result<RootCertStore, Diagnostic> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates_in(name, pem)?);
    if roots.is_empty() {
        return Err(
            diagnostic!(SECRET_UNUSABLE: "{name} holds no certificate that can be a CA"; "give the issuer's"),
        );
    }
    Ok(roots)
}

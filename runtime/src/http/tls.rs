//! HTTPS on the API port.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::CertifiedKey,
};
use tracing::{info, warn};

use crate::base::flags::{ClientCertificates, Tls};

const REFRESH: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Identity {
    chain: PathBuf,
    key: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

/// `None` for plain HTTP.
pub fn config(flags: &Tls) -> Result<Option<ServerConfig>> {
    let Some(chain) = flags.ssl_certfile.clone() else { return Ok(None) };
    let key = flags.ssl_keyfile.clone().unwrap_or(chain.clone());
    let identity = Arc::new(Identity { current: RwLock::new(read_identity(&chain, &key)?), chain, key });
    if flags.enable_ssl_refresh {
        actix::spawn(identity.clone().keep_fresh());
    }
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Some(builder.with_client_cert_verifier(verifier(flags)?).with_cert_resolver(identity)))
}

fn verifier(flags: &Tls) -> Result<Arc<dyn ClientCertVerifier>> {
    let Some(path) = flags.ssl_ca_certs.as_ref().filter(|_| flags.ssl_cert_reqs != ClientCertificates::Unasked) else {
        return Ok(WebPkiClientVerifier::no_client_auth());
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(read_certificates(path)?);
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    let is_optional = flags.ssl_cert_reqs == ClientCertificates::Optional;
    let builder = if is_optional { builder.allow_unauthenticated() } else { builder };
    builder.build().with_context(|| format!("cannot use --ssl-ca-certs {}", path.display()))
}

fn read_identity(chain: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    let certificates = read_certificates(chain)?;
    let secret = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read an unencrypted private key from {}: see --ssl-keyfile", key.display()))?;
    let identity = CertifiedKey::from_der(certificates, secret, &provider());
    Ok(identity.with_context(|| format!("the key in {} does not go with {}", key.display(), chain.display()))?.into())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} has no certificate in PEM", path.display());
    Ok(certificates)
}

fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().expect("main installs one").clone()
}

impl Identity {
    /// The files are read, and not watched, since Kubernetes renews a Secret by swapping a link above them.
    async fn keep_fresh(self: Arc<Self>) {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(REFRESH).await;
            let this = self.clone();
            match tokio::task::spawn_blocking(move || read_identity(&this.chain, &this.key)).await {
                Ok(Ok(fresh)) => {
                    has_warned = false;
                    if fresh.cert != self.current.read().cert {
                        *self.current.write() = fresh;
                        info!("Certificate renewed");
                    }
                }
                Ok(Err(error)) if !has_warned => {
                    has_warned = true;
                    warn!(error = format!("{error:#}"), "The certificate cannot be renewed, so the last one stays");
                }
                _ => {}
            }
        }
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().clone())
    }
}

//! A client of the cluster's API server.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::{Client, Config, client::ConfigExt};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::time::timeout;

/// Some small clusters serve with their CA's own certificate. kubectl takes that, and rustls does not.
pub async fn client() -> Result<Client> {
    let config = Config::infer().await?;
    let client = Client::try_from(config.clone())?;
    let trial = timeout(Duration::from_secs(10), client.apiserver_version()).await;
    if !matches!(trial, Ok(Err(error)) if is_odd_certificate(&error)) {
        return Ok(client);
    }
    let mut tls = config.rustls_client_config()?;
    let algorithms = tls.crypto_provider().signature_verification_algorithms;
    tls.dangerous()
        .set_certificate_verifier(Arc::new(Pinned(config.root_cert.clone().unwrap_or_default(), algorithms)));
    let connector = hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .map_err(tower::BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, config.default_namespace))
}

/// rustls has no name of its own for a CA's certificate. An I/O error does not give what it wraps as its source.
fn is_odd_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    let wrapped = error.downcast_ref().and_then(std::io::Error::get_ref).map(|inner| inner as _);
    matches!(error.downcast_ref(), Some(Error::InvalidCertificate(CertificateError::Other(_))))
        || wrapped.or(error.source()).is_some_and(is_odd_certificate)
}

/// Takes only a server that shows one of the trusted certificates itself, and proves that it has the key. Whoever has
/// that key could sign for any name, so no more is trusted than before.
#[derive(Debug)]
struct Pinned(Vec<Vec<u8>>, WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_trusted = self.0.iter().any(|trusted| trusted[..] == shown[..]);
        is_trusted.then(ServerCertVerified::assertion).ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(&self, message: &[u8], shown: &CertificateDer, proof: &DigitallySignedStruct) -> Signed {
        crypto::verify_tls12_signature(message, shown, proof, &self.1)
    }

    fn verify_tls13_signature(&self, message: &[u8], shown: &CertificateDer, proof: &DigitallySignedStruct) -> Signed {
        crypto::verify_tls13_signature(message, shown, proof, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}

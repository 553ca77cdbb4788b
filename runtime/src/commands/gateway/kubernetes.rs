//! A client of the cluster's API server.

use std::time::Duration;

use anyhow::Result;
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::{Client, Config, client::ConfigExt};
use rustls::{CertificateError, Error};
use tokio::time::timeout;

use crate::base::trust;

/// Some small clusters serve with their CA's own certificate. kubectl takes that, and rustls does not.
pub async fn client() -> Result<Client> {
    let mut config = Config::infer().await?;
    // It would repeat a refused watch for minutes, where a new list is needed.
    config.default_retry = false;
    let client = Client::try_from(config.clone())?;
    let trial = timeout(Duration::from_secs(10), client.apiserver_version()).await;
    if !matches!(trial, Ok(Err(error)) if is_odd_certificate(&error)) {
        return Ok(client);
    }
    let trusted = config.root_cert.iter().flatten().map(|der| der.clone().into()).collect();
    let tls = trust::trusting(Some(trusted), config.rustls_client_config()?);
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

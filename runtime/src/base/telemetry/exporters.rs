//! Builds OTLP exporters from the standard variables. The crate reads the endpoint, headers, timeout and compression by
//! itself. The switches and the certificates are read here.

use std::{env, fs, thread, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use opentelemetry_otlp::{
    MetricExporter, Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
    tonic_types::transport::{Certificate, ClientTlsConfig, Identity},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{self, SpanData},
};
use tracing::warn;

const DEFAULT_TIMEOUT_MS: u64 = 10_000;

/// The settings for traces, or those for metrics.
pub struct Signal {
    protocol: Protocol,
    is_secure: bool,
    timeout: Duration,
    /// In PEM. It is trusted in place of the system's.
    authority: Option<Vec<u8>>,
    /// The client's certificate and key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// The SDK keeps a failed export to itself.
#[derive(Debug)]
pub struct Logged(SpanExporter);

/// The two exporters' builders share their methods and no trait.
macro_rules! build {
    ($signal:expr, $builder:expr) => {
        match $signal.protocol {
            Protocol::Grpc if $signal.is_secure => $builder.with_tonic().with_tls_config($signal.grpc_tls()).build(),
            Protocol::Grpc => $builder.with_tonic().build(),
            protocol => $builder.with_http().with_protocol(protocol).with_http_client($signal.http_client()?).build(),
        }
    };
}

impl Signal {
    /// `None` if it is off. With no endpoint it is, where the SDK would aim at localhost.
    pub fn from_env(name: &str) -> Result<Option<Self>> {
        let var = |name: &str| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|it| !it.is_empty());
        let setting =
            |what| var(&format!("OTEL_EXPORTER_OTLP_{name}_{what}")).or(var(&format!("OTEL_EXPORTER_OTLP_{what}")));
        let is_true = |value: Option<String>| value.is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let is_off = is_true(var("OTEL_SDK_DISABLED"))
            || var(&format!("OTEL_{name}_EXPORTER")).is_some_and(|value| !value.to_lowercase().contains("otlp"));
        let Some(endpoint) = setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };

        let protocol = match setting("PROTOCOL").map(|it| it.to_lowercase()).as_deref() {
            Some("grpc") => Protocol::Grpc,
            Some("http/json") => Protocol::HttpJson,
            _ => Protocol::HttpBinary,
        };
        let file = |what| {
            let read = |path| fs::read(&path).with_context(|| format!("OTEL_EXPORTER_OTLP_{what} names {path}"));
            setting(what).map(read).transpose()
        };
        let identity = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together"),
        };
        let is_secure = match endpoint.split_once("://") {
            Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
            None => !is_true(setting("INSECURE")),
        };
        let timeout =
            Duration::from_millis(setting("TIMEOUT").and_then(|it| it.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_MS));
        Ok(Some(Self { protocol, is_secure, timeout, authority: file("CERTIFICATE")?, identity }))
    }

    pub fn span_exporter(&self) -> Result<Logged> {
        Ok(Logged(build!(self, SpanExporter::builder())?))
    }

    pub fn metric_exporter(&self) -> Result<MetricExporter> {
        Ok(build!(self, MetricExporter::builder())?)
    }

    fn grpc_tls(&self) -> ClientTlsConfig {
        let tls = match &self.authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match &self.identity {
            Some((certificate, key)) => tls.identity(Identity::from_pem(certificate, key)),
            None => tls,
        }
    }

    fn http_client(&self) -> Result<reqwest::blocking::Client> {
        let mut builder = reqwest::blocking::Client::builder().timeout(self.timeout);
        if let Some(pem) = &self.authority {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem)?);
        } else if !self.is_secure {
            // A small image may have no certificates to load.
            builder = builder.tls_certs_only([]);
        }
        if let Some((certificate, key)) = &self.identity {
            builder = builder.identity(reqwest::Identity::from_pem(&[certificate, &b"\n"[..], key].concat())?);
        }
        // It may not be built inside a runtime.
        Ok(thread::spawn(|| builder.build()).join().map_err(|_| anyhow!("the HTTP client could not be built"))??)
    }
}

impl trace::SpanExporter for Logged {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len();
        if let Err(error) = self.0.export(batch).await {
            warn!(signal = "traces", spans, error = error.to_string(), "An OTLP export failed");
        }
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

//! The flags that `serve`, `wrap` and `gateway` share.

use std::{path::PathBuf, time::Duration};

use actix_web::http::{Method, header::HeaderName};
use clap::{Args, ValueEnum};

use super::values::{Allowed, at_least, duration, headers, methods, origins, secret, size};
use crate::base::secret::Secret;

/// The listener, grace and key flags.
#[derive(Args, Clone)]
pub struct Common {
    /// The address of the API port. :: is every address, of IPv4 too
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The API port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The admin port, on loopback only
    #[arg(long, value_name = "PORT", default_value_t = 8001)]
    pub admin_port: u16,
    /// The pod's terminationGracePeriodSeconds. The process is gone within 80% of it
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = at_least(Duration::from_secs(3)))]
    pub grace_period: Duration,
    /// How long to go on serving after readiness turns 503, while load balancers catch up
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub withdraw_delay: Duration,
    #[command(flatten)]
    pub keys: Keys,
    /// The bearer token that opens admin routes on the API port
    #[arg(long, value_name = "TOKEN", value_parser = secret, hide_env_values = true)]
    pub admin_token: Option<Secret>,
    /// Open admin routes on the API port to loopback callers. A sidecar proxy makes every caller look like one
    #[arg(long)]
    pub trust_loopback: bool,
    /// The format of the log, which goes to standard error
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
    /// Where to leave a last line for `kubectl describe`, if the file exists
    #[arg(long, value_name = "FILE", default_value = "/dev/termination-log")]
    pub termination_log: PathBuf,
    #[command(flatten)]
    pub tls: Tls,
    #[command(flatten)]
    pub cors: Cors,
    #[command(flatten)]
    pub store: StoreOptions,
}

/// Who may call the API.
#[derive(Args, Clone)]
pub struct Keys {
    /// The bearer tokens, of which API routes require one
    #[arg(long = "api-key", value_name = "KEY...", value_parser = secret, hide_env_values = true)]
    pub api_keys: Vec<Secret>,
    /// More of them, with a line `NAME KEY` for each. It is read again when it changes
    #[arg(long, value_name = "FILE", hide_env_values = true)]
    pub api_key_file: Option<PathBuf>,
    /// Let all keys use one prefix cache. Each can then find out the others' prompts by guessing
    #[arg(long)]
    pub share_prefix_cache: bool,
    /// A secret of a gateway and its pods. A pod then believes no other caller that says it is a gateway
    #[arg(long, value_name = "TOKEN", value_parser = secret, hide_env_values = true)]
    pub gateway_token: Option<Secret>,
}

/// Where the Responses API keeps prompts and answers.
#[derive(Args, Clone)]
pub struct StoreOptions {
    /// The URL of a Redis, a Redis Cluster or Sentinels, for replicas to share stored responses [default: this process's memory]
    #[arg(long, value_name = "URL", value_parser = secret, hide_env_values = true)]
    pub store: Option<Secret>,
    /// How long a response and its prompt are kept after it last ran
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = at_least(Duration::from_secs(1)))]
    pub store_retention: Duration,
    /// With no --store, the memory for stored responses. The oldest that are not running make room
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub store_size: usize,
    /// The most that one stored response may take, with its input
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    pub max_stored_response: usize,
}

/// HTTPS on the API port, by vLLM's flags.
#[derive(Args, Clone)]
pub struct Tls {
    /// Serve HTTPS on the API port, with this certificate chain in PEM
    #[arg(long, value_name = "FILE")]
    pub ssl_certfile: Option<PathBuf>,
    /// Its private key [default: in --ssl-certfile]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    pub ssl_keyfile: Option<PathBuf>,
    /// The authorities that sign clients' certificates
    #[arg(long, value_name = "FILE", requires = "ssl_certfile", required_if_eq_any = [("ssl_cert_reqs", "1"), ("ssl_cert_reqs", "2")])]
    pub ssl_ca_certs: Option<PathBuf>,
    /// A client's certificate is not asked for (0), checked if it has one (1), or required (2)
    #[arg(long, value_name = "N", value_enum, default_value = "0")]
    pub ssl_cert_reqs: ClientCertificates,
    /// Take up a renewed certificate and key without a restart
    #[arg(long)]
    pub enable_ssl_refresh: bool,
}

/// Which web pages may call the API, by vLLM's flags.
#[derive(Args, Clone)]
pub struct Cors {
    /// The origins whose pages may call the API, or *
    #[arg(long, value_name = "LIST", value_parser = origins)]
    pub allowed_origins: Option<Allowed<String>>,
    /// The methods that they may use
    #[arg(long, value_name = "LIST", default_value = "*", value_parser = methods)]
    pub allowed_methods: Allowed<Method>,
    /// The headers that they may send
    #[arg(long, value_name = "LIST", default_value = "*", value_parser = headers)]
    pub allowed_headers: Allowed<HeaderName>,
    /// Let them send cookies and the browser's own credentials
    #[arg(long)]
    pub allow_credentials: bool,
}

/// By the numbers of Python's `ssl` module.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ClientCertificates {
    #[value(name = "0")]
    Unasked,
    #[value(name = "1")]
    Optional,
    #[value(name = "2")]
    Required,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

//! The HTTP client with which the admin commands and the gateway call a server.

use super::trust;

/// A proxy set for downloads must not carry these calls. A small image may have no certificates to load.
pub fn builder(url: &str) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().no_proxy();
    if has_tls(url) { builder.tls_backend_preconfigured(trust::system()) } else { builder.tls_certs_only([]) }
}

pub fn has_tls(url: &str) -> bool {
    url.starts_with("https")
}

//! The HTTP client with which the admin commands and the gateway call a server.

/// A proxy set for downloads must not carry these calls. A small image may have no certificates to load.
pub fn builder(url: &str) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().no_proxy();
    if url.starts_with("https") { builder } else { builder.tls_certs_only([]) }
}

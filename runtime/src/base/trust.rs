//! Which servers' certificates are trusted.
//!
//! `openssl req -x509` and some small clusters make one certificate that is both a CA's and the server's. OpenSSL and Go
//! take that from a server if it is among the trusted ones, and rustls alone does not.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

/// Trusts the system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub fn system() -> ClientConfig {
    static CONFIG: LazyLock<ClientConfig> = LazyLock::new(|| {
        let found = rustls_native_certs::load_native_certs();
        for error in found.errors {
            tracing::warn!(%error, "Some trusted certificates cannot be read");
        }
        let provider = CryptoProvider::get_default().expect("main installs one").clone();
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config =
            builder.expect("ring has them").with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        only(found.certs, config)
    });
    CONFIG.clone()
}

pub fn only(trusted: Vec<CertificateDer<'static>>, mut config: ClientConfig) -> ClientConfig {
    let (mut roots, algorithms) = (RootCertStore::empty(), config.crypto_provider().signature_verification_algorithms);
    roots.add_parsable_certificates(trusted.iter().cloned());
    config.dangerous().set_certificate_verifier(Arc::new(Verifier { trusted, roots, algorithms }));
    config
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(shown)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all) {
            // rustls has no name of its own for a CA's certificate. It finds that only after it has checked the dates.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if self.trusted.contains(shown) => {}
            verdict => verdict?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, message: &[u8], shown: &CertificateDer, proof: &DigitallySignedStruct) -> Signed {
        crypto::verify_tls12_signature(message, shown, proof, &self.algorithms)
    }

    fn verify_tls13_signature(&self, message: &[u8], shown: &CertificateDer, proof: &DigitallySignedStruct) -> Signed {
        crypto::verify_tls13_signature(message, shown, proof, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

//! Which servers' certificates are trusted.
//!
//! `openssl req -x509` and some small clusters make one certificate that is both a CA's and the server's. OpenSSL and Go
//! take that from a server if it is among the trusted ones, and rustls alone does not.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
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

/// The system's certificates are read again after this long, so that a new authority needs no restart.
const FRESH: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Verifier {
    /// `None` for the system's.
    trusted: Option<Arc<Trusted>>,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Trusted {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    read_at: Instant,
}

type Signed = Result<HandshakeSignatureValid, Error>;

/// Trusts the system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub fn system() -> ClientConfig {
    let provider = CryptoProvider::get_default().expect("main installs one").clone();
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    trusting(None, builder.expect("ring has them").with_root_certificates(RootCertStore::empty()).with_no_client_auth())
}

/// With `None`, the system's.
pub fn trusting(certificates: Option<Vec<CertificateDer<'static>>>, mut config: ClientConfig) -> ClientConfig {
    let algorithms = config.crypto_provider().signature_verification_algorithms;
    config
        .dangerous()
        .set_certificate_verifier(Arc::new(Verifier { trusted: certificates.map(Trusted::new), algorithms }));
    config
}

impl Trusted {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Arc<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Arc::new(Self { certificates, roots, read_at: Instant::now() })
    }

    fn of_system() -> Arc<Self> {
        static LAST: Mutex<Option<Arc<Trusted>>> = Mutex::new(None);
        let mut last = LAST.lock();
        last.take_if(|it| it.read_at.elapsed() > FRESH);
        let read = || {
            let found = rustls_native_certs::load_native_certs();
            if let Some(error) = found.errors.first().filter(|_| found.certs.is_empty()) {
                tracing::warn!(%error, "The trusted certificates cannot be read");
            }
            Self::new(found.certs)
        };
        last.get_or_insert_with(read).clone()
    }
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
        let (parsed, trusted) =
            (ParsedCertificate::try_from(shown)?, self.trusted.clone().unwrap_or_else(Trusted::of_system));
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &trusted.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // rustls has no name of its own for a CA's certificate. It finds that only after it has checked the dates.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) => {
                trusted.certificates.contains(shown).then_some(()).ok_or(CertificateError::UnknownIssuer)?;
            }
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

//! Certificates, for the server and for the command line.

use std::path::Path;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{self, CertificateError, DigitallySignedStruct, ServerConfig, SignatureScheme};

/// A server's certificate and key.
pub(crate) struct Tls {
    config: ServerConfig,
    /// Of the server's own certificate.
    pub fingerprint: String,
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but Parquet links it already")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn fingerprint(certificate: &CertificateDer) -> String {
    blake3::hash(certificate).to_hex().to_string()
}

fn unreadable(flag: &str, path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("Cannot use {} for {flag}, which takes a PEM file: {cause}.", path.display()))
}

/// The certificates in a file, and the fingerprint of the first.
pub(crate) fn certificates(flag: &str, path: &Path) -> Result<(Vec<CertificateDer<'static>>, String)> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(|cause| unreadable(flag, path, cause))?;
    let first = all.first().map(fingerprint).ok_or_else(|| unreadable(flag, path, "it has no certificate"))?;
    Ok((all, first))
}

impl Tls {
    pub(crate) fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let (chain, fingerprint) = certificates("--tls-cert", certificate)?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| unreadable("--tls-key", key, cause))?;
        let config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| Error::invalid(format!("--tls-cert and --tls-key do not work together: {cause}.")))?;
        Ok(Self { config, fingerprint })
    }

    pub(crate) fn acceptor(&self, protocol: &str) -> TlsAcceptor {
        let mut config = self.config.clone();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config).into()
    }
}

/// Trusts the one certificate that the data folder names. On the server's own machine, the
/// address is seldom the name in the certificate.
#[derive(Debug)]
pub(crate) struct Pinned {
    fingerprint: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Pinned {
    pub(crate) fn new(fingerprint: String) -> Self {
        Self { fingerprint, algorithms: provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match fingerprint(certificate) == self.fingerprint {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

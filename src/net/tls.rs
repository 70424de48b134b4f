//! Certificates, for the server, the command line and sources.

use std::path::Path;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    self, CertificateError, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
};

/// A server's certificate and key.
pub(crate) struct Tls {
    config: ServerConfig,
    /// Of the server's own certificate.
    pub fingerprint: String,
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but Parquet links it already")]
pub(crate) fn provider() -> CryptoProvider {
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

/// Which servers to trust, whatever names their certificates have.
#[derive(Debug)]
pub(crate) enum Trust {
    /// The one certificate that the data folder names. On the server's own machine, the address is seldom the name in it.
    Fingerprint(String),
    SignedBy(RootCertStore),
    Anyone,
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self {
            Self::Fingerprint(own) if *own != fingerprint(certificate) => Err(CertificateError::UnknownIssuer)?,
            Self::SignedBy(roots) => {
                verify_server_cert_signed_by_trust_anchor(
                    &certificate.try_into()?,
                    roots,
                    chain,
                    now,
                    algorithms().all,
                )?;
            }
            Self::Fingerprint(_) | Self::Anyone => {}
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

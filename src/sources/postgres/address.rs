//! A source's URL, in libpq's form, and the TLS that it asks for.

use std::path::PathBuf;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use percent_encoding::percent_decode_str;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use url::Url;

use crate::net::tls::{Trust, certificates, provider};
use crate::sources::is_this_machine;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encryption {
    Disable,
    Prefer,
    Require,
    VerifyAuthority,
    VerifyFull,
}

pub(crate) struct Address {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub database: String,
    pub encryption: Encryption,
    authorities: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl Address {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let wrong = || Error::invalid("Write the URL as postgresql://user:password@host/db.");
        let url =
            Url::parse(text).ok().filter(|url| ["postgres", "postgresql"].contains(&url.scheme())).ok_or_else(wrong)?;
        let part = |text: &str| {
            let decoded = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.is_empty());
            decoded.map(String::from).ok_or_else(wrong)
        };
        let host = part(url.host_str().unwrap_or_default().trim_matches(['[', ']']))?;
        let is_local = is_this_machine(&host);
        let mut address = Self {
            host,
            port: url.port().unwrap_or(5432),
            user: part(url.username())?,
            database: part(url.path().trim_start_matches('/'))?,
            encryption: if is_local { Encryption::Prefer } else { Encryption::VerifyFull },
            authorities: None,
            certificate: None,
            key: None,
        };
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("sslmode", "disable") => address.encryption = Encryption::Disable,
                ("sslmode", "prefer") => address.encryption = Encryption::Prefer,
                ("sslmode", "require") => address.encryption = Encryption::Require,
                ("sslmode", "verify-ca") => address.encryption = Encryption::VerifyAuthority,
                ("sslmode", "verify-full") => address.encryption = Encryption::VerifyFull,
                ("sslmode", _) => {
                    return Err(Error::invalid("sslmode is disable, prefer, require, verify-ca or verify-full."));
                }
                ("sslrootcert", "system") => address.encryption = Encryption::VerifyFull,
                ("sslrootcert", path) => address.authorities = Some(path.into()),
                ("sslcert", path) => address.certificate = Some(path.into()),
                ("sslkey", path) => address.key = Some(path.into()),
                _ => {
                    return Err(Error::invalid(format!(
                        "The URL cannot have {name}. It takes sslmode, sslrootcert, sslcert and sslkey."
                    )));
                }
            }
        }
        match address.certificate.is_some() == address.key.is_some() {
            true => Ok(address),
            false => Err(Error::invalid("sslcert and sslkey go together.")),
        }
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.authorities {
            Some(path) => certificates("sslrootcert", path)?.0,
            None => rustls_native_certs::load_native_certs().certs,
        });
        Ok(roots)
    }

    pub(super) fn connector(&self) -> Result<TlsConnector> {
        let unusable =
            |cause: &dyn std::fmt::Display| Error::invalid(format!("Cannot use sslcert and sslkey: {cause}."));
        let builder = ClientConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions();
        let builder = builder.map_err(|cause| Error::internal(cause.to_string()))?;
        let builder = match self.encryption {
            Encryption::VerifyFull => builder.with_root_certificates(self.roots()?),
            // As in libpq, an authority that is given is always checked.
            mode if mode == Encryption::VerifyAuthority || self.authorities.is_some() => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(Trust::SignedBy(self.roots()?)))
            }
            _ => builder.dangerous().with_custom_certificate_verifier(Arc::new(Trust::Anyone)),
        };
        let config = match self.certificate.as_ref().zip(self.key.as_ref()) {
            Some((certificate, key)) => {
                let key = PrivateKeyDer::from_pem_file(key).map_err(|cause| unusable(&cause))?;
                builder
                    .with_client_auth_cert(certificates("sslcert", certificate)?.0, key)
                    .map_err(|cause| unusable(&cause))?
            }
            None => builder.with_no_client_auth(),
        };
        Ok(Arc::new(config).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_a_checked_certificate_unasked() {
        let encryption = |url| Address::parse(url).unwrap().encryption;
        assert!(encryption("postgresql://u@db.example/erp") == Encryption::VerifyFull);
        assert!(encryption("postgresql://u@db.example/erp?sslmode=require") == Encryption::Require);
        for url in ["postgres://u@localhost/erp", "postgres://u@127.0.0.1:1/erp", "postgres://u@[::1]/erp"] {
            assert!(encryption(url) == Encryption::Prefer, "{url}");
        }
    }
}

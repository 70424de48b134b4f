//! The token in a request, on either port.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::token::TokenHash;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;

pub(crate) fn token(header: Option<&[u8]>) -> Result<TokenHash> {
    token_text(header).map(|text| TokenHash::of(&text))
}

/// From an `authorization` header: a bearer token, or the password of Basic credentials, whose user name means nothing.
pub(crate) fn token_text(header: Option<&[u8]>) -> Result<String> {
    let read = || {
        let (scheme, credentials) = str::from_utf8(header?).ok()?.split_once(' ')?;
        match scheme.to_ascii_lowercase().as_str() {
            "bearer" => Some(credentials.trim().to_owned()),
            "basic" => {
                // Java pads base64, and Go does not.
                let decoded = STANDARD_NO_PAD.decode(credentials.trim().trim_end_matches('=')).ok()?;
                Some(str::from_utf8(&decoded).ok()?.split_once(':')?.1.to_owned())
            }
            _ => None,
        }
    };
    read().ok_or_else(|| {
        Error::unauthenticated("Send a token, as the header 'authorization: Bearer TOKEN' or as the password. The admin's is in admin.token in the data folder.")
    })
}

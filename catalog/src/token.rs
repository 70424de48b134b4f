//! Secrets that clients present.

use crate::{Error, Result};

/// 256 random bits, as hex.
pub fn new_token() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| Error::internal(format!("The system gives no randomness: {cause}")))?;
    Ok(blake3::Hash::from_bytes(bytes).to_hex().to_string())
}

/// All that the server keeps of a token. Comparing two takes constant time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenHash(blake3::Hash);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(blake3::hash(token.as_bytes()))
    }

    pub(crate) fn to_hex(self) -> String {
        self.0.to_hex().to_string()
    }

    pub(crate) fn from_hex(hex: &str) -> Result<Self> {
        blake3::Hash::from_hex(hex)
            .map(Self)
            .map_err(|cause| Error::internal(format!("A stored token hash is damaged: {cause}")))
    }
}

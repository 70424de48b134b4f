//! Secrets that clients present.

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// 256 random bits, as hex.
pub fn new_token() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| Error::internal(format!("The system gives no randomness: {cause}")))?;
    Ok(blake3::Hash::from_bytes(bytes).to_hex().to_string())
}

/// All that the server keeps of a token. Comparing two takes constant time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TokenHash(blake3::Hash);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(blake3::hash(token.as_bytes()))
    }
}

impl From<TokenHash> for String {
    fn from(hash: TokenHash) -> Self {
        hash.0.to_hex().to_string()
    }
}

impl TryFrom<String> for TokenHash {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self> {
        blake3::Hash::from_hex(hex)
            .map(Self)
            .map_err(|cause| Error::internal(format!("A stored token hash is damaged: {cause}")))
    }
}

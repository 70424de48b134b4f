//! What it takes to check a login by SCRAM-SHA-256 (RFC 5802 and 7677). It does not suffice to make one.

use std::num::NonZeroU32;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};

/// The least that clients accept. A random token needs none.
const ITERATIONS: NonZeroU32 = NonZeroU32::MIN.saturating_add(4095);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verifier {
    pub iterations: u32,
    /// These three are in base64.
    pub salt: String,
    stored_key: String,
    server_key: String,
}

fn signature(key: &[u8], message: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message.as_bytes())
}

impl Verifier {
    /// The salt follows from the token, so that it is the same whenever this is made again.
    pub fn of(token: &str) -> Self {
        let (salt, mut salted) = (&blake3::derive_key("asofdb SCRAM salt", token.as_bytes())[..16], [0; 32]);
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, salt, token.as_bytes(), &mut salted);
        Self {
            iterations: ITERATIONS.get(),
            salt: STANDARD.encode(salt),
            stored_key: STANDARD.encode(digest::digest(&digest::SHA256, signature(&salted, "Client Key").as_ref())),
            server_key: STANDARD.encode(signature(&salted, "Server Key")),
        }
    }

    /// The server's own proof, if the client's is right. `exchange` is the RFC's `AuthMessage`.
    pub fn answer(&self, exchange: &str, proof: &str) -> Option<String> {
        let [stored, server, proof] =
            [&*self.stored_key, &self.server_key, proof].map(|text| STANDARD.decode(text).ok());
        let (stored, proof) = (stored?, proof?);
        let key: Vec<u8> = signature(&stored, exchange).as_ref().iter().zip(&proof).map(|(a, b)| a ^ b).collect();
        // Comparing hashes takes constant time.
        let is_right = blake3::hash(digest::digest(&digest::SHA256, &key).as_ref()) == blake3::hash(&stored);
        Some(STANDARD.encode(signature(&server?, exchange))).filter(|_| is_right)
    }
}

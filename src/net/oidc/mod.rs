//! Single sign-on. A token of the identity provider is checked once, and the engine then knows it as it knows its own.

mod claims;
pub(crate) mod provider;

use std::sync::Arc;

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::Engine;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde_json::{Map, Value};

use self::claims::Claims;
use self::provider::Provider;

/// Between an ID token and the access token that came with it. No JWT has this sign.
const PAIR: char = '+';
/// A working day. The tokens of some providers last only minutes, which would do for no page and no shell.
const SIGN_ON_MICROS: i64 = 8 * 3_600_000_000;

/// How a server takes the provider's tokens.
pub(crate) struct Oidc {
    pub provider: Provider,
    /// What an access token may be meant for, besides our client id.
    pub audience: Option<String>,
    pub roles_claim: String,
    /// Where the provider sends a browser back to, if the request does not show that.
    pub redirect_url: Option<String>,
}

fn refused(why: &str) -> Error {
    Error::unauthenticated(format!("The token is not valid: {why}."))
}

/// The header of a JWT is a JSON object in base64.
pub(crate) fn is_jwt(text: &str) -> bool {
    text.starts_with("ey") && text.matches('.').count() >= 2
}

impl Oidc {
    async fn checked(&self, token: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| refused("it is no signed JWT"))?;
        let key = self.provider.key(header.kid.as_deref()).await?.and_then(|key| DecodingKey::from_jwk(&key).ok());
        // A key that everyone can fetch proves nothing as a shared secret.
        let key = key
            .filter(|key| key.family() != AlgorithmFamily::Hmac)
            .ok_or_else(|| refused("the identity provider has no such key"))?;
        let mut rules = Validation::new_for_family(key.family());
        rules.set_issuer(&[&self.provider.issuer]);
        rules.set_audience(&[&self.provider.client_id].into_iter().chain(&self.audience).collect::<Vec<_>>());
        rules.set_required_spec_claims(&["exp", "iss", "aud"]);
        rules.validate_nbf = true;
        let claims = jsonwebtoken::decode(token, &key, &rules).map_err(|error| match error.kind() {
            ErrorKind::ExpiredSignature => refused("it has expired"),
            ErrorKind::InvalidAudience => refused("it is meant for another audience"),
            ErrorKind::InvalidIssuer => refused("it is from another issuer"),
            ErrorKind::ImmatureSignature => refused("its time has not begun"),
            ErrorKind::MissingRequiredClaim(name) => refused(&format!("it lacks the claim {name}")),
            _ => refused("its signature is wrong"),
        })?;
        Ok(Claims(claims.claims))
    }

    /// What else the provider tells of a person, if it takes the access token as hers.
    async fn user_info(&self, claims: &Claims, access_token: &str) -> Result<Option<Map<String, Value>>> {
        let Some(url) = self.provider.endpoints().await?.userinfo_endpoint.clone() else { return Ok(None) };
        let info = self.provider.get(&url, Some(access_token)).await.ok().map(Claims);
        Ok(info.filter(|info| info.text("sub") == claims.text("sub")).map(|info| info.0))
    }

    /// Makes a credential known to the engine. It is a JWT, which holds until it expires, or else an ID token and its access
    /// token, from a person's sign-on. `nonce` is the one that the ID token must have.
    pub(crate) async fn sign_on(&self, engine: &Arc<Engine>, credential: &str, nonce: Option<&str>) -> Result<()> {
        let (token, access_token) =
            credential.split_once(PAIR).map_or((credential, None), |(id, access)| (id, Some(access)));
        let mut claims = self.checked(token).await?;
        if nonce.is_some_and(|nonce| claims.text("nonce") != Some(nonce)) {
            return Err(refused("it is from another sign-on"));
        }
        let may_tell_more = !claims.is_of_machine() && (access_token.is_some() || claims.verified_address().is_none());
        let info = if may_tell_more { self.user_info(&claims, access_token.unwrap_or(token)).await? } else { None };
        let is_sign_on = access_token.is_some() && info.is_some();
        // An address and the word that it is verified must come from the same place.
        if info.as_ref().is_some_and(|info| info.contains_key("email")) && claims.verified_address().is_none() {
            claims.0.retain(|name, _| !name.starts_with("email"));
        }
        for (name, value) in info
            .into_iter()
            .flatten()
            .filter(|(name, _)| name != "email_verified" || !claims.0.contains_key("email"))
            .collect::<Vec<_>>()
        {
            claims.0.entry(name).or_insert(value);
        }
        let mut vouched = claims.vouched(&self.provider.issuer, &self.roles_claim)?;
        if vouched.until <= engine.store().now() {
            return Err(refused("it has expired"));
        } else if is_sign_on {
            vouched.until = Timestamp(vouched.issued_at.0.saturating_add(SIGN_ON_MICROS));
        }
        engine.sign_on(TokenHash::of(credential), vouched).await
    }
}

/// Comes before a credential is looked up. It does nothing for one of our own, or one that is known.
pub(crate) async fn admit(oidc: Option<&Oidc>, engine: &Arc<Engine>, credential: &str) -> Result<()> {
    match oidc {
        Some(oidc) if is_jwt(credential) && engine.authenticate(TokenHash::of(credential)).is_none() => {
            Box::pin(oidc.sign_on(engine, credential, None)).await
        }
        _ => Ok(()),
    }
}

//! Talks to an OpenID Connect provider: where its endpoints are, and which keys it signs with.

use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use reqwest::{Client, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use url::{Host, Url};

pub(crate) const SCOPES: [&str; 4] = ["openid", "email", "profile", "groups"];
const ANSWER_TIME_MAX: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: usize = 1 << 20;
/// A key that the provider has withdrawn is trusted for no longer.
const KEYS_AGE_MAX: Duration = Duration::from_secs(300);
/// Anyone can send a token with an unknown key.
const FETCH_PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub(crate) struct Endpoints {
    issuer: String,
    jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    token_endpoint: Option<String>,
    pub userinfo_endpoint: Option<String>,
    pub device_authorization_endpoint: Option<String>,
    scopes_supported: Option<Vec<String>>,
    #[serde(skip)]
    keys: Vec<Jwk>,
}

/// What the token endpoint gives, or why it does not.
#[derive(Deserialize)]
pub(crate) struct Tokens {
    id_token: Option<String>,
    access_token: Option<String>,
    pub error: Option<String>,
    error_description: Option<String>,
}

pub(crate) struct Provider {
    pub issuer: String,
    pub client_id: String,
    client_secret: Option<String>,
    http: Client,
    known: parking_lot::Mutex<Option<(Instant, Arc<Endpoints>)>>,
    /// When the last try began, and how it failed.
    fetching: Mutex<Option<(Instant, Option<Error>)>>,
}

fn unavailable(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("The identity provider {problem}."))
}

/// Keys that came in the clear could be anyone's.
pub(crate) fn safe_url(text: &str) -> Result<Url> {
    let is_safe = |url: &Url| match (url.scheme(), url.host()) {
        ("https", _) | ("http", Some(Host::Domain("localhost"))) => true,
        ("http", Some(Host::Ipv4(address))) => address.is_loopback(),
        ("http", Some(Host::Ipv6(address))) => address.is_loopback(),
        _ => false,
    };
    let wrong = || {
        Error::invalid(format!(
            "The identity provider's address '{text}' must begin with https://, unless it is on loopback."
        ))
    };
    Url::parse(text).ok().filter(is_safe).ok_or_else(wrong)
}

impl Endpoints {
    /// Some providers refuse a scope that they do not know.
    pub(crate) fn scope(&self) -> String {
        let is_known = |scope: &&str| {
            self.scopes_supported.as_ref().map_or(*scope != "groups", |all| all.iter().any(|own| own == scope))
        };
        SCOPES.into_iter().filter(|scope| *scope == "openid" || is_known(scope)).collect::<Vec<_>>().join(" ")
    }

    fn key(&self, id: Option<&str>) -> Option<Jwk> {
        self.keys
            .iter()
            .find(|key| key.common.key_id.as_deref() == id || (id.is_none() && self.keys.len() == 1))
            .cloned()
    }
}

impl Tokens {
    /// Both tokens as one credential. See `Oidc::sign_on`.
    pub(crate) fn into_credential(self) -> Result<String> {
        match self {
            Self { id_token: Some(id), access_token: Some(access), .. } => Ok(format!("{id}{}{access}", super::PAIR)),
            Self { error, error_description, .. } => Err(Error::unauthenticated(format!(
                "The identity provider refused: {}.",
                error_description.or(error).as_deref().unwrap_or("it gave no ID token")
            ))),
        }
    }
}

impl Provider {
    /// It connects only when it is first needed, so that a server starts while its provider is away.
    pub(crate) fn new(issuer: String, client_id: String, client_secret: Option<String>) -> Result<Self> {
        let builder = Client::builder().timeout(ANSWER_TIME_MAX).redirect(reqwest::redirect::Policy::none());
        let builder = if safe_url(&issuer)?.scheme() == "http" { builder.no_proxy() } else { builder };
        let http = builder.build().map_err(|cause| Error::internal(cause.to_string()))?;
        Ok(Self { issuer, client_id, client_secret, http, known: Default::default(), fetching: Mutex::default() })
    }

    async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
        let lost = |cause: reqwest::Error| unavailable(format!("cannot be reached: {}", cause.without_url()));
        let (mut response, mut bytes) = (request.send().await.map_err(lost)?, Vec::new());
        while bytes.len() <= ANSWER_BYTES_MAX
            && let Some(part) = response.chunk().await.map_err(lost)?
        {
            bytes.extend(part);
        }
        serde_json::from_slice(&bytes).map_err(|_| {
            unavailable(format!("gave an answer that is not OpenID Connect, with the status {}", response.status()))
        })
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, url: &str, bearer: Option<&str>) -> Result<T> {
        Self::json(bearer.into_iter().fold(self.http.get(safe_url(url)?), RequestBuilder::bearer_auth)).await
    }

    /// Sends a form as our client.
    pub(crate) async fn post<T: DeserializeOwned>(&self, url: &str, form: &[(&str, &str)]) -> Result<T> {
        let request = self.http.post(safe_url(url)?).form(&[form, &[("client_id", &self.client_id)]].concat());
        let escaped = |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        Self::json(match &self.client_secret {
            Some(secret) => request.basic_auth(escaped(&self.client_id), Some(escaped(secret))),
            None => request,
        })
        .await
    }

    pub(crate) async fn tokens(&self, form: &[(&str, &str)]) -> Result<Tokens> {
        let url = self.endpoints().await?.token_endpoint.clone();
        self.post(&url.ok_or_else(|| unavailable("has no token endpoint"))?, form).await
    }

    async fn fetch(&self) -> Result<Endpoints> {
        #[derive(Deserialize)]
        struct Keys {
            keys: Vec<serde_json::Value>,
        }
        let url = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let mut endpoints: Endpoints = self.get(&url, None).await?;
        if endpoints.issuer != self.issuer {
            return Err(unavailable(format!(
                "calls itself '{}'. Give exactly that as --oidc-issuer",
                endpoints.issuer
            )));
        }
        // A set may have keys of kinds that we do not know, or for encryption.
        let keys = self.get::<Keys>(&endpoints.jwks_uri, None).await?.keys.into_iter();
        let keys = keys.filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        endpoints.keys =
            keys.filter(|key| matches!(key.common.public_key_use, None | Some(PublicKeyUse::Signature))).collect();
        Ok(endpoints)
    }

    /// Asks the provider again unless what is known is fresh and `is_enough`. All who wait meanwhile share one answer.
    async fn known(&self, is_enough: impl Fn(&Endpoints) -> bool) -> Result<Arc<Endpoints>> {
        let fresh = || self.known.lock().clone().filter(|(at, _)| at.elapsed() < KEYS_AGE_MAX).map(|(_, own)| own);
        if let Some(known) = fresh().filter(|known| is_enough(known)) {
            return Ok(known);
        }
        let (asked, mut last) = (Instant::now(), self.fetching.lock().await);
        if last.as_ref().is_none_or(|(began, _)| *began < asked) {
            sleep_until(last.as_ref().map_or(asked, |(began, _)| *began + FETCH_PAUSE)).await;
            let (began, fetched) = (Instant::now(), self.fetch().await);
            *last = Some((began, fetched.map(|own| *self.known.lock() = Some((began, Arc::new(own)))).err()));
        }
        match last.clone().and_then(|(_, error)| error) {
            Some(error) => Err(error),
            None => fresh().ok_or_else(|| unavailable("has no keys")),
        }
    }

    pub(crate) async fn endpoints(&self) -> Result<Arc<Endpoints>> {
        self.known(|_| true).await
    }

    pub(super) async fn key(&self, id: Option<&str>) -> Result<Option<Jwk>> {
        Ok(self.known(|known| known.key(id).is_some()).await?.key(id))
    }
}

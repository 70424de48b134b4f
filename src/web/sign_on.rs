//! Signing in at the identity provider, by authorization code with PKCE.
//!
//! The server keeps nothing meanwhile. A cookie holds one secret, from which the state, the nonce and the verifier follow.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::token::{TokenHash, new_token};
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::{HOST, SET_COOKIE};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::digest::{SHA256, digest};

use super::fields::Fields;
use super::visit::cookie;
use super::{Site, sign_in};
use crate::net::oidc::Oidc;
use crate::net::oidc::provider::safe_url;

pub(super) const START: &str = "/sign-in/start";
pub(super) const CALLBACK: &str = "/sign-in/callback";
const COOKIE_NAME: &str = "asofdb_sign_on";
const COOKIE_SECONDS: u32 = 600;
/// Browsers drop a cookie of more than 4 KiB.
const NEXT_BYTES_MAX: usize = 2900;

fn derived(secret: &str, purpose: &str) -> String {
    TokenHash::of(&format!("{purpose} {secret}")).into()
}

fn provider_of(site: &Site) -> Result<&Oidc> {
    site.app.oidc.as_deref().ok_or_else(|| Error::not_found("This server has no single sign-on."))
}

/// The provider takes only the addresses that it knows, so a false `Host` gains nothing.
fn callback_url(site: &Site, oidc: &Oidc, headers: &HeaderMap) -> String {
    let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let scheme = if site.app.is_tls { "https" } else { "http" };
    oidc.redirect_url.clone().unwrap_or_else(|| format!("{scheme}://{host}{CALLBACK}"))
}

fn set_cookie(site: &Site, value: &str, seconds: u32) -> AppendHeaders<[(axum::http::HeaderName, String); 1]> {
    let secure = if site.app.is_tls { "; Secure" } else { "" };
    AppendHeaders([(
        SET_COOKIE,
        format!("{COOKIE_NAME}={value}; Path={CALLBACK}; HttpOnly; SameSite=Lax; Max-Age={seconds}{secure}"),
    )])
}

pub(super) async fn start(State(site): State<Arc<Site>>, request: Request) -> Response {
    let started = async {
        let (oidc, (parts, fields), secret) = (provider_of(&site)?, Fields::read(request).await?, new_token()?);
        let endpoints = oidc.provider.endpoints().await?;
        let lacking = || Error::unsupported("The identity provider has no sign-on for browsers.");
        let mut url = safe_url(endpoints.authorization_endpoint.as_ref().ok_or_else(lacking)?)?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &oidc.provider.client_id),
            ("redirect_uri", &callback_url(&site, oidc, &parts.headers)),
            ("scope", &endpoints.scope()),
            ("state", &derived(&secret, "state")),
            ("nonce", &derived(&secret, "nonce")),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(digest(&SHA256, derived(&secret, "verifier").as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        let next =
            URL_SAFE_NO_PAD.encode(fields.get("next").filter(|next| next.len() <= NEXT_BYTES_MAX).unwrap_or_default());
        Ok((set_cookie(&site, &format!("{secret}.{next}"), COOKIE_SECONDS), Redirect::to(url.as_str())).into_response())
    };
    started.await.unwrap_or_else(|error| sign_in::refused(&site, "/", &error))
}

/// Gives what the engine knows the sign-on by.
async fn finish(site: &Site, headers: &HeaderMap, fields: &Fields, secret: Option<&str>) -> Result<TokenHash> {
    let oidc = provider_of(site)?;
    let is_ours =
        |secret: &&str| fields.get("state").map(TokenHash::of) == Some(TokenHash::of(&derived(secret, "state")));
    let secret = secret
        .filter(is_ours)
        .ok_or_else(|| Error::unauthenticated("This sign-on did not begin here, or took too long. Try again."))?;
    let code = fields.get("code").ok_or_else(|| {
        let cause = fields.get("error_description").unwrap_or(fields.text("error"));
        Error::unauthenticated(format!("The identity provider refused: {cause:.200}."))
    })?;
    let (url, verifier) = (callback_url(site, oidc, headers), derived(secret, "verifier"));
    let form =
        [("grant_type", "authorization_code"), ("code", code), ("redirect_uri", &url), ("code_verifier", &verifier)];
    let credential = oidc.provider.tokens(&form).await?.into_credential()?;
    oidc.sign_on(&site.app.engine, &credential, Some(&derived(secret, "nonce"))).await?;
    Ok(TokenHash::of(&credential))
}

pub(super) async fn callback(State(site): State<Arc<Site>>, request: Request) -> Response {
    let (parts, fields) = match Fields::read(request).await {
        Ok(read) => read,
        Err(error) => return sign_in::refused(&site, "/", &error),
    };
    let (secret, next) = cookie(&parts.headers, COOKIE_NAME).and_then(|own| own.split_once('.')).unzip();
    let next = next.and_then(|next| String::from_utf8(URL_SAFE_NO_PAD.decode(next).ok()?).ok());
    let token = finish(&site, &parts.headers, &fields, secret).await;
    (set_cookie(&site, "", 0), sign_in::enter(&site, token, next.as_deref())).into_response()
}

//! One request for a page: who sent it, what it says, and whether it came from our own pages.

use std::collections::HashMap;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::session::Caller;
use axum::body::to_bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::{AUTHORIZATION, COOKIE, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde_json::Value;

use super::layout::{self, Section};
use super::{Site, parts, sign_in};
use crate::grid::{Asker, Grid};
use crate::net::app::{plain_refusal, refusal};

pub(super) const COOKIE_NAME: &str = "asofdb_page";
const FORM_BYTES_MAX: usize = 1 << 20;
const PAGE_BYTES_MAX: usize = 8 << 20;

/// The fields of a form, or of a link's query.
pub(super) struct Fields(HashMap<String, String>);

impl Fields {
    pub(super) async fn read(request: Request) -> Result<(Parts, Self)> {
        let (parts, body) = request.into_parts();
        let fields = if parts.method == Method::POST {
            check_origin(&parts.headers)?;
            let body = to_bytes(body, FORM_BYTES_MAX)
                .await
                .map_err(|_| Error::invalid(format!("A form may have {FORM_BYTES_MAX} bytes.")))?;
            serde_urlencoded::from_bytes(&body)
        } else {
            serde_urlencoded::from_str(parts.uri.query().unwrap_or_default())
        };
        Ok((parts, Self(fields.map_err(|cause| Error::invalid(format!("The form is damaged: {cause}.")))?)))
    }

    /// An empty field counts as missing.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub(super) fn number(&self, name: &str) -> Option<i64> {
        self.get(name)?.parse().ok()
    }
}

/// Browsers say where a form came from. This also guards signing in, which has no secret yet.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = match (text("sec-fetch-site"), text(ORIGIN.as_str())) {
        (Some(site), _) => ["same-origin", "none"].contains(&site),
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(HOST.as_str())),
        (None, None) => true,
    };
    if is_own { Ok(()) } else { Err(Error::denied("The form was sent from another site.")) }
}

pub(super) struct Visit {
    pub site: Arc<Site>,
    caller: Caller,
    pub fields: Fields,
    /// The cookie's value. A request with a token in its header has none, and needs no guard.
    pub secret: Option<String>,
}

fn cookie(headers: &HeaderMap) -> Option<String> {
    let mut pairs =
        headers.get_all(COOKIE).iter().filter_map(|header| header.to_str().ok()).flat_map(|header| header.split(';'));
    pairs.find_map(|pair| Some(pair.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('=')?.to_owned()))
}

impl FromRequest<Arc<Site>> for Visit {
    type Rejection = Response;

    async fn from_request(request: Request, site: &Arc<Site>) -> Result<Self, Response> {
        let (parts, fields) = Fields::read(request).await.map_err(plain_refusal)?;
        // Only a bearer token: a browser would repeat Basic credentials for any site's form.
        let has_bearer = parts
            .headers
            .get(AUTHORIZATION)
            .is_some_and(|header| header.as_bytes().to_ascii_lowercase().starts_with(b"bearer "));
        let secret = cookie(&parts.headers).filter(|_| !has_bearer);
        let principal = match secret.as_deref().and_then(|secret| site.signed_in.get(&TokenHash::of(secret))) {
            Some(token) => site.app.bearer_of(token),
            None if has_bearer => site.app.principal(&parts.headers),
            None => Err(Error::unauthenticated("Sign in first.")),
        };
        let next = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let principal = principal.map_err(|error| refusal(&error, sign_in::form(next, None)))?;
        let visit = Self { site: site.clone(), caller: Caller::new(principal, Arc::default()), fields, secret };
        let sent = visit.fields.get("csrf").map(TokenHash::of);
        if parts.method == Method::POST && visit.csrf().is_some_and(|wanted| sent != Some(TokenHash::of(&wanted))) {
            return Err(visit.failure(&Error::denied("The form is not from this sign-in. Open the page again.")));
        }
        Ok(visit)
    }
}

impl Visit {
    pub(super) fn principal(&self) -> &Principal {
        &self.caller.principal
    }

    pub(super) fn asker(&self) -> Asker<'_> {
        Asker { engine: &self.site.app.engine, caller: &self.caller }
    }

    pub(super) fn bounds(rows: usize) -> Bounds {
        Bounds { rows, bytes: PAGE_BYTES_MAX }
    }

    pub(super) async fn rows(&self, sql: &str, parameters: &[Value], rows_max: usize) -> Result<Grid> {
        self.asker().run(sql, parameters, Self::bounds(rows_max)).await
    }

    fn csrf(&self) -> Option<String> {
        self.secret.as_ref().map(|secret| TokenHash::of(&format!("form {secret}")).into())
    }

    /// Each form that is posted has this.
    pub(super) fn guard(&self) -> Markup {
        html! { @if let Some(csrf) = self.csrf() { input type="hidden" name="csrf" value=(csrf); } }
    }

    pub(super) fn show(&self, section: Section, title: &str, content: Result<Markup>) -> Response {
        match content {
            Ok(content) => layout::page(self, Some(section), title, content).into_response(),
            Err(error) => self.failure(&error),
        }
    }

    pub(super) fn failure(&self, error: &Error) -> Response {
        let content =
            html! { h1 { "This cannot be shown" } (parts::problem(error)) p { a href="/" { "Back to the inbox" } } };
        refusal(error, layout::page(self, None, "Not shown", content))
    }
}

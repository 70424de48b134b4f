//! One request for a page: who sent it, and what it may ask.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::Store;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::session::{Caller, Setting};
use axum::extract::{ConnectInfo, FromRequest, Request};
use axum::http::header::{AUTHORIZATION, COOKIE};
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde_json::Value;

use super::fields::Fields;
use super::layout::{self, Section};
use super::resume::Unsent;
use super::zone::{self, Zone};
use super::{Site, parts, sign_in, values};
use crate::grid::{Asker, Grid};
use crate::net::app::{plain_refusal, refusal};
use crate::net::listen::{Work, Working};

pub(super) const COOKIE_NAME: &str = "asofdb_page";
pub(super) const PAGE_BYTES_MAX: usize = 8 << 20;

pub(super) struct Visit {
    pub site: Arc<Site>,
    caller: Caller,
    pub fields: Fields,
    /// The cookie's value. A request with a token in its header has none, and needs no guard.
    pub secret: Option<String>,
    pub zone: Zone,
    /// A browser would send its request again if the connection were closed as idle.
    _working: Option<Working>,
}

pub(super) fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let mut pairs =
        headers.get_all(COOKIE).iter().filter_map(|header| header.to_str().ok()).flat_map(|header| header.split(';'));
    pairs.find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

pub(super) fn admitted(principal: Arc<Principal>) -> Result<Arc<Principal>> {
    match principal.is_agent() {
        true => Err(Error::denied("This is an agent's token, and these pages are for people. Sign in with your own.")),
        false => Ok(principal),
    }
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
        let secret = cookie(&parts.headers, COOKIE_NAME).filter(|_| !has_bearer).map(str::to_owned);
        let principal = match secret.as_deref().and_then(|secret| site.signed_in.get(&TokenHash::of(secret))) {
            Some(token) => site.app.bearer_of(token),
            None if has_bearer => site.app.principal(&parts.headers),
            None => Err(Error::unauthenticated("Sign in first.")),
        };
        let principal = principal.and_then(admitted).map_err(|error| {
            let form = match parts.method == Method::POST {
                true => {
                    let unsent = Unsent::of(parts.uri.path(), &fields);
                    sign_in::form(site, &unsent.address, unsent.notice("Your sign-in has ended"))
                }
                false => sign_in::form(site, parts.uri.path_and_query().map_or("/", |path| path.as_str()), html! {}),
            };
            refusal(&error, form)
        })?;
        let zone = cookie(&parts.headers, zone::COOKIE_NAME).and_then(Zone::named).map_or_else(Zone::utc, Ok);
        let (zone, mut caller) = (zone.map_err(plain_refusal)?, Caller::new(principal, Arc::default()));
        caller.set_for_request(site.app.engine.store(), Setting::TimeZone, &zone.name).await.map_err(plain_refusal)?;
        let working = parts.extensions.get::<ConnectInfo<Work>>().map(|work| work.begin());
        let visit = Self { site: site.clone(), caller, fields, secret, zone, _working: working };
        if parts.method == Method::POST && visit.secret.is_some() && !visit.has_seal("csrf", "form") {
            let unsent = Unsent::of(parts.uri.path(), &visit.fields);
            let content = html! {
                h1 { "This was not sent" }
                (unsent.notice("The form is not from this sign-in"))
                p { a #again href=(unsent.address) { "Open the page again" } }
            };
            let page = layout::page(&visit, None, "Not sent", content);
            return Err(refusal(&Error::denied("The form is not from this sign-in."), page));
        }
        Ok(visit)
    }
}

impl Visit {
    pub(super) fn principal(&self) -> &Arc<Principal> {
        &self.caller.principal
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        self.site.app.engine.store()
    }

    pub(super) fn asker(&self) -> Asker<'_> {
        Asker { engine: &self.site.app.engine, caller: &self.caller }
    }

    pub(super) async fn rows(&self, sql: &str, parameters: &[Value], rows_max: usize) -> Result<Grid> {
        values::spelled_out(self.asker().run(sql, parameters, Bounds { rows: rows_max, bytes: PAGE_BYTES_MAX }).await?)
    }

    /// Proves that a page of this sign-in offered `what`. No other site can make it.
    pub(super) fn seal(&self, what: &str) -> String {
        TokenHash::of(&format!("{what} {}", self.secret.as_deref().unwrap_or_default())).into()
    }

    pub(super) fn has_seal(&self, field: &str, what: &str) -> bool {
        // As hashes, so that the time that comparing takes tells nothing.
        self.fields.get(field).map(TokenHash::of) == Some(TokenHash::of(&self.seal(what)))
    }

    /// Each form that is posted has this.
    pub(super) fn guard(&self) -> Markup {
        html! { @if self.secret.is_some() { input type="hidden" name="csrf" value=(self.seal("form")); } }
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

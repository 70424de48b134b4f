//! Signing in with a token. The cookie holds a secret of its own, which ends with the token or the server.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::token::{TokenHash, new_token};
use axum::extract::{Request, State};
use axum::http::header::SET_COOKIE;
use axum::response::{Html, IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::fields::Fields;
use super::visit::{COOKIE_NAME, Visit, admitted};
use super::{Site, layout, parts, sign_on};
use crate::net::app::refusal;

const WAY: &str = "page";

pub(super) fn form(site: &Site, next: &str, notice: Markup) -> Html<String> {
    let body = html! {
        main.gate {
            p.brand { (layout::brand()) }
            form.card.stack method="post" action="/sign-in" {
                h1 { "Sign in" }
                (notice)
                @if site.app.oidc.is_some() {
                    a.button.primary #sign-on href=(parts::link(sign_on::START, &[("next", next)])) { "Sign in with single sign-on" }
                    p.hint { "Or else:" }
                }
                input type="hidden" name="next" value=(next);
                // Password managers look for one.
                input type="text" name="user" value="asofdb" autocomplete="username" hidden;
                label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
                button.primary[site.app.oidc.is_none()] { "Sign in" }
                p.hint { "An admin gives you a token with CREATE PERSON. The admin's own is in admin.token in the data folder." }
            }
        }
    };
    layout::document("Sign in", body)
}

pub(super) async fn page(State(site): State<Arc<Site>>) -> Html<String> {
    form(&site, "/", html! {})
}

/// Only a page of ours, so that a link cannot send the visitor elsewhere.
fn own_page(next: Option<&str>) -> &str {
    let is_own = |next: &&str| {
        ["/?", "/proposals/", "/log", "/table", "/sql"].iter().any(|start| next.starts_with(start))
            && next.bytes().all(|byte| byte.is_ascii_graphic())
    };
    next.filter(is_own).unwrap_or("/")
}

fn with_cookie(site: &Site, value: &str, next: &str) -> Response {
    let (secure, end) =
        (if site.app.is_tls { "; Secure" } else { "" }, if value.is_empty() { "; Max-Age=0" } else { "" });
    ([(SET_COOKIE, format!("{COOKIE_NAME}={value}; Path=/; HttpOnly; SameSite=Lax{secure}{end}"))], Redirect::to(next))
        .into_response()
}

fn open(site: &Site, token: Result<TokenHash>) -> Result<String> {
    let bearer = token.and_then(|token| site.app.bearer_of(token));
    let principal = bearer.clone().and_then(admitted);
    site.app.engine.note_login(WAY, bearer.as_ref().ok().map(|own| own.name()), principal.as_ref());
    let (principal, secret) = (principal?, new_token()?);
    let count_max = site.app.engine.store().limits().of(&principal).handles;
    site.signed_in.sweep();
    site.signed_in.insert(TokenHash::of(&secret), &principal.identity, count_max, principal.token);
    Ok(secret)
}

pub(super) fn refused(site: &Site, next: &str, error: &Error) -> Response {
    refusal(error, form(site, next, parts::problem(error)))
}

/// Signs the browser in as the token's principal, and sends it on.
pub(super) fn enter(site: &Site, token: Result<TokenHash>, next: Option<&str>) -> Response {
    let next = own_page(next);
    open(site, token).map_or_else(|error| refused(site, next, &error), |secret| with_cookie(site, &secret, next))
}

pub(super) async fn sign_in(State(site): State<Arc<Site>>, request: Request) -> Response {
    match Fields::read(request).await {
        Ok((_, fields)) => enter(&site, Ok(TokenHash::of(fields.text("token").trim())), fields.get("next")),
        Err(error) => refused(&site, "/", &error),
    }
}

pub(super) async fn sign_out(visit: Visit) -> Response {
    visit.secret.as_deref().and_then(|secret| visit.site.signed_in.remove(&TokenHash::of(secret)));
    with_cookie(&visit.site, "", "/sign-in")
}

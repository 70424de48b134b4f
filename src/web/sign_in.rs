//! Signing in with a token. The cookie holds a secret of its own, which ends with the token or the server.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::token::{TokenHash, new_token};
use axum::extract::{Request, State};
use axum::http::header::SET_COOKIE;
use axum::response::{Html, IntoResponse, Redirect, Response};
use maud::html;

use super::visit::{COOKIE_NAME, Fields, Visit};
use super::{Site, layout, parts};
use crate::net::app::refusal;

pub(super) fn form(next: &str, error: Option<&Error>) -> Html<String> {
    let body = html! {
        main.gate {
            p.brand { (layout::brand()) }
            form.card.stack method="post" action="/sign-in" {
                h1 { "Sign in" }
                @if let Some(error) = error { (parts::problem(error)) }
                input type="hidden" name="next" value=(next);
                // Password managers look for one.
                input type="text" name="user" value="asofdb" autocomplete="username" hidden;
                label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
                button.primary { "Sign in" }
                p.hint { "An admin gives you a token with CREATE PERSON. The admin's own is in admin.token in the data folder." }
            }
        }
    };
    layout::document("Sign in", body)
}

pub(super) async fn page() -> Html<String> {
    form("/", None)
}

/// Only a page of ours, so that a link cannot send the visitor elsewhere.
fn own_page(next: Option<&str>) -> &str {
    let is_own = |next: &&str| {
        ["/proposals/", "/log", "/table", "/sql"].iter().any(|start| next.starts_with(start))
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

fn open(site: &Site, token: &str) -> Result<String> {
    let (token, secret) = (TokenHash::of(token.trim()), new_token()?);
    let principal = site.app.bearer_of(token)?;
    let count_max = site.app.engine.store().limits().of(&principal).handles;
    site.signed_in.sweep();
    site.signed_in.insert(TokenHash::of(&secret), &principal.identity, count_max, token);
    Ok(secret)
}

pub(super) async fn sign_in(State(site): State<Arc<Site>>, request: Request) -> Response {
    let fields = match Fields::read(request).await {
        Ok((_, fields)) => fields,
        Err(error) => return refusal(&error, form("/", Some(&error))),
    };
    let next = own_page(fields.get("next"));
    match open(&site, fields.get("token").unwrap_or_default()) {
        Ok(secret) => with_cookie(&site, &secret, next),
        Err(error) => refusal(&error, form(next, Some(&error))),
    }
}

pub(super) async fn sign_out(visit: Visit) -> Response {
    visit.secret.as_deref().and_then(|secret| visit.site.signed_in.remove(&TokenHash::of(secret)));
    with_cookie(&visit.site, "", "/sign-in")
}

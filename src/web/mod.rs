//! The pages for people: the inbox, the decision log, tables and a SQL box.
//!
//! They are rendered here, from queries that run with the visitor's own rights. `maud` escapes every value.

mod evidence;
mod fields;
mod inbox;
mod layout;
mod log;
mod paging;
mod parts;
mod plain_words;
mod proposal;
mod resume;
mod search;
mod sign_in;
mod sign_on;
mod sql;
mod tables;
mod timeline;
mod values;
mod visit;
mod zone;

use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::Error;
use asofdb_catalog::model::rights::Identity;
use asofdb_catalog::model::token::TokenHash;
use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};
use tokio::sync::Mutex;

use crate::net::app::App;
use crate::net::handles::Handles;
use visit::Visit;

const SIGNED_IN_IDLE_MAX: Duration = Duration::from_secs(12 * 3600);
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

struct Site {
    app: App,
    /// From the secret in a browser's cookie to the token that it signed in with.
    signed_in: Handles<TokenHash, TokenHash>,
    /// A person's decisions take turns, so that the second of a double click finds the first.
    deciding: Handles<Identity, Arc<Mutex<()>>>,
}

pub(crate) fn routes(app: App) -> Router {
    let asset = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(inbox::page))
        .route("/proposals/{id}", get(proposal::page).post(proposal::decide::one))
        .route("/proposals/{id}/reads/{position}", get(evidence::read_page::page))
        .route("/proposals/{id}/export", post(proposal::export::file))
        .route("/decide", post(proposal::several::decide))
        .route("/log", get(log::page))
        .route("/tables", get(tables::list::page))
        .route("/table", get(tables::about::page))
        .route("/sql", get(sql::page).post(sql::submit))
        .route("/sql/download", post(sql::download::file))
        .route("/sign-in", get(sign_in::page).post(sign_in::sign_in))
        .route(sign_on::START, get(sign_on::start))
        .route(sign_on::CALLBACK, get(sign_on::callback))
        .route("/sign-out", post(sign_in::sign_out))
        .route("/assets/style.css", asset("text/css; charset=utf-8", include_str!("style.css")))
        .route("/assets/live.js", asset("text/javascript; charset=utf-8", include_str!("live.js")))
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .fallback(async |visit: Visit| visit.failure(&Error::not_found("There is no such page.")))
        .layer(map_response(protect))
        .with_state(Arc::new(Site {
            app,
            signed_in: Handles::new(SIGNED_IN_IDLE_MAX),
            deciding: Handles::new(SIGNED_IN_IDLE_MAX),
        }))
}

async fn protect(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

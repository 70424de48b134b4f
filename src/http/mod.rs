//! The HTTP routes. All but `/healthz` and the sign-in page need a token.

mod events;
mod iceberg;
mod metrics;
mod registry;

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::Engine;
use axum::Router;
use axum::extract::State;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio_util::sync::CancellationToken;

use crate::mcp::http;
use crate::net::credentials;
use crate::{flight, web};

#[derive(Clone)]
pub(crate) struct App {
    pub engine: Arc<Engine>,
    pub flight: Arc<flight::Service>,
    pub is_tls: bool,
}

pub(crate) fn routes(app: App, stop: CancellationToken) -> Router {
    let own = Router::new()
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .merge(events::routes())
        .nest("/registry", registry::routes())
        .nest("/iceberg", iceberg::routes())
        .with_state(app.clone());
    own.merge(http::routes(app.clone(), stop)).merge(web::routes(app))
}

impl App {
    pub(crate) fn principal(&self, headers: &HeaderMap) -> Result<Arc<Principal>> {
        self.bearer_of(credentials::token(headers.get(AUTHORIZATION).map(|header| header.as_bytes()))?)
    }

    pub(crate) fn bearer_of(&self, token: TokenHash) -> Result<Arc<Principal>> {
        self.engine.authenticate(token).unwrap_or_else(|| Err(Error::unauthenticated("The token is not valid.")))
    }
}

/// The one place where errors get their HTTP statuses.
pub(crate) fn refusal(error: &Error, body: impl IntoResponse) -> Response {
    let status = match error.kind() {
        ErrorKind::Invalid | ErrorKind::Unsupported => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::AlreadyExists | ErrorKind::Precondition | ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::Denied => StatusCode::FORBIDDEN,
        ErrorKind::Cancelled | ErrorKind::TimedOut | ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::OutcomeUnknown | ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let mut response = (status, body).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

pub(crate) fn plain_refusal(error: Error) -> Response {
    refusal(&error, format!("{error}\n"))
}

/// The cause stays in the log, as anyone can ask.
async fn health(State(app): State<App>) -> (StatusCode, &'static str) {
    match app.engine.store().check_health().await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "cannot commit\n"),
    }
}

async fn metrics(State(app): State<App>, headers: HeaderMap) -> Response {
    let text = async {
        match app.principal(&headers)? {
            principal if principal.horizon.is_some() => {
                Err(Error::denied("Metrics would tell a replay of later commits."))
            }
            principal => metrics::render(&app, &principal).await,
        }
    };
    text.await.map_or_else(plain_refusal, |text| {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
    })
}

//! The HTTP routes for programs. All but `/healthz` need a token.

mod events;
mod iceberg;
mod metrics;
mod registry;

use asofdb_catalog::model::error::Error;
use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::net::app::{App, plain_refusal};

pub(crate) fn routes(app: App) -> Router {
    Router::new()
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .merge(events::routes())
        .nest("/registry", registry::routes())
        .nest("/iceberg", iceberg::routes())
        .with_state(app)
}

/// The cause stays in the log, as anyone can ask.
async fn health(State(app): State<App>) -> (StatusCode, &'static str) {
    match app.engine.store().commits().check_health().await {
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

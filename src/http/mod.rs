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

/// The cause stays in the log, as anyone can ask. A wrong clock gives no 503, which would take a working server out of use.
async fn health(State(app): State<App>) -> (StatusCode, String) {
    match app.engine.store().commits().check_health().await {
        Ok(()) => (StatusCode::OK, format!("{}\n", app.engine.store().clock_trouble().unwrap_or("ok"))),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "cannot commit\n".to_owned()),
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

//! What the ways in over HTTP share: the engine, bearer tokens, and the status of each error.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::Engine;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::net::credentials;
use crate::net::oidc::{self, Oidc};

const WAY: &str = "http";

/// The state of every HTTP route.
#[derive(Clone)]
pub(crate) struct App {
    pub engine: Arc<Engine>,
    /// How many of each kind of thing Flight SQL clients have open.
    pub open_counts: Arc<dyn Fn() -> Vec<(&'static str, usize)> + Send + Sync>,
    pub is_tls: bool,
    pub oidc: Option<Arc<Oidc>>,
}

impl App {
    pub(crate) fn principal(&self, headers: &HeaderMap) -> Result<Arc<Principal>> {
        let found = self.bearer_of(credentials::token(headers.get(AUTHORIZATION).map(|header| header.as_bytes()))?);
        self.engine.note_login(WAY, None, found.as_ref());
        found
    }

    pub(crate) fn bearer_of(&self, token: TokenHash) -> Result<Arc<Principal>> {
        self.engine.authenticate(token).unwrap_or_else(|| Err(Error::unauthenticated("The token is not valid.")))
    }
}

/// Has the identity provider's token checked, if the request has one, before any route looks it up.
pub(crate) async fn admit(State(app): State<App>, request: Request, next: Next) -> Response {
    let text = credentials::token_text(request.headers().get(AUTHORIZATION).map(|header| header.as_bytes()));
    match oidc::admit(app.oidc.as_deref(), &app.engine, &text.unwrap_or_default()).await {
        Ok(()) => next.run(request).await,
        Err(error) => {
            app.engine.note_login(WAY, None, Err(&error));
            plain_refusal(error)
        }
    }
}

/// The one place where errors get their HTTP statuses.
pub(crate) fn refusal(error: &Error, body: impl IntoResponse) -> Response {
    let status = match error.kind() {
        ErrorKind::Invalid | ErrorKind::Unsupported => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::AlreadyExists | ErrorKind::Precondition | ErrorKind::Stalled | ErrorKind::Conflict => {
            StatusCode::CONFLICT
        }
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

//! MCP over streamable HTTP. Each request needs a token, and a session belongs to the token that opened it.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Identity, Principal};
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::Engine;
use asofdb_sql::session::{Caller, Session};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{ALLOW, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rmcp::model::Extensions;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{
    SessionId, SessionManager, StreamableHttpServerConfig, StreamableHttpService,
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Backend, Handler};
use crate::grid::Asker;
use crate::net::app::{App, plain_refusal};
use crate::tools::{self, ToolCall};

struct Endpoint {
    app: App,
    service: StreamableHttpService<Handler<InServer>, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
    /// Oldest first.
    owned: Mutex<HashMap<TokenHash, VecDeque<SessionId>>>,
    /// Each request that is under way holds a copy of its principal's.
    requests: Mutex<HashMap<Identity, Arc<()>>>,
}

struct InServer {
    engine: Arc<Engine>,
    session: Arc<Session>,
}

impl Backend for InServer {
    /// From revision 2026-07-28 on, there are no sessions.
    fn remembers_reads(&self, extensions: &Extensions) -> bool {
        extensions.get::<Parts>().is_some_and(|request| session_id(&request.headers).is_some())
    }

    async fn call(&self, call: ToolCall, extensions: &Extensions) -> Result<Value, String> {
        let principal = extensions.get::<Parts>().and_then(|request| request.extensions.get::<Arc<Principal>>());
        if call.name == "propose" && call.arguments["evidence"].is_null() && !self.remembers_reads(extensions) {
            return Err(
                "Give evidence: the read_id of each result that the proposal rests on, as in [7, 8].".to_owned()
            );
        }
        let caller = Caller::new(principal.ok_or("The request has no token.")?.clone(), self.session.clone());
        let outcome =
            AssertUnwindSafe(tools::call(Asker { engine: &self.engine, caller: &caller }, call)).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err(Error::panicked())).map_err(|error| error.to_string())
    }
}

pub(crate) fn routes(app: App, stop: CancellationToken) -> Router {
    let (engine, limits) = (app.engine.clone(), app.engine.store().limits());
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.keep_alive = Some(limits.handle_idle);
    let sessions = Arc::new(sessions);
    // Any name may lead to this server. `serve` checks `Origin` in place of a list of hosts.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts().with_cancellation_token(stop);
    let handler = move || Ok(Handler(InServer { engine: engine.clone(), session: Arc::default() }));
    let service = StreamableHttpService::new(handler, sessions.clone(), config);
    Router::new().route("/mcp", any(serve)).with_state(Arc::new(Endpoint {
        app,
        service,
        sessions,
        owned: Mutex::default(),
        requests: Mutex::default(),
    }))
}

fn session_id(headers: &HeaderMap) -> Option<SessionId> {
    headers.get("mcp-session-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into())
}

/// Browsers send `Origin`. Without TLS, anyone's page can point its own name at this server, so only an address counts then.
fn is_own_origin(headers: &HeaderMap, is_tls: bool) -> bool {
    let Some(origin) = headers.get(ORIGIN) else { return true };
    let own =
        [if is_tls { &b"https://"[..] } else { b"http://" }, headers.get(HOST).map_or(&[], |host| host.as_bytes())]
            .concat();
    let url = origin.to_str().ok().and_then(|text| url::Url::parse(text).ok());
    origin.as_bytes() == own && url.is_some_and(|url| is_tls || url.domain().is_none_or(|name| name == "localhost"))
}

async fn serve(State(endpoint): State<Arc<Endpoint>>, mut request: Request) -> Response {
    if !is_own_origin(request.headers(), endpoint.app.is_tls) {
        return plain_refusal(Error::denied("A page of another origin cannot call this server."));
    }
    let principal = match endpoint.app.principal(request.headers()) {
        Ok(principal) => principal,
        Err(error) => return plain_refusal(error),
    };
    // The server has nothing to say unasked, and a stream for that would hold a socket for as long as its client idles.
    if request.method() == Method::GET {
        return (StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "POST, DELETE")]).into_response();
    }
    let counted = match endpoint.admit(&principal) {
        Ok(counted) => counted,
        Err(error) => return plain_refusal(error),
    };
    let sent = session_id(request.headers());
    if sent.as_ref().is_some_and(|id| !endpoint.owned.lock().get(&principal.token).is_some_and(|own| own.contains(id)))
    {
        return plain_refusal(Error::not_found("The session has ended. Initialize a new one."));
    }
    request.extensions_mut().insert(principal.clone());
    let response = endpoint.service.handle(request).await;
    if let Some(id) = session_id(response.headers()).filter(|_| sent.is_none()) {
        endpoint.adopt(&principal, id).await;
    }
    response.map(|body| Body::from_stream(Body::new(body).into_data_stream().inspect(move |_| _ = &counted)))
}

impl Endpoint {
    /// Counts a request until what this gives is dropped. Calls that wait must not take all the port's sockets.
    fn admit(&self, principal: &Principal) -> Result<Arc<()>> {
        let (count_max, mut requests) =
            (self.app.engine.store().limits().http_connections.div_ceil(4), self.requests.lock());
        requests.retain(|_, counted| Arc::strong_count(counted) > 1);
        match requests.entry(principal.identity.clone()).or_default() {
            counted if Arc::strong_count(counted) <= count_max => Ok(counted.clone()),
            _ => Err(Error::exhausted(format!(
                "{} has {count_max} requests under way, which is the limit.",
                principal.name()
            ))),
        }
    }

    /// Notes who owns a new session. An owner with too many loses its own oldest.
    async fn adopt(&self, owner: &Principal, id: SessionId) {
        let count_max = self.app.engine.store().limits().of(owner).handles;
        let oldest = {
            let (open, mut owned) = (self.sessions.sessions.read().await, self.owned.lock());
            owned.values_mut().for_each(|ids| ids.retain(|id| open.contains_key(id)));
            owned.retain(|_, ids| !ids.is_empty());
            let own = owned.entry(owner.token).or_default();
            own.push_back(id);
            (own.len() > count_max).then(|| own.pop_front()).flatten()
        };
        if let Some(id) = oldest {
            // It fails only if the session has just ended by itself.
            let _ = self.sessions.close_session(&id).await;
        }
    }
}

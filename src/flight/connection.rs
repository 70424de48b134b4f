//! Who is calling, and on which connection.
//!
//! A handshake opens a connection, named by the token that it returns. Any other reply offers one, by a `ConnectionId`. A socket
//! is no connection: it may close at any time, and a client may send several connections' calls over one.

use super::connection_id::{COOKIE, ConnectionId, Holds, SEPARATOR};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use uuid::Uuid;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Identity, Principal};
use asofdb_catalog::model::token::{TokenHash, new_token};
use asofdb_sql::engine::Engine;
use asofdb_sql::session::{Caller, Session, Setting};
use futures::Stream;
use parking_lot::Mutex;
use tonic::Extensions;
use tonic::metadata::MetadataMap;
use tonic::transport::server::Connected;

use super::Service;
use crate::net::listen::{Port, Socket};
use crate::net::sockets::Counted;
use crate::net::{credentials, oidc};

pub(super) const WAY: &str = "flight_sql";

/// A connection that a handshake opened.
#[derive(Clone)]
pub(super) struct Handshake {
    /// The principal's token. When that ends, so does the connection.
    token: TokenHash,
    id: Uuid,
    session: Arc<Session>,
}

/// The sender of a request, which is known before its body is read.
#[derive(Clone)]
pub(super) struct Login {
    pub principal: Arc<Principal>,
    session: Arc<Session>,
    /// The request's connection, or else the one that its reply offers.
    id: Uuid,
    /// The token that it came with, less any connection's name.
    sent: String,
    is_from_handshake: bool,
}

impl Login {
    /// Tells the client its connection. `is_read` says that the reply leads to a read that will have a receipt.
    pub(super) fn name_connection(&self, reply: &mut MetadataMap, is_read: bool) {
        let holds = match self.session.has_state() {
            true => Holds::Settings,
            false if is_read || self.session.has_uncited_reads() => Holds::UncitedReads,
            false => Holds::Nothing,
        };
        let name = ConnectionId { id: self.id, holds };
        let bearer =
            (!self.is_from_handshake).then(|| ("authorization", format!("Bearer {}{SEPARATOR}{name}", self.sent)));
        set_headers(reply, bearer.into_iter().chain([("set-cookie", format!("{COOKIE}={name}"))]));
    }
}

/// A password that no header can hold is left out.
fn set_headers(reply: &mut MetadataMap, headers: impl IntoIterator<Item = (&'static str, String)>) {
    for (name, value) in headers.into_iter().filter_map(|(name, value)| Some((name, value.parse().ok()?))) {
        reply.insert(name, value);
    }
}

/// Refuses a header that is nearly a setting's name. Passed over, it would give today's rows for those of the past.
fn check_header_names(headers: &MetadataMap) -> Result<()> {
    let letters = |name: &str| name.trim_start_matches("x-").replace(['-', '_', '.'], "");
    for (name, _) in headers.as_ref() {
        let name = name.as_str();
        if let Some(meant) =
            [Setting::AsOf, Setting::ValidAsOf, Setting::TimeZone].map(Setting::name).into_iter().find(|own| {
                *own != name && letters(name).starts_with(&letters(own)) && !letters(name).starts_with("asofdb")
            })
        {
            return Err(Error::invalid(format!("The header {name} sets nothing. Write {meant}.")));
        }
    }
    Ok(())
}

/// What the requests of one socket share.
#[derive(Clone)]
pub(crate) struct SocketInfo {
    has_logged_in: Arc<AtomicBool>,
    /// A proxy may put several principals on a socket.
    users: Arc<Mutex<HashMap<Identity, SocketUser>>>,
}

struct SocketUser {
    /// For the requests that name no connection.
    session: Arc<Session>,
    _counted: Counted,
}

impl SocketInfo {
    pub(crate) fn note_login(&self) {
        self.has_logged_in.store(true, Ordering::Relaxed);
    }
}

impl Connected for Socket {
    type ConnectInfo = SocketInfo;

    fn connect_info(&self) -> SocketInfo {
        SocketInfo { has_logged_in: self.has_logged_in.clone(), users: Arc::default() }
    }
}

pub(crate) fn sockets(port: Port) -> impl Stream<Item = io::Result<Socket>> {
    futures::stream::unfold(port, async |mut port| Some((Ok(port.next().await?), port)))
}

fn ended() -> Error {
    Error::unauthenticated("The token is not valid. One from a handshake ends when the server restarts: connect again.")
}

impl Service {
    /// Opens a connection, and gives its token, which also goes into the reply's headers.
    pub(crate) fn open_session(&self, principal: &Principal, reply: &mut MetadataMap) -> Result<String> {
        let (token, count_max) = (new_token()?, self.engine.store().limits().of(principal).handles);
        let name = ConnectionId { id: Uuid::new_v4(), holds: Holds::Nothing };
        let handshake =
            Handshake { token: principal.token, id: name.id, session: self.session_named(principal, name)? };
        self.handshakes.insert(TokenHash::of(&token), &principal.identity, count_max, handshake);
        set_headers(reply, [("authorization", format!("Bearer {token}")), ("set-cookie", format!("{COOKIE}={name}"))]);
        Ok(token)
    }

    /// The connection that a request names. If it is not known, it begins now, unless it had settings.
    fn session_named(&self, principal: &Principal, name: ConnectionId) -> Result<Arc<Session>> {
        let key = (principal.identity.clone(), name.id);
        let session = match (self.sessions.get(&key), name.holds) {
            (Some(session), _) => return Ok(session),
            (None, Holds::Nothing) => Arc::new(Session::of_connection()),
            (None, Holds::UncitedReads) => Arc::new(Session::with_lost_reads()),
            (None, Holds::Settings) => {
                return Err(Error::unauthenticated(
                    "This connection has ended, as after a restart of the server, and what it had set is gone. Connect again.",
                ));
            }
        };
        let count_max = self.engine.store().limits().of(principal).handles;
        Ok(self.sessions.get_or_insert(key, &principal.identity, count_max, session))
    }

    pub(super) async fn close_session(&self, extensions: &Extensions, caller: &mut Caller) -> Result<()> {
        let login = login_of(extensions)?;
        self.handshakes.remove(&TokenHash::of(&login.sent));
        self.sessions.remove(&(login.principal.identity.clone(), login.id));
        Engine::roll_back(caller.session());
        for setting in Setting::ALL {
            caller.set_text(self.engine.store(), setting, None).await?;
        }
        Ok(())
    }

    /// Has the identity provider's token checked, if the request has one.
    pub(super) async fn admit(&self, headers: &axum::http::HeaderMap) -> Result<()> {
        let header = self.oidc.as_ref().and_then(|_| headers.get_all("authorization").iter().next_back());
        let Some(Ok(text)) = header.map(|header| credentials::token_text(Some(header.as_bytes()))) else {
            return Ok(());
        };
        oidc::admit(self.oidc.as_deref(), &self.engine, ConnectionId::split_off(&text).0).await
    }

    pub(super) fn log_in(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Login> {
        let (engine, socket) = (&self.engine, extensions.get::<SocketInfo>().ok_or_else(ended)?);
        // ADBC sends the token that it was given, and after it the one from the last reply.
        let header = headers.get_all("authorization").iter().next_back();
        let text = credentials::token_text(header.map(|header| header.as_encoded_bytes()))?;
        let (sent, name) = ConnectionId::split_off(&text);
        let (handshake, name) =
            (self.handshakes.get(&TokenHash::of(sent)), name.or_else(|| ConnectionId::in_cookie(headers)));
        let token = handshake.as_ref().map_or(TokenHash::of(sent), |handshake| handshake.token);
        let renewed = || {
            let of_socket = || socket.users.lock().values().find_map(|user| user.session.renewed(token));
            let named = || {
                let definitions = engine.store().head().definitions;
                let mut principals = definitions.access().all();
                principals
                    .find_map(|principal| self.sessions.get(&(principal.identity.clone(), name?.id))?.renewed(token))
            };
            handshake.as_ref().map_or_else(|| of_socket().or_else(named), |handshake| handshake.session.renewed(token))
        };
        let principal =
            engine.authenticate(token).or_else(|| engine.authenticate(renewed()?)).unwrap_or_else(|| Err(ended()))?;
        let (shared, is_from_handshake) = (self.join_socket(socket, &principal)?, handshake.is_some());
        let (id, session) = match (handshake, name) {
            (Some(handshake), _) => (handshake.id, handshake.session),
            (None, Some(name)) => (name.id, self.session_named(&principal, name)?),
            (None, None) => (Uuid::new_v4(), shared),
        };
        Ok(Login { principal, session, id, sent: sent.to_owned(), is_from_handshake })
    }

    /// Counts the socket as one of the principal's.
    fn join_socket(&self, socket: &SocketInfo, principal: &Arc<Principal>) -> Result<Arc<Session>> {
        let mut users = socket.users.lock();
        if let Some(user) = users.get(&principal.identity) {
            return Ok(user.session.clone());
        }
        let counted = self.sockets.add(principal, self.engine.store().limits())?;
        socket.note_login();
        self.engine.note_login(WAY, None, Ok(principal));
        let user = SocketUser { session: Arc::new(Session::shared()), _counted: counted };
        Ok(users.entry(principal.identity.clone()).or_insert(user).session.clone())
    }

    pub(super) async fn caller(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Caller> {
        let Login { principal, session, .. } = login_of(extensions)?.clone();
        check_header_names(headers)?;
        let mut caller = Caller::new(principal, session);
        for setting in Setting::ALL {
            if let Some(value) = headers.get(setting.name()) {
                let value = String::from_utf8_lossy(value.as_encoded_bytes());
                let taken = caller.default_to(self.engine.store(), setting, &value).await;
                taken.map_err(|error| error.context(format!("The header {}", setting.name())))?;
            }
        }
        Ok(caller)
    }
}

pub(super) fn login_of(extensions: &Extensions) -> Result<&Login> {
    extensions.get().ok_or_else(ended)
}

//! Who is calling, and on which connection.
//!
//! A handshake opens a connection of its own, named by the token that it returns, which also goes
//! in a cookie. For a client that sends only its own token with each call, the connection is the socket.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Identity, Principal};
use asofdb_catalog::model::token::{TokenHash, new_token};
use asofdb_sql::session::{Caller, Session, Setting};
use futures::Stream;
use parking_lot::Mutex;
use tonic::Extensions;
use tonic::metadata::MetadataMap;
use tonic::transport::server::Connected;

use super::Service;
use crate::net::credentials;
use crate::net::listen::{Port, Socket};

pub(super) const COOKIE: &str = "asofdb_session";

/// A connection that a handshake opened.
#[derive(Clone)]
pub(super) struct Handshake {
    /// The principal's token. When that ends, so does the connection.
    token: TokenHash,
    session: Arc<Session>,
}

/// The sender of a request, which is known before its body is read.
#[derive(Clone)]
pub(super) struct Login {
    pub principal: Arc<Principal>,
    session: Arc<Session>,
    /// The key of the connection, if a handshake opened it.
    handshake: Option<TokenHash>,
}

/// What the requests of one socket share.
#[derive(Clone)]
pub(crate) struct SocketInfo {
    has_logged_in: Arc<AtomicBool>,
    /// A proxy may put several principals on a socket.
    users: Arc<Mutex<HashMap<Identity, SocketUser>>>,
}

struct SocketUser {
    session: Arc<Session>,
    /// Its clones count the principal's sockets.
    _counted: Arc<()>,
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

fn cookie(headers: &MetadataMap) -> Option<TokenHash> {
    let mut pairs =
        headers.get_all("cookie").iter().filter_map(|header| header.to_str().ok()).flat_map(|header| header.split(';'));
    pairs.find_map(|pair| pair.trim().strip_prefix(COOKIE)?.strip_prefix('=')).map(TokenHash::of)
}

impl Service {
    /// Gives the token of a new connection.
    pub(crate) fn open_session(&self, principal: &Principal) -> Result<String> {
        let (token, count_max) = (new_token()?, self.engine.store().limits().of(principal).handles);
        let handshake = Handshake { token: principal.token, session: Arc::default() };
        self.handshakes.insert(TokenHash::of(&token), &principal.identity, count_max, handshake);
        Ok(token)
    }

    pub(super) async fn close_session(&self, extensions: &Extensions, caller: &mut Caller) -> Result<()> {
        login_of(extensions)?.handshake.and_then(|key| self.handshakes.remove(&key));
        for setting in Setting::ALL {
            caller.set_text(self.engine.store(), setting, None).await?;
        }
        Ok(())
    }

    pub(super) fn log_in(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Login> {
        let (engine, socket) = (&self.engine, extensions.get::<SocketInfo>().ok_or_else(ended)?);
        let sent = credentials::token(headers.get("authorization").map(|header| header.as_encoded_bytes()))?;
        let resume = |key: TokenHash| {
            let Handshake { token, session } = self.handshakes.get(&key)?;
            Some((token, session, key))
        };
        let (token, handshake) = match resume(sent) {
            Some((token, session, key)) => (token, Some((session, key))),
            // A cookie keeps JDBC's settings when it opens a new socket. It is no credential.
            None => (
                sent,
                cookie(headers)
                    .and_then(resume)
                    .filter(|(token, ..)| *token == sent)
                    .map(|(_, session, key)| (session, key)),
            ),
        };
        let renewed = || match &handshake {
            Some((session, _)) => session.renewed(token),
            None => socket.users.lock().values().find_map(|user| user.session.renewed(token)),
        };
        let principal =
            engine.authenticate(token).or_else(|| engine.authenticate(renewed()?)).unwrap_or_else(|| Err(ended()))?;
        let own = self.join_socket(socket, &principal)?;
        let (session, handshake) = handshake.map_or((own, None), |(session, key)| (session, Some(key)));
        Ok(Login { principal, session, handshake })
    }

    /// The principal's settings on a socket.
    fn join_socket(&self, socket: &SocketInfo, principal: &Principal) -> Result<Arc<Session>> {
        let mut users = socket.users.lock();
        if let Some(user) = users.get(&principal.identity) {
            return Ok(user.session.clone());
        }
        let counted = self.socket_counts.lock().entry(principal.identity.clone()).or_default().clone();
        let count_max = self.engine.store().limits().of(principal).connections;
        if Arc::strong_count(&counted) - 1 > count_max {
            return Err(Error::exhausted(format!(
                "{} has {count_max} connections, which is the limit. Close one first.",
                principal.name()
            )));
        }
        socket.note_login();
        let user = SocketUser { session: Arc::default(), _counted: counted };
        Ok(users.entry(principal.identity.clone()).or_insert(user).session.clone())
    }

    pub(super) async fn caller(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Caller> {
        let Login { principal, session, .. } = login_of(extensions)?.clone();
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

//! Who is calling, and on which connection.
//!
//! A handshake opens a connection of its own, named by the token that it returns. For a client
//! that sends its own token with each call, the connection is the socket.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use asofdb_catalog::{Error, ErrorKind, Result, TokenHash, new_token};
use asofdb_sql::{Caller, Session, Setting};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use futures::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tonic::Extensions;
use tonic::metadata::MetadataMap;
use tonic::transport::server::Connected;

use super::Service;

const ACCEPT_RETRY_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Login {
    pub actor: String,
    session: Arc<Session>,
}

impl Service {
    /// Gives the token of a new connection.
    pub(crate) fn open_session(&self, actor: &str) -> Result<String> {
        let token = new_token()?;
        self.logins.insert(TokenHash::of(&token), Login { actor: actor.to_owned(), session: Arc::default() });
        Ok(token)
    }

    pub(super) async fn close_session(&self, headers: &MetadataMap, caller: &mut Caller) -> Result<()> {
        self.logins.remove(&token(headers)?);
        for setting in Setting::ALL {
            caller.set_text(self.engine.store(), setting, None).await?;
        }
        Ok(())
    }

    pub(super) fn login(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Login> {
        let token = token(headers)?;
        match self.engine.store().principal(token) {
            Some(actor) => {
                Ok(Login { actor: actor.to_owned(), session: extensions.get().cloned().unwrap_or_default() })
            }
            None => self.logins.get(&token).ok_or_else(|| {
                unauthenticated(
                    "The token is not valid. One from a handshake ends when the server restarts: connect again.",
                )
            }),
        }
    }

    pub(super) async fn caller(&self, headers: &MetadataMap, extensions: &Extensions) -> Result<Caller> {
        let Login { actor, session } = self.login(headers, extensions)?;
        let mut caller = Caller::new(actor, session);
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

fn unauthenticated(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
}

/// A bearer token, or the password of Basic credentials, whose user name means nothing.
fn token(headers: &MetadataMap) -> Result<TokenHash> {
    let read = || {
        let (scheme, credentials) = headers.get("authorization")?.to_str().ok()?.split_once(' ')?;
        match scheme.to_ascii_lowercase().as_str() {
            "bearer" => Some(TokenHash::of(credentials.trim())),
            "basic" => {
                // Java pads base64, and Go does not.
                let decoded = STANDARD_NO_PAD.decode(credentials.trim().trim_end_matches('=')).ok()?;
                Some(TokenHash::of(str::from_utf8(&decoded).ok()?.split_once(':')?.1))
            }
            _ => None,
        }
    };
    read().ok_or_else(|| {
        unauthenticated("Send a token, as the header 'authorization: Bearer TOKEN' or as the password. The admin's is in admin.token in the data folder.")
    })
}

/// A socket with its own settings, which each of its requests carries.
pub(super) struct Socket {
    stream: TcpStream,
    session: Arc<Session>,
}

pub(super) fn accept(listener: TcpListener) -> impl Stream<Item = io::Result<Socket>> {
    futures::stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Some((Ok(Socket { stream, session: Arc::default() }), listener)),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY_AFTER).await;
                }
            }
        }
    })
}

impl Connected for Socket {
    type ConnectInfo = Arc<Session>;

    fn connect_info(&self) -> Arc<Session> {
        self.session.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

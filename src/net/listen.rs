//! Accepts the connections of one port: TLS, their number, and closing those that do nothing.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use asofdb_catalog::model::error::{Error, Result};
use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

const ACCEPT_RETRY_AFTER: Duration = Duration::from_millis(100);

/// What a port allows its connections.
#[derive(Clone)]
pub(crate) struct Rules {
    pub tls: Option<TlsAcceptor>,
    /// One for each connection that may still be opened.
    pub places: Arc<Semaphore>,
    /// For TLS, and then for a token if one is needed.
    pub login_time: Duration,
    pub needs_login: bool,
    pub idle_max: Duration,
}

/// A port that is being listened on. Dropping it closes the port.
pub(crate) struct Port {
    sockets: mpsc::Receiver<Socket>,
    address: SocketAddr,
    _accepting: AbortOnDropHandle<()>,
}

/// One accepted connection, encrypted or not.
pub(crate) struct Socket {
    stream: Either<TcpStream, Box<tokio_rustls::server::TlsStream<TcpStream>>>,
    pub peer: SocketAddr,
    pub has_logged_in: Arc<AtomicBool>,
    work: Work,
    /// Its client has stopped taking what is sent.
    is_blocked: bool,
    rules: Rules,
    opened: Instant,
    last_used: Instant,
    timer: Pin<Box<Sleep>>,
    _place: OwnedSemaphorePermit,
}

/// Whether the server is working on an answer for a connection, which is not idle then.
#[derive(Clone, Default)]
pub(crate) struct Work(Arc<AtomicBool>);

/// The work goes on until this is dropped.
pub(crate) struct Working(Work);

impl Work {
    /// Only once the whole request is read, or a client that never ends one could keep its connection.
    pub(crate) fn begin(&self) -> Working {
        self.0.store(true, Ordering::Relaxed);
        Working(self.clone())
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Relaxed);
    }
}

impl Connected<IncomingStream<'_, Port>> for Work {
    fn connect_info(stream: IncomingStream<'_, Port>) -> Self {
        stream.io().work.clone()
    }
}

/// The addresses that a flag names, unless they would carry tokens in the clear.
pub(crate) async fn resolve(
    address: &str,
    flag: &str,
    is_tls: bool,
    allows_unencrypted: bool,
) -> Result<Vec<SocketAddr>> {
    let addresses: Vec<SocketAddr> =
        lookup_host(address).await.map_err(|cause| cannot_listen(address, flag, cause))?.collect();
    if !is_tls && addresses.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
        if !allows_unencrypted {
            return Err(Error::invalid(format!(
                "{flag} {address} can be reached from other machines, which would send tokens in the clear. Give --tls-cert and --tls-key, or else --allow-unencrypted."
            )));
        }
        tracing::warn!("{address} can be reached from other machines, and its traffic is not encrypted");
    }
    Ok(addresses)
}

fn cannot_listen(address: &str, flag: &str, cause: std::io::Error) -> Error {
    Error::invalid(format!("Cannot listen on {address}: {cause}. Choose another HOST:PORT with {flag}."))
}

pub(crate) async fn bind(addresses: &[SocketAddr], flag: &str, rules: Rules) -> Result<(Port, SocketAddr)> {
    let failed = |cause| cannot_listen(&addresses.first().map(ToString::to_string).unwrap_or_default(), flag, cause);
    let listener = TcpListener::bind(addresses).await.map_err(failed)?;
    let mut local = listener.local_addr().map_err(failed)?;
    if local.ip().is_unspecified() {
        local.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok((Port::open(listener, local, rules), local))
}

impl Port {
    fn open(listener: TcpListener, address: SocketAddr, rules: Rules) -> Self {
        let (sender, sockets) = mpsc::channel(16);
        Self {
            sockets,
            address,
            _accepting: AbortOnDropHandle::new(tokio::spawn(accept(listener, address, rules, sender))),
        }
    }

    pub(crate) async fn next(&mut self) -> Option<Socket> {
        self.sockets.recv().await
    }
}

async fn accept(listener: TcpListener, address: SocketAddr, rules: Rules, sender: mpsc::Sender<Socket>) {
    let mut was_full = false;
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_RETRY_AFTER).await;
                continue;
            }
        };
        let place = rules.places.clone().try_acquire_owned();
        if place.is_err() && !was_full {
            tracing::warn!("closing new connections to {address}, which has as many as its limit allows");
        }
        was_full = place.is_err();
        let (Ok(place), rules, sender) = (place, rules.clone(), sender.clone()) else { continue };
        // Apart, so that a slow handshake holds up no other.
        tokio::spawn(async move {
            match Socket::open(stream, peer, rules, place).await {
                Ok(socket) => drop(sender.send(socket).await),
                Err(error) => tracing::debug!("a connection from {peer} failed: {error}"),
            }
        });
    }
}

impl axum::serve::Listener for Port {
    type Io = Socket;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Socket, SocketAddr) {
        let Some(socket) = self.next().await else { return std::future::pending().await };
        let peer = socket.peer;
        (socket, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

impl Socket {
    async fn open(stream: TcpStream, peer: SocketAddr, rules: Rules, place: OwnedSemaphorePermit) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let stream = match &rules.tls {
            Some(tls) => Either::Right(Box::new(timeout(rules.login_time, tls.accept(stream)).await??)),
            None => Either::Left(stream),
        };
        let (now, has_logged_in) = (Instant::now(), Arc::new(AtomicBool::new(!rules.needs_login)));
        Ok(Self {
            stream,
            peer,
            has_logged_in,
            work: Work::default(),
            is_blocked: false,
            rules,
            opened: now,
            last_used: now,
            timer: Box::pin(sleep_until(now)),
            _place: place,
        })
    }

    /// For a protocol that begins in the clear. Nothing must have been read ahead.
    pub(crate) async fn encrypted(self, tls: &TlsAcceptor) -> io::Result<Self> {
        let Either::Left(stream) = self.stream else { return Err(io::ErrorKind::InvalidInput.into()) };
        let stream = timeout_at(self.opened + self.rules.login_time, tls.accept(stream)).await??;
        Ok(Self { stream: Either::Right(Box::new(stream)), ..self })
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self.stream, Either::Right(_))
    }

    /// Whether its client has begun with TLS at once.
    pub(crate) async fn begins_with_tls(&self) -> io::Result<bool> {
        const HANDSHAKE: u8 = 0x16;
        let (Either::Left(stream), mut first) = (&self.stream, [0]) else { return Ok(false) };
        timeout_at(self.opened + self.rules.login_time, stream.peek(&mut first)).await??;
        Ok(first == [HANDSHAKE])
    }

    /// Notes progress, or else fails once there has been none for too long.
    fn watch<T>(&mut self, context: &mut Context<'_>, outcome: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if outcome.is_ready() || (self.work.0.load(Ordering::Relaxed) && !self.is_blocked) {
            self.last_used = Instant::now();
        }
        while self.timer.as_mut().poll(context).is_ready() {
            let (idle_end, login_end) = (self.last_used + self.rules.idle_max, self.opened + self.rules.login_time);
            let end = if self.has_logged_in.load(Ordering::Relaxed) { idle_end } else { idle_end.min(login_end) };
            if end <= Instant::now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.timer.as_mut().reset(end);
        }
        outcome
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.watch(context, outcome)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = match &mut self.stream {
            Either::Left(plain) => Pin::new(plain).poll_write_vectored(context, slices),
            Either::Right(encrypted) => Pin::new(encrypted).poll_write_vectored(context, slices),
        };
        self.is_blocked = outcome.is_pending();
        self.watch(context, outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

//! PostgreSQL's protocol, version 3.0. Each statement goes to the engine, as one over Flight SQL does.

mod binary;
mod commands;
mod connection;
mod copy_in;
mod errors;
mod extended;
mod login;
mod rows;
mod values;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use asofdb_sql::engine::Engine;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::net::listen::Port;
use crate::net::oidc::Oidc;
use crate::net::sockets::SocketCounts;

/// What a request to cancel must name: a connection's number, and its secret.
type CancelKey = (i32, i32);

pub(crate) struct Service {
    engine: Arc<Engine>,
    tls: Option<TlsAcceptor>,
    oidc: Option<Arc<Oidc>>,
    sockets: Arc<SocketCounts>,
    /// For each connection, what ends the statement that it is running.
    cancels: Mutex<HashMap<CancelKey, CancellationToken>>,
    /// Gives a name that is nobody's a salt too, so that a login does not show who exists.
    secret: uuid::Uuid,
    stop: CancellationToken,
}

impl Service {
    pub(crate) fn new(
        engine: Arc<Engine>,
        (tls, oidc): (Option<TlsAcceptor>, Option<Arc<Oidc>>),
        sockets: Arc<SocketCounts>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self { engine, tls, oidc, sockets, cancels: Mutex::default(), secret: uuid::Uuid::new_v4(), stop })
    }
}

pub(crate) async fn serve(service: Arc<Service>, mut port: Port, tasks: TaskTracker) {
    while let Some(Some(socket)) = service.stop.run_until_cancelled(port.next()).await {
        let service = service.clone();
        tasks.spawn(async move {
            if let Some(Some(connection)) = service.stop.run_until_cancelled(login::accept(&service, socket)).await {
                Box::pin(connection.serve()).await;
            }
        });
    }
}

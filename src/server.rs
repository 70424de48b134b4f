//! A running server: an open data folder and its listeners.

use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::log::placement::Placement;
use asofdb_catalog::model::clock::SteadyClock;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::open::{StoreOptions, Usage};
use asofdb_sql::distributed::peers::Workers;
use asofdb_sql::engine::Engine;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::net::app::{self, App};
use crate::net::listen::{Rules, Work, bind, resolve};
use crate::net::oidc::Oidc;
use crate::net::tls::Tls;
use crate::process::threads;
use crate::{flight, http, mcp, postgres, sources, web};

const ADDRESSES_FILE: &str = "server.json";
const UNUSED_ADDRESSES_FILE: &str = "server.json.new";
const ADMIN_TOKEN_VARIABLE: &str = "ASOFDB_ADMIN_TOKEN";

const ANY_LOCAL_PORT: &str = "127.0.0.1:0";
const HTTP_IDLE_MAX: Duration = Duration::from_secs(120);

/// What a server opens, and where it listens.
pub(crate) struct ServerOptions {
    pub data: PathBuf,
    pub placement: Placement,
    pub listen: String,
    /// `None` for a server that only its own process uses. That leaves no addresses in the folder.
    pub http: Option<String>,
    /// PostgreSQL's protocol. `None` leaves it off.
    pub postgres: Option<PostgresPort>,
    pub limits: Limits,
    pub tls: Option<Tls>,
    pub allows_unencrypted: bool,
    pub usage: Usage,
    /// Where other machines reach it, if that is not where it listens.
    pub advertised: Option<String>,
    pub workers: Option<Workers>,
    pub oidc: Option<Arc<Oidc>>,
}

pub(crate) struct PostgresPort {
    pub address: String,
    /// Nobody has asked for it, so the server starts without it if it is taken.
    pub is_default: bool,
}

impl ServerOptions {
    /// For a command that opens the folder itself.
    pub(crate) fn private(data: PathBuf, placement: Placement, limits: Limits) -> Self {
        Self {
            data,
            placement,
            listen: ANY_LOCAL_PORT.to_owned(),
            http: None,
            postgres: None,
            limits,
            tls: None,
            allows_unencrypted: false,
            usage: Usage::Serve,
            advertised: None,
            workers: None,
            oidc: None,
        }
    }

    async fn resolve(&self, address: &str, flag: &str) -> Result<Vec<SocketAddr>> {
        resolve(address, flag, self.tls.is_some(), self.allows_unencrypted).await
    }
}

/// Where a server can be reached from its own machine. It leaves this in the data folder.
#[derive(Serialize, Deserialize)]
pub(crate) struct Addresses {
    pub url: String,
    pub http: Option<String>,
    /// As `HOST:PORT`.
    pub postgres: Option<String>,
    /// Of its certificate, if it has one.
    pub fingerprint: Option<String>,
}

impl Addresses {
    pub(crate) fn read(data: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(data.join(ADDRESSES_FILE)).ok()?).ok()
    }

    /// The file of the last run is written over, since a full disk has no room for a new one.
    fn write(&self, data: &Path) -> Result<()> {
        let (path, draft, json) =
            (data.join(ADDRESSES_FILE), data.join(UNUSED_ADDRESSES_FILE), serde_json::to_vec(self)?);
        let file = File::options().write(true).create(true).truncate(false).open(&draft);
        file.and_then(|mut file| file.write_all(&json).and_then(|()| file.set_len(json.len() as u64)))
            .and_then(|()| std::fs::rename(&draft, &path))
            .map_err(|cause| Error::new(ErrorKind::Unavailable, format!("Cannot write {}: {cause}", path.display())))
    }

    fn withdraw(data: &Path) {
        let path = data.join(ADDRESSES_FILE);
        let _ = std::fs::rename(&path, data.join(UNUSED_ADDRESSES_FILE)).or_else(|_| std::fs::remove_file(&path));
    }
}

/// An engine and its ports.
pub(crate) struct Server {
    pub addresses: Addresses,
    pub engine: Arc<Engine>,
    flight: Arc<flight::Service>,
    stop: CancellationToken,
    listeners: TaskTracker,
}

impl Server {
    pub(crate) async fn start(options: ServerOptions) -> Result<Self> {
        let flight_addresses = options.resolve(&options.listen, "--listen").await?;
        let http_addresses = match &options.http {
            Some(http) => Some(options.resolve(http, "--http").await?),
            None => None,
        };
        let postgres_addresses = match &options.postgres {
            Some(port) => options.resolve(&port.address, "--pg").await?,
            None => Vec::new(),
        };
        let (admin_token, mut limits) = (admin_token()?, options.limits.clone());
        let wanted = admin_token.as_deref().map(TokenHash::of);
        if std::env::var_os("ASOFDB_TEST_SHRINK_LIMITS").is_some() {
            limits = limits.shrunk_for_tests();
        }
        let agents =
            threads::agent_runtime().map_err(|cause| Error::internal(format!("Cannot start threads: {cause}")))?;
        let store = StoreOptions {
            folder: options.data.clone(),
            placement: options.placement.clone(),
            limits,
            clock: Arc::new(SteadyClock::default()),
            admin_token,
            usage: options.usage,
        };
        let engine = Engine::open(store, agents).await?;
        if let Some(workers) = options.workers.clone() {
            engine.distribute_over(workers).await;
        }
        if wanted.is_some_and(|token| engine.store().logins().authenticate(token).is_none()) {
            tracing::warn!("{ADMIN_TOKEN_VARIABLE} is ignored: it counts only when a database is created");
        }
        // A server that was killed leaves its addresses behind.
        Addresses::withdraw(&options.data);
        let (stop, fingerprint) = (CancellationToken::new(), options.tls.as_ref().map(|tls| tls.fingerprint.clone()));
        let mut server = Self {
            addresses: Addresses { url: String::new(), http: None, postgres: None, fingerprint },
            flight: Arc::new(flight::Service::new(engine.clone(), options.oidc.clone(), stop.clone())),
            engine,
            stop,
            listeners: TaskTracker::new(),
        };
        if matches!(options.usage, Usage::Serve | Usage::Standby) {
            server.listeners.spawn(sources::follow_all(server.engine.clone(), server.stop.clone()));
        }
        match server.listen(&options, (&flight_addresses, &postgres_addresses), http_addresses.as_deref()).await {
            Ok(()) => Ok(server),
            Err(error) => server.stop().await.and(Err(error)),
        }
    }

    async fn listen(
        &mut self,
        options: &ServerOptions,
        (flight, postgres): (&[SocketAddr], &[SocketAddr]),
        http: Option<&[SocketAddr]>,
    ) -> Result<()> {
        let (limits, tls) = (self.engine.store().limits(), options.tls.as_ref());
        let rules = Rules {
            tls: tls.map(|tls| tls.acceptor("h2")),
            places: self.flight.sockets.places.clone(),
            login_time: limits.login_time,
            needs_login: true,
            idle_max: limits.connection_idle,
        };
        let (port, address) = bind(flight, "--listen", rules.clone()).await?;
        self.addresses.url = format!("{}://{address}", if tls.is_some() { "grpc+tls" } else { "grpc" });
        self.listeners.spawn(flight::serve(self.flight.clone(), port));
        if let Some(PostgresPort { is_default, .. }) = options.postgres {
            match bind(postgres, "--pg", Rules { tls: None, ..rules.clone() }).await {
                Ok((port, address)) => {
                    let (tls, sockets) = (tls.map(|tls| tls.acceptor("postgresql")), self.flight.sockets.clone());
                    let service = postgres::Service::new(
                        self.engine.clone(),
                        (tls, options.oidc.clone()),
                        sockets,
                        self.stop.clone(),
                    );
                    self.addresses.postgres = Some(address.to_string());
                    self.listeners.spawn(postgres::serve(service, port, self.listeners.clone()));
                }
                Err(error) if is_default => tracing::warn!("starting without PostgreSQL's protocol. {error}"),
                Err(error) => return Err(error),
            }
        }
        if let Some(http) = http {
            let (places, idle_max) =
                (Arc::new(Semaphore::new(limits.http_connections)), rules.idle_max.min(HTTP_IDLE_MAX));
            let free = places.clone();
            let rules =
                Rules { tls: tls.map(|tls| tls.acceptor("http/1.1")), places, needs_login: false, idle_max, ..rules };
            let (port, address) = bind(http, "--http", rules).await?;
            self.addresses.http = Some(format!("{}://{address}", if tls.is_some() { "https" } else { "http" }));
            let flight = self.flight.clone();
            let open_counts = Arc::new(move || flight.open_counts().into());
            let app =
                App { engine: self.engine.clone(), open_counts, is_tls: tls.is_some(), oidc: options.oidc.clone() };
            let tools = mcp::http::routes(app.clone(), self.stop.clone());
            let routes = http::routes(app.clone())
                .merge(tools)
                .merge(web::routes(app.clone()))
                .layer(from_fn_with_state(app, app::admit));
            // Idle sockets must leave room for clients that have something to ask.
            let spare = limits.http_connections / 2;
            let routes = routes.layer(map_response(move |mut response: Response| {
                if free.available_permits() < spare {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                std::future::ready(response)
            }));
            let routes = routes.into_make_service_with_connect_info::<Work>();
            self.listeners.spawn(
                axum::serve(port, routes).with_graceful_shutdown(self.stop.clone().cancelled_owned()).into_future(),
            );
            self.engine.store().sharing().announce(options.advertised.as_ref().unwrap_or(&self.addresses.url)).await?;
            let written = self.addresses.write(&options.data);
            written.unwrap_or_else(|error| tracing::error!("{error}. Other commands need --url to find this server."));
        }
        Ok(())
    }

    /// A token for the process that has the folder open, and so has every right already.
    pub(crate) fn own_token(&self) -> Result<String> {
        self.flight.open_session(&*self.engine.store().logins().admin()?, &mut Default::default())
    }

    /// For a writer that has been replaced, and must leave everything to the new one.
    pub(crate) fn abandon(self) {
        Addresses::withdraw(self.engine.store().folder());
        self.stop.cancel();
    }

    /// Lets running requests finish for a while, publishes every table, and frees the folder.
    pub(crate) async fn stop(self) -> Result<()> {
        let store = self.engine.store();
        Addresses::withdraw(store.folder());
        self.stop.cancel();
        self.listeners.close();
        if tokio::time::timeout(store.limits().shutdown_grace, self.listeners.wait()).await.is_err() {
            tracing::warn!("stopping with requests still running");
        }
        self.engine.shut_down().await
    }
}

pub(crate) fn admin_token() -> Result<Option<String>> {
    match std::env::var(ADMIN_TOKEN_VARIABLE) {
        Err(std::env::VarError::NotPresent) => Ok(None),
        Ok(token) if token.is_empty() => Ok(None),
        Ok(token) if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(token)),
        _ => {
            Err(Error::invalid(format!("{ADMIN_TOKEN_VARIABLE} must be ASCII with no spaces, as it goes in a header.")))
        }
    }
}

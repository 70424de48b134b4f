//! Connects to the catalog database.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{ConnectOptions, PgPool};

use super::lease::{Lease, end_sessions};
use super::sql::{Connection, Readers, answered};
use crate::disk::Folder;
use crate::model::error::{Error, ErrorKind, Result};

const READERS_MAX: u32 = 4;
const CONNECT_TIME_MAX: Duration = Duration::from_secs(5);

/// A PostgreSQL database. Its URL may have a password, and is never shown.
#[derive(Clone)]
pub struct CatalogUrl(Box<PgConnectOptions>);

impl std::str::FromStr for CatalogUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let options = url.parse().ok().filter(|_| url.starts_with("postgres://") || url.starts_with("postgresql://"));
        let options: PgConnectOptions =
            options.ok_or_else(|| Error::invalid("--catalog takes postgres://USER:PASSWORD@HOST:PORT/DATABASE."))?;
        Ok(Self(Box::new(options.disable_statement_logging())))
    }
}

impl std::fmt::Display for CatalogUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "postgres://{}:{}/{}",
            self.0.get_host(),
            self.0.get_port(),
            self.0.get_database().unwrap_or_default()
        )
    }
}

impl CatalogUrl {
    pub(super) fn pool(&self, connections: u32) -> PgPool {
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(CONNECT_TIME_MAX);
        pool.connect_lazy_with(self.0.clone().application_name("asofdb"))
    }

    /// Opens a connection whose commits are durable whatever the database's default, and whose waits for locks time out.
    pub(super) async fn connect(&self, name: &str) -> Result<Connection> {
        let failed =
            |cause: String| Error::new(ErrorKind::Unavailable, format!("Cannot reach the catalog {self}: {cause}"));
        let options = self.0.clone().application_name(name);
        let own = tokio::time::timeout(CONNECT_TIME_MAX, options.connect()).await;
        let own = own.map_err(|_| failed("it does not answer".into()))?.map_err(|cause| failed(cause.to_string()))?;
        let sql = "SET lock_timeout = '5s';
            SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
        let mut connection = Connection::Postgres(own);
        connection.run_all(sql).await.map(|()| connection)
    }
}

#[derive(Clone)]
pub(super) enum Backend {
    Sqlite(Box<SqliteConnectOptions>),
    Postgres(CatalogUrl),
}

/// The catalog database, in SQLite or PostgreSQL. Its methods only read: the writer task has its own connection.
pub(crate) struct Database {
    pub(super) backend: Backend,
    pub(crate) readers: Readers,
    /// Only the one server that writes to PostgreSQL has a lease. With SQLite, the folder's lock keeps other writers out.
    pub lease: Option<Arc<Lease>>,
}

impl Database {
    /// It connects only when it is used.
    pub(crate) fn at(folder: &Folder, url: Option<&CatalogUrl>) -> Self {
        match url {
            Some(url) => {
                let readers = Readers::Postgres(url.pool(READERS_MAX * 2));
                Self { backend: Backend::Postgres(url.clone()), readers, lease: None }
            }
            None => Self::in_file(&folder.catalog()),
        }
    }

    /// The same file, opened so that SQLite keeps the index of its log in memory and needs no room on the disk. No other
    /// process can read the catalog then. `None` for PostgreSQL.
    pub(crate) fn alone(&self) -> Option<Self> {
        let Backend::Sqlite(options) = &self.backend else { return None };
        let options = options.clone().vfs("unix-excl").create_if_missing(false);
        // A connection that only reads would look for the index on the disk.
        let readers = SqlitePoolOptions::new().max_connections(READERS_MAX).connect_lazy_with(options.clone());
        Some(Self { backend: Backend::Sqlite(Box::new(options)), readers: Readers::Sqlite(readers), lease: None })
    }

    pub(super) fn in_file(path: &Path) -> Self {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .pragma("synchronous", "FULL")
            .pragma("fullfsync", "ON")
            .pragma("secure_delete", "ON")
            .pragma("journal_size_limit", "8388608")
            .busy_timeout(Duration::from_secs(5));
        let readers = SqlitePoolOptions::new().max_connections(READERS_MAX).test_before_acquire(false);
        let readers = Readers::Sqlite(readers.connect_lazy_with(options.clone().read_only(true)));
        Self { backend: Backend::Sqlite(Box::new(options)), readers, lease: None }
    }

    /// The catalog's path or URL, with no password.
    pub(super) fn name(&self) -> String {
        match &self.backend {
            Backend::Sqlite(options) => options.get_filename().display().to_string(),
            Backend::Postgres(url) => url.to_string(),
        }
    }

    /// An error that names the catalog.
    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::file(Path::new(&self.name()), cause)
    }

    pub(crate) async fn connect_writer(&self) -> Result<Connection> {
        match (&self.backend, &self.lease) {
            (Backend::Sqlite(options), _) => {
                options.connect().await.map(Connection::Sqlite).map_err(|cause| self.error(cause))
            }
            (Backend::Postgres(url), None) => url.connect("asofdb").await,
            (Backend::Postgres(url), Some(lease)) => {
                let mut connection = url.connect(&lease.holder).await?;
                // PostgreSQL may not have noticed that our last connection was lost, and its transaction may still lock
                // `head`.
                end_sessions(&mut connection, &lease.holder).await.map(|()| connection)
            }
        }
    }

    /// The catalog as it stands now, while the writer goes on.
    pub(crate) async fn snapshot(&self) -> Result<Self> {
        let Readers::Postgres(pool) = &self.readers else { return Err(Error::internal("Only PostgreSQL is shared.")) };
        // If this process freezes, its locks must not hold up an erasure for good.
        let sql =
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = '10s'";
        let open = answered(pool.begin_with(sql)).await?;
        Ok(Self { backend: self.backend.clone(), readers: Readers::Snapshot(Box::new(open.into())), lease: None })
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
    }
}

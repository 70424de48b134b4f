//! Connects to the catalog database, and creates it if it is empty.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{ConnectOptions, PgPool};

use super::lease::{Lease, end_sessions};
use super::sql::{Connection, Readers, answered, values};
use crate::disk::Folder;
use crate::disk::local::sync_parent;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::token::TokenHash;

/// Raise this whenever an older program would misread what is stored.
const FORMAT_VERSION: i64 = 1;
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

    /// Its commits are durable whatever the database's default, and it waits for no lock for good.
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
    /// Of the one server that writes to PostgreSQL. SQLite has the folder's lock.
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

    pub(super) fn in_file(path: &Path) -> Self {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .pragma("synchronous", "FULL")
            .pragma("fullfsync", "ON")
            .pragma("journal_size_limit", "8388608")
            .busy_timeout(Duration::from_secs(5));
        let readers = SqlitePoolOptions::new().max_connections(READERS_MAX).test_before_acquire(false);
        let readers = Readers::Sqlite(readers.connect_lazy_with(options.clone().read_only(true)));
        Self { backend: Backend::Sqlite(Box::new(options)), readers, lease: None }
    }

    /// Names it in an error.
    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        match &self.backend {
            Backend::Sqlite(options) => Error::file(options.get_filename(), cause),
            Backend::Postgres(url) => Error::file(Path::new(&url.to_string()), cause),
        }
    }

    /// Checks the catalog's format. If there is no catalog, calls `first_admin` and creates one.
    pub(crate) async fn open(&self, first_admin: impl FnOnce() -> Result<TokenHash>) -> Result<()> {
        let mut connection = self.connect_writer().await?;
        if self.is_empty(&mut connection).await? {
            let admin = String::from(first_admin()?);
            self.begin_creating(&mut connection).await?;
            connection.run("INSERT INTO head VALUES ($1, 0, 0, $2, 1, 0, 0)", values![FORMAT_VERSION, admin]).await?;
            self.finish_creating(&mut connection).await?;
        }
        let found = connection.row("SELECT format_version FROM head", values![]).await;
        let (version,): (i64,) = found.map_err(|cause| self.error(cause))?;
        connection.close().await?;
        if version != FORMAT_VERSION {
            let newer = format!(
                "it has format version {version}, and this asofdb reads version {FORMAT_VERSION}. Open it with a newer asofdb."
            );
            return Err(Error::new(ErrorKind::Precondition, self.error(newer).to_string()));
        }
        Ok(())
    }

    /// No other server can create it until this connection closes.
    pub(super) async fn is_empty(&self, connection: &mut Connection) -> Result<bool> {
        let sql = match connection {
            Connection::Sqlite(_) => "SELECT count(*) FROM sqlite_master",
            Connection::Postgres(_) => {
                connection.run_all("SELECT pg_advisory_lock(hashtext('asofdb ' || current_schema()))").await?;
                "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'head'"
            }
        };
        connection.row(sql, values![]).await.map(|(count,): (i64,)| count == 0).map_err(|cause| self.error(cause))
    }

    /// Makes the tables, in a transaction that stays open.
    pub(super) async fn begin_creating(&self, connection: &mut Connection) -> Result<()> {
        let tables = include_str!("schema.sql");
        let sql = match connection {
            // Vacuuming can be switched on only before the first table exists.
            Connection::Sqlite(_) => {
                format!("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN; {tables}")
            }
            Connection::Postgres(_) => {
                let words =
                    [("BLOB", "BYTEA"), ("INTEGER", "BIGINT"), ("VARCHAR(1000)", "TEXT"), (" WITHOUT ROWID", "")];
                let tables = words.iter().fold(tables.to_owned(), |sql, (sqlite, own)| sql.replace(sqlite, own));
                format!("BEGIN; {tables}{}", include_str!("shared.sql"))
            }
        };
        connection.run_all(sql).await
    }

    pub(super) async fn finish_creating(&self, connection: &mut Connection) -> Result<()> {
        connection.run_all("COMMIT").await?;
        if let Backend::Sqlite(options) = &self.backend { sync_parent(options.get_filename()) } else { Ok(()) }
    }

    pub(crate) async fn connect_writer(&self) -> Result<Connection> {
        match (&self.backend, &self.lease) {
            (Backend::Sqlite(options), _) => {
                options.connect().await.map(Connection::Sqlite).map_err(|cause| self.error(cause))
            }
            (Backend::Postgres(url), None) => url.connect("asofdb").await,
            (Backend::Postgres(url), Some(lease)) => {
                let mut connection = url.connect(&lease.holder).await?;
                // PostgreSQL may not have noticed that the last one was lost, and its transaction holds the head.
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

//! Creates the catalog's tables, and takes them from one format version to the next.
//!
//! The file `N.sql` turns version N - 1 into version N. A new catalog runs them all, so it cannot differ from a migrated
//! one. A file never changes once its version is released.

use super::open::{Backend, Database};
use super::script::Script;
use super::space::MARK_AS_ZEROED;
use super::sql::{Connection, values};
use crate::disk::local::sync_parent;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::token::TokenHash;

/// In SQLite's words, which `in_dialect` turns into PostgreSQL's.
const MIGRATIONS: [&str; 2] = [include_str!("1.sql"), include_str!("2.sql")];
pub(crate) const FORMAT_VERSION: i64 = MIGRATIONS.len() as i64;

/// Those that take version `from` to version `to`.
fn migrations(from: i64, to: i64) -> impl Iterator<Item = &'static str> {
    (1..).zip(MIGRATIONS).filter(move |(version, _)| from < *version && *version <= to).map(|(_, sql)| sql)
}

fn in_dialect(connection: &Connection, from: i64, to: i64) -> String {
    let words = [("BLOB", "BYTEA"), ("INTEGER", "BIGINT"), ("VARCHAR(1000)", "TEXT"), (" WITHOUT ROWID", "")];
    let sql: String = migrations(from, to).collect();
    match connection {
        Connection::Postgres(_) => words.iter().fold(sql, |sql, (sqlite, own)| sql.replace(sqlite, own)),
        Connection::Sqlite(_) if from < 2 && 2 <= to => sql + include_str!("2-sqlite.sql"),
        Connection::Sqlite(_) => sql,
    }
}

/// The tables that a backup copies from a catalog of this version.
pub(super) fn tables(version: i64) -> Vec<&'static str> {
    let lines = migrations(0, version).flat_map(str::lines);
    lines.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next()).collect()
}

/// Refuses a version that only a later asofdb can read. `catalog` names it.
pub(super) fn check_known(version: i64, catalog: impl std::fmt::Display) -> Result<i64> {
    if (1..=FORMAT_VERSION).contains(&version) {
        return Ok(version);
    }
    let message = format!(
        "Cannot use {catalog}: it has format version {version}, and this asofdb reads up to version {FORMAT_VERSION}. Open it with a newer asofdb."
    );
    Err(Error::new(ErrorKind::Precondition, message))
}

/// PostgreSQL refuses to update a table with no key once a publication covers it, unless its whole row identifies it.
pub(super) async fn identify_rows(connection: &mut Connection) -> Result<()> {
    let sql = "SELECT relname::text FROM pg_class WHERE relnamespace = quote_ident(current_schema())::regnamespace
               AND relname IN ('head', 'lease', 'closed_time', 'placement') AND relreplident = 'd'";
    for (table,) in connection.rows::<(String,)>(sql, values![]).await? {
        connection.run_all(format!("ALTER TABLE {table} REPLICA IDENTITY FULL")).await?;
    }
    Ok(())
}

impl Database {
    /// Gives the catalog's format version. If there is no catalog, calls `first_admin` and creates one.
    pub(crate) async fn open(&self, first_admin: impl FnOnce() -> Result<TokenHash>) -> Result<i64> {
        let mut connection = self.connect_writer().await?;
        if self.is_empty(&mut connection).await? {
            if connection.is_postgres() {
                self.check_encoding(&mut connection).await?;
            }
            let admin = String::from(first_admin()?);
            self.begin_creating(&mut connection, FORMAT_VERSION).await?;
            let sql = "INSERT INTO head (format_version, serial, reserved_until, first_admin_token, read_ids_end, last_commit, erased_through)
                       VALUES ($1, 0, 0, $2, 1, 0, 0)";
            connection.run(sql, values![FORMAT_VERSION, admin]).await?;
            self.finish_creating(&mut connection).await?;
        }
        let found = connection.row("SELECT format_version FROM head", values![]).await;
        let (version,): (i64,) = found.map_err(|cause| self.error(cause))?;
        check_known(version, self.name())?;
        if connection.is_postgres() {
            // A replica may lack the right, and the writer then sees to it.
            identify_rows(&mut connection).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            self.check_encoding(&mut connection).await.unwrap_or_else(|error| tracing::error!("{error}"));
        }
        connection.close().await.map(|()| version)
    }

    /// In another encoding, one name or one file's bounds could keep a table from being published or erased.
    pub(super) async fn check_encoding(&self, connection: &mut Connection) -> Result<()> {
        match connection.row::<(String,)>("SELECT current_setting('server_encoding')", values![]).await?.0.as_str() {
            "UTF8" | "SQL_ASCII" => Ok(()),
            other => {
                let why = format!(
                    "its encoding is {other}, which cannot hold all text. Use a database with ENCODING 'UTF8'."
                );
                Err(Error::new(ErrorKind::Precondition, self.error(why).to_string()))
            }
        }
    }

    /// Fails if it is newer than this program.
    pub(crate) async fn format_version(&self) -> Result<i64> {
        check_known(self.readers.value("SELECT format_version FROM head", values![]).await?, self.name())
    }

    /// Brings the tables to the present version, in one transaction. Only the writer may.
    pub(crate) async fn migrate(&self) -> Result<()> {
        let from = self.format_version().await?;
        if from == FORMAT_VERSION {
            return Ok(());
        }
        let mut connection = self.connect_writer().await?;
        let sql = in_dialect(&connection, from, FORMAT_VERSION);
        connection.run_all(format!("BEGIN; {sql}")).await?;
        let sql = "UPDATE head SET format_version = $1, upgrade_from = coalesce(upgrade_from, format_version)";
        connection.run(sql, values![FORMAT_VERSION]).await?;
        connection.run_all("COMMIT").await?;
        connection.close().await
    }

    /// The version that the stored queries and state were made under, until an upgrade's commit has mended them.
    pub(crate) async fn upgrade_from(&self) -> Result<Option<i64>> {
        match self.format_version().await? {
            FORMAT_VERSION => self.readers.value("SELECT upgrade_from FROM head", values![]).await,
            older => Ok(Some(older)),
        }
    }

    /// For a replica, which can neither migrate nor read what the writer has yet to mend.
    pub(crate) async fn check_is_up_to_date(&self) -> Result<()> {
        let Some(version) = self.upgrade_from().await? else { return Ok(()) };
        let message = format!(
            "Cannot follow {}: it has format version {version}, and this asofdb needs version {FORMAT_VERSION}. Upgrade the writer first.",
            self.name()
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }

    /// Whether there is no catalog yet. In PostgreSQL, no other server can create one until `connection` closes.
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

    /// Makes the tables of a version, in a transaction that stays open.
    pub(super) async fn begin_creating(&self, connection: &mut Connection, version: i64) -> Result<()> {
        let tables = in_dialect(connection, 0, version);
        let sql = match connection {
            // Vacuuming can be switched on only before the first table exists.
            Connection::Sqlite(_) => {
                format!("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN; {tables}{MARK_AS_ZEROED}")
            }
            Connection::Postgres(_) => format!("BEGIN; {tables}{}", include_str!("1-postgres.sql")),
        };
        connection.run_all(sql).await
    }

    pub(super) async fn finish_creating(&self, connection: &mut Connection) -> Result<()> {
        connection.run_all("COMMIT").await?;
        if let Backend::Sqlite(options) = &self.backend { sync_parent(options.get_filename()) } else { Ok(()) }
    }
}

pub(crate) fn write_upgraded(script: &mut Script) {
    script.add("UPDATE head SET upgrade_from = NULL", values![]);
}

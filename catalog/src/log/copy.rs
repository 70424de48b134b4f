//! The statements that copy the catalog, for a backup and from one.

use super::migrations::{check_known, tables};
use std::path::Path;

use blake3::Hash;
use sqlx::ConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;

use super::chain::origin;
use super::chain::statements::hash_of;
use super::open::Database;
use super::placement::begin_placing;
use super::sql::{Connection, Readers, values};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;

async fn connect(path: &Path) -> Result<Connection> {
    let connection = SqliteConnectOptions::new().filename(path).pragma("secure_delete", "ON").connect().await;
    connection.map(Connection::Sqlite).map_err(|cause| Error::file(path, cause))
}

impl Database {
    /// Writes the catalog as it stands to a new file, while writers go on. Gives the files that the copy lists.
    pub(crate) async fn copy_to(&self, path: &Path) -> Result<Vec<(String, Hash)>> {
        self.copy_whole(path).await?;
        let mut copy = connect(path).await?;
        // Files that only wait for their grace period are left out. A Delta log is needed whole.
        let sql = "DELETE FROM files WHERE checksum IS NULL OR (unused_since IS NOT NULL AND instr(path, '/_delta_log/') = 0);
            DROP TABLE IF EXISTS placement; PRAGMA journal_mode = WAL";
        copy.run_all(sql).await?;
        // Version 1 has no sources.
        if self.format_version().await? > 1 {
            copy.run_all("UPDATE head SET backed_up_at = last_commit").await?;
        }
        let files: Vec<(String, Vec<u8>)> = copy.rows("SELECT path, checksum FROM files", values![]).await?;
        copy.close().await?;
        Ok(files.into_iter().map(|(path, checksum)| (path, hash_of(&checksum))).collect())
    }

    async fn copy_whole(&self, path: &Path) -> Result<()> {
        if let Readers::Sqlite(_) = self.readers {
            let name = path.to_str().ok_or_else(|| Error::file(path, "its name is not UTF-8"))?;
            self.readers.column::<i64>("VACUUM INTO $1", values![name]).await.map(drop)
        } else {
            Self::in_file(path).fill_from(&self.snapshot().await?, false).await
        }
    }

    /// Closes this catalog, and gives a migrated copy at `path`. That way an older catalog can be read without changing it.
    pub(crate) async fn into_migrated_copy(self, path: &Path) -> Result<Self> {
        self.copy_whole(path).await?;
        self.close().await;
        let copy = Self { lease: self.lease, ..Self::in_file(path) };
        copy.migrate().await.map(|()| copy)
    }

    async fn connect_to_empty(&self) -> Result<Connection> {
        let mut connection = self.connect_writer().await?;
        if connection.is_postgres() {
            self.check_encoding(&mut connection).await?;
        }
        match self.is_empty(&mut connection).await? {
            true => Ok(connection),
            false => Err(Error::new(ErrorKind::Precondition, self.error("it holds a database already.").to_string())),
        }
    }

    pub(crate) async fn check_is_empty(&self) -> Result<()> {
        self.connect_to_empty().await?.close().await
    }

    /// Creates this catalog with the version and all the rows of another, in one transaction.
    async fn fill_from(&self, other: &Self, is_placed: bool) -> Result<()> {
        let mut connection = self.connect_to_empty().await?;
        let version = other.format_version().await?;
        self.begin_creating(&mut connection, version).await?;
        for table in tables(version) {
            other.readers.copy_table(table, &mut connection).await?;
        }
        if is_placed {
            begin_placing(&mut connection).await?;
        }
        self.finish_creating(&mut connection).await?;
        connection.close().await
    }

    /// Creates this catalog from a file that `copy_to` wrote. `is_placed` says that the warehouse lies apart from it.
    pub(crate) async fn fill_from_copy(&self, path: &Path, is_placed: bool) -> Result<()> {
        let copy = Self::in_file(path);
        let outcome = self.fill_from(&copy, is_placed).await;
        copy.close().await;
        outcome
    }

    /// The newest commit in a catalog that no server has open, and its hash.
    pub(crate) async fn head_of(path: &Path) -> Result<(CommitId, Hash)> {
        let mut connection = connect(path).await?;
        let sql = "SELECT format_version, last_commit, first_admin_token, hash FROM head LEFT JOIN commits ON commit_id = last_commit";
        let found: Result<(i64, i64, String, Option<Vec<u8>>)> = connection.row(sql, values![]).await;
        connection.close().await?;
        let (version, commit, first_token, hash) = found.map_err(|cause| Error::file(path, cause))?;
        check_known(version, path.display())?;
        Ok((CommitId(commit), hash.as_deref().map_or_else(|| origin(&first_token), hash_of)))
    }
}

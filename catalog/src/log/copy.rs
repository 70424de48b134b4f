//! The statements that copy the catalog for a backup.

use std::path::Path;

use blake3::Hash;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection, query, query_as, raw_sql};

use super::Database;
use super::chain::hash_of;
use crate::chain::origin;
use crate::{CommitId, Error, Result};

async fn connect(path: &Path) -> Result<SqliteConnection> {
    SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(path))
        .await
        .map_err(|cause| Error::file(path, cause))
}

impl Database {
    /// Writes the catalog as it stands to a new file, while writers go on. Gives the files that the copy lists.
    pub(crate) async fn copy_to(&self, path: &Path) -> Result<Vec<(String, Hash)>> {
        let name = path.to_str().ok_or_else(|| Error::file(path, "its name is not UTF-8"))?;
        query("VACUUM INTO $1").bind(name).execute(&self.readers).await?;
        let mut copy = connect(path).await?;
        // Files that only wait for their grace period are left out. A Delta log is needed whole.
        let sql = "DELETE FROM files WHERE checksum IS NULL OR (unused_since IS NOT NULL AND instr(path, '/_delta_log/') = 0);
            PRAGMA journal_mode = WAL";
        raw_sql(sql).execute(&mut copy).await?;
        let files: Vec<(String, Vec<u8>)> = query_as("SELECT path, checksum FROM files").fetch_all(&mut copy).await?;
        copy.close().await?;
        Ok(files.into_iter().map(|(path, checksum)| (path, hash_of(&checksum))).collect())
    }

    /// The newest commit in a catalog that no server has open, and its hash.
    pub(crate) async fn head_of(path: &Path) -> Result<(CommitId, Hash)> {
        let mut connection = connect(path).await?;
        let sql = "SELECT last_commit, first_admin_token, hash FROM head LEFT JOIN commits ON commit_id = last_commit";
        let found: Result<(i64, String, Option<Vec<u8>>), _> = query_as(sql).fetch_one(&mut connection).await;
        connection.close().await?;
        let (commit, first_token, hash) = found.map_err(|cause| Error::file(path, cause))?;
        Ok((CommitId(commit), hash.as_deref().map_or_else(|| origin(&first_token), hash_of)))
    }
}

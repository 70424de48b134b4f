//! The statements about files: the inventory, and the catalog's own pages.

use std::collections::HashMap;

use sqlx::{SqliteConnection, query_as, query_scalar, raw_sql};

use super::Database;
use super::chain::hash_of;
use super::script::Script;
use crate::folder::Listed;
use crate::{CommitId, Error, ErrorKind, Result, Timestamp};

/// Fewer are left for the tail to use again.
const FREE_PAGES_MAX: i64 = 256;

impl Database {
    pub(crate) async fn inventory(&self) -> Result<HashMap<String, Listed>> {
        let rows: Vec<(String, Option<Vec<u8>>, Option<i64>)> =
            query_as("SELECT * FROM files").fetch_all(&self.readers).await?;
        let listed = rows.into_iter().map(|(path, checksum, unused_since)| {
            (path, Listed { checksum: checksum.as_deref().map(hash_of), unused_since: unused_since.map(Timestamp) })
        });
        Ok(listed.collect())
    }

    pub(crate) async fn erased_through(&self) -> Result<CommitId> {
        Ok(CommitId(query_scalar("SELECT erased_through FROM head").fetch_one(&self.readers).await?))
    }

    pub(crate) async fn has_free_pages(&self) -> Result<bool> {
        Ok(query_scalar::<_, i64>("PRAGMA freelist_count").fetch_one(&self.readers).await? > FREE_PAGES_MAX)
    }

    /// What SQLite finds wrong with its own pages.
    pub(crate) async fn damage(&self) -> Result<Vec<String>> {
        let found: Vec<String> = query_scalar("PRAGMA quick_check(5)").fetch_all(&self.readers).await?;
        Ok(found.into_iter().filter(|line| line != "ok").collect())
    }
}

pub(super) fn write_inventory(script: &mut Script, changes: &[(String, Option<Listed>)]) {
    for (path, listed) in changes {
        match listed {
            Some(Listed { checksum, unused_since }) => script
                .add("INSERT OR REPLACE INTO files VALUES ($1, $2, $3)")
                .bind(path)
                .bind(checksum.as_ref().map(|hash| &hash.as_bytes()[..]))
                .bind(unused_since.map(|time| time.0)),
            None => script.add("DELETE FROM files WHERE path = $1").bind(path),
        };
    }
}

/// Some at a time, since writers wait for it.
pub(super) fn release_pages(script: &mut Script) {
    script.add("PRAGMA incremental_vacuum(4096)");
}

/// Writes the catalog anew and empties its log, so that no deleted byte is left in either. `secure_delete` would not do:
/// it leaves the copies that SQLite makes when it balances pages.
pub(super) async fn scrub(connection: &mut SqliteConnection) -> Result<()> {
    raw_sql("VACUUM").execute(&mut *connection).await?;
    match query_as("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(connection).await? {
        (0_i64, 0_i64, 0_i64) => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            "Another program is reading catalog.db, so its log cannot be emptied.",
        )),
    }
}

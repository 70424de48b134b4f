//! The statements about files: the inventory, and the catalog's own pages.

use std::collections::HashMap;
use std::time::Duration;

use super::chain::statements::hash_of;
use super::migrations::{FORMAT_VERSION, tables};
use super::open::Database;
use super::script::Script;
use super::sql::{Connection, Readers, values};
use crate::disk::inventory::Listed;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;

/// Up to this many free pages stay in SQLite's file, since new rows of the tail will use them again.
const FREE_PAGES_MAX: i64 = 256;
const SCRUB_TRIES: usize = 20;
/// These lose no row. `digests` loses salts, and never moves one.
const ONLY_GROWING: [&str; 4] = ["commits", "table_commits", "definitions", "digests"];
/// Says that all space which SQLite's file ever freed was zeroed. Format 1 did not do that.
pub(super) const MARK_AS_ZEROED: &str = "PRAGMA user_version = 1;";

impl Database {
    pub(crate) async fn inventory(&self) -> Result<HashMap<String, Listed>> {
        let rows: Vec<(String, Option<Vec<u8>>, Option<i64>)> =
            self.readers.rows("SELECT * FROM files", values![]).await?;
        let listed = rows.into_iter().map(|(path, checksum, unused_since)| {
            (path, Listed { checksum: checksum.as_deref().map(hash_of), unused_since: unused_since.map(Timestamp) })
        });
        Ok(listed.collect())
    }

    pub(crate) async fn erased_through(&self) -> Result<CommitId> {
        Ok(CommitId(self.readers.value("SELECT erased_through FROM head", values![]).await?))
    }

    /// Whether SQLite has enough free pages to give some back. PostgreSQL manages its own space.
    pub(crate) async fn has_free_pages(&self) -> Result<bool> {
        let Readers::Sqlite(_) = self.readers else { return Ok(false) };
        Ok(self.readers.value::<i64>("PRAGMA freelist_count", values![]).await? > FREE_PAGES_MAX)
    }

    /// What SQLite finds wrong with its own pages.
    pub(crate) async fn damage(&self) -> Result<Vec<String>> {
        let Readers::Sqlite(_) = self.readers else { return Ok(Vec::new()) };
        let found: Vec<String> = self.readers.column("PRAGMA quick_check(5)", values![]).await?;
        Ok(found.into_iter().filter(|line| line != "ok").collect())
    }
}

pub(crate) fn write_inventory(script: &mut Script, changes: &[(String, Option<Listed>)]) {
    for (path, listed) in changes {
        match listed {
            Some(Listed { checksum, unused_since }) => script.add(
                "INSERT INTO files VALUES ($1, $2, $3) ON CONFLICT (path) DO UPDATE SET checksum = $2, unused_since = $3",
                values![path, checksum.as_ref().map(|hash| &hash.as_bytes()[..]), unused_since.map(|time| time.0)],
            ),
            None => script.add("DELETE FROM files WHERE path = $1", values![path]),
        }
    }
}

/// Gives back a limited number of SQLite's free pages, since writers wait meanwhile.
pub(crate) fn release_pages(script: &mut Script) {
    script.add("PRAGMA incremental_vacuum(4096)", values![]);
}

/// Leaves no deleted byte in the catalog or its log, in a time that does not follow the count of commits.
///
/// `secure_delete` zeroes what is freed, but not the copies that SQLite leaves when it moves rows among a table's pages. So
/// each table that can have such copies is emptied and filled again.
pub(crate) async fn scrub_sqlite(connection: &mut Connection) -> Result<()> {
    if let (0_i64,) = connection.row("PRAGMA user_version", values![]).await? {
        connection.run_all(format!("VACUUM; {MARK_AS_ZEROED}")).await?;
    }
    let refill = |table: &str| {
        format!(
            "CREATE TEMP TABLE held AS SELECT * FROM {table}; DELETE FROM {table};
             INSERT INTO {table} SELECT * FROM held; DROP TABLE held;"
        )
    };
    let changing = tables(FORMAT_VERSION).into_iter().filter(|table| !ONLY_GROWING.contains(table));
    connection.run_all(format!("BEGIN; {} COMMIT", String::from_iter(changing.map(refill)))).await?;
    match connection.row("PRAGMA wal_checkpoint(TRUNCATE)", values![]).await? {
        (0_i64, 0_i64, 0_i64) => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            "Another program is reading catalog.db, so its log cannot be emptied.",
        )),
    }
}

pub(crate) async fn new_transaction_id(connection: &mut Connection) -> Result<String> {
    connection.row("SELECT pg_current_xact_id()::text", values![]).await.map(|(id,)| id)
}

/// Writes the tables that can hold values anew, without the rows that were deleted before transaction `goal`.
///
/// `VACUUM FULL` keeps a deleted row while any snapshot can see it, and leaves in `relfrozenxid` how far that reached.
pub(crate) async fn scrub_postgres(connection: &mut Connection, goal: &str) -> Result<()> {
    let sql = "SELECT age(relfrozenxid) <= age($2::xid8::xid) FROM pg_class WHERE oid = $1::regclass";
    // A small table goes first, since the first is the one that is vacuumed again until older transactions have ended.
    for table in ["paimon_tables", "tail", "register_files", "skipped", "digests"] {
        for tries_left in (0..SCRUB_TRIES).rev() {
            connection.run_all(format!("VACUUM FULL {table}")).await?;
            match connection.row(sql, values![table, goal]).await? {
                (true,) => break,
                _ if tries_left > 0 => tokio::time::sleep(Duration::from_millis(50)).await,
                _ => {
                    let why = "An older transaction is open in PostgreSQL, which keeps deleted rows until it ends.";
                    return Err(Error::new(ErrorKind::Unavailable, why));
                }
            }
        }
    }
    Ok(())
}

//! The statements that store and read commits.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::CommitEntry;
use super::chain::statements::hash_of;
use super::open::Database;
use super::script::Script;
use super::sql::{Connection, values};
use crate::definitions::Definitions;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};

impl Database {
    /// The serial number and the reserved time of the last transaction.
    pub(crate) async fn head(&self) -> Result<(i64, Timestamp)> {
        let (serial, reserved) = self.readers.row("SELECT serial, reserved_until FROM head", values![]).await?;
        Ok((serial, Timestamp(reserved)))
    }

    pub(super) async fn first_admin_token(&self) -> Result<String> {
        self.readers.value("SELECT first_admin_token FROM head", values![]).await
    }

    /// The definitions as they were before the first commit.
    pub(crate) async fn first_definitions(&self) -> Result<Arc<Definitions>> {
        Definitions::new(self.first_admin_token().await?.try_into()?).map(Arc::new)
    }

    /// Takes `known`, the definitions as of commit `at`, and applies every later change to them.
    pub(crate) async fn definitions(&self, mut known: Arc<Definitions>, at: CommitId) -> Result<Arc<Definitions>> {
        let sql = "SELECT commit_id, change FROM definitions WHERE commit_id > $1 ORDER BY commit_id, ordinal";
        for (commit, change) in self.readers.rows::<(i64, String)>(sql, values![at.0]).await? {
            let change = serde_json::from_str(&change).map_err(|cause| {
                let why = format!("commit {commit} has a definition that this asofdb does not know ({cause}). Open it with a newer asofdb.");
                Error::new(ErrorKind::Precondition, self.error(why).to_string())
            })?;
            Arc::make_mut(&mut known).replay(CommitId(commit), &change);
        }
        Ok(known)
    }

    /// The times of commits 1, 1 + `step`, 1 + 2 × `step` and so on.
    pub(super) async fn commit_times_every(&self, step: i64) -> Result<Vec<i64>> {
        let sql = "WITH RECURSIVE steps(id) AS (
              SELECT CAST(1 AS BIGINT) FROM head WHERE last_commit > 0
              UNION ALL SELECT id + $1 FROM steps, head WHERE id + $1 <= last_commit)
            SELECT id, (SELECT committed_at FROM commits WHERE commit_id = id) FROM steps ORDER BY id";
        let found: Vec<(i64, Option<i64>)> = self.readers.rows(sql, values![step]).await?;
        found.into_iter().map(|(commit, time)| time.ok_or_else(|| missing(commit))).collect()
    }

    /// The times of up to `count` commits from `first` on. A gap would shift the times after it, so it is an error.
    pub(super) async fn commit_times(&self, first: i64, count: i64) -> Result<Vec<i64>> {
        let last = self.readers.value::<i64>("SELECT last_commit FROM head", values![]).await?.min(first + count - 1);
        let sql = "SELECT commit_id, committed_at FROM commits WHERE commit_id BETWEEN $1 AND $2 ORDER BY commit_id";
        let mut times = self.readers.rows::<(i64, i64)>(sql, values![first, last]).await?.into_iter();
        (first..=last)
            .map(|commit| {
                times.next().filter(|(id, _)| *id == commit).map(|(_, time)| time).ok_or_else(|| missing(commit))
            })
            .collect()
    }

    pub(crate) async fn commits(&self, first: CommitId, last: CommitId) -> Result<Vec<CommitEntry>> {
        let sql = "SELECT commit_id, committed_at, actor, kind, table_names, row_count, imported_at, hash FROM commits
                   WHERE commit_id BETWEEN $1 AND $2 ORDER BY commit_id";
        type Row = (i64, i64, String, String, String, i64, Option<i64>, Vec<u8>);
        let rows: Vec<Row> = self.readers.rows(sql, values![first.0, last.0]).await?;
        let entries = rows.into_iter().map(|(commit, time, actor, kind, tables, row_count, imported_at, hash)| {
            let tables = serde_json::from_str(&tables)?;
            Ok(CommitEntry {
                commit: CommitId(commit),
                time: Timestamp(time),
                actor,
                kind,
                tables,
                row_count,
                imported_at: imported_at.map(Timestamp),
                hash: hash_of(&hash),
            })
        });
        entries.collect()
    }

    /// The last commit up to `at` that defined the table or appended to it.
    pub(crate) async fn last_commit(&self, table: TableId, at: CommitId) -> Result<Option<CommitId>> {
        let sql = "SELECT max(commit_id) FROM table_commits WHERE table_id = $1 AND commit_id <= $2";
        Ok(self.readers.value::<Option<i64>>(sql, values![table.0, at.0]).await?.map(CommitId))
    }

    /// The first such commit after `after`.
    pub(crate) async fn next_commit(&self, table: TableId, after: CommitId) -> Result<Option<CommitId>> {
        let sql = "SELECT min(commit_id) FROM table_commits WHERE table_id = $1 AND commit_id > $2";
        Ok(self.readers.value::<Option<i64>>(sql, values![table.0, after.0]).await?.map(CommitId))
    }
}

fn missing(commit: i64) -> Error {
    Error::internal(format!("The catalog is damaged: commit {commit} is missing from its log."))
}

/// The serial number of the last transaction that happened. It writes, so that a transaction
/// whose sync failed is either made durable or overwritten, and cannot turn up after a crash.
pub(crate) async fn settle(connection: &mut Connection) -> Result<i64> {
    let sql = "UPDATE head SET reserved_until = reserved_until + 1 RETURNING serial";
    let serials: Vec<(i64,)> = connection.rows(sql, values![]).await?;
    serials.first().map(|(serial,)| *serial).ok_or_else(|| Error::internal("The catalog has lost its head row."))
}

/// Returns once `script` is durable, as the transaction with this serial number, which adds `commits` to the log.
/// Any error but `OutcomeUnknown` means that it did not happen, once the connection is closed.
pub(crate) async fn write(
    connection: &mut Connection,
    (serial, reserved, commits): (i64, Timestamp, usize),
    script: Script,
) -> Result<()> {
    let mut all = Script::default();
    all.add("BEGIN", values![]);
    // If another writer has come in between, the serial number turns NULL, which fails the transaction.
    all.add(
        "UPDATE head SET serial = CASE serial + 1 WHEN $1 THEN $1 END, reserved_until = $2, last_commit = last_commit + $3",
        values![serial, reserved.0, commits as i64],
    );
    all.followed_by(script).run(connection).await?;
    // `COMMIT` is sent by itself, since only its failure leaves the outcome unknown.
    connection.run("COMMIT", values![]).await.map_err(|cause| {
        Error::new(
            ErrorKind::OutcomeUnknown,
            format!("The commit may or may not have happened. {cause}. Check system.commits before retrying."),
        )
    })
}

pub(crate) fn write_entry(script: &mut Script, entry: &CommitEntry, tables: &BTreeSet<TableId>) -> Result<()> {
    let (id, names, imported_at) =
        (entry.commit.0, serde_json::to_string(&entry.tables)?, entry.imported_at.map(|time| time.0));
    script.add_row(
        "commits",
        values![
            id,
            entry.time.0,
            &entry.actor,
            &entry.kind,
            names,
            entry.row_count,
            imported_at,
            &entry.hash.as_bytes()[..]
        ],
    );
    for table in tables {
        script.add_row("table_commits", values![table.0, id]);
    }
    Ok(())
}

pub(crate) fn write_definitions(script: &mut Script, commit: CommitId, texts: &[String]) {
    for (ordinal, text) in (0_i64..).zip(texts) {
        script.add("INSERT INTO definitions VALUES ($1, $2, $3)", values![commit.0, ordinal, text]);
    }
}

//! The catalog database, and the statements that store and read commits.

use std::sync::Arc;
use std::time::Duration;

use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{Connection, SqliteConnection, SqlitePool, query, query_as, query_scalar, raw_sql};

use super::chain::{destroy_salts, hash_of, write_chunk};
use super::records::{write_publication, write_record};
use super::script::Script;
use super::space::write_inventory;
use super::{CommitEntry, Group, Stamped};
use crate::event_ids::{Entry, IdRun};
use crate::folder::{Folder, Listed, sync_parent};
use crate::register::{DataFile, Part};
use crate::{CommitId, DefinitionChange, Definitions, Error, ErrorKind, Result, TableId, Timestamp, TokenHash};

/// Raise this whenever an older program would misread what is stored.
const FORMAT_VERSION: i64 = 1;
const READERS_MAX: u32 = 4;

/// Its commit, commit time, first `_seq`, revision, rows as Arrow IPC, and event ids.
pub(crate) type StoredAppend = (i64, i64, i64, u32, Vec<u8>, Vec<u8>);

pub(crate) struct Database {
    options: SqliteConnectOptions,
    pub(super) readers: SqlitePool,
}

impl Database {
    /// Opens the catalog. If there is none, calls `first_admin` and creates one.
    pub(crate) async fn open(folder: &Folder, first_admin: impl FnOnce() -> Result<TokenHash>) -> Result<Self> {
        let path = folder.catalog();
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .pragma("synchronous", "FULL")
            .pragma("fullfsync", "ON")
            .pragma("journal_size_limit", "8388608")
            .busy_timeout(Duration::from_secs(5));
        let readers = SqlitePoolOptions::new().max_connections(READERS_MAX).test_before_acquire(false);
        let database = Self { readers: readers.connect_lazy_with(options.clone().read_only(true)), options };

        let unreadable = |cause: sqlx::Error| Error::file(&path, cause);
        let mut connection = SqliteConnection::connect_with(&database.options).await.map_err(unreadable)?;
        let objects = query_scalar::<_, i64>("SELECT count(*) FROM sqlite_master").fetch_one(&mut connection);
        if objects.await.map_err(unreadable)? == 0 {
            folder.check_is_new()?;
            create(&mut connection, first_admin()?).await?;
            sync_parent(&path)?;
        }
        let version = query_scalar::<_, i64>("SELECT format_version FROM head").fetch_one(&mut connection);
        let version = version.await.map_err(unreadable)?;
        connection.close().await?;
        if version != FORMAT_VERSION {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "The data folder {} has format version {version}, and this asofdb reads version {FORMAT_VERSION}. Open it with a newer asofdb.",
                    folder.root().display()
                ),
            ));
        }
        Ok(database)
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
    }

    pub(super) async fn connect_writer(&self) -> Result<SqliteConnection> {
        Ok(SqliteConnection::connect_with(&self.options).await?)
    }

    /// The serial number and the reserved time of the last transaction.
    pub(crate) async fn head(&self) -> Result<(i64, Timestamp)> {
        let (serial, reserved) = query_as("SELECT serial, reserved_until FROM head").fetch_one(&self.readers).await?;
        Ok((serial, Timestamp(reserved)))
    }

    pub(crate) async fn definitions(&self) -> Result<Definitions> {
        let log: Vec<(i64, String)> = query_as("SELECT commit_id, change FROM definitions ORDER BY commit_id, ordinal")
            .fetch_all(&self.readers)
            .await?;
        let first_token =
            query_scalar::<_, String>("SELECT first_admin_token FROM head").fetch_one(&self.readers).await?;
        let mut definitions = Definitions::new(first_token.try_into()?)?;
        for (commit, change) in log {
            definitions.replay(CommitId(commit), &serde_json::from_str(&change)?);
        }
        Ok(definitions)
    }

    /// The times of commits 1, 1 + `step`, 1 + 2 × `step` and so on.
    pub(super) async fn commit_times_every(&self, step: i64) -> Result<Vec<i64>> {
        let sql = "WITH RECURSIVE steps(id) AS (
            SELECT 1 FROM head WHERE last_commit > 0 UNION ALL SELECT id + $1 FROM steps, head WHERE id + $1 <= last_commit)
            SELECT id, committed_at FROM steps LEFT JOIN commits ON commit_id = id ORDER BY id";
        let found: Vec<(i64, Option<i64>)> = query_as(sql).bind(step).fetch_all(&self.readers).await?;
        found.into_iter().map(|(commit, time)| time.ok_or_else(|| missing(commit))).collect()
    }

    /// Of up to `count` commits. A gap would shift the times after it, so it is an error.
    pub(super) async fn commit_times(&self, first: i64, count: i64) -> Result<Vec<i64>> {
        let last = query_scalar::<_, i64>("SELECT last_commit FROM head")
            .fetch_one(&self.readers)
            .await?
            .min(first + count - 1);
        let sql = "SELECT commit_id, committed_at FROM commits WHERE commit_id BETWEEN $1 AND $2 ORDER BY commit_id";
        let found: Vec<(i64, i64)> = query_as(sql).bind(first).bind(last).fetch_all(&self.readers).await?;
        let mut times = found.into_iter();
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
        let rows: Vec<Row> = query_as(sql).bind(first.0).bind(last.0).fetch_all(&self.readers).await?;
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
        let last: Option<i64> = query_scalar(sql).bind(table.0).bind(at.0).fetch_one(&self.readers).await?;
        Ok(last.map(CommitId))
    }

    /// The first such commit after `after`.
    pub(crate) async fn next_commit(&self, table: TableId, after: CommitId) -> Result<Option<CommitId>> {
        let sql = "SELECT min(commit_id) FROM table_commits WHERE table_id = $1 AND commit_id > $2";
        let next: Option<i64> = query_scalar(sql).bind(table.0).bind(after.0).fetch_one(&self.readers).await?;
        Ok(next.map(CommitId))
    }

    /// Oldest first.
    pub(crate) async fn id_runs(&self, folder: &Folder) -> Result<Vec<(TableId, CommitId, Arc<IdRun>)>> {
        let sql = "SELECT table_id, commit_id, path, id_count FROM event_id_runs ORDER BY commit_id, id_count DESC";
        let rows: Vec<(i64, i64, String, i64)> = query_as(sql).fetch_all(&self.readers).await?;
        let run = |path, count: i64| Arc::new(IdRun { file: folder.file(path), count: count.unsigned_abs() });
        Ok(rows
            .into_iter()
            .map(|(table, commit, path, count)| (TableId(table), CommitId(commit), run(path, count)))
            .collect())
    }

    pub(crate) async fn tail(&self, table: TableId) -> Result<Vec<StoredAppend>> {
        let sql = "SELECT commit_id, committed_at, first_seq, revision, arrow, event_ids FROM tail JOIN commits USING (commit_id)
                   WHERE table_id = $1 ORDER BY commit_id, first_seq";
        Ok(query_as(sql).bind(table.0).fetch_all(&self.readers).await?)
    }

    pub(crate) async fn register_files(&self, folder: &Folder) -> Result<Vec<(TableId, DataFile)>> {
        let rows: Vec<(i64, String, String)> =
            query_as("SELECT table_id, path, summary FROM register_files").fetch_all(&self.readers).await?;
        let files = rows.into_iter().map(|(table, path, summary)| {
            Ok((TableId(table), DataFile { file: folder.file(path), summary: serde_json::from_str(&summary)? }))
        });
        files.collect()
    }
}

fn missing(commit: i64) -> Error {
    Error::internal(format!("The catalog is damaged: commit {commit} is missing from its log."))
}

async fn create(connection: &mut SqliteConnection, admin: TokenHash) -> Result<()> {
    // Vacuuming can be switched on only before the first table exists.
    raw_sql("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL").execute(&mut *connection).await?;
    let mut transaction = connection.begin().await?;
    raw_sql(include_str!("schema.sql")).execute(&mut *transaction).await?;
    query("INSERT INTO head VALUES ($1, 0, 0, $2, 1, 0, 0)")
        .bind(FORMAT_VERSION)
        .bind(String::from(admin))
        .execute(&mut *transaction)
        .await?;
    Ok(transaction.commit().await?)
}

/// The serial number of the last transaction that happened. It writes, so that a transaction
/// whose sync failed is either made durable or overwritten, and cannot turn up after a crash.
pub(super) async fn settle(connection: &mut SqliteConnection) -> Result<i64> {
    let sql = "UPDATE head SET reserved_until = reserved_until + 1 RETURNING serial";
    let serials: Vec<i64> = query_scalar(sql).fetch_all(connection).await?;
    serials.first().copied().ok_or_else(|| Error::internal("The catalog has lost its head row."))
}

/// Returns once the group is durable. Any error but `OutcomeUnknown` means that it did not happen, once the connection
/// is closed.
pub(super) async fn write(
    connection: &mut SqliteConnection,
    group: &Group,
    files: &[(String, Option<Listed>)],
) -> Result<()> {
    let mut script = Script::default();
    script
        .add("BEGIN")
        .add("UPDATE head SET serial = $1, reserved_until = $2, last_commit = last_commit + $3")
        .bind(group.serial)
        .bind(group.reserved.0)
        .bind(group.commits.len() as i64);
    write_inventory(&mut script, files);
    group.commits.iter().try_for_each(|commit| write_commit(&mut script, commit, &group.definitions))?;
    group.records.iter().try_for_each(|record| write_record(&mut script, record, &group.definitions))?;
    script.run(connection).await?;
    // By itself, since only its failure leaves the outcome unknown.
    query("COMMIT").execute(connection).await.map(drop).map_err(|cause| {
        Error::new(
            ErrorKind::OutcomeUnknown,
            format!("The commit may or may not have happened: {cause}. Check system.commits before retrying."),
        )
    })
}

fn write_commit(script: &mut Script, commit: &Stamped, definitions: &Definitions) -> Result<()> {
    let entry = &commit.entry;
    let id = entry.commit.0;
    script
        .add("INSERT INTO commits VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
        .bind(id)
        .bind(entry.time.0)
        .bind(&entry.actor)
        .bind(&entry.kind)
        .bind(serde_json::to_string(&entry.tables)?)
        .bind(entry.row_count)
        .bind(entry.imported_at.map(|time| time.0))
        .bind(&entry.hash.as_bytes()[..]);
    for table in &commit.tables {
        script.add("INSERT INTO table_commits VALUES ($1, $2)").bind(table.0).bind(id);
    }
    for chunk in &commit.chunks {
        write_chunk(script, entry.commit, chunk);
    }
    for publication in &commit.publications {
        write_publication(script, publication, definitions)?;
    }
    for (ordinal, (change, text)) in (0_i64..).zip(commit.definitions.iter().zip(&commit.definition_texts)) {
        let sql = "INSERT INTO definitions VALUES ($1, $2, $3)";
        script.add(sql).bind(id).bind(ordinal).bind(text);
        if let DefinitionChange::Retire(retirement) = change {
            destroy_salts(script, retirement.table, retirement.horizon);
        }
        if let DefinitionChange::Drop(table) = change
            && let Some((_, table)) = definitions.version(*table, entry.commit)
        {
            script
                .add("DELETE FROM iceberg_tables WHERE table_namespace = $1 AND table_name = $2")
                .bind(&table.name.schema)
                .bind(&table.name.table);
        }
    }
    for rows in &commit.appends {
        match &rows.part {
            Part::Empty => {}
            Part::Inline { ipc, probes, .. } => {
                script
                    .add("INSERT INTO tail VALUES ($1, $2, $3, $4, $5, $6)")
                    .bind(rows.table.id.0)
                    .bind(id)
                    .bind(rows.first_seq)
                    .bind(rows.table.revision())
                    .bind(ipc.as_slice())
                    .bind(Entry::encode(&probes.iter().map(|probe| probe.entry).collect::<Vec<_>>()));
            }
            Part::Staged { files, ids } => {
                for file in files {
                    insert_file(script, rows.table.id, file)?;
                }
                if let Some(run) = ids {
                    insert_id_run(script, rows.table.id, entry.commit, run);
                }
            }
        }
    }
    Ok(())
}

pub(super) fn insert_id_run(script: &mut Script, table: TableId, last: CommitId, run: &IdRun) {
    let insert = script.add("INSERT INTO event_id_runs VALUES ($1, $2, $3, $4)");
    insert.bind(&run.file.relative).bind(table.0).bind(last.0).bind(run.count as i64);
}

pub(super) fn insert_file(script: &mut Script, table: TableId, file: &DataFile) -> Result<()> {
    script
        .add("INSERT INTO register_files VALUES ($1, $2, $3)")
        .bind(&file.file.relative)
        .bind(table.0)
        .bind(serde_json::to_string(&file.summary)?);
    Ok(())
}

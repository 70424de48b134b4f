//! The statements that store and read bookkeeping: publications, checkpoints and skipped events.

use std::collections::HashMap;

use sqlx::{query_as, query_scalar};

use super::database::{insert_file, insert_id_run};
use super::script::Script;
use super::space::release_pages;
use super::{Database, Record, SkippedEvent};
use crate::register::{IcebergPointer, Publication};
use crate::state::LedgerChange;
use crate::{CATALOG, CommitId, Definitions, HistoryId, Result, TableId, Timestamp};

const EXPIRED_AT_ONCE: i64 = 256;

impl Database {
    pub(crate) async fn publication(&self, table: TableId) -> Result<Option<IcebergPointer>> {
        let sql = "SELECT commit_id, metadata_path, tags FROM publications WHERE table_id = $1";
        let row: Option<(i64, String, String)> = query_as(sql).bind(table.0).fetch_optional(&self.readers).await?;
        let Some((commit, metadata_path, tags)) = row else { return Ok(None) };
        Ok(Some(IcebergPointer { through: CommitId(commit), metadata_path, tags: serde_json::from_str(&tags)? }))
    }

    pub(crate) async fn read_ids_end(&self) -> Result<i64> {
        Ok(query_scalar("SELECT read_ids_end FROM head").fetch_one(&self.readers).await?)
    }

    pub(crate) async fn checkpoint(&self, history: HistoryId) -> Result<Option<String>> {
        let sql = "SELECT checkpoint FROM checkpoints WHERE history_id = $1";
        Ok(query_scalar(sql).bind(history.0).fetch_optional(&self.readers).await?)
    }

    pub(crate) async fn paimon_ledger(&self, folder: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT ledger FROM paimon_tables WHERE folder = $1")
            .bind(folder)
            .fetch_optional(&self.readers)
            .await?)
    }

    pub(crate) async fn replaced_snapshot_files(&self, folder: &str) -> Result<Vec<String>> {
        Ok(query_scalar("SELECT files FROM paimon_snapshots WHERE folder = $1")
            .bind(folder)
            .fetch_all(&self.readers)
            .await?)
    }

    /// The oldest snapshots that are to go, with their files. Up to the first id they may, once
    /// replaced by `cutoff`. Up to the second they must.
    pub(crate) async fn expired_snapshots(
        &self,
        folder: &str,
        [may, must]: [i64; 2],
        cutoff: Timestamp,
    ) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT snapshot_id, replaced_at FROM paimon_snapshots WHERE folder = $1 AND snapshot_id <= $2
                   ORDER BY snapshot_id LIMIT $3";
        let oldest: Vec<(i64, i64)> =
            query_as(sql).bind(folder).bind(may).bind(EXPIRED_AT_ONCE).fetch_all(&self.readers).await?;
        let Some((last, _)) = oldest.into_iter().take_while(|(id, time)| *id <= must || *time <= cutoff.0).last()
        else {
            return Ok(Vec::new());
        };
        let sql = "SELECT snapshot_id, files FROM paimon_snapshots WHERE folder = $1 AND snapshot_id <= $2 ORDER BY snapshot_id";
        Ok(query_as(sql).bind(folder).bind(last).fetch_all(&self.readers).await?)
    }

    pub(crate) async fn skipped_counts(&self) -> Result<HashMap<HistoryId, i64>> {
        let rows: Vec<(i64, i64)> =
            query_as("SELECT history_id, count(*) FROM skipped GROUP BY history_id").fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(history, count)| (HistoryId(history), count)).collect())
    }

    /// Up to `count` skipped events that follow `after`, by history, commit and `_seq`.
    pub(crate) async fn skipped(&self, after: Option<&SkippedEvent>, count: i64) -> Result<Vec<SkippedEvent>> {
        let (history, commit, seq) = after.map_or((0, 0, 0), |event| (event.history.0, event.commit.0, event.seq));
        let sql = "SELECT history_id, commit_id, seq, source_id, error FROM skipped
                   WHERE (history_id, commit_id, seq) > ($1, $2, $3) ORDER BY history_id, commit_id, seq LIMIT $4";
        let rows: Vec<(i64, i64, i64, i64, String)> =
            query_as(sql).bind(history).bind(commit).bind(seq).bind(count).fetch_all(&self.readers).await?;
        let events = rows.into_iter().map(|(history, commit, seq, source, error)| SkippedEvent {
            history: HistoryId(history),
            source: TableId(source),
            commit: CommitId(commit),
            seq,
            error,
        });
        Ok(events.collect())
    }
}

pub(super) fn write_record(script: &mut Script, record: &Record, definitions: &Definitions) -> Result<()> {
    match record {
        Record::Published(publication) => write_publication(script, publication, definitions)?,
        Record::Paimon(change) => write_ledger(script, change),
        Record::Checkpoint { history, json } => {
            let sql = "INSERT INTO checkpoints VALUES ($1, $2) ON CONFLICT (history_id) DO UPDATE SET checkpoint = $2";
            script.add(sql).bind(history.0).bind(json);
        }
        Record::ReadIds(end) => {
            script.add("UPDATE head SET read_ids_end = $1 WHERE read_ids_end < $1").bind(end);
        }
        Record::ErasedThrough(commit) => {
            script.add("UPDATE head SET erased_through = $1").bind(commit.0);
        }
        Record::Tidy => release_pages(script),
        Record::Unskipped(history, through) => {
            let sql = "DELETE FROM skipped WHERE history_id = $1 AND commit_id <= $2";
            script.add(sql).bind(history.0).bind(through.0);
        }
        Record::Skipped(events) => {
            // A restart runs the newest events again, and skips the same ones.
            for event in events {
                script
                    .add("INSERT INTO skipped VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING")
                    .bind(event.history.0)
                    .bind(event.commit.0)
                    .bind(event.seq)
                    .bind(event.source.0)
                    .bind(&event.error);
            }
        }
    }
    Ok(())
}

pub(super) fn write_publication(
    script: &mut Script,
    publication: &Publication,
    definitions: &Definitions,
) -> Result<()> {
    let (table, through) = (publication.table, publication.pointer.through.0);
    let sql = "DELETE FROM tail WHERE table_id = $1 AND commit_id <= $2";
    script.add(sql).bind(table.0).bind(through);
    for path in &publication.replaced_paths {
        script.add("DELETE FROM register_files WHERE path = $1").bind(path);
    }
    for file in &publication.files {
        insert_file(script, table, file)?;
    }
    for run in &publication.merged_ids {
        script.add("DELETE FROM event_id_runs WHERE path = $1").bind(&run.file.relative);
    }
    if let Some((last, run)) = &publication.ids {
        insert_id_run(script, table, *last, run);
    }
    let sql = "INSERT INTO publications VALUES ($1, $2, $3, $4)
               ON CONFLICT (table_id) DO UPDATE SET commit_id = $2, metadata_path = $3, tags = $4";
    let (path, tags) = (&publication.pointer.metadata_path, serde_json::to_string(&publication.pointer.tags)?);
    script.add(sql).bind(table.0).bind(through).bind(path).bind(tags);

    // A dropped register is still published, to empty its tail, but its name is no longer its own.
    if let Ok(table) = definitions.live(table) {
        let sql = "INSERT INTO iceberg_tables VALUES ($1, $2, $3, $4, NULL, 'TABLE')
                   ON CONFLICT (catalog_name, table_namespace, table_name)
                   DO UPDATE SET previous_metadata_location = iceberg_tables.metadata_location, metadata_location = $4";
        script.add(sql).bind(CATALOG).bind(&table.name.schema).bind(&table.name.table).bind(&publication.metadata_url);
    }
    Ok(())
}

fn write_ledger(script: &mut Script, change: &LedgerChange) {
    script.add("DELETE FROM paimon_tables WHERE folder = $1").bind(&change.folder);
    if let Some(ledger) = &change.ledger {
        script.add("INSERT INTO paimon_tables VALUES ($1, $2)").bind(&change.folder).bind(ledger);
    }
    if let Some((id, time, files)) = &change.replaced {
        let insert = script.add("INSERT INTO paimon_snapshots VALUES ($1, $2, $3, $4)");
        insert.bind(&change.folder).bind(id).bind(time.0).bind(files);
    }
    let sql = "DELETE FROM paimon_snapshots WHERE folder = $1 AND snapshot_id < $2";
    script.add(sql).bind(&change.folder).bind(change.earliest_id);
}

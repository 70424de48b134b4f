//! The statements that store and read bookkeeping: publications, checkpoints and skipped events.

use std::collections::HashMap;

use super::database::{insert_file, insert_id_run};
use super::open::Database;
use super::script::Script;
use super::space::release_pages;
use super::sql::values;
use super::{Record, SkippedEvent};
use crate::definitions::Definitions;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::table::CATALOG;
use crate::register::publish::{IcebergPointer, Publication};
use crate::state::paimon::ledger::LedgerChange;

const EXPIRED_AT_ONCE: i64 = 256;

impl Database {
    pub(crate) async fn publications(&self) -> Result<HashMap<TableId, IcebergPointer>> {
        let sql = "SELECT table_id, commit_id, metadata_path, tags FROM publications";
        let rows: Vec<(i64, i64, String, String)> = self.readers.rows(sql, values![]).await?;
        let each = rows.into_iter().map(|(table, commit, metadata_path, tags)| {
            Ok((
                TableId(table),
                IcebergPointer { through: CommitId(commit), metadata_path, tags: serde_json::from_str(&tags)? },
            ))
        });
        each.collect()
    }

    pub(crate) async fn read_ids_end(&self) -> Result<i64> {
        self.readers.value("SELECT read_ids_end FROM head", values![]).await
    }

    pub(crate) async fn checkpoint(&self, history: HistoryId) -> Result<Option<String>> {
        Ok(self
            .readers
            .column("SELECT checkpoint FROM checkpoints WHERE history_id = $1", values![history.0])
            .await?
            .pop())
    }

    pub(crate) async fn paimon_ledger(&self, folder: &str) -> Result<Option<String>> {
        Ok(self.readers.column("SELECT ledger FROM paimon_tables WHERE folder = $1", values![folder]).await?.pop())
    }

    pub(crate) async fn replaced_snapshot_files(&self, folder: &str) -> Result<Vec<String>> {
        self.readers.column("SELECT files FROM paimon_snapshots WHERE folder = $1", values![folder]).await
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
        let oldest: Vec<(i64, i64)> = self.readers.rows(sql, values![folder, may, EXPIRED_AT_ONCE]).await?;
        let Some((last, _)) = oldest.into_iter().take_while(|(id, time)| *id <= must || *time <= cutoff.0).last()
        else {
            return Ok(Vec::new());
        };
        let sql = "SELECT snapshot_id, files FROM paimon_snapshots WHERE folder = $1 AND snapshot_id <= $2 ORDER BY snapshot_id";
        self.readers.rows(sql, values![folder, last]).await
    }

    pub(crate) async fn skipped_counts(&self) -> Result<HashMap<HistoryId, i64>> {
        let rows: Vec<(i64, i64)> =
            self.readers.rows("SELECT history_id, count(*) FROM skipped GROUP BY history_id", values![]).await?;
        Ok(rows.into_iter().map(|(history, count)| (HistoryId(history), count)).collect())
    }

    /// Up to `count` skipped events that follow `after`, by history, commit and `_seq`.
    pub(crate) async fn skipped(&self, after: Option<&SkippedEvent>, count: i64) -> Result<Vec<SkippedEvent>> {
        let (history, commit, seq) = after.map_or((0, 0, 0), |event| (event.history.0, event.commit.0, event.seq));
        let sql = "SELECT history_id, commit_id, seq, source_id, error FROM skipped
                   WHERE (history_id, commit_id, seq) > ($1, $2, $3) ORDER BY history_id, commit_id, seq LIMIT $4";
        let rows: Vec<(i64, i64, i64, i64, String)> =
            self.readers.rows(sql, values![history, commit, seq, count]).await?;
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
            script.add(sql, values![history.0, json]);
        }
        Record::ReadIds(end) => script.add("UPDATE head SET read_ids_end = $1 WHERE read_ids_end < $1", values![*end]),
        Record::ErasedThrough(commit) => script.add("UPDATE head SET erased_through = $1", values![commit.0]),
        Record::Closed(time) => script.add("UPDATE closed_time SET closed_until = $1", values![time.0]),
        Record::Tidy => release_pages(script),
        Record::Unskipped(history, through) => {
            script.add("DELETE FROM skipped WHERE history_id = $1 AND commit_id <= $2", values![history.0, through.0]);
        }
        Record::Skipped(events) => {
            // A restart runs the newest events again, and skips the same ones.
            for event in events {
                script.add(
                    "INSERT INTO skipped VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
                    values![event.history.0, event.commit.0, event.seq, event.source.0, &event.error],
                );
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
    script.add(sql, values![table.0, through]);
    for path in &publication.replaced_paths {
        script.add("DELETE FROM register_files WHERE path = $1", values![path]);
    }
    for file in &publication.files {
        insert_file(script, table, file)?;
    }
    for run in &publication.merged_ids {
        script.add("DELETE FROM event_id_runs WHERE path = $1", values![&run.file.relative]);
    }
    if let Some((last, run)) = &publication.ids {
        insert_id_run(script, table, *last, run);
    }
    let sql = "INSERT INTO publications VALUES ($1, $2, $3, $4)
               ON CONFLICT (table_id) DO UPDATE SET commit_id = $2, metadata_path = $3, tags = $4";
    let (path, tags) = (&publication.pointer.metadata_path, serde_json::to_string(&publication.pointer.tags)?);
    script.add(sql, values![table.0, through, path, tags]);

    // A dropped register is still published, to empty its tail, but its name is no longer its own.
    if let Ok(table) = definitions.live(table) {
        let sql = "INSERT INTO iceberg_tables VALUES ($1, $2, $3, $4, NULL, 'TABLE')
                   ON CONFLICT (catalog_name, table_namespace, table_name)
                   DO UPDATE SET previous_metadata_location = iceberg_tables.metadata_location, metadata_location = $4";
        script.add(sql, values![CATALOG, &table.name.schema, &table.name.table, &publication.metadata_url]);
    }
    Ok(())
}

fn write_ledger(script: &mut Script, change: &LedgerChange) {
    script.add("DELETE FROM paimon_tables WHERE folder = $1", values![&change.folder]);
    if let Some(ledger) = &change.ledger {
        script.add("INSERT INTO paimon_tables VALUES ($1, $2)", values![&change.folder, ledger]);
    }
    if let Some((id, time, files)) = &change.replaced {
        script.add("INSERT INTO paimon_snapshots VALUES ($1, $2, $3, $4)", values![&change.folder, *id, time.0, files]);
    }
    let sql = "DELETE FROM paimon_snapshots WHERE folder = $1 AND snapshot_id < $2";
    script.add(sql, values![&change.folder, change.earliest_id]);
}

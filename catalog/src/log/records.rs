//! The statements that store and read bookkeeping: checkpoints, ledgers of published state, and skipped events.

use std::collections::HashMap;

use super::open::Database;
use super::script::Script;
use super::space::release_pages;
use super::sql::values;
use super::{LedgerChange, Record, SkippedEvent};
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::{CommitId, HistoryId, TableId};

const EXPIRED_AT_ONCE: i64 = 256;

impl Database {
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

    pub(crate) async fn ledger(&self, folder: &str) -> Result<Option<String>> {
        Ok(self.readers.column("SELECT ledger FROM paimon_tables WHERE folder = $1", values![folder]).await?.pop())
    }

    pub(crate) async fn paimon_tags(&self, folder: &str) -> Result<Vec<(String, String)>> {
        self.readers.rows("SELECT name, tag FROM paimon_tags WHERE folder = $1", values![folder]).await
    }

    pub(crate) async fn replaced_snapshot_files(&self, folder: &str) -> Result<Vec<String>> {
        self.readers.column("SELECT files FROM paimon_snapshots WHERE folder = $1", values![folder]).await
    }

    /// The oldest snapshots that are to expire, with their files. A snapshot up to the id `may` expires if it had been
    /// replaced by `cutoff`. One that is also up to the id `must` expires whenever it was replaced.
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
            key: None,
        });
        Ok(events.collect())
    }
}

pub(crate) fn write_record(script: &mut Script, record: &Record) {
    match record {
        Record::Ledger(change) | Record::Exposed(change, ..) => write_ledger(script, change),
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
}

fn write_ledger(script: &mut Script, change: &LedgerChange) {
    script.add("DELETE FROM paimon_tables WHERE folder = $1", values![&change.folder]);
    if let Some(ledger) = &change.ledger {
        script.add("INSERT INTO paimon_tables VALUES ($1, $2)", values![&change.folder, ledger]);
    }
    for (name, tag) in &change.tags {
        script.add("DELETE FROM paimon_tags WHERE folder = $1 AND name = $2", values![&change.folder, name]);
        if let Some(tag) = tag {
            script.add("INSERT INTO paimon_tags VALUES ($1, $2, $3)", values![&change.folder, name, tag]);
        }
    }
    if let Some((id, time, files)) = &change.replaced {
        script.add("INSERT INTO paimon_snapshots VALUES ($1, $2, $3, $4)", values![&change.folder, *id, time.0, files]);
    }
    let sql = "DELETE FROM paimon_snapshots WHERE folder = $1 AND snapshot_id < $2";
    script.add(sql, values![&change.folder, change.earliest_id]);
}

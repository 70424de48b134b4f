//! The statements that only replicas, and a writer that may have some, need. They are PostgreSQL's.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::chain::statements::hash_of;
use super::open::Database;
use super::sql::values;
use crate::disk::inventory::Pins;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::{CommitId, HistoryId};

/// How far the writer has got.
pub(crate) struct Standing {
    pub serial: i64,
    pub commit: CommitId,
    pub closed: Timestamp,
    pub erased_through: CommitId,
    pub writer: Option<String>,
}

impl Database {
    pub(crate) async fn standing(&self) -> Result<Standing> {
        let sql = "SELECT serial, last_commit, closed_until, erased_through, address FROM head, closed_time, lease";
        let (serial, commit, closed, erased, writer) = self.readers.row(sql, values![]).await?;
        Ok(Standing {
            serial,
            commit: CommitId(commit),
            closed: Timestamp(closed),
            erased_through: CommitId(erased),
            writer,
        })
    }

    /// Something that changes whenever a history's checkpoint does.
    pub(crate) async fn checkpoint_versions(&self) -> Result<HashMap<HistoryId, String>> {
        let rows = self.readers.rows("SELECT history_id, xmin::text FROM checkpoints", values![]).await?;
        Ok(rows.into_iter().map(|(history, version)| (HistoryId(history), version)).collect())
    }

    pub(crate) async fn checksums(&self, paths: &[&str]) -> Result<Vec<(String, blake3::Hash)>> {
        let sql =
            "SELECT path, checksum FROM json_array_elements_text($1::json) AS wanted (path) JOIN files USING (path)
                   WHERE checksum IS NOT NULL";
        let rows: Vec<(String, Vec<u8>)> = self.readers.rows(sql, values![serde_json::to_string(paths)?]).await?;
        Ok(rows.into_iter().map(|(path, checksum)| (path, hash_of(&checksum))).collect())
    }

    /// Asks the writer to keep the files that `pins` covers for the next `time`, since this replica may read them.
    pub(crate) async fn pin(&self, replica: &str, pins: &Pins, time: Duration) -> Result<()> {
        let sql = "INSERT INTO replicas VALUES ($1, $2, $3, $4, clock_timestamp() + $5 * interval '1 ms')
                   ON CONFLICT (id) DO UPDATE SET serial = $2, paths = $3, erased_through = $4, ends_at = excluded.ends_at
                   RETURNING serial";
        let (paths, time) = (serde_json::to_string(&pins.paths)?, time.as_millis() as i64);
        self.readers
            .value::<i64>(sql, values![replica, pins.serial, paths, pins.erased_through.0, time])
            .await
            .map(drop)
    }

    pub(crate) async fn unpin(&self, replica: &str) -> Result<()> {
        let sql = "DELETE FROM replicas WHERE id = $1 OR ends_at < clock_timestamp() RETURNING serial";
        self.readers.column::<i64>(sql, values![replica]).await.map(drop)
    }

    /// The pins of all replicas together. A replica that comes later starts from the present serial number or after.
    pub(crate) async fn pins(&self) -> Result<Pins> {
        let mut all = Pins { serial: self.head().await?.0, paths: HashSet::new(), erased_through: CommitId::LATEST };
        let sql = "SELECT serial, paths, erased_through FROM replicas WHERE ends_at > clock_timestamp()";
        for (serial, paths, erased) in self.readers.rows::<(i64, String, i64)>(sql, values![]).await? {
            (all.serial, all.erased_through) = (all.serial.min(serial), all.erased_through.min(CommitId(erased)));
            all.paths.extend(serde_json::from_str::<Vec<String>>(&paths)?);
        }
        Ok(all)
    }
}

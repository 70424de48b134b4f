//! How far each source has been followed. It is written with the commit that gets there.

use std::collections::BTreeMap;

use super::open::Database;
use super::script::Script;
use super::sql::values;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::CommitId;

/// One source's place.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// In the source's own terms. It is empty until the first.
    pub position: String,
    /// Up to this commit, no table has changed unseen.
    pub checked: CommitId,
    /// All that the source had committed by then is here.
    pub current_at: Timestamp,
}

impl Database {
    pub(crate) async fn progress(&self) -> Result<BTreeMap<String, Progress>> {
        let sql = "SELECT source, place, checked, current_at FROM source_progress";
        let rows: Vec<(String, String, i64, i64)> = self.readers.rows(sql, values![]).await?;
        let each = rows.into_iter().map(|(source, position, checked, time)| {
            (source, Progress { position, checked: CommitId(checked), current_at: Timestamp(time) })
        });
        Ok(each.collect())
    }

    /// The last commit of the backup that this catalog comes from, or 0.
    pub(crate) async fn backed_up_at(&self) -> Result<CommitId> {
        self.readers.value("SELECT backed_up_at FROM head", values![]).await.map(CommitId)
    }
}

/// `None` forgets the source.
pub(crate) fn write_progress(script: &mut Script, source: &String, progress: Option<&Progress>) {
    let Some(Progress { position, checked, current_at }) = progress else {
        return script.add("DELETE FROM source_progress WHERE source = $1", values![source]);
    };
    let sql = "INSERT INTO source_progress VALUES ($1, $2, $3, $4)
               ON CONFLICT (source) DO UPDATE SET place = $2, checked = $3, current_at = $4";
    script.add(sql, values![source, position, checked.0, current_at.0]);
}

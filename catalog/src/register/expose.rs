//! Keeps a register's Delta log and Hudi timeline like its published files.
//!
//! The catalog knows nothing of either. Each step is the difference between what the folder says and what is published,
//! so the same step serves after a publication, a compaction, an erasure and a crash.

use std::sync::Arc;

use serde_json::json;
use tokio::task::spawn_blocking;

use super::Register;
use super::data_file::DataFile;
use super::delta::{DeltaChange, DeltaFile, DeltaFolder, DeltaLog, DeltaTable};
use super::hudi::Timeline;
use super::output::location;
use super::publish::RegisterContext;
use crate::definitions::{Definitions, Head};
use crate::model::clock::Timestamp;
use crate::model::column::COMMIT;
use crate::model::error::Result;
use crate::model::formats::Format;
use crate::model::ids::CommitId;
use crate::model::table::Table;

/// What has been read from the folder so far.
#[derive(Debug, Default)]
pub(super) struct Known {
    delta: Option<DeltaLog>,
    hudi: Timeline,
}

/// The statistics have no value of a user's, so that an erasure has none to remove from the log.
fn delta_file(data: &DataFile) -> DeltaFile {
    let summary = &data.summary;
    let statistics = json!({
        "numRecords": summary.rows, "nullCount": {COMMIT: 0},
        "minValues": {COMMIT: summary.first.commit}, "maxValues": {COMMIT: summary.last.commit},
    });
    DeltaFile { relative: data.file.relative.clone(), bytes: summary.bytes, statistics, vector: None }
}

impl Register {
    /// It also removes a format that is no longer wanted. The caller holds `publishing`.
    pub(super) async fn update_exposed(
        self: &Arc<Self>,
        change: DeltaChange,
        (head, now): (&Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        if head.definitions.versions(self.id).all(|(_, table)| table.formats().is_empty()) {
            return Ok(());
        }
        let (register, definitions, context) = (self.clone(), head.definitions.clone(), context.clone());
        spawn_blocking(move || register.expose(&definitions, (change, now), &context)).await?
    }

    fn expose(
        &self,
        definitions: &Definitions,
        step: (DeltaChange, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        let mut known = self.exposed.lock();
        let (through, files) = {
            let contents = self.contents.lock();
            (contents.publication.as_ref().map(|pointer| pointer.through), contents.files_that_count(CommitId::LATEST))
        };
        let Some(commit) = through else { return Ok(()) };
        let versions = definitions.versions(self.id).filter(|(since, _)| *since <= commit);
        let versions: Vec<Arc<Table>> = versions.map(|(_, table)| table.clone()).collect();
        let Some(table) = versions.last() else { return Ok(()) };
        let (folder, location) = (&*context.folder, &location(table));
        let description = &definitions.describe(self.id, &table.columns, commit);
        let has_had = |format| versions.iter().any(|own| own.formats().contains(&format));
        let delta = match table.exposure() {
            Some(exposure) => {
                let (features, files) = (exposure.used.clone(), files.iter().map(|data| delta_file(data)).collect());
                let wanted = DeltaTable { commit, description, features, earlier: &versions, files };
                DeltaFolder { folder, location }.update(&mut known.delta, &wanted, step, &*context.log)
            }
            None if has_had(Format::Delta) => DeltaFolder { folder, location }.remove(),
            None => Ok(()),
        };
        let hudi = match table.formats().contains(&Format::Hudi) {
            true => known.hudi.update(folder, location, description, &files),
            false if has_had(Format::Hudi) => known.hudi.remove(folder, location),
            false => Ok(()),
        };
        delta.and(hudi)
    }
}

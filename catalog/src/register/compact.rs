//! Joins a register's small files. Only those of one definition are joined, so every row keeps the types that its digest
//! is of, and a dropped column keeps its values. No join crosses a tag, so tags share the present files.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::Register;
use super::data_file::DataFile;
use super::delta::DeltaChange;
use super::iceberg::metadata::{ChangeKind, FileChange};
use super::output::Output;
use super::publish::{Published, RegisterContext};
use super::written::file_rows;
use crate::definitions::Head;
use crate::model::clock::Timestamp;
use crate::model::compaction::worth_joining;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::limits::Limits;

impl Register {
    /// With `is_asked`, any two small neighbours are worth joining.
    pub(crate) fn files_to_join(&self, limits: &Limits, is_asked: bool) -> Option<Vec<Arc<DataFile>>> {
        let (files, is_small) = (self.files(), |data: &DataFile| data.summary.bytes < limits.small_file_bytes);
        let counts = self.contents.lock().counts_at(CommitId::LATEST);
        let tags: BTreeSet<CommitId> = self.publication().into_iter().flat_map(|own| own.tags.into_values()).collect();
        let alike = files.chunk_by(|a, b| {
            [a, b].iter().all(|data| is_small(data) && counts(data))
                && a.summary.revision == b.summary.revision
                && tags.range(a.summary.first.commit..b.summary.last.commit).next().is_none()
        });
        let stretch = alike.filter(|alike| alike.len() > 1).find_map(|alike| match is_asked {
            true => Some(alike),
            false => worth_joining(alike, |data| data.summary.rows as usize).map(|range| &alike[range]),
        })?;
        let mut bytes = 0;
        let has_room = |data: &&Arc<DataFile>| {
            bytes += data.summary.bytes;
            bytes <= limits.small_file_bytes * 4
        };
        Some(stretch.iter().take_while(has_room).cloned().collect())
    }

    /// Joins one stretch, if any is worth it. Publishing waits only while the metadata is written.
    pub(crate) async fn compact(
        self: &Arc<Self>,
        is_asked: bool,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
        stop: &CancellationToken,
    ) -> Result<Option<Published>> {
        let _upkeep = self.upkeep.lock().await;
        // An earlier compaction may have had an unknown outcome, which must be settled before files are chosen.
        context.log.settle().await?;
        let Some(removed) = self.files_to_join(&context.limits, is_asked) else { return Ok(None) };
        let (table, files, stop) = (self.definition_of(&removed[0])?, removed.clone(), stop.child_token());
        let (output, _abandon) = (Output::new(context, self)?, stop.clone().drop_guard());
        let join = move || {
            let batches = files.iter().flat_map(|file| {
                let (batches, failure) = file_rows(file, &table)
                    .map_or_else(|error| (None, Some(Err(error))), |batches| (Some(batches), None));
                batches.into_iter().flatten().chain(failure)
            });
            output.write_rows(
                (&table, &files[0].summary.converted),
                batches.map(|batch| if stop.is_cancelled() { Err(Error::stopping()) } else { batch }),
            )
        };
        let added = Vec::from_iter(spawn_blocking(join).await??);
        let rows = added.iter().map(|data| data.summary.rows).sum();
        let published = Published { tables: 1, files: added.len() as u64, rows };
        self.replace_files(removed, added, head, context).await.map(|()| Some(published))
    }

    /// Publishes the same rows in other files. The caller holds `upkeep`.
    pub(super) async fn replace_files(
        self: &Arc<Self>,
        removed: Vec<Arc<DataFile>>,
        added: Vec<Arc<DataFile>>,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        let _publishing = self.publishing.lock().await;
        context.log.settle().await?;
        let ((head, time), change) =
            (head(), FileChange { kind: ChangeKind::Compact, removed, added, set_aside: Vec::new() });
        let publication = self.republish(change, (&head, time), None, context).await?;
        // The Delta log catches up first, so that its version for the compaction holds no other change.
        self.update_exposed(DeltaChange::Rows, (&head, time), context).await?;
        context.log.publish(publication).await?;
        self.update_exposed(DeltaChange::Compaction, (&head, time), context).await
    }
}

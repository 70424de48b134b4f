//! Files that a commit puts in the place of a register's published ones.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Register;
use super::data_file::DataFile;
use super::event_ids::Entry;
use super::event_ids::run::IdRun;
use super::iceberg::metadata::{ChangeKind, FileChange};
use super::publish::{Publication, RegisterContext};
use super::written::WrittenRows;
use crate::definitions::Head;
use crate::log::chain::Chunk;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};

/// Guards that a commit holds until it is visible or has failed.
pub(crate) type Locks = Vec<Box<dyn Send + Sync>>;

/// A register's next files and metadata, which count once the commit that holds them does.
pub struct Rewrite {
    pub(crate) publication: Publication,
    pub(crate) chunks: Vec<Chunk>,
    /// These locks keep the register's files as they are until the commit is visible or has failed.
    pub(crate) locks: Locks,
}

/// Why files are written again.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    /// It leaves nothing of the old files.
    #[default]
    Erasure,
    Retirement,
    Revert,
    Conversion,
}

/// The new files, before any metadata names them.
#[derive(Default)]
pub(crate) struct Draft {
    pub(super) purpose: Purpose,
    pub(super) removed: Vec<Arc<DataFile>>,
    pub(super) added: Vec<Arc<DataFile>>,
    /// The files of rows that leave the present snapshot, and stay for earlier points.
    pub(super) set_aside: Vec<Arc<DataFile>>,
    pub(super) chunks: Vec<Chunk>,
    /// The hashes of the event ids of the rows that changed.
    pub(super) ids: HashSet<u128>,
    /// After a conversion, the ids of all rows with the hashes of their new values.
    pub(super) hashed_again: Option<Arc<IdRun>>,
}

impl Register {
    /// Gives the draft the digests of `chunks` as its files have them. They are in order. It blocks.
    pub(super) fn digest_again(self: &Arc<Self>, draft: &mut Draft, chunks: &[Chunk]) -> Result<()> {
        let has_a_chunk = |data: &Arc<DataFile>| {
            chunks
                .get(chunks.partition_point(|chunk| chunk.end() <= data.summary.first))
                .is_some_and(|chunk| chunk.first <= data.summary.last)
        };
        let before: Vec<_> = self.files().iter().filter(|data| has_a_chunk(data)).cloned().collect();
        let untouched = before.iter().filter(|data| !draft.removed.iter().any(|removed| Arc::ptr_eq(removed, data)));
        let mut after: Vec<_> = untouched.chain(&draft.added).cloned().collect();
        after.sort_by_key(|data| data.summary.first);
        let [mut before, mut after] = [before, after].map(|files| WrittenRows::of_files(self, files));
        for chunk in chunks {
            // The old rows are checked first, or the new digest would vouch for rows that someone has tampered with.
            if !chunk.has_contents(before.contents(chunk)?.hash) {
                return Err(Error::internal(format!(
                    "The rows of commit {} are not those that it wrote. Nothing was changed: see asofdb verify.",
                    chunk.first.commit
                )));
            }
            draft.chunks.push(Chunk::new(self.id, chunk.first, chunk.span, after.contents(chunk)?.hash)?);
        }
        Ok(())
    }

    /// Holds up the register's publishing until the result is dropped.
    pub(crate) async fn rewrite(
        self: &Arc<Self>,
        Draft { purpose, removed, added, set_aside, chunks, ids, hashed_again }: Draft,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<Rewrite> {
        let publishing = self.publishing.clone().lock_owned().await;
        context.log.settle().await?;
        let kind = match purpose {
            Purpose::Erasure => ChangeKind::StartOver,
            Purpose::Retirement | Purpose::Revert => ChangeKind::Delete,
            Purpose::Conversion => ChangeKind::Compact,
        };
        let ((head, time), change) = (head(), FileChange { kind, removed, added, set_aside });
        let mut publication = self.republish(change, (&head, time), None, context).await?;
        let (runs, folder) = (self.ids.read().runs.clone(), context.folder.clone());
        let last = runs.iter().map(|(last, _)| *last).max();
        if let Some(last) = last.filter(|_| !ids.is_empty() || hashed_again.is_some()) {
            publication.merged_ids = runs.iter().map(|(_, run)| run.clone()).collect();
            let changed = spawn_blocking(move || {
                let mut converted = hashed_again.as_ref().map(|run| run.search()).transpose()?;
                // An erased event's id stays taken, so that a late retry cannot bring it back. A reverted one's is free.
                IdRun::changed(&folder, &runs, |entry| {
                    let values = match &mut converted {
                        _ if ids.contains(&entry.id) => (purpose != Purpose::Revert).then_some(Entry::ERASED),
                        Some(run) if entry.values != Entry::ERASED => run.find(entry.id)?.or(Some(Entry::ERASED)),
                        _ => Some(entry.values),
                    };
                    Ok(values.map(|values| Entry { values, ..entry }))
                })
            });
            publication.ids = Some((last, changed.await??));
        }
        Ok(Rewrite { publication, chunks, locks: vec![Box::new(publishing)] })
    }
}

//! Expires a register's snapshots, and removes the files in its folder that its metadata does not name.
//!
//! Unused files are found by comparing the folder with what is needed, and are not noted as they are replaced. So the
//! same pass clears what a crash has left.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Register;
use super::delta::DeltaChange;
use super::iceberg::files::{expired, named_files, read_metadata};
use super::iceberg::metadata::FileChange;
use super::publish::{RegisterContext, location};
use crate::definitions::Head;
use crate::disk::Folder;
use crate::model::clock::Timestamp;
use crate::model::error::Result;

/// What expiry has removed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tidied {
    pub snapshots: u64,
    pub files: u64,
    /// Whether some snapshots or files are left that a later pass may remove.
    pub(crate) has_more: bool,
}

/// How soon unused files must go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// A file waits for the grace period, and for the queries that read it.
    Patient,
    Erasure,
}

impl Register {
    /// All that the present Iceberg metadata leads to. It blocks.
    pub(crate) fn iceberg_files(&self, folder: &Folder) -> Result<BTreeSet<String>> {
        let location = location(&*self.definition(0)?);
        self.publication().map_or(Ok(BTreeSet::new()), |pointer| named_files(folder, &location, &pointer.metadata_path))
    }

    pub(crate) async fn tidy(
        self: &Arc<Self>,
        head: impl Fn() -> (Head, Timestamp),
        expire_before: Timestamp,
        urgency: Urgency,
        context: &RegisterContext,
    ) -> Result<Tidied> {
        let (_upkeep, mut tidied) = (self.upkeep.lock().await, Tidied::default());
        let publishing = self.publishing.clone().lock_owned().await;
        // Settle first, or the files of a publication whose outcome is unknown would look unused, and be removed.
        context.log.settle().await?;
        let (head, now) = head();
        if let Some(pointer) = self.publication() {
            let metadata = read_metadata(&context.folder, &pointer.metadata_path)?;
            let tagged =
                pointer.tags.keys().filter_map(|name| Some(metadata.snapshot_for_ref(name)?.snapshot_id())).collect();
            tidied.snapshots = expired(&metadata, &tagged, None, expire_before).len() as u64;
            tidied.has_more = metadata.history().len() > 1;
            if tidied.snapshots > 0 {
                context
                    .log
                    .publish(self.republish(FileChange::None, (&head, now), expire_before, context).await?)
                    .await?;
            }
        }
        // The Delta log is updated first, as it must not name a file that is removed. An erasure goes on even if that fails.
        match self.update_delta(DeltaChange::Rows, (&head, now), context).await {
            Err(error) if urgency == Urgency::Erasure => tracing::error!("{error}"),
            outcome => outcome?,
        }
        let (register, context) = (self.clone(), context.clone());
        spawn_blocking(move || {
            let _publishing = publishing;
            register.sweep(now, urgency, &context, &mut tidied).map(|()| tidied)
        })
        .await?
    }

    fn sweep(&self, now: Timestamp, urgency: Urgency, context: &RegisterContext, tidied: &mut Tidied) -> Result<()> {
        let (folder, location) = (&context.folder, location(&*self.definition(0)?));
        let mut needed = self.iceberg_files(folder)?;
        needed.extend(self.files().iter().map(|data| data.file.relative.clone()));
        for inner in ["metadata", "data"].map(|name| format!("{location}/{name}")) {
            for relative in folder.list(&inner)? {
                let holder = folder.inventory.holder(&relative);
                if needed.contains(&relative) || holder.as_ref().is_some_and(|file| file.is_new()) {
                    continue;
                }
                let has_waited = folder.inventory.note_unused(&relative, now) <= context.limits.grace_start(now);
                if urgency == Urgency::Erasure
                    || (holder.is_none() && folder.inventory.is_unpinned(&relative) && has_waited)
                {
                    folder.remove(&relative)?;
                    tidied.files += 1;
                } else {
                    tidied.has_more = true;
                }
            }
            if urgency == Urgency::Erasure {
                folder.sync(&inner)?;
            }
        }
        tidied.has_more |= self.expire_delta(now, context)?;
        Ok(())
    }
}

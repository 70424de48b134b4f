//! Expires a register's snapshots, and removes the files in its folder that its metadata does not name.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Register;
use super::delta::{DeltaChange, DeltaFolder};
use super::iceberg::document::Document;
use super::iceberg::files::named_files;
use super::iceberg::metadata::FileChange;
use super::output::location;
use super::publish::RegisterContext;
use crate::definitions::Head;
use crate::disk::Folder;
use crate::disk::unused::{Tidied, Urgency};
use crate::model::clock::Timestamp;
use crate::model::error::Result;

impl Register {
    /// All that the present Iceberg metadata leads to. It blocks.
    fn iceberg_files(&self, folder: &Folder) -> Result<BTreeSet<String>> {
        let location = location(&*self.definition(0)?);
        self.publication().map_or(Ok(BTreeSet::new()), |pointer| named_files(folder, &location, &pointer.metadata_path))
    }

    /// The files of its open formats that are to be verified. It blocks.
    pub(crate) fn format_files(&self, folder: &Folder) -> Result<BTreeSet<String>> {
        let delta = DeltaFolder { folder, location: &location(&*self.definition(0)?) }.files_to_verify()?;
        Ok(self.iceberg_files(folder)?.into_iter().chain(delta).collect())
    }

    pub(crate) async fn tidy(
        self: &Arc<Self>,
        head: impl Fn() -> (Head, Timestamp),
        expire_before: Timestamp,
        urgency: Urgency,
        context: &RegisterContext,
    ) -> Result<Tidied> {
        let _upkeep = self.upkeep.lock().await;
        let publishing = self.publishing.clone().lock_owned().await;
        // Settle first, or the files of a publication whose outcome is unknown would look unused, and be removed.
        context.log.settle().await?;
        let ((head, now), mut snapshots, mut has_more) = (head(), 0, false);
        if let Some(pointer) = self.publication() {
            let document = Document::read(&context.folder, &pointer.metadata_path)?;
            (snapshots, has_more) = (document.count_expired(expire_before) as u64, document.snapshot_log.len() > 1);
            if snapshots > 0 {
                let expiry = self.republish(FileChange::default(), (&head, now), Some(expire_before), context);
                context.log.publish(expiry.await?).await?;
            }
        }
        // The other formats come first, as they must not name a file that is removed. An erasure goes on even if that fails.
        match self.update_exposed(DeltaChange::Rows, (&head, now), context).await {
            Err(error) if urgency == Urgency::Erasure => tracing::error!("{error}"),
            outcome => outcome?,
        }
        let (register, RegisterContext { folder, limits, .. }) = (self.clone(), context.clone());
        spawn_blocking(move || {
            let (_publishing, location) = (publishing, &location(&*register.definition(0)?));
            let mut needed = register.iceberg_files(&folder)?;
            needed.extend(register.files().iter().map(|data| data.file.relative.clone()));
            let swept = folder.remove_unused(location, &needed, (now, &limits, urgency))?;
            has_more |= DeltaFolder { folder: &folder, location }.expire(now, limits.grace_start(now))?;
            Ok(Tidied { snapshots, files: swept.files, has_more: has_more || swept.has_more })
        })
        .await?
    }
}

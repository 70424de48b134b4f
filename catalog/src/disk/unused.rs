//! Removes the files in a table's folder that nothing names.
//!
//! They are found by comparing the folder with what is needed, and are not noted as they are replaced. So the same pass
//! clears what a crash has left.

use std::collections::BTreeSet;

use super::Folder;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::limits::Limits;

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

impl Folder {
    /// Goes through the data and the Iceberg metadata of the table at `location`. It blocks.
    pub(crate) fn remove_unused(
        &self,
        location: &str,
        needed: &BTreeSet<String>,
        (now, limits, urgency): (Timestamp, &Limits, Urgency),
    ) -> Result<Tidied> {
        let mut tidied = Tidied::default();
        for inner in [format!("{location}/metadata"), format!("{location}/data"), location.to_owned()] {
            // The table's root has only the Parquet files that Hudi reads, and Hudi's marker.
            for relative in self.list(&inner)?.iter().filter(|path| inner != location || path.ends_with(".parquet")) {
                let holder = self.inventory.holder(relative);
                if needed.contains(relative) || holder.as_ref().is_some_and(|file| file.is_new()) {
                    continue;
                }
                let has_waited = self.inventory.note_unused(relative, now) <= limits.grace_start(now);
                if urgency == Urgency::Erasure
                    || (holder.is_none() && self.inventory.is_unpinned(relative) && has_waited)
                {
                    self.remove(relative)?;
                    tidied.files += 1;
                } else {
                    tidied.has_more = true;
                }
            }
            if urgency == Urgency::Erasure {
                self.sync(&inner)?;
            }
        }
        Ok(tidied)
    }
}

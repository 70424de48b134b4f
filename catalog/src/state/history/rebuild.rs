//! Deriving a history again from its registers, in place of files that are damaged.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::History;
use crate::model::error::{Error, ErrorKind, Result};

impl History {
    pub(super) fn check_is_not_lost(&self) -> Result<()> {
        let message = || {
            format!(
                "{} has lost the rows of its retired events with a damaged file. CREATE OR REPLACE with 'from-horizon' = 'true' derives it from the events that are left.",
                self.table().name
            )
        };
        if self.layout().is_lost { Err(Error::new(ErrorKind::Stalled, message())) } else { Ok(()) }
    }

    /// Reads all of its files.
    pub(crate) async fn is_damaged(self: &Arc<Self>) -> Result<bool> {
        let (files, folder) = (self.stored_files(), self.context.folder.clone());
        spawn_blocking(move || match files.iter().try_for_each(|file| folder.verify(&file.relative)) {
            Err(error) if error.is_damage() => Ok(true),
            outcome => outcome.map(|()| false),
        })
        .await?
    }

    /// Drops all but its base. Whoever reads it next has it derived again, also after a crash.
    pub(crate) async fn discard_versions(self: &Arc<Self>, may_lose_base: bool) -> Result<()> {
        let (history, feeding) = (self.clone(), self.hold_feeding().await);
        spawn_blocking(move || {
            let (_feeding, _compacting, stop) = (feeding, history.compacting.lock(), &history.context.stop);
            // An erasure that it has yet to follow still makes it start over. A retirement is followed here.
            let (mut removed, wanted) = (history.layout().removed, history.removals());
            if !wanted.is_void {
                removed.base = wanted.base;
                history.start_over(removed, HashSet::new(), may_lose_base, stop)?;
            }
            history.checkpoint()
        })
        .await?
    }
}

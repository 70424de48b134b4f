//! How a replica's history takes over the files that the writer has stored.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::{History, Layout};
use crate::definitions::removals::Removals;
use crate::model::error::{Result, unless_stalled};
use crate::model::ids::CommitId;
use crate::state::runs::Run;

impl Layout {
    /// Readers may count on this much being merged.
    fn promised(&self) -> CommitId {
        self.floor.max(self.merged.through.whole_commit())
    }

    /// Uses `other`'s run for each file that both layouts have, so that the file's cached blocks are kept.
    fn share_runs_with(&mut self, other: &Self) {
        let runs = other.sealed.iter().map(|(_, run)| run).chain(&other.open).chain(other.hidden.runs());
        let known: HashMap<&String, &Arc<Run>> = runs.filter_map(|run| Some((&run.file()?.entry.path, run))).collect();
        for run in Arc::make_mut(&mut self.sealed)
            .iter_mut()
            .map(|(_, run)| run)
            .chain(&mut self.open)
            .chain(self.hidden.runs_mut())
        {
            if let Some(same) = run.file().and_then(|file| known.get(&file.entry.path)) {
                *run = Arc::clone(same);
            }
        }
    }
}

impl History {
    /// Opens a copy of this history at `checkpoint`, feeds the copy until it has caught up, and then takes its runs.
    /// Gives false if the checkpoint is from before an erasure or a retirement. The caller must not make another of
    /// those visible meanwhile.
    pub(crate) async fn adopt(self: &Arc<Self>, checkpoint: &str) -> Result<bool> {
        let stored = (Some(checkpoint), Removals::clone(&self.removals()));
        let copy = Arc::new(Self::open(self.table().clone(), self.derivation(), self.context.clone(), stored)?);
        if copy.is_behind_removals(&copy.layout()) {
            return Ok(false);
        }
        copy.mark_committed();
        copy.update(|layout| layout.share_runs_with(&self.layout()));
        // The copy catches up most of the way before `feeding` is taken, so that readers are held up only for the rest.
        unless_stalled(copy.reach(self.layout().promised()).await)?;
        let _feeding = self.hold_feeding().await;
        unless_stalled(copy.reach(self.layout().promised()).await)?;
        let _settled = copy.hold_feeding().await;
        self.update(|layout| *layout = Layout::clone(&copy.layout()));
        Ok(true)
    }

    pub(crate) async fn hold_feeding(&self) -> OwnedMutexGuard<()> {
        self.feeding.clone().lock_owned().await
    }

    /// Takes the runs of `stored`, however far they reach. The caller holds `feeding`.
    pub(crate) fn restart_from(&self, stored: &Self) {
        self.update(|layout| *layout = Layout { floor: layout.promised(), ..Layout::clone(&stored.layout()) });
    }
}

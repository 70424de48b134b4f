//! The last step from an earlier format version: finding the state that its queries now give otherwise.
//!
//! One commit names it. Each such history then starts over, as it does after an erasure, and so also after a crash.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Store;
use crate::commit::{Change, Commit};
use crate::definitions::DefinitionChange;
use crate::definitions::upgrade::{RespelledQuery, Upgrade};
use crate::log::migrations::FORMAT_VERSION;
use crate::model::error::{ErrorKind, Result};
use crate::model::ids::CommitId;

impl Store {
    /// The format version that the stored queries were written under, unless that is the present one.
    pub async fn upgrade_from(&self) -> Result<Option<i64>> {
        self.database.upgrade_from().await
    }

    /// The histories must be open, with feeds that were planned from `queries`.
    pub async fn upgrade(&self, from: i64, queries: Vec<RespelledQuery>) -> Result<()> {
        tracing::info!("upgrading from format version {from}: each state table is derived again, and compared");
        // Version 1 left the folder open to every local user.
        crate::disk::local::make_private(self.folder.root());
        let (head, mut derivable, mut affected) = (self.head(), Vec::new(), BTreeSet::new());
        let reshaped = head.definitions.reshaped(&queries);
        for history in self.live.all_histories() {
            let (table, end) = (history.table(), head.definitions.end_of(history.table()));
            match history.first_difference(end.map_or(head.commit, CommitId::previous)).await {
                Ok(difference) => derivable.push((
                    table.clone(),
                    history.id(),
                    difference.is_some() || reshaped.contains(&history.id()),
                )),
                // It keeps the rows that it has.
                Err(error) if error.kind() == ErrorKind::Stalled => {}
                Err(error) => return Err(error.context(format!("Cannot upgrade {}", table.name))),
            }
        }
        for (table, ..) in derivable.iter().filter(|(.., differs)| *differs) {
            affected.extend(head.definitions.with_derived(table.id));
        }
        // A dependant was compared over the old rows of its sources.
        derivable.retain(|(table, _, differs)| *differs || table.sources().any(|source| affected.contains(&source)));

        let changed = derivable.iter().map(|(table, history, _)| (table.id, *history)).collect();
        let upgrade = DefinitionChange::Upgrade(Arc::new(Upgrade { from, to: FORMAT_VERSION, queries, changed }));
        let changes = vec![Change::Define(upgrade)];
        let commit = self
            .commits()
            .commit(Commit { actor: None, kind: "upgrade", changes, reads: Vec::new(), at: None })
            .await?;
        let names: BTreeSet<String> = derivable.iter().map(|(table, ..)| table.name.to_string()).collect();
        let names = if names.is_empty() { "none".to_owned() } else { Vec::from_iter(names).join(", ") };
        tracing::info!("commit {commit} ends the upgrade; state tables that change: {names}");
        Ok(())
    }
}

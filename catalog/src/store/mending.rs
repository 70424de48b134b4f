//! The files that a revert or a change of type needs. They are written first, and take effect in its commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Store;
use crate::commit::{Change, Commit};
use crate::definitions::reverts::Revert;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, TableId};
use crate::register::convert::Conversion;
use crate::register::rewrite::Locks;

/// What one commit does to rows that are stored.
#[derive(Clone, Default)]
pub struct Mending {
    pub revert: Option<Revert>,
    pub conversions: BTreeMap<TableId, Vec<Conversion>>,
}

impl Mending {
    pub fn is_empty(&self) -> bool {
        self.revert.is_none() && self.conversions.is_empty()
    }
}

impl Store {
    /// The registers that have rows of a commit and are not dropped, each with their count.
    pub async fn rows_of_commit(&self, commit: CommitId) -> Result<Vec<(TableId, i64)>> {
        let head = self.head();
        if !(CommitId::FIRST..=head.commit).contains(&commit) {
            return Err(Error::not_found(format!("There is no commit {commit}. system.commits lists them.")));
        }
        let mut counts = Vec::new();
        for (id, _) in self.commits().entries(commit, commit).await?.pop().map(|entry| entry.tables).unwrap_or_default()
        {
            let (Ok(register), Ok(table)) = (self.live.register(id), head.definitions.live(id)) else { continue };
            let count = self.tables().count_events_of(table, commit).await?;
            counts.extend((count > 0 || register.horizon() >= commit).then_some((id, count)));
        }
        Ok(counts)
    }

    /// Writes the files, and adds them to the commit. From here until the commit, no other write gets into a register whose values are converted.
    pub async fn mend(self: &Arc<Self>, Mending { revert, conversions }: Mending, commit: &mut Commit) -> Result<()> {
        let has_erasure = commit.changes.iter().any(|change| matches!(change, Change::Rewrite(_)));
        if has_erasure || self.commits().registers_to_lock(commit).keys().any(|id| conversions.contains_key(id)) {
            return Err(Error::invalid(
                "A transaction that converts a column cannot also erase, or write or look up rows of that register. Use two.",
            ));
        }
        let (past, mut drafts, mut locks) = (self.removal().hold_the_past().await?, Vec::new(), Locks::new());
        let (tables, reverted) = revert.map(|own| (own.tables, own.commit)).unwrap_or_default();
        for table in tables {
            let (register, context) = (self.live.register(table)?, self.register_context.clone());
            self.publishing().publish(&*register.definition(0)?).await?;
            drafts.push((table, spawn_blocking(move || register.draft_revert(reverted, &context)).await??));
        }
        for (table, conversions) in conversions {
            let Ok(register) = self.live.register(table) else { continue };
            locks.push(Box::new(register.checking.clone().write_owned().await));
            self.publishing().publish(&*register.definition(0)?).await?;
            let (head, context) = (self.head().commit, self.register_context.clone());
            let chunks = self.database.chunks(table, (register.horizon().next(), head), head).await?;
            let draft = spawn_blocking(move || register.draft_conversion(&conversions, &chunks, &context));
            drafts.push((table, draft.await??));
        }
        let mut changes = self.removal().rewrites(drafts, past).await?;
        if let Some(Change::Rewrite(rewrite)) = changes.first_mut() {
            rewrite.locks.append(&mut locks);
        }
        commit.changes.append(&mut changes);
        Ok(())
    }
}

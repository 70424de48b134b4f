//! What comes before the log: room in the tail, and the event ids of large writes.

use std::collections::BTreeMap;

use tokio::task::spawn_blocking;

use super::Store;
use crate::commit::requests::{Answer, Locks};
use crate::definitions::DefinitionChange;
use crate::log::{Change, Commit};
use crate::model::error::Result;
use crate::model::ids::{CommitId, TableId};
use crate::register::event_ids::IdSet;
use crate::register::rows::Rows;

/// A commit that has its place in the order. It goes on if this is dropped.
pub struct Submitted(Answer);

impl Submitted {
    /// Returns once it is durable and visible.
    pub async fn wait(self) -> Result<CommitId> {
        self.0.wait().await
    }
}

impl Store {
    /// Returns once the commit is durable and visible. If the caller stops waiting, it may still happen.
    pub async fn commit(&self, commit: Commit) -> Result<CommitId> {
        let (actor, kind) = (commit.actor.clone(), commit.kind);
        let is_of_rights =
            commit.changes.iter().any(|change| matches!(change, Change::Define(DefinitionChange::Access { .. })));
        let id = self.submit(commit).await?.wait().await?;
        if let Some(actor) = actor.filter(|_| is_of_rights) {
            tracing::info!("{} changed rights in commit {id} ({kind})", actor.name());
        }
        Ok(id)
    }

    pub async fn submit(&self, mut commit: Commit) -> Result<Submitted> {
        let mut locks = Locks::new();
        for change in &mut commit.changes {
            if let Change::Rewrite(rewrite) = change {
                locks.append(&mut rewrite.locks);
            }
        }
        // Making room would wait for those locks.
        if locks.is_empty() {
            self.make_room_in_tail().await?;
        }
        // In the order of their ids, so that no two commits wait for each other.
        let mut with_ids = BTreeMap::<TableId, Vec<&mut Rows>>::new();
        for change in &mut commit.changes {
            if let Change::Append(rows) = change
                && rows.table.event_id().is_some()
            {
                with_ids.entry(rows.table.id).or_default().push(rows);
            }
        }
        for (table, mut appends) in with_ids {
            let (lock, is_large) = (
                self.live.register(table).ok().map(|register| register.checking.clone()),
                appends.iter().any(|rows| rows.staged_ids().is_some()),
            );
            match lock {
                Some(lock) if is_large => locks.push(Box::new(lock.write_owned().await)),
                Some(lock) => locks.push(Box::new(lock.read_owned().await)),
                None => {}
            }
            if is_large {
                self.drop_late_repeats(table, &mut appends).await?;
            }
        }
        self.log.submit(commit, locks).await.map(Submitted)
    }

    /// Staged rows cannot be changed within the log, so those that another write has overtaken are written again here.
    async fn drop_late_repeats(&self, table: TableId, appends: &mut [&mut Rows]) -> Result<()> {
        let (head, mut earlier) = (self.head().commit, IdSet::default());
        for rows in appends {
            if let Some(own) = rows.staged_ids().cloned() {
                let (register, checked) = (self.live.register(table).ok(), rows.checked);
                let search = move || {
                    (
                        earlier.overlaps(&own, CommitId(0)),
                        register.map_or(Ok(false), |register| register.has_ids_since(&own, checked)),
                        earlier,
                    )
                };
                let (in_commit, in_register, same) = spawn_blocking(search).await?;
                earlier = same;
                if in_commit? || in_register? {
                    **rows = self.appender(rows.table.clone(), rows.first_seq).again(rows, earlier.clone()).await?;
                }
                rows.checked = head;
            }
            rows.add_ids_to(&mut earlier);
        }
        Ok(())
    }
}

//! Erasure and retention. Each writes its new files first, and then takes effect in one commit.
//!
//! An erasure is *finished* afterwards, by steps that need nothing but that commit and can be repeated: derived state is
//! rebuilt, and the old files and the catalog's old pages are removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::OwnedRwLockWriteGuard;
use tokio::task::spawn_blocking;

use super::Store;
use crate::commit::{Change, Commit};
use crate::definitions::DefinitionChange;
use crate::definitions::removals::Retirement;
use crate::disk::unused::Urgency;
use crate::log::chain::Chunk;
use crate::log::{Record, RecordLog};
use crate::model::error::{Result, unless_stalled};
use crate::model::ids::{CommitId, FieldId, TableId};
use crate::model::rights::Principal;
use crate::model::table::Table;
use crate::register::erase::RowErasure;
use crate::register::rewrite::Draft;
use crate::state::history::History;

/// Chunks are fetched for this many commits at a time.
pub(super) const PAGE_COMMITS: i64 = 8192;

type ByTable = BTreeMap<TableId, Vec<RowErasure>>;

/// Erasure and retention.
#[derive(Clone, Copy)]
pub struct Removal<'a> {
    pub(super) store: &'a Store,
}

impl Removal<'_> {
    /// Keeps compaction, verification and other removals away.
    pub async fn hold_the_past(self) -> Result<OwnedRwLockWriteGuard<()>> {
        let held = self.store.past.clone().write_owned().await;
        self.store.log.settle().await.map(|()| held)
    }

    fn histories_from(self, source: TableId) -> Vec<Arc<History>> {
        let definitions = self.store.head().definitions;
        let derived: BTreeSet<_> = definitions.derived_from(source).filter_map(|(_, table)| table.history()).collect();
        self.store.live.all_histories().into_iter().filter(|history| derived.contains(&history.id())).collect()
    }

    /// A state table whose key is made from a register's field, which NULL would leave without its events.
    pub fn keyed_by(self, register: TableId, field: FieldId) -> Option<Arc<Table>> {
        let definitions = self.store.head().definitions;
        let live =
            self.histories_from(register).into_iter().filter(|history| definitions.end_of(history.table()).is_none());
        live.filter(|history| history.key_sources().contains(&(register, field)))
            .map(|history| history.table().clone())
            .next()
    }

    pub fn count_files_with(self, erasure: &RowErasure) -> Result<usize> {
        Ok(self.store.live.register(erasure.table)?.count_files_with(erasure))
    }

    async fn chunks_with(self, table: TableId, erasures: &[RowErasure]) -> Result<Vec<Chunk>> {
        let pages: BTreeSet<i64> =
            erasures.iter().flat_map(|own| &own.rows).map(|(commit, _)| commit / PAGE_COMMITS * PAGE_COMMITS).collect();
        let (mut chunks, horizon) = (Vec::new(), self.store.live.register(table)?.horizon());
        for first in pages {
            let page = self
                .store
                .database
                .chunks(
                    table,
                    (CommitId(first).max(horizon.next()), CommitId(first + PAGE_COMMITS - 1)),
                    self.store.head().commit,
                )
                .await?;
            chunks.extend(page.into_iter().filter(|chunk| erasures.iter().any(|own| own.touches(chunk))));
        }
        Ok(chunks)
    }

    /// Writes the registers' files again. The changes belong in one commit with the erasures' records.
    pub async fn rewrite(self, erasures: Vec<RowErasure>, past: OwnedRwLockWriteGuard<()>) -> Result<Vec<Change>> {
        let (mut by_table, mut drafts) = (ByTable::new(), Vec::new());
        erasures.into_iter().for_each(|erasure| by_table.entry(erasure.table).or_default().push(erasure));
        let by_table = self.announce(by_table).await?;
        for (table, erasures) in by_table {
            let (register, register_context) = (self.store.live.register(table)?, self.store.register_context.clone());
            self.store.publishing().publish(&*register.definition(0)?).await?;
            let chunks = self.chunks_with(table, &erasures).await?;
            drafts.push((
                table,
                spawn_blocking(move || register.draft_erasure(&erasures, chunks, &register_context)).await??,
            ));
        }
        self.rewrites(drafts, past).await
    }

    /// Lets derived state find the keys that the rows went into, while the rows are still there.
    async fn announce(self, erasures: ByTable) -> Result<ByTable> {
        let skipped = self.store.database.skipped_counts().await?;
        let derived = erasures.keys().flat_map(|table| self.histories_from(*table));
        let histories = BTreeMap::from_iter(derived.map(|history| (history.id(), history)));
        let announce = move || {
            for (id, history) in histories {
                history.expect_erasure(&Vec::from_iter(erasures.values().flatten()), skipped.contains_key(&id));
            }
            erasures
        };
        Ok(spawn_blocking(announce).await?)
    }

    pub(super) async fn rewrites(
        self,
        drafts: Vec<(TableId, Draft)>,
        past: OwnedRwLockWriteGuard<()>,
    ) -> Result<Vec<Change>> {
        let (mut changes, past) = (Vec::new(), Arc::new(past));
        for (table, draft) in drafts {
            let mut rewrite = self
                .store
                .live
                .register(table)?
                .rewrite(draft, || self.store.head_and_time(), &self.store.register_context)
                .await?;
            rewrite.locks.push(Box::new(past.clone()));
            changes.push(Change::Rewrite(Box::new(rewrite)));
        }
        Ok(changes)
    }

    /// The last erasure, and the tables that those after `commit` change. It counts before any reader can see its effects.
    pub fn erased_after(self, commit: CommitId) -> (CommitId, BTreeSet<TableId>) {
        let definitions = self.store.live.erasing.read().clone();
        let later = definitions.erasures().iter().rev().take_while(|(own, _)| *own > commit);
        let tables = later.flat_map(|(_, erasure)| definitions.with_derived(erasure.table));
        (commit.max(definitions.last_erasure()), tables.collect())
    }

    /// No file holds what the erasures up to this commit erased.
    pub fn erased_through(self) -> CommitId {
        CommitId(self.store.erased_through.load(Ordering::Acquire))
    }

    /// Brings the state derived from `source` up to date, and publishes it. A stalled table holds up no other, and its
    /// error comes last.
    async fn update_derived(self, source: TableId) -> Result<()> {
        let (head, histories, mut stall) = (self.store.head(), self.histories_from(source), Ok(()));
        for history in &histories {
            let reached =
                history.reach(head.definitions.end_of(history.table()).map_or(head.commit, CommitId::previous)).await;
            unless_stalled(reached.clone())?;
            stall = stall.and(reached);
            history.store_until(head.definitions.end_of(history.table())).await?;
        }
        for history in &histories {
            unless_stalled(self.store.publishing().publish(history.table()).await)?;
        }
        stall
    }

    /// Takes what was erased from `source` out of the files of all derived state. A table that then cannot be derived again or
    /// published holds up no erasure: it has no rows until it can.
    async fn cleanse_derived(self, source: TableId) -> Result<()> {
        let (head, histories) = (self.store.head(), self.histories_from(source));
        for history in &histories {
            let through = head.definitions.worth_reaching(history.table(), head.commit);
            if let Err(error) = history.reach(through).await
                && history.awaits_removal()
            {
                return Err(error);
            }
            history.store_until(head.definitions.end_of(history.table())).await?;
        }
        for history in &histories {
            if self.store.publishing().publish(history.table()).await.is_err() {
                let (files, erasure) = (
                    self.store.publishing().paimon_table(head.definitions.last_name(history.table())).await?,
                    history.removals().erasure,
                );
                files.remove_unless(|reflected| reflected >= erasure).await?;
                if let Some(exposed) = self.store.publishing().exposed_table(history.table().id).await? {
                    exposed.remove_unless(move |reflected| reflected >= erasure).await?;
                }
            }
        }
        Ok(())
    }

    /// The last steps of every erasure up to `through`, whose tables are given.
    pub async fn finish_erasures(self, tables: &BTreeSet<TableId>, through: CommitId) -> Result<()> {
        for table in tables {
            self.cleanse_derived(*table).await?;
        }
        self.store.sharing().wait_for_replicas(through).await?;
        for table in tables {
            if let Ok(register) = self.store.live.register(*table) {
                self.store.publishing().publish(&*register.definition(0)?).await?;
                self.store
                    .upkeep()
                    .tidy(&register, self.store.limits.grace_start(self.store.now()), Urgency::Erasure)
                    .await?;
            }
        }
        let folder = self.store.folder.clone();
        spawn_blocking(move || folder.sweep(true)).await??;
        self.store.log.scrub().await?;
        self.store.log.record(Record::ErasedThrough(through)).await?;
        self.store.erased_through.fetch_max(through.0, Ordering::AcqRel);
        Ok(())
    }

    pub fn remove_spilled_reads(self) -> Result<()> {
        self.store.folder.remove_spilled_reads()
    }

    /// Drops a register's events up to `horizon`. Gives the commit, unless they were gone already, and how many went.
    pub async fn retire(
        self,
        table: &Table,
        horizon: CommitId,
        actor: Option<Arc<Principal>>,
    ) -> Result<(Option<CommitId>, u64)> {
        let (past, register) = (self.hold_the_past().await?, self.store.live.register(table.id)?);
        if horizon <= register.horizon() {
            return Ok((None, 0));
        }
        let head = self.store.head();
        let retirement = Retirement { table: table.id, horizon, prepared_at: head.commit };
        head.definitions.check_retirement(&retirement)?;
        let mut lasting = self.histories_from(table.id);
        lasting.retain(|history| head.definitions.end_of(history.table()).is_none_or(|end| end > horizon));
        lasting.iter().try_for_each(|history| history.check_can_retire(table, &head.definitions))?;
        // From the commit on, state cannot be derived from these events again.
        self.update_derived(table.id).await?;
        // Nor could a new definition then take in the events that were skipped.
        let mut live = self.histories_from(table.id);
        live.retain(|history| head.definitions.end_of(history.table()).is_none());
        live.iter().try_for_each(|history| history.check_complete(horizon, None))?;
        for history in &lasting {
            history.prepare_base(horizon).await?;
        }
        self.store.publishing().publish(table).await?;
        let register_context = self.store.register_context.clone();
        let (draft, rows) = spawn_blocking(move || register.draft_retirement(horizon, &register_context)).await??;
        let mut changes = self.rewrites(vec![(table.id, draft)], past).await?;
        changes.push(Change::Define(DefinitionChange::Retire(retirement)));
        let commit = self
            .store
            .commits()
            .commit(Commit { actor, kind: "retire_history", changes, reads: Vec::new(), at: None })
            .await?;
        // It stands either way, and what fails here is tried again.
        if let Err(error) = self
            .update_derived(table.id)
            .await
            .and(self.store.publishing().publish(table).await)
            .and(self.store.log.scrub().await)
        {
            tracing::error!("{error}");
        }
        Ok((Some(commit), rows))
    }
}

//! A follower's way into this database: rows gathered for one commit, and many commits under way.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::ArrayRef;
use asofdb_catalog::commit::{Advance, Change, Commit};
use asofdb_catalog::definitions::source::{Settings, SourceChange};
use asofdb_catalog::definitions::{DefinitionChange, Definitions};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{Table, TableName};
use asofdb_catalog::register::append::Appender;
use asofdb_catalog::store::Store;
use asofdb_catalog::store::commit::Submitted;
use asofdb_sql::context::sources::{Status, TableStatus};
use asofdb_sql::engine::Engine;

/// Commits that are under way together share a sync.
const UNDER_WAY_MAX: usize = 1024;

/// Returns once a statement has asked for all that the source has, after `since`.
pub(super) async fn until_awaited(engine: &Engine, source: &str, since: Instant) {
    let mut statuses = engine.sources().statuses.subscribe();
    let _ = statuses.wait_for(|all| all.get(source).is_some_and(|status| status.awaited_at > Some(since))).await;
}

/// One source, under one revision of its settings.
pub(crate) struct Target {
    pub engine: Arc<Engine>,
    pub name: String,
    pub settings: Arc<Settings>,
    revision: CommitId,
    /// That of the last commit that was submitted.
    pub position: String,
    /// These two go with each commit.
    pub current_at: Timestamp,
    pub is_checked: bool,
    /// Each with the memory that it holds.
    under_way: VecDeque<(Submitted, usize)>,
    bytes_under_way: usize,
}

impl Target {
    pub(super) async fn open(
        engine: &Arc<Engine>,
        name: &str,
        settings: &Arc<Settings>,
        revision: CommitId,
    ) -> Result<Self> {
        // An earlier follower's commits may still be under way.
        engine.store().commits().check_health().await?;
        let progress = engine.store().sources().progress(name);
        Ok(Self {
            engine: engine.clone(),
            name: name.to_owned(),
            settings: settings.clone(),
            revision,
            position: progress.position,
            current_at: progress.current_at,
            is_checked: false,
            under_way: VecDeque::new(),
            bytes_under_way: 0,
        })
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        self.engine.store()
    }

    pub(super) fn definitions(&self) -> Arc<Definitions> {
        self.store().head().definitions
    }

    pub(super) fn change(&self, change: SourceChange) -> Change {
        Change::Define(DefinitionChange::Source { name: self.name.clone(), change })
    }

    pub(super) fn report(&self, change: impl FnOnce(&mut Status)) {
        self.engine.sources().update(&self.name, change);
    }

    pub(super) fn report_of(&self, table: &TableName, change: impl FnOnce(&mut TableStatus)) {
        self.report(|status| change(status.tables.entry(table.clone()).or_default()));
    }

    /// Returns before the commit is durable. If it fails, so do all after it.
    pub(super) async fn submit(&mut self, (mut changes, bytes): (Vec<Change>, usize), to: String) -> Result<()> {
        let (source, from) = (self.name.clone(), std::mem::replace(&mut self.position, to.clone()));
        let (revision, is_checked, current_at) = (self.revision, self.is_checked, self.current_at);
        changes.push(Change::Advance(Advance { source, revision, from, to, is_checked, current_at }));
        let commit = Commit { actor: None, kind: "source", changes, reads: Vec::new(), at: None };
        self.under_way.push_back((self.engine.store().commits().submit(commit).await?, bytes));
        self.bytes_under_way += bytes;
        while self.under_way.len() > UNDER_WAY_MAX || self.bytes_under_way > self.store().limits().source_chunk_bytes {
            self.wait_for_oldest().await?;
        }
        Ok(())
    }

    async fn wait_for_oldest(&mut self) -> Result<()> {
        let Some((oldest, bytes)) = self.under_way.pop_front() else { return Ok(()) };
        self.bytes_under_way -= bytes;
        oldest.wait().await.map(drop)
    }

    /// Returns once all that was submitted is visible.
    pub(super) async fn drain(&mut self) -> Result<()> {
        while !self.under_way.is_empty() {
            self.wait_for_oldest().await?;
        }
        Ok(())
    }

    /// Commits changes of definitions, if there are any.
    pub(super) async fn define(&mut self, changes: Vec<Change>) -> Result<()> {
        if !changes.is_empty() {
            self.submit((changes, 0), self.position.clone()).await?;
            self.drain().await?;
        }
        Ok(())
    }
}

/// The rows of one commit, for any registers.
#[derive(Default)]
pub(super) struct Events {
    changes: Vec<Change>,
    open: Option<(Arc<Table>, Appender, usize)>,
    next_seq: i64,
    /// The most that its finished appends hold in memory.
    bytes: usize,
}

impl Events {
    /// Takes an array for each of the register's own columns.
    pub(super) async fn push(&mut self, store: &Store, register: &Arc<Table>, columns: Vec<ArrayRef>) -> Result<()> {
        if self.open.as_ref().is_some_and(|(other, ..)| !Arc::ptr_eq(other, register)) {
            self.close(store).await?;
        }
        let (_, appender, bytes) = self.open.get_or_insert_with(|| {
            let appender = store.tables().appender(register.clone(), self.next_seq);
            let is_full = self.bytes > store.limits().source_chunk_bytes;
            (register.clone(), if is_full { appender.staged() } else { appender }, 0)
        });
        *bytes += columns.iter().map(|values| values.get_buffer_memory_size()).sum::<usize>();
        appender.push(columns.into()).await
    }

    async fn close(&mut self, store: &Store) -> Result<()> {
        if let Some((_, appender, bytes)) = self.open.take() {
            let rows = appender.finish().await?;
            self.next_seq += rows.count();
            self.bytes += bytes.min(store.limits().inline_bytes_max);
            self.changes.extend((rows.count() > 0).then_some(Change::Append(rows)));
        }
        Ok(())
    }

    /// For rows that may be given up. It must have no others meanwhile.
    pub(super) fn branch(&self) -> Self {
        Self { next_seq: self.next_seq, bytes: self.bytes, ..Self::default() }
    }

    /// Takes the rows of its branch, and the changes that go with them.
    pub(super) async fn join(&mut self, store: &Store, mut branch: Self, changes: Vec<Change>) -> Result<()> {
        branch.close(store).await?;
        self.changes.extend(changes.into_iter().chain(branch.changes));
        (self.next_seq, self.bytes) = (branch.next_seq, branch.bytes);
        Ok(())
    }

    /// Also gives the memory that they hold.
    pub(super) async fn finish(mut self, store: &Store) -> Result<(Vec<Change>, usize)> {
        self.close(store).await.map(|()| (self.changes, self.bytes))
    }
}

//! The way from a definition to its rows.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use futures::stream::BoxStream;
use tokio::task::spawn_blocking;

use super::Store;
use crate::definitions::Head;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::model::table::{Table, TableKind};
use crate::model::valid_time::ValidTime;
use crate::register::Register;
use crate::register::append::Appender;
use crate::scan::register::RegisterScan;
use crate::scan::subscription::Delivery;
use crate::scan::valid::ValidScan;
use crate::state::history::History;
use crate::state::history::feed::{Derivation, Feed};
use crate::state::history::source::ChangeSource;
use crate::state::history::spill::sort;
use crate::state::history::table::StateTable;
use crate::state::runs::sorted::{Batches, SortKey};

/// Reads tables, and prepares rows and histories for a commit.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub(super) store: &'a Store,
}

impl Tables<'_> {
    pub fn new_id(self) -> TableId {
        TableId(self.store.last_table_id.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Starts collecting rows for a register. `first_seq` is how many the commit has already.
    pub fn appender(self, table: Arc<Table>, first_seq: i64) -> Appender {
        let known = (self.store.live.register(table.id).ok(), self.store.head().commit);
        Appender::new((self.store.folder.clone(), &self.store.limits), table, known, first_seq)
    }

    /// An empty history for a new definition of a state table, for a commit to adopt. A trial is only looked at.
    pub fn new_history(self, table: Arc<Table>, derivation: Derivation, is_trial: bool) -> Result<Arc<History>> {
        let (removals, context) = (self.store.head().definitions.removals(&table), self.store.state.clone());
        Ok(Arc::new(match is_trial {
            true => History::trial(table, derivation, context)?,
            false => History::open(table, derivation, context, (None, removals))?,
        }))
    }

    /// The history of each definition of a state table, oldest first.
    pub fn histories(self, table: TableId) -> Result<Vec<Arc<History>>> {
        Ok(self.state_table(table)?.generations().iter().map(|(_, history)| history.clone()).collect())
    }

    /// A stable sort by one column, on disk if need be. It blocks.
    pub fn sort(self, batches: Batches, schema: &Schema, column: usize) -> Result<Batches> {
        sort(batches, SortKey::new(schema, vec![column])?, &self.store.state, &self.store.stop)
    }

    pub fn state_table(self, table: TableId) -> Result<Arc<StateTable>> {
        let state = self.store.live.states.read().get(&table).cloned();
        state.ok_or_else(|| Error::internal(format!("There is no state table with id {}.", table.0)))
    }

    /// The same, also for one that a transaction is creating.
    pub fn state_of(self, table: &Table) -> Arc<StateTable> {
        self.state_table(table.id).unwrap_or_else(|_| self.store.live.new_states.get(table.id, StateTable::default))
    }

    fn register_of(self, table: &Arc<Table>) -> Arc<Register> {
        let (live, new) = (&self.store.live, || Register::new(table.clone(), CommitId(0)));
        live.register(table.id).unwrap_or_else(|_| live.new_registers.get(table.id, new))
    }

    /// A register as it was at a visible commit. `has_reverted` keeps the rows that no longer counted by then.
    pub fn register_scan(self, table: &Arc<Table>, at: CommitId, has_reverted: bool) -> Arc<dyn TableProvider> {
        let mut scan = RegisterScan::new(self.register_of(table), table.clone(), at, self.store.footers.clone());
        scan.counted_at = if has_reverted { CommitId(0) } else { at };
        Arc::new(scan)
    }

    /// A state table by business time, as it was known at a visible commit. With no `time`, it has all versions.
    pub fn valid_scan(
        self,
        history: Arc<History>,
        at: CommitId,
        time: (Option<ValidTime>, bool),
        zone: &str,
    ) -> Result<ValidScan> {
        let (definitions, scan) = (self.store.head().definitions, |table: &_| self.register_scan(table, at, false));
        ValidScan::new(history, (&definitions, at), time, zone, scan)
    }

    pub fn events(self, register: &Arc<Table>) -> ChangeSource {
        ChangeSource::events(self.register_of(register), register.clone())
    }

    /// The changes of a register or a state table, in the columns of the given definition.
    pub fn changes(self, table: &Arc<Table>) -> ChangeSource {
        match table.kind {
            TableKind::Register { .. } => {
                ChangeSource::inserts(self.register_of(table), table.clone(), self.store.state.clone())
            }
            _ => self.changes_of(table, self.state_of(table)),
        }
    }

    pub fn changes_of(self, table: &Arc<Table>, state: Arc<StateTable>) -> ChangeSource {
        ChangeSource::changes(table.clone(), state, self.store.state.clone())
    }

    /// The feed's rows in the commits after `after`, as they happen, until `last`.
    pub fn subscribe(self, feed: Feed, after: CommitId, last: CommitId) -> BoxStream<'static, Result<Delivery>> {
        feed.subscribe(self.store.live.head.subscribe(), self.store.limits.clone(), (after, last))
    }

    /// The last commit that wrote to a table or to what it is derived from, or defined any of them.
    pub fn last_commit(self, table: TableId, head: &Head) -> CommitId {
        let each =
            head.definitions.lineage(table, head.commit).into_iter().map(|id| match self.store.live.register(id) {
                Ok(register) => Some(register.last_commit()),
                Err(_) => {
                    head.definitions.last_change(id).max(Some(head.definitions.last_upgrade_of(|(own, _)| *own == id)))
                }
            });
        each.flatten().max().unwrap_or_default().min(head.commit)
    }

    /// True of a table of the trail until its first event. Until then it has no files.
    pub fn is_unused(self, table: TableId) -> bool {
        table.is_trail() && !self.has_changed_since(table, CommitId(0))
    }

    pub fn has_events(self, register: TableId) -> bool {
        self.store.live.register(register).is_ok_and(|own| !own.is_empty())
    }

    /// How many rows a commit wrote to a register, which may be dropped.
    pub async fn count_events_of(self, table: &Arc<Table>, commit: CommitId) -> Result<i64> {
        let mut events = self.register_of(table).events(table, &[], Position::end_of(commit.previous()), commit)?;
        let batches = std::iter::from_fn(move || events.next_batch().transpose());
        spawn_blocking(|| batches.map(|rows| Ok(rows?.len() as i64)).sum()).await?
    }

    pub fn has_changed_since(self, table: TableId, commit: CommitId) -> bool {
        let head = self.store.head();
        self.last_commit(table, &head).max(head.definitions.last_change(table).unwrap_or_default()) > commit
    }
}

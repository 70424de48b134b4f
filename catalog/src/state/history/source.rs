//! Rows in the order of their commits: a register's events, or any table's changes.
//!
//! A `Feed` runs steps over them, for a state table or a subscription. `scan` gives them to queries.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::StateContext;
use super::change_stream::ChangeStream;
use super::changes::row_key_column;
use super::register_changes::RegisterChanges;
use super::table::StateTable;
use crate::definitions::merge_options::KIND_COLUMN;
use crate::model::column::{COMMIT, Column, ColumnType, RECORDED_AT, query_schema};
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position};
use crate::model::table::Table;
use crate::register::Register;
use crate::register::events::Positioned;

/// What `changes` calls a register's own column `_kind`.
const OWN_KIND_COLUMN: &str = "_kind_1";

/// What a feed or a subscription reads: a register's events, or a table's changes.
#[derive(Clone)]
pub struct ChangeSource {
    /// The definition whose columns the rows have.
    pub table: Arc<Table>,
    pub schema: SchemaRef,
    rows: Rows,
    /// A register's events that were reverted by this commit are left out.
    counted_at: CommitId,
}

#[derive(Clone)]
enum Rows {
    Events(Arc<Register>),
    /// A register's changes. Without `has_removals`, reverted rows stop counting as its events do.
    Inserts {
        register: Arc<Register>,
        context: Arc<StateContext>,
        has_removals: bool,
    },
    Changes(Arc<StateTable>, Arc<StateContext>, Vec<Column>),
}

/// Which of a source's rows to read.
pub(crate) struct Reading {
    pub columns: Vec<usize>,
    pub after: Position,
    pub through: CommitId,
    /// A state table's changes are numbered from here in each commit.
    pub first_change_seq: i64,
    /// The only keys that matter. Others may come too, and be wrong.
    pub keys: Option<Vec<ArrayRef>>,
    pub stop: CancellationToken,
}

impl Reading {
    pub(crate) fn new(columns: &[usize], after: Position, through: CommitId, stop: &CancellationToken) -> Self {
        Self { columns: columns.to_vec(), after, through, first_change_seq: 0, keys: None, stop: stop.clone() }
    }
}

/// Gives batches that are never empty. It blocks.
pub(crate) type Reader = Box<dyn FnMut() -> Result<Option<Positioned>> + Send>;

/// The columns of `changes`.
fn with_change_columns(columns: &[Column]) -> SchemaRef {
    let own = columns.iter().map(|column| match column.query_field().with_nullable(true) {
        field if column.name == KIND_COLUMN => field.with_name(OWN_KIND_COLUMN),
        field => field,
    });
    let added =
        [(KIND_COLUMN, DataType::Utf8View), (COMMIT, DataType::Int64), (RECORDED_AT, ColumnType::TimestampTz.arrow())];
    Arc::new(Schema::new(own.chain(added.map(|(name, kind)| Field::new(name, kind, false))).collect::<Fields>()))
}

impl ChangeSource {
    pub(crate) fn events(register: Arc<Register>, table: Arc<Table>) -> Self {
        Self { schema: query_schema(&table.columns), table, rows: Rows::Events(register), counted_at: CommitId(0) }
    }

    pub(crate) fn inserts(register: Arc<Register>, table: Arc<Table>, context: Arc<StateContext>) -> Self {
        let rows = Rows::Inserts { register, context, has_removals: true };
        Self { schema: with_change_columns(table.user_columns()), table, rows, counted_at: CommitId(0) }
    }

    pub(crate) fn changes(table: Arc<Table>, state: Arc<StateTable>, context: Arc<StateContext>) -> Self {
        let columns = table.columns.clone();
        Self {
            schema: with_change_columns(&columns),
            table,
            rows: Rows::Changes(state, context, columns),
            counted_at: CommitId(0),
        }
    }

    /// Adds `ROW_KEY_COLUMN` to a state table's changes.
    pub fn with_row_key(mut self) -> Self {
        if let Rows::Changes(_, _, columns) = &mut self.rows {
            columns.push(row_key_column());
            self.schema = with_change_columns(columns);
        }
        self
    }

    /// For a state table's feed, which may have no way to take a register's row back.
    pub fn without_removals(mut self) -> Self {
        if let Rows::Inserts { has_removals, .. } = &mut self.rows {
            *has_removals = false;
        }
        self
    }

    /// The source without the events that were reverted by a commit.
    pub(crate) fn counted_at(self, commit: CommitId) -> Self {
        Self { counted_at: self.counted_at.max(commit), ..self }
    }

    /// The first commit after `commit` by which some of its rows stop counting, with no row to say so.
    pub(crate) fn revert_after(&self, commit: CommitId) -> Option<CommitId> {
        let (Rows::Events(register) | Rows::Inserts { register, has_removals: false, .. }) = &self.rows else {
            return None;
        };
        register.reverts().values().copied().filter(|by| *by > commit.max(self.counted_at)).min()
    }

    /// Whether the rows of a commit stop counting at a later one.
    pub(crate) fn is_reverted(&self, commit: CommitId) -> bool {
        let (Rows::Events(register) | Rows::Inserts { register, has_removals: false, .. }) = &self.rows else {
            return false;
        };
        register.reverts().contains_key(&commit)
    }

    pub fn is_changes(&self) -> bool {
        !matches!(self.rows, Rows::Events(_))
    }

    pub(crate) fn state(&self) -> Option<&Arc<StateTable>> {
        match &self.rows {
            Rows::Changes(state, ..) => Some(state),
            Rows::Events(_) | Rows::Inserts { .. } => None,
        }
    }

    /// No later commit has rows here.
    pub(crate) fn last_commit(&self) -> CommitId {
        match &self.rows {
            Rows::Events(register) | Rows::Inserts { register, .. } => register.last_commit(),
            Rows::Changes(state, ..) => state.last_change(),
        }
    }

    fn horizon(&self) -> CommitId {
        match &self.rows {
            Rows::Events(register) | Rows::Inserts { register, .. } => register.horizon(),
            Rows::Changes(state, ..) => state.horizon(),
        }
    }

    /// Like `read`, but fails if retirement has taken any of the rows, so that a user never gets fewer than there were.
    /// A read from commit 0 gives all that is still kept.
    pub(crate) fn read_for_user(&self, reading: Reading) -> Result<Reader> {
        let (source, after, through, horizon) = (self.clone(), reading.after.commit, reading.through, self.horizon());
        let mut reader = self.read(reading)?;
        Ok(Box::new(move || {
            let (rows, now) = (reader()?, source.horizon());
            if through < now || (after < now && (after.0 > 0 || now > horizon)) {
                Err(Error::retired(&source.table.name, now))
            } else {
                Ok(rows)
            }
        }))
    }

    /// Whether there may be more rows than the tail can hold.
    pub(crate) fn is_bulk(&self, after: Position, through: CommitId) -> bool {
        match &self.rows {
            Rows::Events(register) | Rows::Inserts { register, .. } => register.has_files(after, through),
            Rows::Changes(state, ..) => state
                .generations()
                .last()
                .is_none_or(|(since, history)| *since > after.commit || history.has_files_after(after.whole_commit())),
        }
    }

    /// Starts to read. If the source is a state table, it must already have reached `reading.through`.
    pub(crate) fn read(&self, reading: Reading) -> Result<Reader> {
        let schema = Arc::new(self.schema.project(&reading.columns)?);
        let (after, through) = (reading.after, reading.through);
        Ok(match &self.rows {
            Rows::Events(register) => {
                let mut events = register.events(&self.table, &reading.columns, after, through)?;
                events.counted_at = self.counted_at;
                Box::new(move || events.next_batch())
            }
            Rows::Inserts { register, context, has_removals } => {
                let (of, counted_at) =
                    ((register, context.clone(), &self.table), (!has_removals).then_some(self.counted_at));
                let mut changes = RegisterChanges::new(of, schema, reading, counted_at)?;
                Box::new(move || changes.next_batch())
            }
            Rows::Changes(state, context, columns) => {
                let of = (state.clone(), context.clone(), self.table.clone());
                let mut changes = ChangeStream::new(of, columns, schema, reading);
                Box::new(move || changes.next_batch())
            }
        })
    }
}

impl fmt::Debug for ChangeSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.table.name)
    }
}

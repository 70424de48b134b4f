//! Rows in the order of their commits: a register's events, or any table's changes.
//!
//! A `Feed` runs steps over them, for a state table or a subscription. `scan` gives them to queries.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::StateContext;
use super::change_stream::ChangeStream;
use super::changes::{KIND_NAMES, row_key_column};
use super::table::StateTable;
use crate::definitions::merge_options::KIND_COLUMN;
use crate::model::batch::relabel;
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
}

#[derive(Clone)]
enum Rows {
    Events(Arc<Register>),
    Inserts(Arc<Register>),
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
        Self { schema: query_schema(&table.columns), table, rows: Rows::Events(register) }
    }

    pub(crate) fn inserts(register: Arc<Register>, table: Arc<Table>) -> Self {
        Self { schema: with_change_columns(table.user_columns()), table, rows: Rows::Inserts(register) }
    }

    pub(crate) fn changes(table: Arc<Table>, state: Arc<StateTable>, context: Arc<StateContext>) -> Self {
        let columns = table.columns.clone();
        Self { schema: with_change_columns(&columns), table, rows: Rows::Changes(state, context, columns) }
    }

    /// Adds `ROW_KEY_COLUMN` to a state table's changes.
    pub fn with_row_key(mut self) -> Self {
        if let Rows::Changes(_, _, columns) = &mut self.rows {
            columns.push(row_key_column());
            self.schema = with_change_columns(columns);
        }
        self
    }

    pub fn is_changes(&self) -> bool {
        !matches!(self.rows, Rows::Events(_))
    }

    pub(crate) fn state(&self) -> Option<&Arc<StateTable>> {
        match &self.rows {
            Rows::Changes(state, ..) => Some(state),
            Rows::Events(_) | Rows::Inserts(_) => None,
        }
    }

    /// No later commit has rows here.
    pub(crate) fn last_commit(&self) -> CommitId {
        match &self.rows {
            Rows::Events(register) | Rows::Inserts(register) => register.last_commit(),
            Rows::Changes(state, ..) => state.last_change(),
        }
    }

    fn horizon(&self) -> CommitId {
        match &self.rows {
            Rows::Events(register) | Rows::Inserts(register) => register.horizon(),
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
            Rows::Events(register) | Rows::Inserts(register) => register.has_files(after, through),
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
                Box::new(move || events.next_batch())
            }
            Rows::Inserts(register) => {
                // `_kind` and `_commit` stand where the register has `_commit` and `_seq`.
                let kind = self.table.user_columns().len();
                let stored = reading.columns.iter().map(|index| if *index == kind + 1 { kind } else { *index });
                let mut events = register.events(&self.table, &stored.collect::<Vec<_>>(), after, through)?;
                let kind = reading.columns.iter().position(|index| *index == kind);
                Box::new(move || {
                    let Some(mut rows) = events.next_batch()? else { return Ok(None) };
                    let mut columns = rows.batch.columns().to_vec();
                    if let Some(kind) = kind {
                        let inserts = std::iter::repeat_n(KIND_NAMES[0], rows.len());
                        columns[kind] = Arc::new(StringViewArray::from_iter_values(inserts));
                    }
                    let fields = schema
                        .fields()
                        .iter()
                        .zip(&columns)
                        .map(|(field, values)| field.as_ref().clone().with_data_type(values.data_type().clone()));
                    rows.batch = relabel(&columns, &Arc::new(Schema::new(fields.collect::<Fields>())), rows.len())?;
                    Ok(Some(rows))
                })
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

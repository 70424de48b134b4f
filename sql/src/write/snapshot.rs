//! Takes a full dump of a table, and records how it differs from the last.
//!
//! The tables are laid out as a source's are: a register of the changes, with `_op`, and a state table that it feeds.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, Int8Type, Schema, SchemaRef};
use asofdb_catalog::commit::{Change, ReadSet};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::merge_options::{MergeOptions, is_reserved_column};
use asofdb_catalog::definitions::source::OPERATION_COLUMN;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{Freshness, Table, TableName};
use asofdb_catalog::model::text_types::{from_client, with_plain_bytes};
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;
use asofdb_catalog::state::history::History;
use asofdb_catalog::state::runs::difference::{ADDED, CHANGED, values_to_record};
use asofdb_catalog::state::runs::sorted::Batches;
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};

use super::Transaction;
use super::followed::{REMOVALS, is_own_column, state_query};
use super::ingest::{Ingest, match_columns, register_fields};
use super::insert::Sink;
use super::source::events_schema;
use crate::parse::{Name, Options, StateDefinition};

/// Says that an ingest is all the rows that its table has now.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshot {
    /// A table that exists knows its own.
    pub key: Vec<String>,
    /// A dump with no rows may remove them all.
    pub allow_empty: bool,
    /// Filled in as the difference is recorded.
    #[serde(skip)]
    pub tally: Arc<Mutex<Tally>>,
}

/// The rows of a difference.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub added: u64,
    pub changed: u64,
    pub removed: u64,
}

impl Tally {
    /// Counts one row, and gives its `_op`.
    fn operation(&mut self, kind: i8) -> &'static str {
        let (count, operation) = match kind {
            ADDED => (&mut self.added, "insert"),
            CHANGED => (&mut self.changed, "update"),
            _ => (&mut self.removed, REMOVALS[0]),
        };
        *count += 1;
        operation
    }
}

/// The register that has the changes of a table that is loaded from dumps.
pub fn register_of(state: &TableName) -> TableName {
    TableName { schema: events_schema(&state.schema), table: state.table.clone() }
}

/// Those of a register's columns that a dump has.
fn dumped_columns(register: &Table) -> Vec<&Column> {
    register.user_columns().iter().filter(|column| !is_own_column(&column.name)).collect()
}

fn names<'a>(columns: impl IntoIterator<Item = &'a Column>) -> Vec<&'a str> {
    columns.into_iter().map(|column| column.name.as_str()).collect()
}

fn not_of_dumps(table: &Table) -> Error {
    Error::invalid(format!(
        "The {} {} was not made by a snapshot under this name, and so cannot take one. Load the dump under a new name.",
        table.noun(),
        table.name
    ))
}

impl Transaction<'_> {
    /// The first dump makes only the register. Its state table can be planned once that is committed.
    pub(super) async fn snapshot(&mut self, name: &TableName, mut ingest: Ingest, own: &Snapshot) -> Result<Sink> {
        if self.stays_open {
            return Err(Error::invalid("A snapshot is a commit of its own. Send it outside a transaction."));
        }
        let is_new = self.definitions.current(&register_of(name)).is_none();
        if is_new {
            self.create_dumped(name, &ingest, &own.key)?;
        }
        let register = self.register(&register_of(name))?;
        if register.valid_time().is_some() {
            return Err(Error::invalid(format!(
                "A dump does not say when a row was removed, so {} cannot have a '{VALID_TIME_OPTION}'. Set that to 'none'.",
                register.name
            )));
        }
        let (at, columns) = (self.scope.point.commit, dumped_columns(&register));
        let (key, history) = match is_new {
            true => (own.key.clone(), None),
            false => self.derive_dumped(name, &own.key).await.map(|(key, history)| (key, Some(history)))?,
        };
        if let Some(history) = &history {
            history.reach(at).await?;
            // The difference holds only against the rows that it was taken from.
            let tables = [register.id, history.table().id].into();
            self.require(ReadSet { at, tables, ..ReadSet::default() });
        }
        let key: Vec<usize> = key.iter().filter_map(|name| columns.iter().position(|own| own.name == *name)).collect();
        let targets = names(columns.iter().copied()).into_iter().chain([OPERATION_COLUMN]);
        let targets = targets.filter_map(|name| register.column_index(name)).collect();
        let mut sink = self.sink(register.clone(), targets)?;

        let (mut difference, dumped_rows) = self.difference(name, &mut ingest, &sink, (history, &key)).await?;
        let mut tally = Tally::default();
        while let Some(batch) = block_in_place(|| difference.next()).transpose()? {
            if dumped_rows == 0 && !own.allow_empty {
                let message = format!(
                    "The dump has no rows, so it would remove every row of {name}. If that is meant, give --allow-empty."
                );
                return Err(Error::new(ErrorKind::Precondition, message));
            }
            let kinds = batch.column(columns.len()).as_primitive::<Int8Type>().values().iter();
            let operations: Vec<&str> = kinds.map(|kind| tally.operation(*kind)).collect();
            let mut values = values_to_record(&batch, &key)?;
            values.push(Arc::new(StringArray::from(operations)));
            sink.push(&values, batch.num_rows()).await?;
            // Lets the job be cancelled, since nothing else here need wait.
            tokio::task::yield_now().await;
        }
        *own.tally.lock() = tally;
        Ok(sink)
    }

    /// Takes all of the dump. Also gives its number of rows.
    async fn difference(
        &mut self,
        name: &TableName,
        ingest: &mut Ingest,
        sink: &Sink,
        (history, key): (Option<Arc<History>>, &[usize]),
    ) -> Result<(Batches, usize)> {
        let columns = dumped_columns(&sink.table);
        let incoming: Vec<&str> = ingest.columns.fields().iter().map(|field| field.name().as_str()).collect();
        let matches = match_columns(name, &names(columns.iter().copied()), &incoming)?;
        let schema: SchemaRef = Arc::new(Schema::new(columns.iter().map(|own| own.field()).collect::<Fields>()));

        let (sender, mut receiver) = mpsc::channel::<RecordBatch>(1);
        let (store, at) = (self.context.store().clone(), self.scope.point.commit);
        let (own_schema, key) = (schema.clone(), key.to_vec());
        let sorting = spawn_blocking(move || {
            let dump: Batches = Box::new(std::iter::from_fn(move || receiver.blocking_recv().map(Ok)));
            store.sources().difference_of_dump((history.as_deref(), at), (dump, &own_schema), key)
        });
        let mut rows = 0;
        while let Some(batch) = ingest.batches.try_next().await? {
            ingest.check_columns(&batch)?;
            let typed = columns.iter().enumerate().map(|(place, column)| {
                let values: ArrayRef = match matches.iter().position(|target| *target == Some(place)) {
                    Some(own) => cast(batch.column(own), &with_plain_bytes(batch.column(own).data_type()))?,
                    None => new_null_array(&column.kind.arrow(), batch.num_rows()),
                };
                conform(&values, column, &self.scope.planner.zone)
                    .map_err(|bad| sink.refusal(&bad, |row| format!("Row {}", rows + row + 1)))
            });
            let typed = relabel(&typed.collect::<Result<Vec<_>>>()?, &schema, batch.num_rows())?;
            rows += typed.num_rows();
            // The sort has failed, and says why below.
            if typed.num_rows() > 0 && sender.send(typed).await.is_err() {
                break;
            }
        }
        drop(sender);
        Ok((sorting.await??, rows))
    }

    fn create_dumped(&mut self, name: &TableName, ingest: &Ingest, key: &[String]) -> Result<()> {
        let (principal, register) = (&self.job.principal, register_of(name));
        match self.definitions.current(name) {
            Some(other)
                if [Privilege::Select, Privilege::Insert]
                    .into_iter()
                    .any(|right| self.definitions.allows(principal, right, other)) =>
            {
                return Err(not_of_dumps(other));
            }
            _ if !principal.is_admin() && principal.may_create_in(&name.schema) => {
                return Err(Error::denied(format!(
                    "The first dump of {name} makes a schema for its events, and so needs an admin."
                )));
            }
            _ if !ingest.create_if_missing || !principal.is_admin() => return Err(self.missing(&register)),
            _ => self.definitions.check_user_schema(&name.schema)?,
        }
        let fields = register_fields(&ingest.columns.fields().iter().map(|field| from_client(field)).collect());
        let is_ours = |name: &str| is_reserved_column(name) || is_own_column(&name.to_lowercase());
        if let Some(field) = fields.iter().find(|field| is_ours(field.name())) {
            return Err(Error::invalid(format!(
                "The column name {} belongs to the server. Rename the column, or leave it out with --skip-columns.",
                field.name()
            )));
        }
        // What the state table would refuse must not get into the register.
        let columns = MergeOptions::columns(&fields, check_has_key(name, key)?, &Options::new())?;
        let fields = columns.iter().map(Column::declared_field);
        let fields: Fields = fields.chain([Field::new(OPERATION_COLUMN, DataType::Utf8, true)]).collect();
        if !self.definitions.has_schema(&register.schema) {
            self.define(DefinitionChange::CreateSchema(register.schema.clone()))?;
        }
        let register =
            Table::register(self.context.store().tables().new_id(), register, &fields, Freshness::default())?;
        self.define(DefinitionChange::Create(Arc::new(register)))
    }

    /// Creates or replaces the state table, unless it has the register's present columns. Gives its key and its history.
    pub(crate) async fn derive_dumped(
        &mut self,
        name: &TableName,
        key: &[String],
    ) -> Result<(Vec<String>, Arc<History>)> {
        let register = self.register(&register_of(name))?;
        if register.column_index(OPERATION_COLUMN).is_none() || register.event_id().is_some() {
            return Err(not_of_dumps(&register));
        }
        let (columns, old) = (dumped_columns(&register), self.definitions.current(name).cloned());
        let (mut key, mut options) = (key.to_vec(), self.options_of_followed(&register, old.as_ref()));
        if let Some(old) = &old {
            let sql = state_query(&register, &names(&old.columns));
            let is_ours = old.query().is_some_and(|query| query.sql == sql) && old.sources().eq([register.id]);
            if !is_ours || old.history().is_none() || old.materialized().is_some() {
                return Err(not_of_dumps(old));
            }
            let is_current = old
                .columns
                .iter()
                .map(Column::declared_field)
                .map(|own| own.with_nullable(true))
                .eq(columns.iter().map(|own| own.declared_field().with_nullable(true)));
            // A key column that was renamed in the register can only be named anew.
            let is_renamed = old.key().iter().any(|name| register.column_index(name).is_none());
            if key.is_empty() || BTreeSet::from_iter(&key) == BTreeSet::from_iter(old.key()) {
                key = old.key().to_vec();
            } else if !is_renamed {
                return Err(Error::invalid(format!(
                    "The key of {name} is {}, and not {}. Give that, or leave out --key.",
                    old.key().join(","),
                    key.join(",")
                )));
            }
            if is_current && let Some(history) = self.context.store().tables().histories(old.id)?.pop() {
                return Ok((key, history));
            }
            options.extend(old.freshness().map(|own| ("freshness".to_owned(), own.text.clone())));
        }
        if !self.job.principal.is_admin() {
            return Err(Error::denied(format!(
                "{name} does not have the columns of {} yet, so an admin must load the next dump.",
                register.name
            )));
        }
        let definition = StateDefinition {
            cascades: true,
            name: Name { schema: Some(name.schema.clone()), table: name.table.clone() },
            if_not_exists: false,
            or_replace: old.is_some(),
            is_materialized: false,
            key: check_has_key(name, &key)?.to_vec(),
            options,
            sql: state_query(&register, &names(columns)),
        };
        self.create_state(name.clone(), &definition).await?;
        match self.changes.last() {
            Some(Change::DefineState(_, history)) => Ok((key, history.clone())),
            _ => Err(Error::internal("A state table was not made.")),
        }
    }
}

fn check_has_key<'a>(name: &TableName, key: &'a [String]) -> Result<&'a [String]> {
    match key {
        [] => Err(Error::invalid(format!("{name} is new. Give --key, with the columns that tell its rows apart."))),
        _ => Ok(key),
    }
}

//! Bulk ingest: a stream of Arrow batches as one commit.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{Fields, SchemaRef};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::loads::{Load, LoadedFile};
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::{Freshness, Table, TableName};
use asofdb_catalog::model::text_types::{from_client, with_plain_bytes};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use super::Transaction;
use super::insert::Sink;
use super::snapshot::Snapshot;

/// What a bulk ingest does if its register is there already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IfExists {
    Append,
    Fail,
    Replace,
}

/// A stream of Arrow batches for one register.
pub struct Ingest {
    pub schema: Option<String>,
    pub table: String,
    pub create_if_missing: bool,
    pub if_exists: IfExists,
    pub columns: SchemaRef,
    /// The rows. If the stream gives an error, nothing is committed.
    pub batches: BoxStream<'static, Result<RecordBatch>>,
    pub origin: Origin,
}

/// What a client says of where its rows are from.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Origin {
    pub files: Vec<LoadedFile>,
    /// The register may have had these files.
    pub again: bool,
    pub snapshot: Option<Snapshot>,
}

impl Origin {
    /// The change that notes its files, if it has any.
    fn load(&self, register: &Table) -> Option<DefinitionChange> {
        let may_repeat = self.again || self.snapshot.is_some();
        let load = Load { table: register.id, files: self.files.clone(), may_repeat };
        (!load.files.is_empty()).then(|| DefinitionChange::Load(Arc::new(load)))
    }
}

impl Ingest {
    pub(super) fn check_columns(&self, batch: &RecordBatch) -> Result<()> {
        if batch.schema_ref().fields() != self.columns.fields() {
            return Err(Error::invalid("The columns changed in the middle of the ingest."));
        }
        Ok(())
    }
}

/// For each incoming name, the column of that name, ignoring case. The server's own columns
/// give `None`: they are dropped.
pub fn match_columns(table: &dyn std::fmt::Display, columns: &[&str], incoming: &[&str]) -> Result<Vec<Option<usize>>> {
    let mut matches = Vec::new();
    for name in incoming {
        let lower = name.to_lowercase();
        matches.push(match columns.iter().position(|column| column.to_lowercase() == lower) {
            _ if SYSTEM_COLUMNS.contains(&lower.as_str()) => None,
            Some(index) if matches.contains(&Some(index)) => {
                return Err(Error::invalid(format!("There are two columns named {name}, ignoring case.")));
            }
            Some(index) => Some(index),
            None => {
                return Err(Error::invalid(format!("{table} has no column {name}. It has {}.", columns.join(", "))));
            }
        });
    }
    if matches.iter().all(Option::is_none) {
        return Err(Error::invalid(format!("The rows have none of the columns of {table}.")));
    }
    Ok(matches)
}

/// The fields of a new register that takes rows with `fields`.
pub(super) fn register_fields(fields: &Fields) -> Fields {
    let users = fields.iter().filter(|field| !SYSTEM_COLUMNS.contains(&field.name().to_lowercase().as_str()));
    users.map(|field| field.as_ref().clone().with_nullable(true)).collect()
}

impl Transaction<'_> {
    pub(crate) async fn ingest(&mut self, mut ingest: Ingest) -> Result<()> {
        let schema = ingest.schema.take().unwrap_or_else(|| self.scope.schema.clone());
        let (name, origin) = (TableName { schema, table: ingest.table.clone() }, std::mem::take(&mut ingest.origin));
        let sink = match &origin.snapshot {
            Some(snapshot) => match self.snapshot(&name, ingest, snapshot).await? {
                unchanged if unchanged.rows == 0 => return Ok(()),
                sink => sink,
            },
            None => self.take_batches(name, ingest, &origin).await?,
        };
        let (load, before) = (origin.load(&sink.table), self.row_count);
        self.append(sink).await?;
        load.filter(|_| self.row_count > before).map_or(Ok(()), |load| self.define(load))
    }

    async fn take_batches(&mut self, name: TableName, mut ingest: Ingest, origin: &Origin) -> Result<Sink> {
        if ingest.create_if_missing
            && self.job.principal.may_create_in(&name.schema)
            && self.definitions.current(&name).is_none()
        {
            let fields = ingest.columns.fields().iter().map(|field| from_client(field)).collect();
            let (id, fields) = (self.context.store().tables().new_id(), register_fields(&fields));
            let mut table = Table::register(id, name.clone(), &fields, Freshness::default())?;
            table.rules_mut().into_iter().for_each(|rules| rules.owner = self.owner());
            self.define(DefinitionChange::Create(Arc::new(table)))?;
            ingest.if_exists = IfExists::Append;
        }
        let table = self.register(&name)?;
        match ingest.if_exists {
            IfExists::Append => {}
            IfExists::Fail => {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("The register {name} already exists. Append to it instead."),
                ));
            }
            IfExists::Replace => {
                return Err(Error::invalid(format!(
                    "{name} is a register and keeps every row, so replacing it is refused. Append to it, or DROP TABLE first."
                )));
            }
        }
        // The commit checks this again. Here it spares the client its upload.
        origin.load(&table).map_or(Ok(()), |load| self.definitions.check(&load))?;
        let columns: Vec<&str> = table.user_columns().iter().map(|column| column.name.as_str()).collect();
        let incoming: Vec<&str> = ingest.columns.fields().iter().map(|field| field.name().as_str()).collect();
        let matches = match_columns(&name, &columns, &incoming)?;

        let mut sink = self.sink(table.clone(), matches.iter().flatten().copied().collect())?;
        while let Some(batch) = ingest.batches.try_next().await? {
            ingest.check_columns(&batch)?;
            let kept = batch.columns().iter().zip(&matches).filter(|(_, target)| target.is_some());
            let columns = kept.map(|(column, _)| cast(column, &with_plain_bytes(column.data_type())));
            sink.push(&columns.collect::<Result<Vec<ArrayRef>, _>>()?, batch.num_rows()).await?;
        }
        Ok(sink)
    }
}

//! Gives a column a type that its stored values do not have.
//!
//! The values go to a new field, which each file gains. It keeps the old field too, for earlier points.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::concat;

use super::data_file::DataFile;
use super::event_ids::hash::hash_rows;
use super::event_ids::run::{IdRun, merge_if_due};
use super::output::Output;
use super::publish::RegisterContext;
use super::rewrite::{Draft, Purpose};
use super::written::file_rows;
use super::{Register, memory_schema};
use crate::log::chain::Chunk;
use crate::model::batch::relabel;
use crate::model::column::{Column, query_schema};
use crate::model::error::Result;
use crate::model::evolve::read_column;
use crate::model::ids::CommitId;
use crate::model::table::{EventId, Table};

/// Makes the values of a new column, in its type, from rows as a query sees them.
pub type Convert = Arc<dyn Fn(&RecordBatch) -> Result<ArrayRef> + Send + Sync>;

/// One column's change of type.
#[derive(Clone)]
pub struct Conversion {
    /// The definition whose rows `convert` takes.
    pub before: Arc<Table>,
    pub after: Arc<Table>,
    pub column: Column,
    pub convert: Convert,
}

impl Conversion {
    /// `batch` has the columns of `written`.
    fn apply(&self, written: &Table, batch: &RecordBatch) -> Result<ArrayRef> {
        let (schema, rows) = (query_schema(&self.before.columns), batch.num_rows());
        let columns = self.before.columns.iter().zip(schema.fields()).map(|(column, field)| {
            read_column(written, column, (field.data_type(), rows), |place| Ok(batch.column(place).clone()))
        });
        (self.convert)(&relabel(&columns.collect::<Result<Vec<_>>>()?, &schema, rows)?)
    }

    /// A reverted row must not stand in the way of the type that the others fit, so it gets NULL if it has to.
    fn apply_to_reverted(&self, written: &Table, batch: &RecordBatch) -> Result<ArrayRef> {
        let (rows, half) = (batch.num_rows(), batch.num_rows() / 2);
        match self.apply(written, batch) {
            Err(error) if !self.column.nullable => {
                Err(error.context("In a row that was reverted, which earlier points keep"))
            }
            Err(_) if rows <= 1 => Ok(new_null_array(&self.column.kind.arrow(), rows)),
            Err(_) => {
                let [one, other] = [(0, half), (half, rows - half)]
                    .map(|(start, count)| self.apply_to_reverted(written, &batch.slice(start, count)));
                Ok(concat(&[&one?, &other?])?)
            }
            converted => converted,
        }
    }
}

impl Register {
    /// The event ids of `files`, each with the hash of its values under `table`, so that a retry still is a repeat.
    fn hash_again(
        &self,
        files: &[&Arc<DataFile>],
        (table, id): (&Table, &EventId),
        context: &RegisterContext,
    ) -> Result<Arc<IdRun>> {
        let (mut runs, mut fresh) = (Vec::new(), BTreeSet::new());
        for file in files {
            let written = self.definition_of(file)?;
            for batch in file_rows(file, &written)? {
                let batch = batch?;
                let columns = table.user_columns().iter().map(|column| {
                    let shape = (&column.kind.arrow(), batch.num_rows());
                    read_column(&written, column, shape, |place| Ok(batch.column(place).clone()))
                });
                let probes = hash_rows(table, id, &columns.collect::<Result<Vec<_>>>()?, &[])?;
                fresh.extend(probes.iter().map(|probe| probe.entry));
                if fresh.len() > context.limits.pending_ids_max {
                    let sorted = Vec::from_iter(std::mem::take(&mut fresh));
                    runs = merge_if_due(&context.folder, &runs, (CommitId::LATEST, sorted))?;
                }
            }
        }
        IdRun::join(&context.folder, &runs, Vec::from_iter(fresh))
    }

    /// All rows must be published. `chunks` are theirs, in order. It blocks.
    pub(crate) fn draft_conversion(
        self: &Arc<Self>,
        conversions: &[Conversion],
        chunks: &[Chunk],
        context: &RegisterContext,
    ) -> Result<Draft> {
        let mut draft = Draft { purpose: Purpose::Conversion, removed: self.files().to_vec(), ..Draft::default() };
        let counts = self.contents.lock().counts_at(CommitId::LATEST);
        for file in &draft.removed {
            let apply = if counts(file) { Conversion::apply } else { Conversion::apply_to_reverted };
            let (written, mut converted) = (self.definition_of(file)?, file.summary.converted.clone());
            let mut batches: Box<dyn Iterator<Item = Result<RecordBatch>>> = Box::new(file_rows(file, &written)?);
            let mut table = written;
            for conversion in conversions {
                // The old column has the name, and only the stored name counts here.
                let column = Column { name: conversion.column.stored_name.clone(), ..conversion.column.clone() };
                let wider = Arc::new(table.with_columns(std::slice::from_ref(&column)));
                let (schema, before) = (memory_schema(&wider.columns), std::mem::replace(&mut table, wider));
                batches = Box::new(batches.map(move |batch| {
                    let (batch, end) = (batch?, before.user_columns().len());
                    let mut columns = batch.columns().to_vec();
                    columns.insert(end, apply(conversion, &before, &batch)?);
                    Ok(relabel(&columns, &schema, batch.num_rows())?)
                }));
                converted.push(column);
            }
            draft.added.extend(Output::new(context, self)?.write_rows((&table, &converted), batches)?);
        }
        if let Some(Conversion { after, .. }) = conversions.last()
            && let Some(id) = after.event_id()
        {
            let files: Vec<_> = draft.added.iter().filter(|file| counts(file)).collect();
            draft.hashed_again = Some(self.hash_again(&files, (after, id), context)?);
        }
        self.digest_again(&mut draft, chunks).map(|()| draft)
    }
}

//! The rows of one row group, or of one batch of the tail. A column is decoded when it is first needed, in the type
//! that it was written with, and only the rows that are asked for are fitted to the type that is wanted.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal64Type, Int64Type};

use super::file::OpenFile;
use crate::model::column::{COMMIT, Column, RECORDED_AT};
use crate::model::error::Result;
use crate::model::evolve::adapt;
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::parquet::encoding::dictionary::Coded;
use crate::register::{commit_column, time_column};

/// A batch may keep this much text alive that is not its own.
const FOREIGN_TEXT_BYTES_MAX: usize = 4 << 10;

enum Origin {
    Batch(RecordBatch),
    File(Arc<OpenFile>, usize),
}

#[derive(Default)]
enum Decoded {
    #[default]
    Untried,
    /// It has no dictionary, and its values have not been needed yet.
    Uncoded,
    Coded(Coded),
    /// The decoded values, and the row of the group at which they begin.
    Plain(ArrayRef, u32),
}

pub(super) struct Group {
    origin: Origin,
    written: Arc<Table>,
    table: Arc<Table>,
    rows: usize,
    /// For each column of `table`.
    decoded: Vec<Decoded>,
}

fn fit(values: &ArrayRef, stored: &Column, wanted: &Column) -> Result<ArrayRef> {
    let field = wanted.query_field();
    match values.data_type() == field.data_type() && stored.kind == wanted.kind {
        true => Ok(values.clone()),
        false => Ok(cast(&adapt(values, stored, wanted, field.data_type())?, field.data_type())?),
    }
}

impl Group {
    pub(super) fn of_file(file: Arc<OpenFile>, group: usize, table: Arc<Table>) -> Self {
        let (written, rows) = (file.written.clone(), file.rows(group));
        Self::new(Origin::File(file, group), written, table, rows)
    }

    pub(super) fn of_batch(batch: RecordBatch, written: Arc<Table>, table: Arc<Table>) -> Self {
        let rows = batch.num_rows();
        Self::new(Origin::Batch(batch), written, table, rows)
    }

    fn new(origin: Origin, written: Arc<Table>, table: Arc<Table>, rows: usize) -> Self {
        Self { origin, written, decoded: table.columns.iter().map(|_| Decoded::default()).collect(), table, rows }
    }

    /// How many rows belong to `commit` or before. They come first.
    pub(super) fn rows_through(&self, commit: CommitId) -> Result<usize> {
        match &self.origin {
            Origin::File(file, group) if file.goes_past(*group, commit) => {
                let commits =
                    file.plain(*group, &self.written.columns[self.written.user_columns().len()], 0..self.rows)?;
                Ok(commits.as_primitive::<Int64Type>().values().partition_point(|own| *own <= commit.0))
            }
            _ => Ok(self.rows),
        }
    }

    /// `None` if the column was added later.
    fn stored_place(&self, place: usize) -> Option<usize> {
        self.written.columns.iter().position(|own| own.id == self.table.columns[place].id)
    }

    fn begin(&self, place: usize) -> Result<Decoded> {
        let (wanted, constant) =
            (&self.table.columns[place], |value| Ok(Decoded::Coded(Coded::constant(value, self.rows))));
        let Some(stored) = self.stored_place(place) else {
            return constant(new_null_array(wanted.query_field().data_type(), 1));
        };
        let (file, group) = match &self.origin {
            Origin::Batch(batch) => return Ok(Decoded::Plain(batch.column(stored).clone(), 0)),
            Origin::File(file, group) => (file, *group),
        };
        let (summary, stored) = (&file.data.summary, &self.written.columns[stored]);
        match (summary.staged_at, stored.name.as_str()) {
            (Some(_), COMMIT) => constant(commit_column(summary.first.commit, 1)),
            (Some(time), RECORDED_AT) => constant(time_column(time, 1)),
            _ => Ok(match file.coded(group, stored)? {
                Some(mut coded) => {
                    coded.dictionary = fit(&coded.dictionary, stored, wanted)?;
                    Decoded::Coded(coded)
                }
                None => Decoded::Uncoded,
            }),
        }
    }

    pub(super) fn coded(&mut self, place: usize) -> Result<Option<&Coded>> {
        if let Decoded::Untried = self.decoded[place] {
            self.decoded[place] = self.begin(place)?;
        }
        Ok(if let Decoded::Coded(coded) = &self.decoded[place] { Some(coded) } else { None })
    }

    /// The values of a part of `rows`, which are in order, for a condition. Later calls may ask for no rows outside `rows`.
    pub(super) fn values(&mut self, place: usize, rows: &[u32], part: Range<usize>) -> Result<ArrayRef> {
        self.gather(place, rows, part, true)
    }

    fn gather(&mut self, place: usize, rows: &[u32], part: Range<usize>, may_share: bool) -> Result<ArrayRef> {
        if let Some(coded) = self.coded(place)? {
            return Ok(coded.take(&rows[part])?);
        }
        let wanted = &self.table.columns[place];
        let stored = self.written.column_by_id(wanted.id).unwrap_or(wanted);
        let (first, last) = (rows.first().copied().unwrap_or(0), rows.last().copied().unwrap_or(0));
        if let (Decoded::Uncoded, Origin::File(file, group)) = (&self.decoded[place], &self.origin) {
            self.decoded[place] = Decoded::Plain(file.plain(*group, stored, first as usize..last as usize + 1)?, first);
        }
        match &self.decoded[place] {
            Decoded::Plain(values, first)
                if may_share
                    && values.data_type() == wanted.query_field().data_type()
                    && stored.kind == wanted.kind
                    && is_unbroken(&rows[part.clone()]) =>
            {
                Ok(values.slice((rows[part.start] - first) as usize, part.len()))
            }
            Decoded::Plain(values, first) => fit(&take_plain(values, *first, &rows[part])?, stored, wanted),
            _ => Err(crate::model::error::Error::internal("A scan has lost a column.")),
        }
    }

    /// Like `values`, for a batch that outlives the group. It avoids sharing the group's buffers, since joins and sorts
    /// count all the memory that a batch keeps alive.
    pub(super) fn output(&mut self, place: usize, rows: &[u32], part: Range<usize>) -> Result<ArrayRef> {
        let values = self.gather(place, rows, part, false)?;
        let Some(text) = values.as_string_view_opt() else { return Ok(values) };
        let held: usize = text.data_buffers().iter().map(|buffer| buffer.capacity()).sum();
        Ok(if held > FOREIGN_TEXT_BYTES_MAX && held > text.total_buffer_bytes_used() {
            Arc::new(text.gc())
        } else {
            values
        })
    }
}

fn is_unbroken(rows: &[u32]) -> bool {
    rows.first().zip(rows.last()).is_some_and(|(first, last)| (last - first) as usize + 1 == rows.len())
}

fn take_plain(values: &ArrayRef, first: u32, rows: &[u32]) -> Result<ArrayRef> {
    let places = rows.iter().map(|row| row - first);
    let DataType::Decimal64(precision, scale) = *values.data_type() else {
        return Ok(take(values, &UInt32Array::from_iter_values(places), None)?);
    };
    // Decimals are widened to 128 bits as they are picked, which spares a second pass.
    let narrow = values.as_primitive::<Decimal64Type>().values();
    let nulls =
        values.nulls().map(|valid| places.clone().map(|place| valid.is_valid(place as usize)).collect::<NullBuffer>());
    let wide: Vec<i128> = places.map(|place| narrow[place as usize].into()).collect();
    Ok(Arc::new(Decimal128Array::new(wide.into(), nulls).with_data_type(DataType::Decimal128(precision, scale))))
}

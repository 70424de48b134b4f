//! The least and greatest values of files and row groups, for pruning and for estimates.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Column as Named, ColumnStatistics, ScalarValue, Statistics};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;

use super::RegisterScan;
use super::file::OpenFile;
use crate::model::column::Column;
use crate::model::error::Result;
use crate::model::table::Table;
use crate::register::Piece;
use crate::register::data_file::DataFile;

/// A column's statistics in a file. They are unknown if its type has changed since the file was written.
fn statistics_in(data: &DataFile, written: &Table, column: &Column) -> ColumnStatistics {
    match written.column_by_id(column.id) {
        Some(own) if own.kind == column.kind => data.summary.statistics(column),
        _ => ColumnStatistics::new_unknown(),
    }
}

impl RegisterScan {
    /// The statistics of `pieces`. Those of columns are exact only if all the rows are in files that hold no later commit.
    pub(super) fn statistics_of(&self, pieces: &[Piece], places: &[usize]) -> Result<Statistics> {
        let (mut each, mut is_all_known) = (Vec::new(), true);
        for piece in pieces {
            let Piece::File(data) = piece else {
                is_all_known = false;
                continue;
            };
            let written = self.register.definition_of(data)?;
            let columns = places.iter().map(|place| statistics_in(data, &written, &self.table.columns[*place]));
            each.push(Statistics {
                num_rows: Precision::Absent,
                total_byte_size: Precision::Absent,
                column_statistics: columns.collect(),
            });
        }
        let all = Statistics::try_merge_iter(&each, &self.schema.project(places)?)?;
        let rows = Precision::Exact(pieces.iter().map(Piece::rows).sum());
        Ok(match pieces.iter().all(|piece| piece.last().commit <= self.at) {
            true if is_all_known => all.with_num_rows(rows),
            true => all.to_inexact().with_num_rows(rows),
            false => all.with_num_rows(rows).to_inexact(),
        })
    }
}

pub(super) struct FileBounds<'a> {
    pub data: &'a DataFile,
    pub written: &'a Table,
    pub table: &'a Table,
}

impl FileBounds<'_> {
    fn of(&self, column: &Named) -> Option<ColumnStatistics> {
        Some(statistics_in(self.data, self.written, &self.table.columns[self.table.column_index(&column.name)?]))
    }
}

/// A bound that is not exact is wider than the values, so it serves as well.
impl PruningStatistics for FileBounds<'_> {
    fn min_values(&self, column: &Named) -> Option<ArrayRef> {
        self.of(column)?.min_value.get_value()?.to_array().ok()
    }

    fn max_values(&self, column: &Named) -> Option<ArrayRef> {
        self.of(column)?.max_value.get_value()?.to_array().ok()
    }

    fn num_containers(&self) -> usize {
        1
    }

    fn null_counts(&self, column: &Named) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_value(*self.of(column)?.null_count.get_value()? as u64, 1)))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_value(self.data.summary.rows, 1)))
    }

    fn contained(&self, _: &Named, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

pub(super) struct GroupBounds<'a> {
    pub file: &'a OpenFile,
    pub table: &'a Table,
}

impl GroupBounds<'_> {
    fn convert(
        &self,
        column: &Named,
        convert: impl FnOnce(StatisticsConverter, &[RowGroupMetaData]) -> Result<ArrayRef, ParquetError>,
    ) -> Option<ArrayRef> {
        let wanted = &self.table.columns[self.table.column_index(&column.name)?];
        let stored = self.file.written.column_by_id(wanted.id).filter(|stored| !stored.kind.is_nested())?;
        let converter =
            StatisticsConverter::try_new(&stored.stored_name, &self.file.footer.stored, self.file.parquet_schema());
        convert(converter.ok()?.with_missing_null_counts_as_zero(false), self.file.groups()).ok()
    }
}

impl PruningStatistics for GroupBounds<'_> {
    fn min_values(&self, column: &Named) -> Option<ArrayRef> {
        self.convert(column, |converter, groups| converter.row_group_mins(groups))
    }

    fn max_values(&self, column: &Named) -> Option<ArrayRef> {
        self.convert(column, |converter, groups| converter.row_group_maxes(groups))
    }

    fn num_containers(&self) -> usize {
        self.file.groups().len()
    }

    fn null_counts(&self, column: &Named) -> Option<ArrayRef> {
        self.convert(column, |converter, groups| Ok(Arc::new(converter.row_group_null_counts(groups)?)))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(
            self.file.groups().iter().map(|group| group.num_rows().unsigned_abs()),
        )))
    }

    fn contained(&self, _: &Named, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

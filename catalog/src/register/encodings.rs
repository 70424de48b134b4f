//! Chooses how each column of a row group is encoded, from a sample of its values.
//!
//! Parquet's default is a dictionary until that has a megabyte. For ids and amounts, such a dictionary is larger than
//! the differences between the values, and several times slower to write and to read.

use std::collections::HashSet;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, SortField};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::WriterPropertiesBuilder;

use crate::parquet_writer::column_path;

const SAMPLE_ROWS: usize = 1024;
/// A sample has so many repeats if the column has about 5,000 distinct values, and so many if it has about 40,000.
const NUMBER_REPEATS_MIN: usize = 100;
const OTHER_REPEATS_MIN: usize = 12;

pub(super) fn choose(
    mut properties: WriterPropertiesBuilder,
    batches: &[RecordBatch],
) -> Result<WriterPropertiesBuilder, ArrowError> {
    let stride = batches.iter().map(RecordBatch::num_rows).sum::<usize>() / SAMPLE_ROWS;
    let Some(first) = batches.first().filter(|_| stride > 1) else { return Ok(properties) };
    let (mut picks, mut batch, mut passed) = (Vec::new(), 0, 0);
    // Unevenly, so that values which come in cycles show as they are.
    for row in (0..SAMPLE_ROWS).map(|step| step * stride + step * step * 7919 % stride) {
        while row >= passed + batches[batch].num_rows() {
            (passed, batch) = (passed + batches[batch].num_rows(), batch + 1);
        }
        picks.push((batch, row - passed));
    }
    for (place, field) in
        first.schema_ref().fields().iter().enumerate().filter(|(_, field)| !field.data_type().is_nested())
    {
        let (kind, path) = (field.data_type(), column_path(field.name()));
        let sample = interleave(&batches.iter().map(|batch| batch.column(place).as_ref()).collect::<Vec<_>>(), &picks)?;
        let rows =
            RowConverter::new(vec![SortField::new(kind.clone())])?.convert_columns(std::slice::from_ref(&sample))?;
        let values = rows.iter().enumerate().filter(|(row, _)| sample.is_valid(*row)).map(|(_, value)| value.data());
        let repeats = SAMPLE_ROWS - sample.null_count() - values.collect::<HashSet<_>>().len();
        let is_whole_number = kind.is_integer()
            || kind.is_temporal()
            || matches!(kind, DataType::Decimal128(..=DECIMAL64_MAX_PRECISION, _));
        if is_whole_number && repeats < NUMBER_REPEATS_MIN {
            properties = properties
                .set_column_dictionary_enabled(path.clone(), false)
                .set_column_encoding(path.clone(), Encoding::DELTA_BINARY_PACKED)
                .set_column_compression(path, Compression::UNCOMPRESSED);
        } else if repeats < OTHER_REPEATS_MIN {
            properties = properties.set_column_dictionary_enabled(path, false);
        }
    }
    Ok(properties)
}

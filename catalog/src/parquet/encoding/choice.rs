//! Chooses how a column of a row group is encoded, from a sample of its values.
//!
//! Parquet's default is a dictionary until that has a megabyte. For ids and amounts, such a dictionary is larger than
//! the differences between the values, and several times slower to write and to read.
//!
//! Parquet's default builds dictionaries of ids and amounts too, which are larger and slower.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef};
use arrow::compute::interleave;
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, SortField};

const SAMPLE_ROWS: usize = 1024;
/// A sample has so many repeats if the column has about 5,000 distinct values, and so many if it has about 40,000.
const NUMBER_REPEATS_MIN: usize = 100;
const OTHER_REPEATS_MIN: usize = 12;

/// Which encoding a column is written with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Choice {
    Dictionary,
    Differences,
    Plain,
}

/// `None` if the column is nested, or has too few rows for the choice to matter.
pub(crate) fn choose(parts: &[&ArrayRef]) -> Result<Option<Choice>, ArrowError> {
    let stride = parts.iter().map(|part| part.len()).sum::<usize>() / SAMPLE_ROWS;
    let Some(kind) = parts.first().map(|part| part.data_type()).filter(|kind| stride > 1 && !kind.is_nested()) else {
        return Ok(None);
    };
    let (mut picks, mut part, mut passed) = (Vec::new(), 0, 0);
    // Unevenly, so that values which come in cycles show as they are.
    for row in (0..SAMPLE_ROWS).map(|step| step * stride + step * step * 7919 % stride) {
        while row >= passed + parts[part].len() {
            (passed, part) = (passed + parts[part].len(), part + 1);
        }
        picks.push((part, row - passed));
    }
    let sample = interleave(&parts.iter().map(|part| part.as_ref()).collect::<Vec<_>>(), &picks)?;
    let rows = RowConverter::new(vec![SortField::new(kind.clone())])?.convert_columns(std::slice::from_ref(&sample))?;
    let values = rows.iter().enumerate().filter(|(row, _)| sample.is_valid(*row)).map(|(_, value)| value.data());
    let repeats = SAMPLE_ROWS - sample.null_count() - values.collect::<HashSet<_>>().len();
    let is_whole_number =
        kind.is_integer() || kind.is_temporal() || matches!(kind, DataType::Decimal128(..=DECIMAL64_MAX_PRECISION, _));
    Ok(Some(match repeats {
        ..NUMBER_REPEATS_MIN if is_whole_number => Choice::Differences,
        ..OTHER_REPEATS_MIN => Choice::Plain,
        _ => Choice::Dictionary,
    }))
}

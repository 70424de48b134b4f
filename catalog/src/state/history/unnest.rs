//! A row for each element of a list.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, SchemaRef};

use crate::model::batch::relabel;
use crate::model::error::Result;

/// The lists at `places` become their elements, side by side. Also gives the row that each new one comes from.
pub(super) fn unnest(rows: &RecordBatch, places: &[usize], schema: &SchemaRef) -> Result<(RecordBatch, UInt32Array)> {
    let as_list = |place: &usize| cast(rows.column(*place), &DataType::List(schema.fields()[*place].clone()));
    let lists = places.iter().map(as_list).collect::<Result<Vec<_>, _>>()?;
    let length = |lists: &ArrayRef, row| if lists.is_valid(row) { lists.as_list::<i32>().value_length(row) } else { 0 };
    let (mut parents, mut offsets) = (Vec::new(), Vec::new());
    for row in 0..rows.num_rows() {
        let count = lists.iter().map(|lists| length(lists, row)).max().unwrap_or(0);
        parents.extend(std::iter::repeat_n(row as u32, count as usize));
        offsets.extend(0..count);
    }
    let parents = UInt32Array::from(parents);
    let column = |(place, values): (usize, &ArrayRef)| {
        let Some(own) = places.iter().position(|other| *other == place).map(|number| &lists[number]) else {
            return take(values, &parents, None);
        };
        let elements = parents.values().iter().zip(&offsets).map(|(row, offset)| {
            (*offset < length(own, *row as usize))
                .then(|| (own.as_list::<i32>().offsets()[*row as usize] + offset) as u64)
        });
        take(own.as_list::<i32>().values(), &elements.collect::<UInt64Array>(), None)
    };
    let columns = rows.columns().iter().enumerate().map(column).collect::<Result<Vec<_>, _>>()?;
    Ok((relabel(&columns, schema, parents.len())?, parents))
}

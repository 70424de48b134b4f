//! What every layer does with Arrow batches.

use std::ops::Range;

use arrow::array::{Array, AsArray, OffsetSizeTrait};
use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;

pub(crate) const SLICE_ROWS_MAX: usize = 8192;

/// The same values under `schema`, whose types may differ in form only, as strings do.
pub fn relabel(columns: &[ArrayRef], schema: &SchemaRef, rows: usize) -> Result<RecordBatch> {
    let columns = columns.iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)?)
}

fn span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

/// What some rows of an array would take as an array of their own. A text that several share counts for each.
fn value_bytes(values: &dyn Array, rows: Range<usize>) -> usize {
    let (count, offsets) = (rows.len(), rows.len() * size_of::<i32>());
    let viewed = |views: &[u128]| {
        let lengths = views[rows.clone()].iter().map(|view| *view as u32 as usize);
        count * size_of::<u128>() + lengths.filter(|length| *length > 12).sum::<usize>()
    };
    match values.data_type() {
        DataType::Utf8 => offsets + span(values.as_string::<i32>().value_offsets(), &rows).len(),
        DataType::Binary => offsets + span(values.as_binary::<i32>().value_offsets(), &rows).len(),
        DataType::LargeUtf8 => offsets + span(values.as_string::<i64>().value_offsets(), &rows).len(),
        DataType::LargeBinary => offsets + span(values.as_binary::<i64>().value_offsets(), &rows).len(),
        DataType::Utf8View => viewed(values.as_string_view().views()),
        DataType::BinaryView => viewed(values.as_binary_view().views()),
        DataType::List(_) => {
            let lists = values.as_list::<i32>();
            offsets + value_bytes(lists.values(), span(lists.value_offsets(), &rows))
        }
        DataType::Map(..) => {
            offsets + value_bytes(values.as_map().entries(), span(values.as_map().value_offsets(), &rows))
        }
        DataType::Struct(_) => values.as_struct().columns().iter().map(|field| value_bytes(field, rows.clone())).sum(),
        DataType::Boolean | DataType::Null => count.div_ceil(8),
        other => {
            count
                * other
                    .primitive_width()
                    .unwrap_or_else(|| values.get_array_memory_size().div_ceil(values.len().max(1)))
        }
    }
}

pub(crate) fn rows_bytes(batch: &RecordBatch, rows: Range<usize>) -> usize {
    batch.columns().iter().map(|values| value_bytes(values, rows.clone())).sum()
}

/// The bytes that a batch's own rows take, even if it is a slice of something larger.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    rows_bytes(batch, 0..batch.num_rows())
}

/// A batch in pieces of up to `bytes`, or else of one row, however its rows differ in size.
pub fn slices(batch: &RecordBatch, bytes: usize) -> impl Iterator<Item = RecordBatch> + Send + use<> {
    let (batch, mut start, mut count) = (batch.clone(), 0, SLICE_ROWS_MAX);
    std::iter::from_fn(move || {
        count = (count * 2).min(SLICE_ROWS_MAX).min(batch.num_rows() - start);
        while let size @ 1.. = rows_bytes(&batch, start..start + count)
            && size > bytes
            && count > 1
        {
            count = (count * bytes / size).max(1);
        }
        start += count;
        (count > 0).then(|| batch.slice(start - count, count))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ListArray, StringArray};
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn slices_stay_small_however_the_rows_differ() {
        let texts = (0..3000).map(|row| "x".repeat(if row % 1000 < 990 { 1 } else { 900 * (row % 3) }));
        let batch = RecordBatch::try_from_iter([("", Arc::new(StringArray::from_iter_values(texts)) as _)]).unwrap();
        let parts: Vec<_> = slices(&batch, 1000).collect();
        assert!(parts.iter().all(|part| part.num_rows() == 1 || batch_bytes(part) <= 1000));
        assert_eq!(arrow::compute::concat_batches(batch.schema_ref(), &parts).unwrap(), batch);
    }

    #[test]
    fn a_slice_of_lists_counts_only_its_own_elements() {
        let lists =
            ListArray::from_iter_primitive::<Int64Type, _, _>([1, 1000].map(|length| Some(vec![Some(0); length])));
        assert_eq!(value_bytes(&lists.slice(0, 1), 0..1), 12);
    }
}

//! The rows that a read sent, to be crossed off as a second run gives them.

use std::collections::HashMap;

use arrow::array::{Array, AsArray, BooleanArray, Float64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::Result;

use super::digest::{RowHash, row_hashes};

/// Floats count as equal within this relative error, since a sum depends on the order of its terms, which varies with the
/// files.
const FLOAT_TOLERANCE: f64 = 1e-12;

type Floats = Vec<Option<f64>>;

pub(super) struct Sent {
    /// The floats of each sent row that is not crossed off yet, by the hash of the row's other columns.
    missing: HashMap<RowHash, Vec<Floats>>,
    has_loose_floats: bool,
}

fn is_close(one: &Floats, other: &Floats) -> bool {
    let is_close = |pair: (&Option<f64>, &Option<f64>)| match pair {
        (Some(a), Some(b)) if a.is_finite() && b.is_finite() => (a - b).abs() <= a.abs() * FLOAT_TOLERANCE,
        (Some(a), Some(b)) => a == b || (a.is_nan() && b.is_nan()),
        (a, b) => a == b,
    };
    one.len() == other.len() && one.iter().zip(other).all(is_close)
}

impl Sent {
    pub(super) fn new(batches: &[RecordBatch], has_loose_floats: bool) -> Result<Self> {
        let mut sent = Self { missing: HashMap::new(), has_loose_floats };
        for batch in batches {
            for (hash, floats) in sent.split(batch)? {
                sent.missing.entry(hash).or_default().push(floats);
            }
        }
        Ok(sent)
    }

    fn split(&self, batch: &RecordBatch) -> Result<Vec<(RowHash, Floats)>> {
        let is_loose = |place: &usize| self.has_loose_floats && batch.column(*place).data_type().is_floating();
        let (loose, exact): (Vec<usize>, Vec<usize>) = (0..batch.num_columns()).partition(is_loose);
        let loose =
            loose.iter().map(|place| Ok(cast(batch.column(*place), &DataType::Float64)?.as_primitive().clone()));
        let loose: Vec<Float64Array> = loose.collect::<Result<_>>()?;
        let floats = |row| loose.iter().map(|column| column.is_valid(row).then(|| column.value(row))).collect();
        Ok(row_hashes(&batch.project(&exact)?)?.into_iter().zip((0..batch.num_rows()).map(floats)).collect())
    }

    /// Says of each row whether it was one that was missing.
    pub(super) fn cross_off(&mut self, batch: &RecordBatch) -> Result<BooleanArray> {
        let rows = self.split(batch)?;
        let cross_off = |(hash, floats)| {
            let mut alike = self.missing.remove(&hash).unwrap_or_default();
            let found = alike.iter().rposition(|sent| is_close(sent, &floats)).map(|place| alike.swap_remove(place));
            self.missing.extend((!alike.is_empty()).then_some((hash, alike)));
            Some(found.is_some())
        };
        Ok(rows.into_iter().map(cross_off).collect())
    }

    pub(super) fn is_all_found(&self) -> bool {
        self.missing.is_empty()
    }
}

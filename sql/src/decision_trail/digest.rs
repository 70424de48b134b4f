//! A digest of rows that ignores their order, and how they were cut into batches.
//!
//! A row's hash is the BLAKE3 of its values as text. The digest hashes the sum of those, modulo 2^256.

use std::fmt::Write;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::model::error::Result;

pub(super) type RowHash = [u8; 32];

pub(super) fn row_hashes(batch: &RecordBatch) -> Result<Vec<RowHash>> {
    // Quoted, so that no text can be taken for NULL or for two elements of a list.
    let options = FormatOptions::new().with_null("NULL").with_quoted_strings(true);
    let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
    let (columns, mut text) = (columns.collect::<Result<Vec<_>, _>>()?, String::new());
    let hash = |row| {
        text.clear();
        for column in &columns {
            // This cannot fail: with these options, a value that cannot be formatted is written as its error message.
            let _ = writeln!(text, "{}", column.value(row));
        }
        *blake3::hash(text.as_bytes()).as_bytes()
    };
    Ok((0..batch.num_rows()).map(hash).collect())
}

#[derive(Clone, Copy, Default)]
pub(super) struct Digest {
    /// The low half, then the high.
    sum: [u128; 2],
    pub rows: usize,
}

impl Digest {
    pub(super) fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        for hash in row_hashes(batch)? {
            let halves = hash.as_chunks().0;
            let (low, carry) = self.sum[0].overflowing_add(u128::from_le_bytes(halves[0]));
            self.sum = [low, self.sum[1].wrapping_add(u128::from_le_bytes(halves[1])).wrapping_add(carry.into())];
        }
        self.rows += batch.num_rows();
        Ok(())
    }

    pub(super) fn text(&self) -> String {
        blake3::hash(self.sum.map(u128::to_le_bytes).as_flattened()).to_hex().to_string()
    }
}

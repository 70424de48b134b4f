//! The two encodings that most of a register's columns have in Parquet: a dictionary, and differences.
//!
//! The `parquet` crate frames and reads the pages, and does every other encoding. Its own code for these two goes a
//! value at a time. With the same encodings and Snappy it takes 2.5 times as long to write TPC-H's `lineitem`, and it hides
//! the codes, by which a scan judges a condition once for each distinct value.
//!
//! | Module | Job |
//! |---|---|
//! | `choice`, `values`, `chunk` | Choosing a column's encoding for one row group, and writing it so |
//! | `dictionary` | Reading a column as its codes |
//! | `runs`, `differences` | The bytes of `RLE` and of `DELTA_BINARY_PACKED` |

pub(crate) mod choice;
pub(crate) mod chunk;
pub(crate) mod dictionary;
pub(crate) mod differences;
mod runs;
mod values;

use arrow::buffer::BooleanBuffer;
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

fn malformed() -> ParquetError {
    ParquetError::General("a page is malformed".into())
}

/// Splits off bytes that follow their own length.
fn take_prefixed<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk().ok_or_else(malformed)?;
    *bytes = rest;
    bytes.split_off(..u32::from_le_bytes(*length) as usize).ok_or_else(malformed)
}

fn take_varint(bytes: &mut &[u8]) -> Result<u64> {
    let digits = bytes.iter().take(10).position(|byte| byte & 0x80 == 0).and_then(|last| bytes.split_off(..=last));
    Ok(digits.ok_or_else(malformed)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn put_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// A page of a column that is not nested.
struct DataPage<'a> {
    rows: usize,
    /// For each row, whether it has a value. `None` if all have.
    valid: Option<BooleanBuffer>,
    present: usize,
    values: &'a [u8],
}

impl<'a> DataPage<'a> {
    /// `None` if it has another form.
    fn of(page: &'a Page, wanted: Encoding, column: &ColumnDescriptor) -> Result<Option<Self>> {
        let Page::DataPage { buf, num_values, def_level_encoding: Encoding::RLE, .. } = page else { return Ok(None) };
        let (rows, mut values) = (*num_values as usize, &buf[..]);
        let valid =
            (column.max_def_level() > 0).then(|| runs::unpack_bits(take_prefixed(&mut values)?, rows)).transpose()?;
        let present = valid.as_ref().map_or(rows, BooleanBuffer::count_set_bits);
        Ok((page.encoding() == wanted).then_some(Self {
            rows,
            valid: valid.filter(|_| present < rows),
            present,
            values,
        }))
    }

    /// Moves the page's values, which are the last of `all`, to their rows, and gives `null` to the others.
    fn spread<T: Copy>(&self, all: &mut Vec<T>, null: T) {
        let Some(valid) = &self.valid else { return };
        let (start, mut left, mut end) = (all.len() - self.present, self.present, self.rows);
        all.resize(start + self.rows, null);
        let own = &mut all[start..];
        for (first, after) in Vec::from_iter(valid.set_slices()).into_iter().rev() {
            left -= after - first;
            own.copy_within(left..left + after - first, first);
            own[after..end].fill(null);
            end = first;
        }
        own[..end].fill(null);
    }
}

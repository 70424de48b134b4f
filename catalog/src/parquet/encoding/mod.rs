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
    /// For each row, 0 if it is NULL. Empty if the column cannot be.
    levels: Vec<u16>,
    present: usize,
    values: &'a [u8],
}

impl<'a> DataPage<'a> {
    /// `None` if it has another form.
    fn of(page: &'a Page, wanted: Encoding, column: &ColumnDescriptor) -> Result<Option<Self>> {
        let Page::DataPage { buf, num_values, def_level_encoding: Encoding::RLE, .. } = page else { return Ok(None) };
        let (rows, mut levels, mut values) = (*num_values as usize, Vec::new(), &buf[..]);
        if column.max_def_level() > 0 {
            runs::unpack(take_prefixed(&mut values)?, 1, rows, &mut levels)?;
        }
        let present = rows - levels.iter().filter(|level| **level == 0).count();
        Ok((page.encoding() == wanted).then_some(Self { rows, levels, present, values }))
    }
}

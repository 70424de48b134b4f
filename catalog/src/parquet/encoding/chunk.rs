//! Encodes one column of one row group, for a file to take in as it is.

use std::iter::repeat_n;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::compute::filter;
use arrow::datatypes::DataType;
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::choice::Choice;
use super::values::{Values, coded_text, numbers, plain_text, put_prefixed};
use super::{differences, runs};

const PAGE_ROWS: usize = 16_384;

/// `None` if the values are better left to the `parquet` crate.
pub(crate) fn encode_chunk(
    choice: Choice,
    column: &ColumnDescPtr,
    parts: &[&ArrayRef],
) -> Result<Option<(Bytes, ColumnCloseResult)>> {
    let nulls: u64 = parts.iter().map(|part| part.null_count() as u64).sum();
    let (mut levels, mut present) = (Vec::new(), Vec::new());
    for part in parts {
        match part.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(valid) => {
                levels.extend(valid.iter().map(u16::from));
                present.push(filter(part, &BooleanArray::new(valid.inner().clone(), None))?);
            }
            None => {
                levels.extend(repeat_n(1, if nulls > 0 { part.len() } else { 0 }));
                present.push((*part).clone());
            }
        }
    }
    let encoded = match (choice, column.physical_type(), present.first().map(|part| part.data_type())) {
        (Choice::Plain, _, Some(DataType::Utf8)) => plain_text(&present, Some(nulls)),
        (Choice::Plain, ..) => None,
        (_, physical @ (Type::INT32 | Type::INT64), _) => numbers(choice, &present, physical, Some(nulls)),
        (Choice::Dictionary, _, Some(DataType::Utf8)) => coded_text(&present, Some(nulls)),
        _ => None,
    };
    let rows = parts.iter().map(|part| part.len()).sum();
    encoded.map(|(values, statistics)| write(column, (rows, &levels), values, statistics)).transpose()
}

/// `levels` is empty if none of the rows is NULL.
fn write(
    column: &ColumnDescPtr,
    (rows, levels): (usize, &[u16]),
    values: Values,
    statistics: Statistics,
) -> Result<(Bytes, ColumnCloseResult)> {
    // Differences leave nothing to compress.
    let (compression, encodings) = match values {
        Values::Coded(..) => (Compression::SNAPPY, vec![Encoding::RLE_DICTIONARY, Encoding::PLAIN, Encoding::RLE]),
        Values::Text(_) => (Compression::SNAPPY, vec![Encoding::PLAIN, Encoding::RLE]),
        Values::Numbers(_) => (Compression::UNCOMPRESSED, vec![Encoding::DELTA_BINARY_PACKED, Encoding::RLE]),
    };
    let (mut sink, mut snappy, mut plain_bytes) = (TrackedWrite::new(Vec::new()), snap::raw::Encoder::new(), 0);
    let mut pages = SerializedPageWriter::new(&mut sink);
    let mut put = |bytes: &[u8], page: &dyn Fn(Bytes) -> Page| {
        let stored = match compression {
            Compression::SNAPPY => snappy.compress_vec(bytes).map_err(|cause| ParquetError::External(cause.into()))?,
            _ => bytes.to_vec(),
        };
        pages
            .write_page(CompressedPage::new(page(stored.into()), bytes.len()))
            .inspect(|written| plain_bytes += written.uncompressed_size)
    };
    let (mut data_offset, mut index, mut done, mut bytes) = (0, OffsetIndexBuilder::new(), 0, Vec::new());
    if let Values::Coded(_, dictionary, count) = &values {
        let page =
            |buf| Page::DictionaryPage { buf, num_values: *count as u32, encoding: Encoding::PLAIN, is_sorted: false };
        data_offset = put(dictionary, &page)?.bytes_written as i64;
    }
    for first in (0..rows).step_by(PAGE_ROWS) {
        let count = PAGE_ROWS.min(rows - first);
        let levels = levels.get(first..first + count);
        bytes.clear();
        if column.max_def_level() > 0 {
            match levels {
                Some(levels) => runs::pack(levels, 1, &mut bytes),
                None => runs::repeat(1, count, 1, &mut bytes),
            }
            bytes.splice(..0, (bytes.len() as u32).to_le_bytes());
        }
        let own = done..done + levels.map_or(count, |levels| levels.iter().filter(|level| **level != 0).count());
        done = own.end;
        match &values {
            Values::Coded(codes, _, count) => {
                let width = count.next_power_of_two().ilog2().max(1);
                bytes.push(width as u8);
                runs::pack(&codes[own], width as usize, &mut bytes);
            }
            Values::Text(text) => text[own].iter().for_each(|value| put_prefixed(&mut bytes, value)),
            Values::Numbers(numbers) => differences::pack(&numbers[own], column.physical_type(), &mut bytes),
        }
        let written = put(&bytes, &|buf| Page::DataPage {
            buf,
            num_values: count as u32,
            encoding: encodings[0],
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        index.append_row_count(count as i64);
        index.append_offset_and_size(written.offset as i64, written.compressed_size as i32);
    }
    pages.close()?;
    let bytes = sink.into_inner()?;
    let metadata = ColumnChunkMetaData::builder(column.clone())
        .set_compression(compression)
        .set_encodings(encodings)
        .set_num_values(rows as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(plain_bytes as i64)
        .set_dictionary_page_offset((data_offset > 0).then_some(0))
        .set_data_page_offset(data_offset)
        .set_statistics(statistics)
        .build()?;
    let (bytes_written, rows_written, offset_index) = (bytes.len() as u64, rows as u64, Some(index.build()));
    Ok((
        bytes.into(),
        ColumnCloseResult {
            bytes_written,
            rows_written,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index,
        },
    ))
}

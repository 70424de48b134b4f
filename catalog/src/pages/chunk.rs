//! Encodes one column of one row group, for a file to take in as it is.

use std::hash::Hash;
use std::iter::repeat_n;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::filter;
use arrow::datatypes::{DataType, Decimal128Type};
use bytes::Bytes;
use datafusion::common::HashMap;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::dictionary::CODES;
use super::{Choice, differences, runs};

const PAGE_ROWS: usize = 16_384;
const DICTIONARY_BYTES_MAX: usize = 1 << 20;
/// The crate shortens longer bounds, and is left to do so.
const BOUND_BYTES_MAX: usize = 64;

/// Of the rows that are not NULL.
enum Values {
    /// With the dictionary's page, and its length.
    Coded(Vec<u16>, Vec<u8>, usize),
    Numbers(Vec<i64>),
}

/// `None` if the values are better left to the `parquet` crate.
pub(crate) fn encode_chunk(
    choice: Choice,
    column: &ColumnDescPtr,
    parts: &[&ArrayRef],
) -> Result<Option<(Bytes, ColumnCloseResult)>> {
    let (mut levels, mut present) = (Vec::new(), Vec::new());
    for part in parts {
        match part.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(valid) => {
                levels.extend(valid.iter().map(u16::from));
                present.push(filter(part, &BooleanArray::new(valid.inner().clone(), None))?);
            }
            None => {
                levels.extend(repeat_n(1, part.len()));
                present.push((*part).clone());
            }
        }
    }
    let nulls = Some(parts.iter().map(|part| part.null_count() as u64).sum());
    let encoded = match (choice, column.physical_type(), present.first().map(|part| part.data_type())) {
        (Choice::Plain, ..) => None,
        (_, physical @ (Type::INT32 | Type::INT64), _) => numbers(choice, &present, physical, nulls),
        (Choice::Dictionary, _, Some(DataType::Utf8)) => text(&present, nulls),
        _ => None,
    };
    encoded.map(|(values, statistics)| write(column, &levels, values, statistics)).transpose()
}

/// Each value's code, and the values by their codes. `None` if there are too many.
fn intern<T: Copy + Eq + Hash>(values: impl Iterator<Item = T>, count: usize) -> Option<(Vec<u16>, Vec<T>)> {
    let (mut known, mut codes, mut distinct) = (HashMap::<T, u16>::default(), Vec::with_capacity(count), Vec::new());
    values.for_each(|value| {
        codes.push(known.get(&value).copied().unwrap_or_else(|| {
            // Beyond the last code it only runs to the end.
            let code = distinct.len() as u16;
            if distinct.len() < CODES {
                distinct.push(value);
                known.insert(value, code);
            }
            code
        }));
    });
    (distinct.len() < CODES).then_some((codes, distinct))
}

/// The same with no hashing, for values from `least` on that span no more than there are codes.
fn intern_near(values: &[i64], least: i64, span: usize) -> (Vec<u16>, Vec<i64>) {
    let (mut known, mut distinct) = (vec![u16::MAX; span], Vec::new());
    let codes = values.iter().map(|value| {
        let code = &mut known[value.abs_diff(least) as usize];
        if *code == u16::MAX {
            *code = distinct.len() as u16;
            distinct.push(*value);
        }
        *code
    });
    (codes.collect(), distinct)
}

fn numbers(choice: Choice, parts: &[ArrayRef], physical: Type, nulls: Option<u64>) -> Option<(Values, Statistics)> {
    let mut values: Vec<i64> = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    for part in parts {
        let data = part.to_data();
        match part.data_type().primitive_width()? {
            4 => values.extend(data.buffer::<i32>(0)[..part.len()].iter().map(|value| i64::from(*value))),
            8 => values.extend_from_slice(&data.buffer(0)[..part.len()]),
            _ => values.extend(part.as_primitive_opt::<Decimal128Type>()?.values().iter().map(|value| *value as i64)),
        }
    }
    let first = *values.first()?;
    let (least, greatest) =
        values.iter().fold((first, first), |(least, greatest), value| (least.min(*value), greatest.max(*value)));
    let (statistics, width) = match physical {
        Type::INT32 => (Statistics::int32(Some(least as i32), Some(greatest as i32), None, nulls, false), 4),
        _ => (Statistics::int64(Some(least), Some(greatest), None, nulls, false), 8),
    };
    let interned = match greatest.abs_diff(least) {
        _ if choice == Choice::Differences => None,
        span if span < u64::from(u16::MAX) => Some(intern_near(&values, least, span as usize + 1)),
        _ => intern(values.iter().copied(), values.len()),
    };
    let coded = interned.map(|(codes, distinct)| {
        Values::Coded(
            codes,
            distinct.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect(),
            distinct.len(),
        )
    });
    Some((coded.unwrap_or(Values::Numbers(values)), statistics))
}

fn text(parts: &[ArrayRef], nulls: Option<u64>) -> Option<(Values, Statistics)> {
    let values = parts
        .iter()
        .map(|part| part.as_string::<i32>())
        .flat_map(|part| (0..part.len()).map(|row| part.value(row).as_bytes()));
    let (codes, distinct) = intern(values, parts.iter().map(|part| part.len()).sum())?;
    let bound = |bound: Option<&&[u8]>| {
        bound.filter(|bound| bound.len() <= BOUND_BYTES_MAX).map(|bound| Some(bound.to_vec().into()))
    };
    let statistics =
        Statistics::byte_array(bound(distinct.iter().min())?, bound(distinct.iter().max())?, None, nulls, false);
    let mut page = Vec::new();
    for value in &distinct {
        page.extend((value.len() as u32).to_le_bytes());
        page.extend_from_slice(value);
    }
    (page.len() <= DICTIONARY_BYTES_MAX).then_some((Values::Coded(codes, page, distinct.len()), statistics))
}

fn write(
    column: &ColumnDescPtr,
    levels: &[u16],
    values: Values,
    statistics: Statistics,
) -> Result<(Bytes, ColumnCloseResult)> {
    // Differences leave nothing to compress.
    let (compression, encodings) = match values {
        Values::Coded(..) => (Compression::SNAPPY, vec![Encoding::RLE_DICTIONARY, Encoding::PLAIN, Encoding::RLE]),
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
    for levels in levels.chunks(PAGE_ROWS) {
        bytes.clear();
        if column.max_def_level() > 0 {
            runs::pack(levels, 1, &mut bytes);
            bytes.splice(..0, (bytes.len() as u32).to_le_bytes());
        }
        let own = done..done + levels.iter().filter(|level| **level != 0).count();
        done = own.end;
        match &values {
            Values::Coded(codes, _, count) => {
                let width = count.next_power_of_two().ilog2().max(1);
                bytes.push(width as u8);
                runs::pack(&codes[own], width as usize, &mut bytes);
            }
            Values::Numbers(numbers) => differences::pack(&numbers[own], column.physical_type(), &mut bytes),
        }
        let written = put(&bytes, &|buf| Page::DataPage {
            buf,
            num_values: levels.len() as u32,
            encoding: encodings[0],
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        index.append_row_count(levels.len() as i64);
        index.append_offset_and_size(written.offset as i64, written.compressed_size as i32);
    }
    pages.close()?;
    let bytes = sink.into_inner()?;
    let metadata = ColumnChunkMetaData::builder(column.clone())
        .set_compression(compression)
        .set_encodings(encodings)
        .set_num_values(levels.len() as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(plain_bytes as i64)
        .set_dictionary_page_offset((data_offset > 0).then_some(0))
        .set_data_page_offset(data_offset)
        .set_statistics(statistics)
        .build()?;
    let (bytes_written, rows_written, offset_index) = (bytes.len() as u64, levels.len() as u64, Some(index.build()));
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

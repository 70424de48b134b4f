//! A column chunk as its dictionary and each row's code in it.
//!
//! With the codes at hand, a condition is judged once for each distinct value, and only the rows that pass are made.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, BinaryViewBuilder, UInt32Array, make_array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{concat, take};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::runs::PACK;
use super::{DataPage, malformed, runs, take_prefixed};

pub(super) const CODES: usize = 1 << u16::BITS;

/// A column chunk as its dictionary, and a code for each row.
pub(crate) struct Coded {
    /// If any row is NULL, so is its last entry.
    pub dictionary: ArrayRef,
    codes: Vec<u16>,
}

impl Coded {
    pub(crate) fn constant(value: ArrayRef, rows: usize) -> Self {
        Self { dictionary: value, codes: vec![0; rows] }
    }

    /// Takes the pages of a column that is not nested. `None` if they have a form that is not known here.
    pub(crate) fn decode(
        mut pages: impl Iterator<Item = Result<Page>>,
        column: &ColumnDescriptor,
        kind: &DataType,
        rows: usize,
    ) -> Result<Option<Self>> {
        let dictionary = match pages.next().transpose()? {
            Some(Page::DictionaryPage { buf, num_values, .. }) if (num_values as usize) < CODES => {
                dictionary_values(&buf, num_values as usize, column.physical_type(), kind)?
            }
            _ => None,
        };
        let Some(mut dictionary) = dictionary else { return Ok(None) };
        let (mut codes, mut has_nulls) = (Vec::with_capacity(rows + PACK), false);
        for page in pages {
            let (page, start) = (page?, codes.len());
            let Some(page) = DataPage::of(&page, Encoding::RLE_DICTIONARY, column)? else { return Ok(None) };
            if page.present > 0 {
                let (width, runs) = page.values.split_first().ok_or_else(malformed)?;
                runs::unpack(runs, *width, page.present, &mut codes)?;
            }
            if codes[start..].iter().copied().max().is_some_and(|code| usize::from(code) >= dictionary.len()) {
                return Err(malformed());
            }
            has_nulls |= page.valid.is_some();
            page.spread(&mut codes, dictionary.len() as u16);
        }
        if has_nulls {
            dictionary = concat(&[&dictionary, &new_null_array(dictionary.data_type(), 1)])?;
        }
        if codes.len() == rows { Ok(Some(Self { dictionary, codes })) } else { Err(malformed()) }
    }

    /// Keeps the rows whose entry in the dictionary passes.
    pub(crate) fn retain(&self, rows: &mut Vec<u32>, passes: &BooleanBuffer) {
        match passes.count_set_bits() {
            0 => rows.clear(),
            count if count == passes.len() => {}
            _ => {
                let (passes, mut kept) = (passes.iter().map(u8::from).collect::<Vec<_>>(), 0);
                // With no branch, which could not be predicted.
                for index in 0..rows.len() {
                    let row = rows[index];
                    rows[kept] = row;
                    kept += usize::from(passes[usize::from(self.codes[row as usize])]);
                }
                rows.truncate(kept);
            }
        }
    }

    pub(crate) fn take(&self, rows: &[u32]) -> Result<ArrayRef, ArrowError> {
        let codes: Vec<u32> = rows.iter().map(|row| self.codes[*row as usize].into()).collect();
        take(&self.dictionary, &UInt32Array::from(codes), None)
    }
}

fn dictionary_values(mut bytes: &[u8], count: usize, physical: Type, kind: &DataType) -> Result<Option<ArrayRef>> {
    let kind = match (physical, kind) {
        (Type::BYTE_ARRAY, DataType::Utf8View) => {
            let mut text = BinaryViewBuilder::with_capacity(count).with_fixed_block_size(bytes.len().max(1) as u32);
            (0..count).try_for_each(|_| take_prefixed(&mut bytes).map(|value| text.append_value(value)))?;
            return Ok(Some(Arc::new(text.finish().to_string_view()?)));
        }
        (Type::INT32, DataType::Decimal64(precision, scale)) => DataType::Decimal32(*precision, *scale),
        (Type::INT32 | Type::FLOAT, _) if kind.primitive_width() == Some(4) => kind.clone(),
        (Type::INT64 | Type::DOUBLE, _) if kind.primitive_width() == Some(8) => kind.clone(),
        _ => return Ok(None),
    };
    Ok(Some(make_array(ArrayData::try_new(kind, count, None, 0, vec![Buffer::from(bytes)], Vec::new())?)))
}

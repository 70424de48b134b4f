//! Rows of any types as bytes that sort as the rows do, in Arrow's row format. The bytes of a row are those of its columns in turn.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BinaryArray, Int64Array, StringArray, make_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, FieldRef};
use arrow::row::{RowConverter, SortField};

use crate::model::error::Result;

pub(super) struct Codec {
    converter: RowConverter,
    pub kinds: Vec<DataType>,
}

/// The format has no maps. A list of entries is laid out alike.
fn without_maps(kind: &DataType) -> DataType {
    let inner = |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(without_maps(field.data_type())));
    match kind {
        DataType::List(element) | DataType::Map(element, _) => DataType::List(inner(element)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

fn retyped(values: ArrayData, kind: &DataType) -> Result<ArrayData> {
    let inner: Vec<&FieldRef> = match kind {
        DataType::List(element) | DataType::Map(element, _) => vec![element],
        DataType::Struct(fields) => fields.iter().collect(),
        _ => return Ok(values),
    };
    let children =
        values.child_data().iter().zip(inner).map(|(child, field)| retyped(child.clone(), field.data_type()));
    let children = children.collect::<Result<_>>()?;
    Ok(values.into_builder().data_type(kind.clone()).child_data(children).build()?)
}

fn as_kind(values: &ArrayRef, kind: &DataType) -> Result<ArrayRef> {
    if values.data_type() == kind { Ok(values.clone()) } else { Ok(make_array(retyped(values.to_data(), kind)?)) }
}

impl Codec {
    /// `order` is for the first columns. The others ascend.
    pub(super) fn new(fields: &[FieldRef], order: &[SortOptions]) -> Result<Self> {
        let kinds: Vec<DataType> = fields.iter().map(|field| field.data_type().clone()).collect();
        let sorted = kinds.iter().enumerate().map(|(place, kind)| {
            SortField::new_with_options(without_maps(kind), order.get(place).copied().unwrap_or_default())
        });
        Ok(Self { converter: RowConverter::new(sorted.collect())?, kinds })
    }

    pub(super) fn encode(&self, columns: &[ArrayRef], rows: usize) -> Result<BinaryArray> {
        if columns.is_empty() {
            return Ok(BinaryArray::new_repeated([], rows));
        }
        let columns = columns.iter().zip(&self.kinds).map(|(values, kind)| as_kind(values, &without_maps(kind)));
        Ok(self.converter.convert_columns(&columns.collect::<Result<Vec<_>>>()?)?.try_into_binary()?)
    }

    pub(super) fn decode<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        let columns = self.converter.convert_rows(rows.map(|bytes| parser.parse(bytes)))?;
        columns.iter().zip(&self.kinds).map(|(values, kind)| as_kind(values, kind)).collect()
    }
}

/// Adds a signed whole number, given as its big-endian bytes.
pub(super) fn put_number<const BYTES: usize>(row: &mut Vec<u8>, number: Option<[u8; BYTES]>) {
    let start = row.len();
    row.push(number.is_some().into());
    row.extend(number.unwrap_or([0; BYTES]));
    row[start + 1] ^= u8::from(number.is_some()) << 7;
}

pub(super) fn put_double(row: &mut Vec<u8>, number: Option<f64>) {
    let bits = number.map(|number| number.to_bits() as i64);
    put_number(row, bits.map(|bits| (bits ^ ((bits >> 63) as u64 >> 1) as i64).to_be_bytes()));
}

/// Arrow does not promise to keep its format, so this is a part of each view's signature.
pub(super) fn sample() -> Result<Vec<u8>> {
    let columns: [ArrayRef; 2] = [
        Arc::new(Int64Array::from(vec![Some(-2), None])),
        Arc::new(StringArray::from(vec!["a".repeat(70), String::new()])),
    ];
    let converter =
        RowConverter::new(columns.iter().map(|values| SortField::new(values.data_type().clone())).collect())?;
    Ok(converter.convert_columns(&columns)?.try_into_binary()?.value_data().to_vec())
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, Float64Array};
    use arrow::datatypes::Field;

    use super::*;

    #[test]
    fn numbers_are_written_as_arrow_writes_them() {
        let (wholes, doubles) = ([Some(-3), Some(7), None], [Some(-1.5), Some(f64::INFINITY), None]);
        let columns: [ArrayRef; 3] = [
            Arc::new(Int64Array::from_iter(wholes)),
            Arc::new(Decimal128Array::from_iter(wholes.map(|whole| whole.map(i128::from)))),
            Arc::new(Float64Array::from_iter(doubles)),
        ];
        let fields = columns.each_ref().map(|values| Arc::new(Field::new("", values.data_type().clone(), true)));
        let encoded = Codec::new(&fields, &[]).unwrap().encode(&columns, 3).unwrap();
        for (place, (whole, double)) in wholes.into_iter().zip(doubles).enumerate() {
            let mut row = Vec::new();
            put_number(&mut row, whole.map(i64::to_be_bytes));
            put_number(&mut row, whole.map(|whole| i128::from(whole).to_be_bytes()));
            put_double(&mut row, double);
            assert_eq!(row, encoded.value(place));
        }
    }

    /// If it changes, the keys in Paimon's files and the bases of views need a migration.
    #[test]
    fn the_format_is_the_one_that_is_stored() {
        assert_eq!(&blake3::hash(&sample().unwrap()).to_hex()[..16], "b518d43368d63819");
    }
}

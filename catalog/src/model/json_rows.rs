//! Writes rows as JSON objects.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, Float64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, WriterBuilder, make_encoder};

use super::display::Instants;
use super::text_types::{JSON, from_client};

/// Of a field as a client has it.
pub fn is_json(field: &Field) -> bool {
    *from_client(field).data_type() == JSON
}

/// Writes a `JSON` as itself, and not as a string, and a float that JSON has no number for as a string, and not as null.
#[derive(Debug)]
struct Embedding;

struct Embedded<'a>(&'a StringArray);

impl Encoder for Embedded<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend(self.0.value(row).as_bytes());
    }
}

/// Has the values twice: as doubles, and for Arrow's own encoder.
struct Floats<'a>(Float64Array, NullableEncoder<'a>);

impl Encoder for Floats<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.0.value(row) {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            value if value.is_nan() => out.extend(b"\"NaN\""),
            _ => self.1.encode(row, out),
        }
    }
}

/// A list or a map. Arrow's own encoders give their items the field of the whole, which hides an item's type.
struct Items<'a> {
    offsets: &'a [i32],
    keys: Option<NullableEncoder<'a>>,
    values: NullableEncoder<'a>,
}

impl Encoder for Items<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let ([open, close], first) = (if self.keys.is_some() { *b"{}" } else { *b"[]" }, self.offsets[row] as usize);
        out.push(open);
        for item in first..self.offsets[row + 1] as usize {
            out.extend((item > first).then_some(b','));
            if let Some(keys) = &mut self.keys {
                keys.encode(item, out);
                out.push(b':');
            }
            if self.values.is_null(item) { out.extend(b"null") } else { self.values.encode(item, out) }
        }
        out.push(close);
    }
}

struct Times<'a>(Instants<'a>, NullableEncoder<'a>);

impl Encoder for Times<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.0.in_utc(row) {
            Some(text) => out.extend(format!("\"{text}\"").bytes()),
            None => self.1.encode(row, out),
        }
    }
}

impl EncoderFactory for Embedding {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        values: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        static PLAIN: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);
        let encoder: Box<dyn Encoder + 'a> = match values.data_type() {
            _ if let Some(instants) = Instants::of(values) => {
                Box::new(Times(instants, make_encoder(field, values, &PLAIN)?))
            }
            DataType::Utf8 if is_json(field) => Box::new(Embedded(values.as_string())),
            DataType::Float32 | DataType::Float64 => {
                let doubles = cast(values, &DataType::Float64)?.as_primitive().clone();
                Box::new(Floats(doubles, make_encoder(field, values, &PLAIN)?))
            }
            DataType::List(item) => {
                let lists = values.as_list::<i32>();
                let values = make_encoder(item, lists.values().as_ref(), options)?;
                Box::new(Items { offsets: lists.value_offsets(), keys: None, values })
            }
            DataType::Map(..) if values.as_map().key_type().is_string() => {
                let (maps, fields) = (values.as_map(), values.as_map().entries().fields());
                let [keys, values] =
                    [0, 1].map(|place| make_encoder(&fields[place], maps.entries().column(place).as_ref(), options));
                Box::new(Items { offsets: maps.value_offsets(), keys: Some(keys?), values: values? })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, values.nulls().cloned())))
    }
}

/// For whole rows, as a client has them.
pub fn row_writer() -> WriterBuilder {
    WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(Embedding))
}

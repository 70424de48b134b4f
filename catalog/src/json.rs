//! Rows as JSON objects: one to a line, or else spread over lines, or in one array. It blocks.
//!
//! `serde_json` parses each object, and this only finds where it ends. The crate's own stream reader takes 1.6 times as
//! long, bounds no row's size, and cannot give the items of an array one at a time.

use std::fmt;
use std::io::BufRead;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, MapArray, StringArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use crate::model::column::ColumnType;
pub use crate::model::conform::plain_number;
use crate::model::document::UniqueKeys;
use crate::model::error::{Error, Result};
use crate::model::limits::Limits;

/// One JSON object, with its keys in their order. Numbers keep their digits, and so never pass through a float.
pub struct JsonRow(pub Vec<(String, Value)>);

impl JsonRow {
    /// A text that is one object, with no key twice at any depth.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text).and_then(|UniqueKeys| serde_json::from_str(text))
    }
}

impl<'de> Deserialize<'de> for JsonRow {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for JsonRow {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(entry) = entries.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

fn key_count(value: &Value) -> usize {
    match value {
        Value::Object(entries) => entries.len() + entries.values().map(key_count).sum::<usize>(),
        Value::Array(items) => items.iter().map(key_count).sum(),
        _ => 0,
    }
}

#[derive(PartialEq)]
enum Place {
    Start,
    Lines,
    InArray,
    AfterArray,
}

/// Gives the objects of a JSON text one at a time.
pub struct JsonReader {
    input: Box<dyn BufRead + Send>,
    line: u64,
    place: Place,
    text: Vec<u8>,
}

fn unreadable(cause: std::io::Error) -> Error {
    Error::invalid(format!("It cannot be read: {cause}."))
}

impl JsonReader {
    pub fn new(input: Box<dyn BufRead + Send>) -> Self {
        Self { input, line: 1, place: Place::Start, text: Vec::new() }
    }

    /// Of the last row.
    pub fn row_bytes(&self) -> usize {
        self.text.len()
    }

    /// With the line on which it begins.
    pub fn next_row(&mut self) -> Result<Option<(u64, JsonRow)>> {
        if !self.find_object()? {
            return Ok(None);
        }
        let line = self.line;
        let keys = self.take_object().map_err(|error| error.context(format!("Line {line}")))?;
        let row = serde_json::from_slice(&self.text).and_then(|row: JsonRow| {
            match row.0.iter().map(|(_, value)| 1 + key_count(value)).sum::<usize>() == keys {
                true => Ok(row),
                false => serde_json::from_slice(&self.text).map(|UniqueKeys| row),
            }
        });
        let row = row.map_err(|cause| {
            let text = cause.to_string();
            let what = text.split(" at line ").next().unwrap_or_default();
            Error::invalid(format!(
                "Line {} is not JSON at character {}: {what}.",
                line + cause.line().max(1) as u64 - 1,
                cause.column()
            ))
        });
        Ok(Some((line, row?)))
    }

    fn find_object(&mut self) -> Result<bool> {
        loop {
            let Some(byte) = self.input.fill_buf().map_err(unreadable)?.first().copied() else {
                return if self.place == Place::InArray {
                    Err(Error::invalid("It is cut short: its array never ends."))
                } else {
                    Ok(false)
                };
            };
            match (byte, &self.place) {
                (b'{', Place::Start) => self.place = Place::Lines,
                (b'[', Place::Start) => self.place = Place::InArray,
                (b']', Place::InArray) => self.place = Place::AfterArray,
                (b'{', Place::Lines | Place::InArray)
                | (b',', Place::InArray)
                | (b' ' | b'\t' | b'\r' | b'\n' | 0x1a | 0x1e, _) => {}
                // The three bytes of a byte-order mark, which joined files have in the middle too.
                (0xef | 0xbb | 0xbf, _) => {}
                _ => return Err(Error::invalid(format!("Line {} is not a JSON object.", self.line))),
            }
            if byte == b'{' {
                return Ok(true);
            }
            self.line += u64::from(byte == b'\n');
            self.input.consume(1);
        }
    }

    /// Only finds its end, and counts its keys. `serde_json` then checks it.
    fn take_object(&mut self) -> Result<usize> {
        let (mut depth, mut keys, mut is_in_text, mut is_escaped) = (0_usize, 0, false, false);
        self.text.clear();
        loop {
            let bytes = self.input.fill_buf().map_err(unreadable)?;
            let end = bytes.iter().position(|byte| {
                match byte {
                    _ if is_escaped => is_escaped = false,
                    // No text may span lines, so the object is broken here.
                    b'\n' if is_in_text => return true,
                    b'\n' => self.line += 1,
                    b'"' => is_in_text = !is_in_text,
                    b'\\' if is_in_text => is_escaped = true,
                    b':' if !is_in_text => keys += 1,
                    b'{' | b'[' if !is_in_text => depth += 1,
                    b'}' | b']' if !is_in_text => depth -= 1,
                    _ => {}
                }
                depth == 0
            });
            let count = end.map_or(bytes.len(), |end| end + 1);
            self.text.extend_from_slice(&bytes[..count]);
            self.input.consume(count);
            if self.text.len() > Limits::ROW_BYTES_MAX {
                return Err(Error::invalid(format!(
                    "The object never ends, or has more than {} bytes.",
                    Limits::ROW_BYTES_MAX
                )));
            }
            if end.is_some() && is_in_text {
                return Err(Error::invalid("It is not JSON: a quote is never closed."));
            }
            if end.is_some() || count == 0 {
                return Ok(keys);
            }
        }
    }
}

/// A JSON value that does not fit its column: its row, and the rest of a sentence about the column.
pub type Misfit = (usize, String);

/// The values in the shape of `kind`, with text for each plain value, for `conform` to read.
pub fn json_texts(values: &[&Value], kind: &ColumnType) -> Result<ArrayRef, Misfit> {
    let misfit = |row: usize| {
        (
            row,
            format!(
                "is {kind}, and '{}' does not fit that type",
                values[row].to_string().chars().take(80).collect::<String>()
            ),
        )
    };
    let check = |fits: fn(&Value) -> bool| {
        values.iter().position(|value| !value.is_null() && !fits(value)).map_or(Ok(()), |row| Err(misfit(row)))
    };
    let nulls = || Some(values.iter().map(|value| !value.is_null()).collect::<NullBuffer>());
    let field = |name: &str, values: &ArrayRef| Arc::new(Field::new(name, values.data_type().clone(), true));
    let within = |offsets: &OffsetBuffer<i32>, items: Vec<&Value>, kind| {
        json_texts(&items, kind)
            .map_err(|(item, why)| (offsets.partition_point(|offset| *offset as usize <= item) - 1, why))
    };
    let built: Result<ArrayRef, _> = match kind {
        ColumnType::List(element) => {
            check(Value::is_array)?;
            let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| value.as_array().map_or(0, Vec::len)));
            let items = within(
                &offsets,
                values.iter().filter_map(|value| value.as_array()).flatten().collect(),
                &element.kind,
            )?;
            ListArray::try_new(field("element", &items), offsets, items, nulls()).map(|lists| Arc::new(lists) as _)
        }
        ColumnType::Map { value, .. } => {
            check(Value::is_object)?;
            let offsets = OffsetBuffer::from_lengths(
                values.iter().map(|value| value.as_object().map_or(0, serde_json::Map::len)),
            );
            let (keys, items): (Vec<&String>, _) =
                values.iter().filter_map(|value| value.as_object()).flatten().unzip();
            let items = within(&offsets, items, &value.kind)?;
            let pair = Fields::from(vec![Arc::new(Field::new("key", DataType::Utf8, false)), field("value", &items)]);
            let entry = Arc::new(Field::new("key_value", DataType::Struct(pair.clone()), false));
            StructArray::try_new(pair, vec![Arc::new(StringArray::from_iter_values(keys)), items], None)
                .and_then(|entries| MapArray::try_new(entry, offsets, entries, nulls(), false))
                .map(|maps| Arc::new(maps) as _)
        }
        ColumnType::Struct(columns) => {
            check(Value::is_object)?;
            let mut keys = values
                .iter()
                .enumerate()
                .filter_map(|(row, value)| Some(value.as_object()?.keys().map(move |key| (row, key))))
                .flatten();
            if let Some((row, key)) = keys.find(|(_, key)| !columns.iter().any(|column| column.name == **key)) {
                return Err((row, format!("has no field {key}")));
            }
            let children = columns.iter().map(|column| {
                json_texts(&values.iter().map(|value| &value[&column.name]).collect::<Vec<_>>(), &column.kind)
            });
            let children = children.collect::<Result<Vec<_>, _>>()?;
            let fields = columns.iter().zip(&children).map(|(column, values)| field(&column.name, values)).collect();
            StructArray::try_new(fields, children, nulls()).map(|structs| Arc::new(structs) as _)
        }
        _ => {
            let text = |value: &&Value| match value {
                Value::Null => None,
                Value::String(text) if *kind != ColumnType::Json => Some(text.clone()),
                Value::Number(number)
                    if matches!(kind, ColumnType::Int | ColumnType::BigInt | ColumnType::Decimal { .. }) =>
                {
                    Some(plain_number(&number.to_string()))
                }
                other => Some(other.to_string()),
            };
            Ok(Arc::new(values.iter().map(text).collect::<StringArray>()))
        }
    };
    built.map_err(|cause| (0, format!("cannot be read: {cause}")))
}

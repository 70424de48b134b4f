//! Values in the forms that PostgreSQL's clients send and expect. Their text is the engine's own, as `CAST` gives and reads it.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use asofdb_catalog::json::json_texts;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::conform::plain_number;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::semantics::postgres::{PostgresType, converted, oid};
use bytes::BufMut;
use serde_json::Value;

use super::binary;
use super::wire::{put_sized, utf8};

/// One column of some rows, as the client gets it.
pub(super) struct Cells(BinaryViewArray);

impl Cells {
    pub(super) fn of(values: &ArrayRef, kind: PostgresType, is_binary: bool, zone: &str) -> Result<Self> {
        if kind.is_array {
            return Self::of_lists(values, PostgresType { is_array: false, ..kind }, is_binary, zone);
        }
        let values = match kind.plain.oid {
            oid::INT2VECTOR => return Self::of_vectors(values, is_binary, zone),
            oid::NUMERIC => values.clone(),
            _ => converted(values, &in_zone(kind.kind(), zone))?,
        };
        let bytes = match kind.plain.oid {
            _ if is_binary => return binary::encoded(&values, kind).map(Self),
            oid::BOOL => {
                Arc::new(StringArray::from_iter(values.as_boolean().iter().map(|is| Some(if is? { "t" } else { "f" }))))
            }
            _ => converted(&values, &DataType::Utf8View)?,
        };
        Ok(Self(cast(&cast(&bytes, &DataType::Utf8View)?, &DataType::BinaryView)?.as_binary_view().clone()))
    }

    /// As text, the columns of an index have spaces between them and no braces. psqlODBC crashes on anything else.
    fn of_vectors(values: &ArrayRef, is_binary: bool, zone: &str) -> Result<Self> {
        let lists = Self::of_lists(values, PostgresType::of(&DataType::Int16), is_binary, zone)?;
        let spaced = |text: &[u8]| String::from_utf8_lossy(text).trim_matches(['{', '}']).replace(',', " ");
        Ok(if is_binary { lists } else { Self(lists.0.iter().map(|list| list.map(spaced)).collect()) })
    }

    fn of_lists(values: &ArrayRef, element: PostgresType, is_binary: bool, zone: &str) -> Result<Self> {
        let lists = match values.data_type() {
            DataType::List(_) => values.clone(),
            DataType::FixedSizeList(item, _) | DataType::LargeList(item) => {
                cast(values, &DataType::List(item.clone()))?
            }
            _ => converted(values, &DataType::new_list(DataType::Utf8View, true))?,
        };
        let (lists, offsets) = (lists.as_list::<i32>(), lists.as_list::<i32>().value_offsets());
        let (first, last) = (offsets[0] as usize, offsets[lists.len()] as usize);
        let items = Self::of(&lists.values().slice(first, last - first), element, is_binary, zone)?;
        let each = offsets.windows(2).enumerate().map(|(row, span)| {
            let (own, mut out) =
                ((span[0] as usize - first..span[1] as usize - first).map(|item| items.get(item)), Vec::new());
            if is_binary {
                put_binary_list(own, element, &mut out)
            } else {
                put_text_list(own, &mut out)
            }
            lists.is_valid(row).then_some(out)
        });
        Ok(Self(each.collect()))
    }

    pub(super) fn get(&self, row: usize) -> Option<&[u8]> {
        self.0.is_valid(row).then(|| self.0.value(row))
    }
}

fn put_binary_list<'a>(
    items: impl ExactSizeIterator<Item = Option<&'a [u8]>> + Clone,
    element: PostgresType,
    out: &mut Vec<u8>,
) {
    let (count, has_null) = (items.len() as u32, items.clone().any(|item| item.is_none()));
    let dimension = (count > 0).then_some([count, 1]).into_iter().flatten();
    [count.min(1), has_null.into(), element.oid()].into_iter().chain(dimension).for_each(|number| out.put_u32(number));
    for item in items {
        match item {
            Some(bytes) => put_sized(out, 0, |out| out.extend(bytes)),
            None => out.put_i32(-1),
        }
    }
}

pub(super) fn put_text_list<'a>(items: impl Iterator<Item = Option<&'a [u8]>>, out: &mut Vec<u8>) {
    let is_special = |byte: &u8| b"{},\"\\\x0b".contains(byte) || byte.is_ascii_whitespace();
    out.push(b'{');
    for (place, item) in items.enumerate() {
        out.extend((place > 0).then_some(b','));
        match item {
            None => out.extend(b"NULL"),
            Some(text) if text.is_empty() || text.eq_ignore_ascii_case(b"null") || text.iter().any(is_special) => {
                out.push(b'"');
                out.extend(
                    text.iter().flat_map(|byte| b"\"\\".contains(byte).then_some(b'\\').into_iter().chain([*byte])),
                );
                out.push(b'"');
            }
            Some(text) => out.extend(text),
        }
    }
    out.push(b'}');
}

fn in_zone(kind: DataType, zone: &str) -> DataType {
    match kind {
        DataType::Timestamp(_, Some(_)) => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())),
        DataType::List(item) => DataType::new_list(in_zone(item.data_type().clone(), zone), true),
        other => other,
    }
}

/// Texts with the nesting of a column's type. The engine reads each plain value, and so rounds none.
pub(super) fn for_column(texts: &StringArray, kind: &ColumnType) -> Result<ArrayRef> {
    let own: ArrayRef = Arc::new(texts.clone());
    if PostgresType::of(&kind.declared()).is_array {
        return converted(&own, &DataType::new_list(DataType::Utf8, true));
    } else if *kind == ColumnType::Timestamp {
        // Like PostgreSQL, `CAST` passes over an offset.
        return converted(&own, &kind.arrow());
    } else if !kind.is_nested() {
        return Ok(own);
    }
    let not_json = |cause| Error::invalid(format!("A value of the type {kind} is sent as JSON: {cause}."));
    let documents = texts.iter().map(|text| serde_json::from_str(text.unwrap_or("null")).map_err(not_json));
    let documents = documents.collect::<Result<Vec<Value>>>()?;
    json_texts(&Vec::from_iter(&documents), kind).map_err(|(_, problem)| Error::invalid(format!("A value {problem}")))
}

/// A value that the client sent, as text that the engine reads.
pub(super) fn text_of(bytes: &[u8], kind: PostgresType, is_binary: bool) -> Result<Cow<'_, str>> {
    if is_binary {
        return binary::text_of(bytes, kind);
    }
    Ok(match utf8(bytes)? {
        text if text.contains('\0') => {
            return Err(Error::invalid("A text has a zero byte, and so is not UTF-8 to PostgreSQL."));
        }
        text if kind.oid() == oid::BYTEA && !text.starts_with("\\x") => {
            binary::text_of(&unescaped_bytea(bytes)?, kind)?.into_owned().into()
        }
        text if "BDNT".contains(kind.plain.category) => text.trim_ascii().into(),
        text => text.into(),
    })
}

/// The older form of `bytea`, with `\\` and octal `\000`.
fn unescaped_bytea(mut rest: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let (byte, after) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, after)
            }
            [b'\\', ..] => return Err(Error::invalid("A backslash that begins no escape does not fit in a bytea.")),
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

/// One value of a `Bind`.
pub(super) struct Sent<'a> {
    pub value: Option<&'a [u8]>,
    pub is_binary: bool,
    pub declared: Option<PostgresType>,
}

/// `used` is the type that the parameter's use shows. One with no declared type is like text in quotes.
pub(super) fn parameter(Sent { value, is_binary, declared }: Sent, used: &DataType, zone: &str) -> Result<ArrayRef> {
    let kind = declared.unwrap_or_else(|| PostgresType::of(used));
    let text = value.map(|bytes| text_of(bytes, kind, is_binary));
    let texts = StringArray::from_iter([text.transpose()?]);
    let as_text: ArrayRef = Arc::new(texts.clone());
    if let Some(nested) = ColumnType::nearest(used).filter(|own| own.is_nested() && kind.oid() == oid::JSONB) {
        return for_column(&texts, &nested);
    }
    let target = match (kind.plain.oid, kind.is_array) {
        (oid::NUMERIC, _) => decimal_for(&converted(&as_text, &of_shape(kind, DataType::Utf8))?, kind)?,
        (oid::TEXT | oid::VARCHAR | oid::BPCHAR | oid::NAME | oid::CHAR | oid::UUID | oid::JSON | oid::JSONB, _) => {
            of_shape(kind, DataType::Utf8)
        }
        // As text, a local time that a clock change repeats can be refused.
        (oid::TIMESTAMPTZ, false) if declared.is_none() && !is_binary => DataType::Utf8,
        (oid::DATE, false)
            if declared.is_none() && texts.iter().flatten().any(|text| text.get(11..).is_some_and(has_clock)) =>
        {
            DataType::Utf8
        }
        _ => in_zone(kind.kind(), zone),
    };
    converted(&as_text, &target).or_else(|error| if declared.is_none() { Ok(as_text) } else { Err(error) })
}

/// JDBC sends a date with its zone's offset after it, which is no time of day.
fn has_clock(after_date: &str) -> bool {
    after_date.starts_with(|first: char| first.is_ascii_digit())
}

fn of_shape(kind: PostgresType, plain: DataType) -> DataType {
    if kind.is_array { DataType::new_list(plain, true) } else { plain }
}

/// The decimal that has all the digits of these numbers.
fn decimal_for(texts: &ArrayRef, kind: PostgresType) -> Result<DataType> {
    let (mut whole, mut scale) = (1, 0);
    for text in texts.as_list_opt::<i32>().map_or(texts, |lists| lists.values()).as_string::<i32>().iter().flatten() {
        let plain = plain_number(text.trim());
        let (before, after) = plain.split_once('.').unwrap_or((&plain, ""));
        (whole, scale) = (whole.max(before.trim_start_matches(['-', '+', '0']).len()), scale.max(after.len()));
    }
    match u8::try_from(whole + scale) {
        Ok(precision @ ..=38) => Ok(of_shape(kind, DataType::Decimal128(precision, scale as i8))),
        _ => Err(Error::invalid("A decimal may have 38 digits.")),
    }
}

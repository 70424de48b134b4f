//! What the functions of `json` do to one value. Upstream: see there.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use asofdb_catalog::model::conform::plain_number;
use asofdb_catalog::model::document::{self, in_order};
use asofdb_catalog::model::error::{Error, Result};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::casts::convert;
use super::kernel::Document;
use super::types::{JSON, TEXT, element_of, list_of};

pub(super) fn written(value: &Json) -> Result<String> {
    document::written(value).ok_or_else(|| Error::invalid("A number is too large for JSON."))
}

/// As `->>` gives it.
pub(super) fn text_of(value: &Json) -> Result<Option<String>> {
    match value {
        Json::Null => Ok(None),
        Json::String(text) => Ok(Some(text.clone())),
        other => written(other).map(Some),
    }
}

pub(super) fn kind_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

pub(super) fn not_a(wanted: &str, value: &Json) -> Error {
    Error::invalid(format!(
        "This needs {wanted}, and a JSON value is of the type {}. json_typeof tells which.",
        kind_of(value)
    ))
}

/// A negative place counts from the end.
fn place_in(length: usize, place: i64) -> Option<usize> {
    usize::try_from(if place < 0 { place + length as i64 } else { place }).ok().filter(|place| *place < length)
}

/// A part of a value has the one spelling too, so parts are found without reading them.
impl Document<'_> {
    pub(super) fn parsed(self) -> Result<Json> {
        serde_json::from_slice(self.0).map_err(|cause| Error::invalid(format!("A value is not JSON: {cause}.")))
    }

    pub(super) fn text(self) -> String {
        String::from_utf8_lossy(self.0).into_owned()
    }

    pub(super) fn unquoted(self) -> Option<String> {
        if self.0.starts_with(b"\"") {
            serde_json::from_slice(self.0).ok()
        } else {
            (self.0 != b"null").then(|| self.text())
        }
    }

    pub(super) fn part(self, key: &Json) -> Option<Self> {
        let found: &RawValue = match key {
            Json::String(key) => serde_json::from_slice::<HashMap<Cow<str>, _>>(self.0).ok()?.remove(key.as_str())?,
            // PostgreSQL takes a plain value for an array of one.
            place if !matches!(self.0.first(), Some(b'[' | b'{')) => return place_in(1, place.as_i64()?).map(|_| self),
            place => {
                let items: Vec<_> = serde_json::from_slice(self.0).ok()?;
                items[place_in(items.len(), place.as_i64()?)?]
            }
        };
        Some(Self(found.get().as_bytes()))
    }

    pub(super) fn at_path(self, steps: &Json) -> Option<Self> {
        steps.as_array()?.iter().try_fold(self, |own, step| match own.0.starts_with(b"[") {
            true => own.part(&step.as_str()?.parse::<i64>().ok()?.into()),
            false => own.part(step),
        })
    }
}

/// Bytes that are equal and sort as `jsonb` does.
pub(super) fn order_key(value: &Json) -> Vec<u8> {
    fn add_text(text: &str, key: &mut Vec<u8>) {
        // UTF-8 never has the highest byte.
        key.extend(text.bytes().map(|byte| byte + 1).chain([0]));
    }
    fn add(value: &Json, key: &mut Vec<u8>) {
        match value {
            Json::Null => key.push(0),
            Json::String(text) => {
                key.push(1);
                add_text(text, key);
            }
            Json::Number(number) => {
                let plain = plain_number(number.as_str());
                let (is_negative, digits) = (plain.starts_with('-'), plain.trim_start_matches('-'));
                let whole_digits = digits.find('.').unwrap_or(digits.len()) as u32;
                let size = whole_digits.to_be_bytes().into_iter().chain(digits.bytes()).chain([0]);
                key.push(if is_negative { 2 } else { 3 });
                key.extend(size.map(|byte| if is_negative { !byte } else { byte }));
            }
            Json::Bool(truth) => key.extend([4, u8::from(*truth)]),
            Json::Array(items) => {
                key.extend([5].into_iter().chain((items.len() as u32).to_be_bytes()));
                items.iter().for_each(|item| add(item, key));
            }
            Json::Object(entries) => {
                key.extend([6].into_iter().chain((entries.len() as u32).to_be_bytes()));
                for (name, item) in in_order(entries) {
                    add_text(name, key);
                    add(item, key);
                }
            }
        }
    }
    let mut key = Vec::new();
    // In PostgreSQL an empty array that stands alone comes before all else.
    if value.as_array().is_none_or(|items| !items.is_empty()) {
        add(value, &mut key);
    }
    key
}

pub(super) fn contains(whole: &Json, part: &Json) -> bool {
    match (whole, part) {
        (Json::Object(all), Json::Object(some)) => {
            some.iter().all(|(key, part)| all.get(key).is_some_and(|own| contains(own, part)))
        }
        (Json::Array(all), Json::Array(some)) => some.iter().all(|part| all.iter().any(|own| contains(own, part))),
        (Json::Number(_), Json::Number(_)) => order_key(whole) == order_key(part),
        _ => whole == part,
    }
}

pub(super) fn joined(a: Json, b: Json) -> Json {
    let items = |value| if let Json::Array(items) = value { items } else { vec![value] };
    match (a, b) {
        (Json::Object(a), Json::Object(b)) => Json::Object(a.into_iter().chain(b).collect()),
        (a, b) => items(a).into_iter().chain(items(b)).collect(),
    }
}

pub(super) fn without_nulls(value: Json) -> Json {
    match value {
        Json::Object(entries) => {
            entries.into_iter().filter(|(_, own)| !own.is_null()).map(|(key, own)| (key, without_nulls(own))).collect()
        }
        Json::Array(items) => items.into_iter().map(without_nulls).collect(),
        plain => plain,
    }
}

/// `what` is a key, an array of keys, or a place.
pub(super) fn without(mut value: Json, what: &Json) -> Result<Json> {
    let keys = what.as_array().map_or(std::slice::from_ref(what), Vec::as_slice);
    match (&mut value, what.as_i64()) {
        (Json::Array(items), Some(place)) => drop(place_in(items.len(), place).map(|place| items.remove(place))),
        (Json::Array(items), None) => items.retain(|item| !item.is_string() || !keys.contains(item)),
        (Json::Object(entries), None) => entries.retain(|key, _| keys.iter().all(|own| own != key)),
        (other, _) => return Err(not_a("an array", other)),
    }
    Ok(value)
}

/// Replaces, adds or removes the value at a path. It does nothing if an earlier step is missing.
pub(super) fn set(value: &mut Json, path: &[Json], new: Option<Json>, may_add: bool) -> Result<()> {
    if !value.is_array() && !value.is_object() {
        return Err(not_a("an array or an object", value));
    }
    let Some((step, rest)) = path.split_first() else { return Ok(()) };
    let step = step.as_str().ok_or_else(|| Error::invalid("A step of a path cannot be NULL."))?;
    let within = |own: Option<&mut Json>, new| {
        own.filter(|own| own.is_array() || own.is_object()).map_or(Ok(()), |own| set(own, rest, new, may_add))
    };
    if let Json::Object(entries) = value {
        match new {
            _ if !rest.is_empty() => return within(entries.get_mut(step), new),
            Some(new) if may_add || entries.contains_key(step) => drop(entries.insert(step.to_owned(), new)),
            Some(_) => {}
            None => drop(entries.remove(step)),
        }
    } else if let Json::Array(items) = value {
        let place: i64 = step.parse().map_err(|_| Error::invalid(format!("'{step:.80}' is no place in an array.")))?;
        match (place_in(items.len(), place), new) {
            (found, new) if !rest.is_empty() => return within(found.map(|place| &mut items[place]), new),
            (Some(place), Some(new)) => items[place] = new,
            (Some(place), None) => drop(items.remove(place)),
            (None, Some(new)) if may_add => items.insert(if place < 0 { 0 } else { items.len() }, new),
            (None, _) => {}
        }
    }
    Ok(())
}

/// A time as ISO 8601 has it.
fn with_letter_t(text: &str, has_zone: bool) -> String {
    let lacks_minutes = has_zone && text.rfind(['+', '-']).is_some_and(|sign| text.len() - sign == "+00".len());
    format!("{}{}", text.replacen(' ', "T", 1), if lacks_minutes { ":00" } else { "" })
}

/// Each value as `to_jsonb` gives it. NULL is `None`.
pub(super) fn of_array(values: &ArrayRef) -> Result<Vec<Option<Json>>> {
    let (kind, nulls) = (values.data_type(), values.logical_nulls());
    let each_row = |value: &mut dyn FnMut(usize) -> Result<Json>| {
        let is_known = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        (0..values.len()).map(|row| is_known(row).then(|| value(row)).transpose()).collect::<Result<Vec<_>>>()
    };
    let span = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    if let Some(element) = element_of(kind) {
        let lists = arrow::compute::cast(values, &list_of(element.clone()))?;
        let (mut items, offsets) = (of_array(lists.as_list::<i32>().values())?, lists.as_list::<i32>().value_offsets());
        return each_row(&mut |row| {
            Ok(items[span(offsets, row)].iter_mut().map(|item| item.take().unwrap_or_default()).collect())
        });
    }
    if let Some(maps) = values.as_map_opt() {
        let (keys, mut items) = (convert(maps.keys(), &TEXT)?, of_array(maps.values())?);
        let mut entry = |place: usize| (keys.as_string_view().value(place), items[place].take().unwrap_or_default());
        return each_row(&mut |row| Ok(span(maps.value_offsets(), row).map(&mut entry).collect()));
    }
    if let Some(structs) = values.as_struct_opt() {
        let mut columns = structs.columns().iter().map(of_array).collect::<Result<Vec<_>>>()?;
        return each_row(&mut |row| {
            let each = structs.column_names().into_iter().zip(&mut columns);
            Ok(each.map(|(name, own)| (name, own[row].take().unwrap_or_default())).collect())
        });
    }
    let texts = convert(values, &TEXT)?;
    each_row(&mut |row| {
        let text = texts.as_string_view().value(row);
        Ok(match kind {
            &JSON => Document(text.as_bytes()).parsed()?,
            DataType::Timestamp(_, zone) => with_letter_t(text, zone.is_some()).into(),
            // JSON has no number for NaN or infinity.
            _ if kind.is_numeric() || *kind == DataType::Boolean => text.parse().unwrap_or_else(|_| text.into()),
            _ => text.into(),
        })
    })
}

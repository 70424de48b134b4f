//! PostgreSQL's operators and functions of `jsonb`. Each function also goes by its name for `json`.
//!
//! `datafusion-functions-json` gives unions, which can be neither stored nor sent to JDBC. Upstream: apache/datafusion#7845.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use asofdb_catalog::model::document::{canonical, in_order};
use asofdb_catalog::model::error::{Error, Result};
use serde_json::Value as Json;

use super::casts::cast;
use super::functions::{Functions, no_function};
use super::json_values::{self as values, kind_of, text_of, written};
use super::kernel::{Call, Document, Kernel, Output, Risk};
use super::types::{JSON, TEXT, element_of, list_of, type_name};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[
    &ARRAY,
    &AS_TEXT,
    &AT_PATH,
    &CONCAT,
    &CONTAINS,
    &DELETE,
    &ELEMENTS,
    &ENTRIES,
    &EXISTS,
    &IS_VALID,
    &KEYS,
    &LENGTH,
    &OBJECT,
    &PART,
    &SET,
    &STRIP_NULLS,
    &TO_JSON,
    &TYPE_OF,
];

static PART: Kernel = Kernel::new("json_part", Risk::None, |call| {
    let (documents, keys) = (call.argument::<Document>(0)?, call.argument::<Document>(1)?);
    call.each_row(|row| {
        Ok(documents(row).zip(keys(row)).and_then(|(own, key)| own.part(&key.parsed().ok()?)).map(Document::text))
    })
})
.giving_nulls();
static AT_PATH: Kernel = Kernel::new("json_at_path", Risk::None, |call| {
    let (documents, paths) = (call.argument::<Document>(0)?, call.argument::<Document>(1)?);
    call.each_row(|row| {
        Ok(documents(row).zip(paths(row)).and_then(|(own, path)| own.at_path(&path.parsed().ok()?)).map(Document::text))
    })
})
.giving_nulls();
static AS_TEXT: Kernel = Kernel::new("json_as_text", Risk::None, |call| {
    let documents = call.argument::<Document>(0)?;
    call.each_row(|row| Ok(documents(row).and_then(Document::unquoted)))
})
.giving_nulls();
static TO_JSON: Kernel = Kernel::new("to_json", Risk::None, |call| {
    let all = values::of_array(&call.values[0])?;
    call.each_row(|row| all[row].as_ref().map(written).transpose())
});
static ARRAY: Kernel = Kernel::new("json_array", Risk::None, |call| {
    let items = (0..call.values.len()).map(|place| call.argument::<Document>(place)).collect::<Result<Vec<_>>>()?;
    call.each_row(|row| {
        let texts: Vec<String> = items.iter().map(|item| item(row).map_or("null".to_owned(), Document::text)).collect();
        Ok(Some(format!("[{}]", texts.join(", "))))
    })
});
/// Of an array of pairs.
static OBJECT: Kernel = Kernel::new("json_object", Risk::Values, |call| {
    of_one(call, |pairs| {
        let entry = |pair: &Json| match text_of(&pair[0])? {
            Some(key) => Ok((key, pair[1].clone())),
            None => Err(Error::invalid("A key of a JSON object cannot be NULL.")),
        };
        written(&Json::Object(items(&pairs)?.iter().map(entry).collect::<Result<_>>()?))
    })
});
static TYPE_OF: Kernel =
    Kernel::new("json_typeof", Risk::None, |call| of_one(call, |own| Ok(kind_of(&own).to_owned())));
static LENGTH: Kernel =
    Kernel::new("json_array_length", Risk::Values, |call| of_one(call, |own| Ok(items(&own)?.len() as i32)));
static ELEMENTS: Kernel =
    Kernel::new("json_elements", Risk::Values, |call| of_one(call, |own| listed(call, items(&own)?)));
static ENTRIES: Kernel = Kernel::new("json_values", Risk::Values, |call| {
    of_one(call, |own| listed(call, entries(&own)?.into_iter().map(|(_, value)| value)))
});
static KEYS: Kernel = Kernel::new("json_keys", Risk::Values, |call| {
    of_one(call, |own| Ok(entries(&own)?.into_iter().map(|(key, _)| Some(key.clone())).collect::<Vec<_>>()))
});
static STRIP_NULLS: Kernel =
    Kernel::new("json_strip_nulls", Risk::None, |call| of_one(call, |own| written(&values::without_nulls(own))));
static CONTAINS: Kernel = Kernel::new("json_contains", Risk::None, |call| {
    of_two(call, |whole, part| {
        let is_plain = !part.is_object() && !part.is_array();
        Ok(values::contains(&whole, &part) || (is_plain && values::contains(&whole, &Json::Array(vec![part]))))
    })
});
static EXISTS: Kernel = Kernel::new("json_exists", Risk::None, |call| {
    of_two(call, |own, key| {
        Ok(own == key
            || own.as_array().is_some_and(|all| all.contains(&key))
            || key.as_str().is_some_and(|key| own.get(key).is_some()))
    })
});
static CONCAT: Kernel =
    Kernel::new("json_concat", Risk::None, |call| of_two(call, |a, b| written(&values::joined(a, b))));
static DELETE: Kernel =
    Kernel::new("json_delete", Risk::Values, |call| of_two(call, |own, what| written(&values::without(own, &what)?)));
/// With no new value, it removes the old one.
static SET: Kernel = Kernel::new("json_set", Risk::Values, |call| {
    let set = |own: Document, path: Document, new: Option<Document>, may_add: bool| {
        let mut own = own.parsed()?;
        values::set(&mut own, items(&path.parsed()?)?, new.map(Document::parsed).transpose()?, may_add)?;
        written(&own)
    };
    if call.values.len() == 2 {
        return call.map2(|own, path| set(own, path, None, false));
    }
    let (documents, paths, news, flags) = (call.argument(0)?, call.argument(1)?, call.argument(2)?, call.argument(3)?);
    call.each_row(|row| {
        let all = documents(row).zip(paths(row)).zip(news(row).zip(flags(row)));
        all.map(|((own, path), (new, may_add))| set(own, path, Some(new), may_add)).transpose()
    })
});
static IS_VALID: Kernel =
    Kernel::new("json_valid", Risk::None, |call| call.map1(|text: &str| Ok(canonical(text).is_some())));

fn of_one<R: Output>(call: &Call, each: impl Fn(Json) -> Result<R>) -> Result<ArrayRef> {
    call.map1(|own: Document| each(own.parsed()?))
}

fn of_two<R: Output>(call: &Call, each: impl Fn(Json, Json) -> Result<R>) -> Result<ArrayRef> {
    call.map2(|a: Document, b: Document| each(a.parsed()?, b.parsed()?))
}

fn items(value: &Json) -> Result<&Vec<Json>> {
    value.as_array().ok_or_else(|| values::not_a("an array", value))
}

fn entries(value: &Json) -> Result<Vec<(&String, &Json)>> {
    value.as_object().map(in_order).ok_or_else(|| values::not_a("an object", value))
}

/// As JSON or as text, whichever the call gives.
fn listed<'a>(call: &Call, all: impl IntoIterator<Item = &'a Json>) -> Result<Vec<Option<String>>> {
    let is_json = element_of(call.gives) == Some(&JSON);
    all.into_iter().map(|item| if is_json { written(item).map(Some) } else { text_of(item) }).collect()
}

/// What follows `json_` or `jsonb_`.
pub(super) fn short_name(name: &str) -> Option<&str> {
    name.strip_prefix("jsonb_").or(name.strip_prefix("json_"))
}

/// Text is read as JSON, since payloads and older columns hold it so.
fn document(value: &Value) -> Result<Value> {
    match value.kind == JSON || value.kind.is_string() || value.kind.is_null() {
        true => cast(value.clone(), &JSON),
        false => Err(Error::invalid(format!("{} is not JSON. to_json makes it so.", type_name(&value.kind)))),
    }
}

pub(super) fn to_json(value: Value) -> Result<Value> {
    let value = if value.is_untyped() { cast(value, &TEXT)? } else { value };
    Ok(if value.kind == JSON { value } else { TO_JSON.call([value], JSON) })
}

pub(super) fn array_of(items: &[Value]) -> Result<Value> {
    match items {
        [] => cast(Value::literal("[]"), &JSON),
        _ => Ok(ARRAY.call(items.iter().cloned().map(to_json).collect::<Result<Vec<_>>>()?, JSON)),
    }
}

pub(super) fn object_of(pairs: Value) -> Value {
    OBJECT.call([pairs], JSON)
}

fn path(steps: &Value) -> Result<Value> {
    to_json(cast(steps.clone(), &list_of(TEXT))?)
}

/// `->`: a text names a key, and a number a place.
pub(crate) fn part(whole: Value, key: Value) -> Result<Value> {
    match key.kind.is_string() || key.kind.is_integer() || key.kind.is_null() {
        true => Ok(PART.call([document(&whole)?, to_json(key)?], JSON)),
        false => Err(Error::invalid(format!(
            "A part of JSON is named by text or a whole number, and not by {}.",
            type_name(&key.kind)
        ))),
    }
}

/// `whole[key]` is one step of a path, so that `'0'` and `0` are the same.
pub(crate) fn subscripted(whole: Value, key: Value) -> Result<Value> {
    match key.kind.is_string() || key.kind.is_integer() {
        true => Ok(AT_PATH.call([whole, array_of(&[cast(key, &TEXT)?])?], JSON)),
        false => part(whole, key),
    }
}

pub(crate) fn at_path(whole: Value, steps: Value) -> Result<Value> {
    Ok(AT_PATH.call([document(&whole)?, path(&steps)?], JSON))
}

/// A string loses its quotes, and `null` is NULL.
pub(crate) fn as_text(document: Value) -> Value {
    AS_TEXT.call([document], TEXT)
}

fn list(kernel: &'static Kernel, of: &Value, element: DataType) -> Result<Value> {
    Ok(kernel.call([document(of)?], list_of(element)))
}

/// For a function that gives rows, the list of their values.
pub(crate) fn rows_of(name: &str, whole: &Value) -> Option<Result<Value>> {
    match short_name(name)? {
        "array_elements" => Some(list(&ELEMENTS, whole, JSON)),
        "array_elements_text" => Some(list(&ELEMENTS, whole, TEXT)),
        "object_keys" => Some(list(&KEYS, whole, TEXT)),
        _ => None,
    }
}

/// For a function that gives keys and values, the two lists.
pub(crate) fn entries_of(name: &str, arguments: &[Value]) -> Option<Result<Vec<Value>>> {
    let (whole, element) = match (short_name(name)?, arguments) {
        ("each", [whole]) => (whole, JSON),
        ("each_text", [whole]) => (whole, TEXT),
        _ => return None,
    };
    Some([list(&KEYS, whole, TEXT), list(&ENTRIES, whole, element)].into_iter().collect())
}

/// Of a function in `FROM`, where they are not its own name.
pub(crate) fn column_names(function: &str) -> &'static [&'static str] {
    match short_name(function) {
        Some("array_elements" | "array_elements_text") => &["value"],
        Some("each" | "each_text") => &["key", "value"],
        _ => &[],
    }
}

impl Functions {
    pub(super) fn of_json(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        if let ("to_json" | "to_jsonb", [value]) = (name, arguments) {
            return to_json(value.clone()).map(Some);
        }
        let Some(short) = short_name(name) else { return Ok(None) };
        let truth = DataType::Boolean;
        Ok(Some(match (short, arguments) {
            ("build_array", items) => array_of(items)?,
            ("build_object", all) if all.len() % 2 == 0 => {
                object_of(array_of(&all.chunks(2).map(array_of).collect::<Result<Vec<_>>>()?)?)
            }
            ("extract_path", [whole, steps @ ..]) => {
                let steps = steps.iter().map(|step| cast(step.clone(), &TEXT)).collect::<Result<Vec<_>>>()?;
                AT_PATH.call([document(whole)?, array_of(&steps)?], JSON)
            }
            ("extract_path_text", [_, ..]) => as_text(self.call("json_extract_path", arguments.to_vec())?),
            ("typeof", [own]) => TYPE_OF.call([document(own)?], TEXT),
            ("array_length", [own]) => LENGTH.call([document(own)?], DataType::Int32),
            ("strip_nulls", [own]) => STRIP_NULLS.call([document(own)?], JSON),
            ("valid", [text]) => IS_VALID.call([cast(text.clone(), &TEXT)?], truth),
            ("contains", [whole, part]) => CONTAINS.call([document(whole)?, document(part)?], truth),
            ("exists", [own, key]) => EXISTS.call([document(own)?, to_json(cast(key.clone(), &TEXT)?)?], truth),
            ("concat", [a, b]) => CONCAT.call([document(a)?, document(b)?], JSON),
            ("delete", [own, what]) if what.kind != JSON => DELETE.call([document(own)?, to_json(what.clone())?], JSON),
            ("delete_path", [own, steps]) => SET.call([document(own)?, path(steps)?], JSON),
            ("set", [own, steps, new, may_add @ ..]) if may_add.len() <= 1 => {
                let may_add = cast(may_add.first().cloned().unwrap_or(Value::literal(true)), &truth)?;
                SET.call([document(own)?, path(steps)?, document(new)?, may_add], JSON)
            }
            _ => return Err(no_function(name, arguments)),
        }))
    }
}

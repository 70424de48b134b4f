//! Debezium's envelope in JSON, whose values are in Kafka Connect's encodings.

use asofdb_catalog::json::JsonRow;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::Table;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::DateTime;
use num_bigint::BigInt;
use serde_json::{Value, json};

use super::message::hexadecimal;

/// It stands for a large value that an update left alone, and that PostgreSQL did not send.
const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The same in the types that cannot hold its text: as bytes, and as the numbers of its first letters.
const UNAVAILABLE_FORMS: [&str; 3] =
    [UNAVAILABLE, "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==", "[95,95,100,101,98,101,122,"];
const NANOS_A_DAY: i128 = 86_400_000_000_000;
const DECIMAL_BYTES_MAX: usize = 1 << 10;

pub(super) struct RowChange {
    pub operation: &'static str,
    pub time: Option<Timestamp>,
    pub row: JsonRow,
}

fn field<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["fields"].as_array().into_iter().flatten().find(|own| own["field"] == name).unwrap_or(&Value::Null)
}

fn bytes(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?).ok()
}

fn decimal(value: &Value, scale: i64) -> Option<Value> {
    let digits = BigInt::from_signed_bytes_be(&bytes(value).filter(|own| own.len() <= DECIMAL_BYTES_MAX)?).to_string();
    let (sign, digits) = digits.split_at(usize::from(digits.starts_with('-')));
    let Ok(scale @ 1..) = u16::try_from(scale).map(usize::from) else {
        return Some(format!("{sign}{digits}{}", "0".repeat(u16::try_from(-scale).ok()?.into())).into());
    };
    let digits = format!("{}{digits}", "0".repeat((scale + 1).saturating_sub(digits.len())));
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    Some(format!("{sign}{whole}.{fraction}").into())
}

/// `value` counts units of `nanos` from 1970.
fn moment(value: &Value, nanos: i128, pattern: &str) -> Option<Value> {
    let all = i128::from(value.as_i64()?) * nanos;
    let time =
        DateTime::from_timestamp(all.div_euclid(1_000_000_000).try_into().ok()?, all.rem_euclid(1_000_000_000) as u32)?;
    (pattern.starts_with("%F") || (0..NANOS_A_DAY).contains(&all)).then(|| time.format(pattern).to_string().into())
}

/// The value as plain JSON has it. `None` if it is not what its schema says.
fn plain(value: &Value, schema: &Value) -> Option<Value> {
    let name = schema["name"]
        .as_str()
        .filter(|name| name.starts_with("io.debezium.") || name.starts_with("org.apache.kafka."));
    let name = name.and_then(|name| name.rsplit('.').next()).unwrap_or_default();
    let units = [("Micro", 1000), ("Nano", 1), ("", 1_000_000)];
    let (name, nanos) = units.into_iter().find_map(|(prefix, nanos)| Some((name.strip_prefix(prefix)?, nanos)))?;
    match (name, value) {
        (_, Value::Null) | ("Decimal", Value::Number(_)) => Some(value.clone()),
        ("Decimal", _) => decimal(value, schema["parameters"]["scale"].as_str()?.parse::<i32>().ok()?.into()),
        ("VariableScaleDecimal", _) => decimal(&value["value"], i32::try_from(value["scale"].as_i64()?).ok()?.into()),
        ("Date", _) => moment(value, NANOS_A_DAY, "%F"),
        ("Time", _) => moment(value, nanos, "%T%.f"),
        ("Timestamp", _) => moment(value, nanos, "%F %T%.f"),
        ("IsoDate" | "IsoTime", Value::String(text)) => Some(text.trim_end_matches('Z').into()),
        ("Json", Value::String(text)) => serde_json::from_str(text).ok(),
        _ if schema["type"] == "bytes" => Some(hexadecimal(&bytes(value)?).into()),
        (_, Value::Array(items)) => items.iter().map(|item| plain(item, &schema["items"])).collect(),
        (_, Value::Object(entries)) => {
            entries.iter().map(|(key, own)| Some((key, plain(own, field(schema, key))?))).collect()
        }
        _ => Some(value.clone()),
    }
}

/// For a message without one. `None` if the value could mean several things.
fn guessed_schema(value: &Value, kind: &ColumnType) -> Option<Value> {
    match (kind, value) {
        (ColumnType::Binary, _) => Some(json!({"type": "bytes"})),
        (ColumnType::Json, _) => Some(json!({"name": "io.debezium.data.Json"})),
        (ColumnType::Date, Value::Number(_)) => Some(json!({"name": "io.debezium.time.Date"})),
        (ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz, Value::Number(_)) => None,
        (ColumnType::Decimal { .. }, _) if bytes(value).is_some() || value.is_object() => None,
        (ColumnType::List(element), Value::Array(items)) => {
            let each = items.iter().filter(|own| !own.is_null()).map(|own| guessed_schema(own, &element.kind));
            Some(json!({"items": each.collect::<Option<Vec<_>>>()?.pop()}))
        }
        _ => Some(Value::Null),
    }
}

fn is_unavailable(value: &Value) -> bool {
    match value {
        Value::String(text) => UNAVAILABLE_FORMS.contains(&text.as_str()),
        Value::Array(items) => {
            items.first().is_some_and(is_unavailable)
                || (items.len() == UNAVAILABLE.len() && value.to_string().starts_with(UNAVAILABLE_FORMS[2]))
        }
        _ => false,
    }
}

pub(super) fn change(message: &Value, register: &Table) -> Result<RowChange> {
    let (envelope, schema) = (message.get("payload").unwrap_or(message), &message["schema"]);
    let (operation, side) = match envelope["op"].as_str() {
        Some("r") => ("copy", "after"),
        Some("c") => ("insert", "after"),
        Some("u") => ("update", "after"),
        Some("d") => ("delete", "before"),
        Some("t") => return Err(Error::invalid("It is a TRUNCATE, which names no rows.")),
        _ => return Err(Error::invalid("It is not Debezium's envelope of a changed row.")),
    };
    let row = envelope[side].as_object().ok_or_else(|| Error::invalid(format!("It has no row {side} its change.")))?;
    let entries = row.iter().map(|(name, value)| {
        if is_unavailable(value) {
            return Err(Error::invalid(format!(
                "It lacks the value of {name}. Give the source's table REPLICA IDENTITY FULL."
            )));
        }
        let column = register.user_columns().iter().find(|column| column.name.to_lowercase() == name.to_lowercase());
        let converted = match column {
            None => Some(Value::Null),
            Some(_) if schema.is_object() => plain(value, field(field(schema, side), name)),
            Some(column) => plain(
                value,
                &guessed_schema(value, &column.kind).ok_or_else(|| {
                    Error::invalid(format!(
                        "The unit or scale of {name} is not known. Set value.converter.schemas.enable=true."
                    ))
                })?,
            ),
        };
        Ok((name.clone(), converted.ok_or_else(|| Error::invalid(format!("The value of {name} is beyond its type.")))?))
    });
    let source = &envelope["source"];
    let time = source["ts_us"].as_i64().or_else(|| source["ts_ms"].as_i64()?.checked_mul(1000)).map(Timestamp);
    Ok(RowChange { operation, time, row: JsonRow(entries.collect::<Result<_>>()?) })
}

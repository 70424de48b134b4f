//! A message as a record to take, or as one to keep whole in `system.rejected`.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use asofdb_catalog::json::JsonRow;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::Table;
use asofdb_sql::write::records::{Payload, Record, Rejected};
use bytes::Bytes;
use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};
use serde_json::{Value, json};

use super::debezium;
use super::options::Format;

pub(super) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().fold("\\x".to_owned(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// Text of which a cast to `VARBINARY` gives the bytes again.
fn as_text(bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.starts_with("\\x") && !text.contains('\0'));
    text.map_or_else(|| hexadecimal(bytes), str::to_owned)
}

fn time(message: &OwnedMessage) -> Option<Timestamp> {
    message.timestamp().to_millis().and_then(|millis| millis.checked_mul(1000)).map(Timestamp)
}

fn object(value: &[u8]) -> Result<JsonRow> {
    let text = str::from_utf8(value).map_err(|_| Error::invalid("It is not UTF-8, and so not JSON."))?;
    JsonRow::parse(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::invalid(format!("It is not one JSON object: {cause}.")))
}

/// In Confluent's framing.
pub(super) fn schema_id(message: &OwnedMessage) -> Option<i32> {
    Some(i32::from_be_bytes(*message.payload()?.strip_prefix(&[0])?.first_chunk()?))
}

/// `None` for the tombstone that Debezium sends after a delete.
pub(super) fn record(message: &OwnedMessage, format: Format, register: &Table) -> Result<Option<Record>> {
    let (operation, at, payload) = match (message.payload(), format) {
        (None, Format::DebeziumJson) => return Ok(None),
        (None, _) => return Err(Error::invalid("It has no value.")),
        (Some(value), Format::Json) => ("insert", None, Payload::Json(object(value)?)),
        (Some(value), Format::Avro) => ("insert", None, Payload::Avro(Bytes::copy_from_slice(value))),
        (Some(value), Format::DebeziumJson) => {
            let change = debezium::change(&Value::Object(object(value)?.0.into_iter().collect()), register)?;
            (change.operation, change.time, Payload::Json(change.row))
        }
    };
    let (partition, offset, key) = (message.partition(), message.offset(), message.key().map(as_text));
    Ok(Some(Record { partition, offset, time: at.or(time(message)), key, operation, payload }))
}

pub(super) fn rejected(message: &OwnedMessage, source: &str, cause: &Error) -> Rejected {
    let headers = message.headers().map(|all| {
        // rdkafka panics on a name that is not UTF-8.
        let each = (0..all.count()).map(|place| catch_unwind(AssertUnwindSafe(|| all.try_get(place))).ok().flatten());
        Value::from_iter(each.flatten().map(|own| json!([own.key, own.value.map(as_text)]))).to_string()
    });
    Rejected {
        source: source.to_owned(),
        cause: cause.to_string(),
        topic: message.topic().to_owned(),
        partition: message.partition(),
        offset: message.offset(),
        micros: time(message).map(|time| time.0),
        key: message.key().map(as_text),
        value: message.payload().map(as_text),
        headers,
    }
}

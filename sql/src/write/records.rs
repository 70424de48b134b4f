//! The records of a topic, into its register or else into `system.rejected`.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, NullArray, StringArray, TimestampMicrosecondArray};
use asofdb_catalog::avro::framing::{AvroReader, SchemaKey};
use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::definitions::source::{OPERATION_COLUMN, SOURCE_TIME_COLUMN};
use asofdb_catalog::json::{JsonRow, json_texts};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::conform::BadValue;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use bytes::Bytes;
use serde::Serialize;

use super::Transaction;
use super::events::column_names;
use super::ingest::match_columns;
use super::insert::Sink;

/// The row that a record holds.
pub enum Payload {
    Json(JsonRow),
    /// One message, with the id of its schema.
    Avro(Bytes),
}

/// A record, with what is known of it besides its row.
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub time: Option<Timestamp>,
    pub key: Option<String>,
    pub operation: &'static str,
    pub payload: Payload,
}

/// How the records of one topic are taken.
pub struct Taking {
    pub register: TableId,
    pub ignores_unknown_fields: bool,
    /// By the ids of another registry. `None` for our own.
    pub schemas: Option<Arc<HashMap<i32, Arc<AvroSchema>>>>,
}

/// A row of `system.rejected`.
#[derive(Default, Serialize)]
pub struct Rejected {
    pub source: String,
    pub cause: String,
    pub topic: String,
    #[serde(rename = "_partition")]
    pub partition: i32,
    #[serde(rename = "_offset")]
    pub offset: i64,
    #[serde(rename = "_source_time")]
    pub micros: Option<i64>,
    #[serde(rename = "_key")]
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Option<String>,
}

/// The columns that a register can have for what is known of its records.
fn about(records: &[&Record]) -> [(&'static str, ArrayRef); 5] {
    let each = || records.iter();
    let times: TimestampMicrosecondArray = each().map(|own| own.time.map(|time| time.0)).collect();
    [
        (OPERATION_COLUMN, Arc::new(StringArray::from_iter_values(each().map(|own| own.operation)))),
        (SOURCE_TIME_COLUMN, Arc::new(times.with_timezone(UTC))),
        ("_partition", Arc::new(Int32Array::from_iter_values(each().map(|own| own.partition)))),
        ("_offset", Arc::new(Int64Array::from_iter_values(each().map(|own| own.offset)))),
        ("_key", Arc::new(each().map(|own| own.key.as_deref()).collect::<StringArray>())),
    ]
}

fn entries(record: &Record) -> &[(String, serde_json::Value)] {
    if let Payload::Json(JsonRow(entries)) = &record.payload { entries } else { &[] }
}

fn the_record(_: usize) -> String {
    "The record".to_owned()
}

impl Sink {
    fn place_of(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.table.user_columns().iter().position(|column| column.name.to_lowercase() == name)
    }

    async fn push_fields(
        &mut self,
        mut fields: Vec<(&str, ArrayRef)>,
        records: &[&Record],
        how: &Taking,
    ) -> Result<()> {
        fields.retain(|(name, _)| !how.ignores_unknown_fields || self.place_of(name).is_some());
        fields.extend(about(records).into_iter().filter(|(name, _)| self.place_of(name).is_some()));
        let (names, columns): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
        let matches = match_columns(&self.table.name, &column_names(&self.table), &names)?;
        let columns: Vec<_> =
            columns.into_iter().zip(&matches).filter_map(|(own, target)| target.map(|_| own)).collect();
        self.targets = matches.into_iter().flatten().collect();
        self.push_placed(&columns, records.len(), the_record).await
    }

    async fn push_json(&mut self, records: &[&Record], how: &Taking) -> Result<()> {
        let have_same_keys =
            |a: &&Record, b: &&Record| entries(a).iter().map(|own| &own.0).eq(entries(b).iter().map(|own| &own.0));
        for alike in records.chunk_by(have_same_keys) {
            let fields = entries(alike[0]).iter().enumerate().map(|(place, (name, _))| {
                let Some(column) = self.place_of(name).map(|own| &self.table.columns[own]) else {
                    return Ok((name.as_str(), Arc::new(NullArray::new(alike.len())) as ArrayRef));
                };
                let texts =
                    json_texts(&alike.iter().map(|own| &entries(own)[place].1).collect::<Vec<_>>(), &column.kind);
                let refusal = |(row, problem)| self.refusal(&BadValue::new(Some(row), column, problem), the_record);
                Ok((name.as_str(), texts.map_err(refusal)?))
            });
            let fields = fields.collect::<Result<_>>()?;
            self.push_fields(fields, alike, how).await?;
        }
        Ok(())
    }
}

impl Transaction<'_> {
    /// Takes all of `records`, or fails. They have one kind of payload.
    pub(crate) async fn records(&mut self, records: &[&Record], how: &Taking) -> Result<()> {
        let table = self.definitions.live(how.register)?.clone();
        let mut sink = self.sink(table.clone(), Vec::new())?;
        let messages =
            records.iter().map(|own| if let Payload::Avro(bytes) = &own.payload { Some(bytes.clone()) } else { None });
        let Some(messages) = messages.collect() else {
            sink.push_json(records, how).await?;
            return self.append(sink).await;
        };
        let (own, schemas) = (self.avro_resolver(&table), how.schemas.clone());
        let resolver = move |key: &SchemaKey| match (key, &schemas) {
            (SchemaKey::Id(id), Some(all)) if let Some(schema) = all.get(id) => {
                own(&SchemaKey::Embedded(schema.clone()))
            }
            _ => own(key),
        };
        let (mut reader, mut rest) = (AvroReader::of_messages(messages, Box::new(resolver)), records);
        while let Some(batch) = reader.next_batch()? {
            let (these, names) = (rest.split_off(..batch.num_rows()).unwrap_or_default(), batch.schema_ref().fields());
            let fields = names.iter().map(|field| field.name().as_str()).zip(batch.columns().iter().cloned());
            sink.push_fields(fields.collect(), these, how).await?;
        }
        self.append(sink).await
    }
}

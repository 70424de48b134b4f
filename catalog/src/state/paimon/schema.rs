//! A definition as a Paimon schema, and as the columns of Paimon's data files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use paimon::spec::DataField;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde_json::{Value, json};

use crate::definitions::paimon_options::PaimonOptions;
use crate::definitions::reserved_columns::{KEY_PREFIX, KIND, SEQUENCE};
use crate::model::clock::Timestamp;
use crate::model::column::{Column, ColumnType, HIDDEN_KEY};
use crate::model::error::Result;
use crate::model::ids::FieldId;
use crate::state::history::History;
use crate::state::history::changes::{ROW_KEY_COLUMN, row_key_column};

const KEY_ID_START: i32 = i32::MAX / 2;
pub(super) struct PaimonSchema {
    pub id: usize,
    pub history: Arc<History>,
    /// With Paimon's field ids.
    columns: Vec<Column>,
    highest_id: i32,
    key: Vec<usize>,
    /// The columns of its changes that the files are made of.
    pub wanted: Vec<Column>,
}

impl PaimonSchema {
    /// A column keeps its id for as long as it keeps its name and type.
    pub(super) fn following(previous: Option<&Self>, history: Arc<History>) -> Self {
        let mut highest_id = previous.map_or(-1, |previous| previous.highest_id);
        let (key, mut key_places, mut wanted) =
            (history.table().key(), history.shape.options.key.clone(), history.table().columns.clone());
        // Paimon has no NULL in a key, so the key's bytes take its place.
        if history.table().has_nullable_key() {
            key_places = vec![wanted.len()];
            wanted.push(Column { nullable: false, ..row_key_column() });
        }
        let columns = wanted.iter().map(|column| {
            let mut column = column.clone();
            if column.name == ROW_KEY_COLUMN {
                HIDDEN_KEY.clone_into(&mut column.name);
            }
            // Paimon's TIME stops at milliseconds, so keys that differ by less would become one. They are written as text.
            if column.kind == ColumnType::Time && key.contains(&column.name) {
                column.kind = ColumnType::Varchar;
            }
            let earlier = previous.into_iter().flat_map(|previous| &previous.columns);
            match earlier.into_iter().find(|earlier| earlier.field() == column.field()) {
                Some(same) => column = same.clone(),
                None => renumber(&mut column, &mut highest_id),
            }
            column
        });
        let columns = columns.collect();
        Self {
            id: previous.map_or(0, |previous| previous.id + 1),
            columns,
            highest_id,
            key: key_places,
            wanted,
            history,
        }
    }

    pub(super) fn options(&self) -> &PaimonOptions {
        &self.history.shape.options.paimon
    }

    pub(super) fn key(&self) -> &[usize] {
        &self.key
    }

    pub(super) fn fields(&self) -> Result<Vec<DataField>> {
        Ok(serde_json::from_value(self.columns.iter().map(field_json).collect())?)
    }

    pub(super) fn json(&self, time: Timestamp) -> String {
        let options = self.options();
        let schema = json!({
            "version": 3,
            "id": self.id,
            "fields": self.columns.iter().map(field_json).collect::<Value>(),
            "highestFieldId": self.highest_id,
            "partitionKeys": [],
            "primaryKeys": self.key.iter().map(|place| &self.columns[*place].name).collect::<Vec<_>>(),
            "options": {
                "bucket": options.buckets.to_string(),
                "changelog-producer": "input",
                "file.format": "parquet",
                "merge-engine": "deduplicate",
                "snapshot.num-retained.max": options.snapshots_max.to_string(),
                "snapshot.num-retained.min": options.snapshots_min.to_string(),
                "snapshot.time-retained": format!("{} ms", options.time_retained.as_millis()),
            },
            "timeMillis": time.0 / 1000,
        });
        format!("{schema:#}")
    }

    /// The key, the sequence number, the row kind, and then the whole row.
    pub(super) fn file_schema(&self) -> SchemaRef {
        let keys = self.key().iter().map(|index| &self.columns[*index]);
        let keys = keys.map(|column| {
            with_id(file_field(column).with_name(format!("{KEY_PREFIX}{}", column.name)), KEY_ID_START + column.id.0)
        });
        let own = [(SEQUENCE, DataType::Int64), (KIND, DataType::Int8)]
            .map(|((name, id), kind)| with_id(Field::new(name, kind, false), id));
        Arc::new(Schema::new(keys.chain(own).chain(self.columns.iter().map(file_field)).collect::<Fields>()))
    }
}

fn renumber(column: &mut Column, highest_id: &mut i32) {
    *highest_id += 1;
    column.id = FieldId(*highest_id);
    match &mut column.kind {
        ColumnType::List(element) => renumber(element, highest_id),
        ColumnType::Struct(fields) => fields.iter_mut().for_each(|field| renumber(field, highest_id)),
        ColumnType::Map { key, value } => [key, value].into_iter().for_each(|part| renumber(part, highest_id)),
        _ => {}
    }
}

fn with_id(field: Field, id: i32) -> Field {
    field.with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]))
}

fn file_field(column: &Column) -> Field {
    let kind = match &column.kind {
        ColumnType::Time => DataType::Time32(TimeUnit::Millisecond),
        other => other.arrow_with(file_field),
    };
    with_id(Field::new(&column.name, kind, column.nullable), column.id.0)
}

fn field_json(column: &Column) -> Value {
    json!({"id": column.id, "name": column.name, "type": type_json(column)})
}

fn type_json(column: &Column) -> Value {
    let named = |name: &str| if column.nullable { name.to_owned() } else { format!("{name} NOT NULL") };
    let name = match &column.kind {
        ColumnType::List(element) => return json!({"type": named("ARRAY"), "element": type_json(element)}),
        ColumnType::Map { key, value } => {
            return json!({"type": named("MAP"), "key": type_json(key), "value": type_json(value)});
        }
        ColumnType::Struct(fields) => {
            return json!({"type": named("ROW"), "fields": fields.iter().map(field_json).collect::<Value>()});
        }
        ColumnType::Decimal { precision, scale } => &format!("DECIMAL({precision}, {scale})"),
        ColumnType::Boolean => "BOOLEAN",
        ColumnType::Int => "INT",
        ColumnType::BigInt => "BIGINT",
        ColumnType::Real => "FLOAT",
        ColumnType::Double => "DOUBLE",
        ColumnType::Date => "DATE",
        ColumnType::Time => "TIME(3)",
        ColumnType::Timestamp => "TIMESTAMP(6)",
        ColumnType::TimestampTz => "TIMESTAMP(6) WITH LOCAL TIME ZONE",
        ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid => "STRING",
        ColumnType::Binary => "BYTES",
    };
    named(name).into()
}

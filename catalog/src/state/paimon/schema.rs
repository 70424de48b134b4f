//! A definition as a Paimon schema, and as the columns of Paimon's data files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use paimon::spec::DataField;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde_json::{Value, json};

use crate::definitions::Definitions;
use crate::definitions::paimon_options::PaimonOptions;
use crate::definitions::reserved_columns::{KEY_PREFIX, KIND, SEQUENCE};
use crate::model::column::{Column, ColumnType, HIDDEN_KEY};
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::published::{Description, avoid_names};
use crate::state::field_ids::FieldIds;
use crate::state::history::History;
use crate::state::history::changes::row_key_column;

const KEY_ID_START: i32 = i32::MAX / 2;
/// Java's readers take these for columns of their own.
const SYSTEM_COLUMNS: [&str; 3] = ["rowkind", "_LEVEL", "_ROW_ID"];

pub(super) struct PaimonSchema {
    pub id: usize,
    pub history: Arc<History>,
    /// With Paimon's names and field ids.
    description: Description,
    highest_id: i32,
    key: Vec<usize>,
    /// The columns of its changes that the files are made of.
    pub wanted: Vec<Column>,
}

impl PaimonSchema {
    /// One for each of a table's successive definitions, with the comments as of `at`.
    pub(super) fn of_each(histories: Vec<Arc<History>>, definitions: &Definitions, at: CommitId) -> Vec<Self> {
        // Paimon casts a field whose type has changed. With a new id, a reader that is open would take it for NULL.
        let mut ids = FieldIds::new(0, |_, _| true);
        let each = histories.into_iter().enumerate().map(|(id, history)| {
            let (mut key, mut wanted) = (history.shape.options.key.clone(), history.table().columns.clone());
            let mut columns = wanted.clone();
            // Paimon has no NULL in a key, so the key's bytes take its place.
            if history.table().has_nullable_key() {
                key = vec![wanted.len()];
                wanted.push(Column { nullable: false, ..row_key_column() });
                columns.push(Column { name: HIDDEN_KEY.to_owned(), nullable: false, ..row_key_column() });
            }
            let mut description = definitions.describe(history.table().id, &ids.next(columns), at);
            avoid_names(&mut description.columns, &SYSTEM_COLUMNS);
            Self { id, history, description, highest_id: ids.highest, key, wanted }
        });
        each.collect()
    }

    pub(super) fn options(&self) -> &PaimonOptions {
        &self.history.shape.options.paimon
    }

    pub(super) fn key(&self) -> &[usize] {
        &self.key
    }

    pub(super) fn fields(&self) -> Result<Vec<DataField>> {
        Ok(serde_json::from_value(self.description.columns.iter().map(field_json).collect())?)
    }

    pub(super) fn json(&self) -> Value {
        let (options, Description { columns, comment, column_comments }) = (self.options(), &self.description);
        let commented = |column: &Column| {
            let mut field = field_json(column);
            column_comments.get(&column.id).into_iter().for_each(|text| field["description"] = text.as_str().into());
            field
        };
        let mut schema = json!({
            "version": 3,
            "id": self.id,
            "fields": columns.iter().map(commented).collect::<Value>(),
            "highestFieldId": self.highest_id,
            "partitionKeys": [],
            "primaryKeys": self.key.iter().map(|place| &columns[*place].name).collect::<Vec<_>>(),
            "options": {
                "bucket": options.buckets.to_string(),
                "changelog-producer": "input",
                "file.format": "parquet",
                "merge-engine": "deduplicate",
                "snapshot.num-retained.max": options.snapshots_max.to_string(),
                "snapshot.num-retained.min": options.snapshots_min.to_string(),
                "snapshot.time-retained": format!("{} ms", options.time_retained.as_millis()),
            },
        });
        comment.iter().for_each(|text| schema["comment"] = text.as_str().into());
        schema
    }

    /// The key, the sequence number, the row kind, and then the whole row.
    pub(super) fn file_schema(&self) -> SchemaRef {
        let keys = self.key().iter().map(|index| &self.description.columns[*index]);
        let keys = keys.map(|column| {
            with_id(file_field(column).with_name(format!("{KEY_PREFIX}{}", column.name)), KEY_ID_START + column.id.0)
        });
        let own = [(SEQUENCE, DataType::Int64), (KIND, DataType::Int8)]
            .map(|((name, id), kind)| with_id(Field::new(name, kind, false), id));
        Arc::new(Schema::new(
            keys.chain(own).chain(self.description.columns.iter().map(file_field)).collect::<Fields>(),
        ))
    }
}

fn with_id(field: Field, id: i32) -> Field {
    field.with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]))
}

fn file_field(column: &Column) -> Field {
    with_id(Field::new(&column.name, column.kind.arrow_with(file_field), column.nullable), column.id.0)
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
        ColumnType::Timestamp => "TIMESTAMP(6)",
        ColumnType::TimestampTz => "TIMESTAMP(6) WITH LOCAL TIME ZONE",
        ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid | ColumnType::Time => "STRING",
        ColumnType::Binary => "BYTES",
    };
    named(name).into()
}

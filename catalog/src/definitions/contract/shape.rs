//! What a contract means for a register: its columns, and the rows that it takes.
//!
//! A register keeps a field that a later version removes, since producers of earlier versions still send it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Fields;
use serde_json::Value;

use super::Contract;
use crate::avro::columns::{array, default_value};
use crate::avro::framing::{Resolution, SchemaKey};
use crate::avro::resolve::check;
use crate::avro::schema::{Field, Record, Type};
use crate::model::column::{Column, ColumnType, UTC};
use crate::model::conform::conform;
use crate::model::error::{Error, Result};
use crate::model::ids::FieldId;
use crate::model::table::{Binding, Table};
use crate::model::value_bytes::encoded;

/// A type that holds the values of both. Where none does, the later stands, and the register will refuse it.
fn merge(earlier: &Type, later: &Type) -> Type {
    let merged = match (earlier.plain(), later.plain()) {
        (Type::Record(earlier), Type::Record(later)) => Type::Record(Arc::new(merge_records(earlier, later))),
        (Type::Array(earlier), Type::Array(later)) => Type::Array(Arc::new(merge(earlier, later))),
        (Type::Map(earlier), Type::Map(later)) => Type::Map(Arc::new(merge(earlier, later))),
        (wider @ Type::Long, Type::Int) | (wider @ Type::Double, Type::Float) | (_, wider) => wider.clone(),
    };
    if earlier.is_optional() || later.is_optional() { merged.optional() } else { merged }
}

fn merge_records(earlier: &Record, later: &Record) -> Record {
    let places: Vec<Option<usize>> = earlier.fields.iter().map(|field| later.reader_of(&field.name, earlier)).collect();
    let kept = earlier.fields.iter().zip(&places).map(|(old, place)| match place.map(|place| &later.fields[place]) {
        Some(new) => {
            let aliases = old.aliases.iter().chain([&old.name]).chain(&new.aliases).cloned().collect();
            Field { kind: merge(&old.kind, &new.kind), aliases, ..new.clone() }
        }
        None => Field { kind: old.kind.optional(), default: Some(Value::Null), ..old.clone() },
    });
    let added = later.fields.iter().enumerate().filter(|(place, _)| !places.contains(&Some(*place)));
    Record { fields: kept.chain(added.map(|(_, field)| field.clone())).collect(), ..later.clone() }
}

/// Each renamed field as its path before, and its name after.
fn renames(earlier: &Type, later: &Type, path: &[String], found: &mut Vec<(Vec<String>, String)>) {
    match (earlier.plain(), later.plain()) {
        (Type::Array(earlier), Type::Array(later)) | (Type::Map(earlier), Type::Map(later)) => {
            renames(earlier, later, path, found)
        }
        (Type::Record(earlier), Type::Record(later)) => {
            for old in &earlier.fields {
                let Some(new) = later.reader_of(&old.name, earlier).map(|place| &later.fields[place]) else { continue };
                let path = [path, std::slice::from_ref(&old.name)].concat();
                found.extend((new.name != old.name).then(|| (path.clone(), new.name.clone())));
                renames(&old.kind, &new.kind, &path, found);
            }
        }
        _ => {}
    }
}

impl Contract {
    /// The fields of all the versions that a register has followed.
    pub(crate) fn shape(&self, binding: &Binding) -> Result<Record> {
        let versions = self.versions.get(binding.first.saturating_sub(1)..binding.last).unwrap_or_default();
        let (first, rest) = versions
            .split_first()
            .ok_or_else(|| Error::not_found(format!("The contract {} has no version.", self.name)))?;
        rest.iter().try_fold(first.schema.record()?.as_ref().clone(), |earlier, later| {
            Ok(merge_records(&earlier, later.schema.record()?))
        })
    }

    pub fn fields(&self, binding: &Binding) -> Result<Fields> {
        self.shape(binding)?.arrow()
    }

    /// What the schema's `doc` says of the record, and of each field.
    pub fn meanings(&self, binding: &Binding) -> Result<Vec<(Option<String>, String)>> {
        let Record { doc, fields, .. } = self.shape(binding)?;
        let of_fields = fields.into_iter().filter_map(|field| Some((Some(field.name), field.doc?)));
        Ok(doc.map(|doc| (None, doc)).into_iter().chain(of_fields).collect())
    }

    /// The fields that the last version of `binding` renames by an alias.
    pub fn renames(&self, binding: &Binding) -> Result<Vec<(Vec<String>, String)>> {
        let shape =
            |last| self.shape(&Binding { last, ..binding.clone() }).map(|record| Type::Record(Arc::new(record)));
        let mut found = Vec::new();
        renames(&shape(binding.last - 1)?, &shape(binding.last)?, &[], &mut found);
        Ok(found)
    }

    /// Notes the default of each field that `table` has gained since `old`, for the hashes of its events.
    pub fn note_defaults(&self, binding: &Binding, old: &Table, table: &mut Table) -> Result<()> {
        let (shape, mut defaults) = (self.shape(binding)?, BTreeMap::new());
        added_defaults(&shape, old.user_columns(), table.user_columns(), &mut defaults)?;
        table
            .rules_mut()
            .and_then(|rules| rules.event_id.as_mut())
            .into_iter()
            .for_each(|id| id.added_defaults.append(&mut defaults));
        Ok(())
    }

    /// How a register reads data of the schema that `key` names.
    pub fn resolution(&self, binding: &Binding, key: &SchemaKey) -> Result<Resolution> {
        let (name, versions) = (&self.name, self.versions.get(..binding.last).unwrap_or_default());
        let unknown = |what: String| {
            Error::invalid(format!("No version of the contract {name} has {what}. system.contracts lists them."))
        };
        let writer = match key {
            SchemaKey::Id(id) => {
                &versions
                    .iter()
                    .find(|version| version.id == *id)
                    .ok_or_else(|| unknown(format!("the id {id}")))?
                    .schema
            }
            SchemaKey::Embedded(schema) => schema,
            SchemaKey::Fingerprint(fingerprint) => {
                let mut alike =
                    versions.iter().map(|version| &version.schema).filter(|schema| schema.fingerprint == *fingerprint);
                let schema = alike.next_back().ok_or_else(|| unknown(format!("the fingerprint {fingerprint}")))?;
                // A fingerprint leaves out logical types.
                if alike.any(|other| check(&other.root, &schema.root).is_err()) {
                    return Err(Error::invalid(format!(
                        "Versions of {name} with other logical types share the fingerprint {fingerprint}. Use another framing."
                    )));
                }
                schema
            }
        };
        let (reader, latest) = (Arc::new(self.shape(binding)?), &versions[versions.len() - 1]);
        check(&writer.root, &latest.schema.root).map_err(|mismatch| {
            Error::invalid(format!(
                "Version {} of the contract {name} cannot read this data: {mismatch}.",
                latest.number
            ))
        })?;
        match extra_field(&writer.root, &Type::Record(reader.clone())) {
            Some(field) if versions.iter().any(|version| version.schema.fingerprint == writer.fingerprint) => {
                Err(Error::invalid(format!(
                    "The field {field} would be lost, as the register was made after the contract {name} had removed it."
                )))
            }
            Some(field) => Err(Error::invalid(format!(
                "The contract {name} has no field {field}, which would be lost. Register the schema as a new version first."
            ))),
            None => Ok(Resolution { writer: writer.record()?.clone(), reader }),
        }
    }
}

fn added_defaults(
    record: &Record,
    old: &[Column],
    new: &[Column],
    found: &mut BTreeMap<FieldId, Vec<u8>>,
) -> Result<()> {
    for (field, column) in
        record.fields.iter().filter_map(|field| Some((field, new.iter().find(|column| column.name == field.name)?)))
    {
        let Some(earlier) = old.iter().find(|earlier| earlier.id == column.id) else {
            if let Some(default) = default_column(field, 1)? {
                found.insert(column.id, encoded(column, &conform(&default, column, UTC)?, 0));
            }
            continue;
        };
        let (mut kind, mut earlier, mut later) = (field.kind.plain(), &earlier.kind, &column.kind);
        loop {
            match (kind, earlier, later) {
                (
                    Type::Array(item) | Type::Map(item),
                    ColumnType::List(old) | ColumnType::Map { value: old, .. },
                    ColumnType::List(new) | ColumnType::Map { value: new, .. },
                ) => (kind, earlier, later) = (item.plain(), &old.kind, &new.kind),
                (Type::Record(inner), ColumnType::Struct(old), ColumnType::Struct(new)) => {
                    break added_defaults(inner, old, new, found)?;
                }
                _ => break,
            }
        }
    }
    Ok(())
}

fn extra_field(writer: &Type, reader: &Type) -> Option<String> {
    match (writer.plain(), reader.plain()) {
        (Type::Array(writer), Type::Array(reader)) | (Type::Map(writer), Type::Map(reader)) => {
            extra_field(writer, reader)
        }
        (Type::Record(writer), Type::Record(reader)) => {
            writer.fields.iter().find_map(|field| match reader.reader_of(&field.name, writer) {
                Some(place) => {
                    extra_field(&field.kind, &reader.fields[place].kind).map(|inner| format!("{}.{inner}", field.name))
                }
                None => Some(field.name.clone()),
            })
        }
        _ => None,
    }
}

/// A field's default for each of `rows`, unless it has none or that is null.
pub(crate) fn default_column(field: &Field, rows: usize) -> Result<Option<ArrayRef>> {
    let value = field.default.as_ref().filter(|json| !json.is_null()).and_then(|json| default_value(json, &field.kind));
    value.map(|value| array(&vec![&value; rows], &field.kind.arrow()?)).transpose()
}

/// The first value that the column's type allows and the contract does not, with its row and why.
pub(crate) fn check_values(values: &dyn Array, kind: &Type) -> Option<(usize, String)> {
    if !kind.is_optional() && values.null_count() > 0 {
        return Some((
            (0..values.len()).find(|row| values.is_null(*row))?,
            "cannot be NULL, by its contract".to_owned(),
        ));
    }
    check_inner(values, kind)
}

fn check_inner(values: &dyn Array, kind: &Type) -> Option<(usize, String)> {
    let within = |offsets: &[i32], items: &dyn Array, kind| {
        let (start, end) = (*offsets.first()? as usize, *offsets.last()? as usize);
        let (item, why) = check_values(&items.slice(start, end - start), kind)?;
        Some((offsets.partition_point(|offset| *offset as usize <= start + item) - 1, why))
    };
    match kind.plain() {
        Type::Enum(symbols) => {
            let is_unknown = |(_, text): &(usize, Option<&str>)| {
                text.is_some_and(|text| !symbols.symbols.iter().any(|symbol| **symbol == *text))
            };
            let (row, text) = values.as_string_opt::<i32>()?.iter().enumerate().find(is_unknown)?;
            Some((
                row,
                format!(
                    "has '{}', and its contract allows only {}",
                    text?.chars().take(80).collect::<String>(),
                    symbols.symbols.join(", ")
                ),
            ))
        }
        Type::Fixed(_, size) => {
            let row = values
                .as_binary_opt::<i32>()?
                .iter()
                .position(|bytes| bytes.is_some_and(|bytes| bytes.len() != *size))?;
            Some((row, format!("must have {size} bytes, by its contract")))
        }
        Type::Array(element) => {
            values.as_list_opt::<i32>().and_then(|lists| within(lists.value_offsets(), lists.values(), element))
        }
        Type::Map(value) => values.as_map_opt().and_then(|maps| within(maps.value_offsets(), maps.values(), value)),
        Type::Record(record) => record.fields.iter().find_map(|field| {
            let own = values.as_struct_opt()?.column_by_name(&field.name)?;
            // SQL and JSON leave a nested field NULL in place of its default.
            let is_required = !field.kind.is_optional() && field.default.is_none();
            let missing = (0..own.len()).find(|row| is_required && own.is_null(*row) && values.is_valid(*row));
            missing
                .map(|row| (row, format!("lacks {}, which its contract requires", field.name)))
                .or_else(|| check_inner(own, &field.kind))
        }),
        _ => None,
    }
}

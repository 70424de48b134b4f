//! What takes the place of the values that an erasure takes from rows that stay.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::ArrayRef;
use asofdb_catalog::json::json_texts;
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, FieldId, TableId};
use datafusion::common::ScalarValue;
use serde_json::Value;

use super::Request;
use super::search::Search;

/// How each text begins that stands for an erased one.
pub(super) const MARK: &str = "erased";
/// The trail's columns that people and agents wrote in their own words. Only these can have their values erased.
const FREE_TEXT: [(TableId, &[&str]); 3] = [
    (TableId::ACCESS_LOG, &super::rejected::ACCESS_LOG.1),
    (TableId::PROPOSALS, &["subject", "payload", "reason", "rule", "holds_while", "diff", "dry_run"]),
    (TableId::DECISIONS, &["note"]),
];

/// Whether each text in a value begins with the mark.
fn is_marked(value: &Value, kind: &ColumnType) -> bool {
    match kind {
        ColumnType::Varchar | ColumnType::Json => {
            value.is_null() || value.as_str().is_some_and(|text| text.starts_with(MARK))
        }
        ColumnType::List(element) => value.as_array().into_iter().flatten().all(|item| is_marked(item, &element.kind)),
        ColumnType::Struct(fields) => fields.iter().all(|field| is_marked(&value[&field.name], &field.kind)),
        ColumnType::Map { key, value: item } => {
            let mut entries = value.as_object().into_iter().flatten();
            entries.all(|(name, own)| is_marked(&name.as_str().into(), &key.kind) && is_marked(own, &item.kind))
        }
        _ => true,
    }
}

/// For a type that `given` does not fit. Where it can, it differs as that does, so that keys stay apart.
fn stand_in(given: Option<&Value>, kind: &ColumnType) -> Result<ArrayRef> {
    let given = given.map(Value::to_string).unwrap_or_default();
    let digest = blake3::hash(given.as_bytes());
    let negative = digest.as_bytes().first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes)) | i32::MIN;
    let value = match kind {
        ColumnType::Varchar => {
            format!("{MARK}{}{}", if given.is_empty() { "" } else { "-" }, given.trim_matches('"')).into()
        }
        ColumnType::Int => negative.into(),
        ColumnType::BigInt => i64::from(negative).into(),
        ColumnType::Json => "null".into(),
        ColumnType::Uuid => uuid::Uuid::from_u128(negative.unsigned_abs().into()).to_string().into(),
        kind => ScalarValue::new_default(&kind.arrow())?,
    };
    Ok(value.to_array()?)
}

impl Search<'_> {
    /// The fields that `name` can mean: each one whose last name it is, dropped or not, and the one that has it at the
    /// request's commit. Each is given in its last definition. A source moves a column's values to a new field as its type
    /// changes, so there it also means those that held them earlier.
    fn fields_named(&self, name: &str) -> Vec<&Column> {
        let all = self.definitions.versions(self.table.id).flat_map(|(_, table)| table.user_columns());
        let last: BTreeMap<FieldId, &Column> = all.map(|column| (column.id, column)).collect();
        let moves = self.definitions.moves(self.table.id);
        let is_split_of_it = |column: &Column| {
            column.name.rsplit_once('_').is_some_and(|(stem, _)| stem == name)
                && moves.iter().any(|own| own.is_split && own.to == column.id)
        };
        let then = self.table.user_columns().iter().filter(|column| column.name == name);
        let named = last.values().copied().filter(|column| column.name == name || is_split_of_it(column));
        let mut meant: BTreeSet<FieldId> = named.chain(then).map(|column| column.id).collect();
        for moved in moves.iter().rev() {
            if meant.contains(&moved.to) {
                meant.insert(moved.from);
            }
        }
        // A converted value is in each file twice, in its old type and its new.
        if let Some((_, latest)) = self.definitions.version(self.table.id, CommitId::LATEST) {
            let newest: BTreeSet<FieldId> = meant.iter().map(|id| latest.successor_of(*id)).collect();
            meant.extend(last.keys().filter(|id| newest.contains(&latest.successor_of(**id))));
        }
        meant.iter().filter_map(|id| last.get(id).copied()).collect()
    }

    pub(super) fn replacements(&self) -> Result<Vec<(FieldId, Option<ArrayRef>)>> {
        let (table, Request { columns: names, replace_with, .. }) = (&self.table, self.request);
        let free_text = FREE_TEXT.iter().find(|(id, _)| *id == table.id).map_or(&[][..], |(_, names)| names);
        if table.id.is_trail()
            && table.id != TableId::REJECTED
            && (names.is_empty() || names.iter().any(|name| !free_text.contains(&name.as_str())))
        {
            let columns = if free_text.is_empty() { "none".to_owned() } else { free_text.join(", ") };
            return Err(Error::invalid(format!(
                "Of {}, only the values in these columns can be erased: {columns}.",
                table.name
            )));
        }
        let wrong = |_| Error::invalid(r#"replace_with is a JSON object, such as '{"customer": "erased-17"}'."#);
        let given: BTreeMap<String, Value> =
            replace_with.as_deref().map_or(Ok(BTreeMap::new()), serde_json::from_str).map_err(wrong)?;
        if let Some(name) = given.keys().find(|name| !names.contains(name)) {
            return Err(Error::invalid(format!("replace_with has {name}, and columns does not.")));
        }
        let mut replacements = Vec::new();
        for name in names {
            let (fields, value) = (self.fields_named(name), given.get(name).filter(|value| !value.is_null()));
            if fields.is_empty() {
                return Err(Error::invalid(format!("{} has no column {name}, and never dropped one.", table.name)));
            }
            for column in fields {
                let typed = |value| {
                    let texts = json_texts(&[value], &column.kind)
                        .map_err(|(_, problem)| Error::invalid(format!("column {name} {problem}")))?;
                    Ok::<_, Error>(conform(&texts, column, &self.scope.planner.zone)?)
                };
                let latest = self.definitions.version(table.id, CommitId::LATEST).map_or(table, |(_, latest)| latest);
                let replacement = match (value, self.why_not_null(column)) {
                    // `replace_with` is for the type that the column has now.
                    (value, why) if latest.successor_of(column.id) != column.id => {
                        let fitting =
                            value.filter(|value| is_marked(value, &column.kind)).and_then(|own| typed(own).ok());
                        why.map(|_| fitting.map_or_else(|| stand_in(value, &column.kind), Ok)).transpose()?
                    }
                    (None, None) => None,
                    (None, Some(why)) => {
                        return Err(Error::invalid(format!("{name} needs a value in replace_with, because {why}.")));
                    }
                    // Every proposal has a subject.
                    (Some(_), None) if (table.id, name.as_str()) != (TableId::PROPOSALS, "subject") => {
                        return Err(Error::invalid(format!(
                            "{name} can be NULL, so leave it out of replace_with. An erasure takes values away, and writes no others into the past."
                        )));
                    }
                    (Some(value), _) if !is_marked(value, &column.kind) => {
                        return Err(Error::invalid(format!(
                            "A text in replace_with must begin with '{MARK}', such as '{MARK}-17', so that nobody takes it for a real {name}."
                        )));
                    }
                    (Some(value), _) => Some(typed(value).map_err(|error| error.context("replace_with"))?),
                };
                replacements.push((column.id, replacement));
            }
        }
        Ok(replacements)
    }

    fn why_not_null(&self, column: &Column) -> Option<String> {
        let mut versions =
            self.definitions.versions(self.table.id).filter_map(|(_, table)| table.column_by_id(column.id));
        match self.context.store().removal().keyed_by(self.table.id, column.id) {
            Some(state) => Some(format!("the key of {} is made from it", state.name)),
            None if self.table.event_id().is_some_and(|id| id.fields.contains(&column.id)) => {
                Some("it is the event id".to_owned())
            }
            None if self
                .definitions
                .versions(self.table.id)
                .any(|(_, own)| own.valid_time().is_some_and(|time| time.id == column.id)) =>
            {
                Some("it is or was the 'valid-time'".to_owned())
            }
            None => versions.any(|version| !version.nullable).then(|| "it is or was NOT NULL".to_owned()),
        }
    }
}

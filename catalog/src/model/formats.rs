//! The formats that a table is exposed in besides its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::column::{Column, ColumnType};
use super::delta_features::types_of;
use super::error::{Error, Result};
use super::table::{Table, TableKind};

pub const EXPOSE: &str = "expose";

/// A format that `'expose'` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Iceberg,
    Delta,
    Hudi,
}

pub type Formats = BTreeSet<Format>;

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Iceberg => "iceberg",
            Self::Delta => "delta",
            Self::Hudi => "hudi",
        }
    }

    pub fn of_register(list: &str) -> Result<Formats> {
        Self::parse(list, [Self::Delta, Self::Hudi], "A register is an Iceberg table")
    }

    pub fn of_state(list: &str) -> Result<Formats> {
        Self::parse(list, [Self::Iceberg, Self::Delta], "State is a Paimon table")
    }

    fn parse(list: &str, possible: [Self; 2], own: &str) -> Result<Formats> {
        let [one, other] = possible.map(Self::name);
        let wrong = || {
            Error::invalid(format!("'{EXPOSE}' is '{one}', '{other}', '{one},{other}' or 'none'. {own} either way."))
        };
        let format = |name: &str| possible.into_iter().find(|own| own.name().eq_ignore_ascii_case(name.trim()));
        match list.trim().eq_ignore_ascii_case("none") {
            true => Ok(Formats::new()),
            false => list.split(',').map(|name| format(name).ok_or_else(wrong)).collect(),
        }
    }
}

/// Spark adds these to a Delta table that has deletion vectors.
const VECTOR_COLUMNS: [&str; 4] =
    ["_metadata", "_tmp_metadata_row_index", "__delta_internal_is_row_deleted", "__delta_internal_row_index"];

impl Table {
    /// Those that its `'expose'` names.
    pub fn formats(&self) -> Formats {
        match &self.kind {
            TableKind::Register { rules, .. } => {
                let each = [rules.delta.as_ref().map(|_| Format::Delta), rules.has_hudi.then_some(Format::Hudi)];
                each.into_iter().flatten().collect()
            }
            TableKind::State { options, .. } => {
                options.get(EXPOSE).and_then(|list| Format::of_state(list).ok()).unwrap_or_default()
            }
            TableKind::View { .. } => Formats::new(),
        }
    }

    /// The value of `'expose'` that gives those, if it has any.
    pub fn expose_option(&self) -> Option<String> {
        Some(Vec::from_iter(self.formats().into_iter().map(Format::name)).join(",")).filter(|list| !list.is_empty())
    }

    pub fn is_iceberg(&self) -> bool {
        self.is_register() || self.formats().contains(&Format::Iceberg)
    }

    pub(crate) fn check_delta_can_show(&self) -> Result<()> {
        let has_vectors = !self.is_register() && self.formats().contains(&Format::Delta);
        let is_taken = |own: &&Column| VECTOR_COLUMNS.iter().any(|name| own.name.eq_ignore_ascii_case(name));
        match self.columns.iter().find(is_taken).filter(|_| has_vectors) {
            Some(Column { name, .. }) => Err(Error::invalid(format!(
                "Spark has a column {name} of its own in Delta. {} cannot have both that name and 'delta' in '{EXPOSE}'.",
                self.name
            ))),
            None => Ok(()),
        }
    }

    /// Hudi's readers find a column in Parquet by its name, and take its type from an Avro schema.
    pub(crate) fn check_hudi_can_show(&self, earlier: &[Arc<Self>]) -> Result<()> {
        let is_avro_name = |name: &str| {
            !name.starts_with(|first: char| first.is_ascii_digit())
                && name.chars().all(|sign| sign.is_ascii_alphanumeric() || sign == '_')
        };
        let fields = self.columns.iter().flat_map(Column::family);
        for field in fields.filter(|_| self.formats().contains(&Format::Hudi)) {
            let why = match &field.kind {
                _ if field.name != field.stored_name => "is renamed or converted, or has a name that was used before",
                _ if !types_of(field, earlier).is_empty() => "is widened",
                _ if !is_avro_name(&field.name) => "has a name that is not all letters, digits and underscores",
                _ if field.name.starts_with("_hoodie_") => "has one of Hudi's own names",
                ColumnType::Map { key, .. } if !key.kind.is_stored_as_text() => "is a map whose keys are not text",
                _ => continue,
            };
            return Err(Error::invalid(format!(
                "The column {} {why}, which Hudi cannot show. {} cannot have both that and 'hudi' in '{EXPOSE}'.",
                field.name, self.name
            )));
        }
        Ok(())
    }
}

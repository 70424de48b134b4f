//! A table's columns as other engines get them.

use std::collections::BTreeMap;

use super::column::{Column, ColumnType};
use super::ids::FieldId;

/// What the open formats say of a table, apart from its rows.
#[derive(Clone, Debug, Default)]
pub(crate) struct Description {
    /// In their published types.
    pub columns: Vec<Column>,
    pub comment: Option<String>,
    pub column_comments: BTreeMap<FieldId, String>,
}

impl Column {
    /// With a stand-in for each type that some engine cannot read. A cast gives the values, and gives them back.
    pub(crate) fn published(&self) -> Self {
        let mut column = self.clone();
        column.children_mut().into_iter().for_each(|child| *child = child.published());
        match &mut column.kind {
            // Spark and Delta have no such type, and Paimon's stops at milliseconds.
            ColumnType::Time => column.kind = ColumnType::Varchar,
            // The `parquet` crate gives a single digit 64 bits, where Java's readers expect 32.
            ColumnType::Decimal { precision: precision @ 1, .. } => *precision = 2,
            _ => {}
        }
        column
    }
}

/// Whether any of `columns` is published in another type.
pub(crate) fn need_stand_ins(columns: &[Column]) -> bool {
    columns.iter().any(|column| column.published() != *column)
}

/// Adds underscores to each name that a format's readers take for a column of their own.
pub(crate) fn avoid_names(columns: &mut [Column], reserved: &[&str]) {
    for place in 0..columns.len() {
        if reserved.contains(&columns[place].name.as_str()) {
            let mut name = columns[place].name.clone();
            while columns.iter().any(|other| other.name.eq_ignore_ascii_case(&name)) {
                name.push('_');
            }
            columns[place].name = name;
        }
    }
}

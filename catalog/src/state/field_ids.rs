//! Each definition of a state table numbers its columns afresh. The open formats need ids that last.

use std::mem::discriminant;

use crate::model::column::{Column, ColumnType};
use crate::model::ids::FieldId;

/// Numbers the columns of one definition after another.
pub(super) struct FieldIds {
    pub highest: i32,
    previous: Vec<Column>,
    /// Whether a format lets a field that is not nested change from one type to another.
    can_change: fn(&ColumnType, &ColumnType) -> bool,
}

impl FieldIds {
    pub(super) fn new(first: i32, can_change: fn(&ColumnType, &ColumnType) -> bool) -> Self {
        Self { highest: first - 1, previous: Vec::new(), can_change }
    }

    /// A field keeps its id for as long as it keeps its name, and a type that the format can follow.
    pub(super) fn next(&mut self, mut columns: Vec<Column>) -> Vec<Column> {
        let previous = std::mem::take(&mut self.previous);
        self.number(columns.iter_mut().collect(), previous.iter().collect());
        self.previous.clone_from(&columns);
        columns
    }

    fn number(&mut self, fields: Vec<&mut Column>, earlier: Vec<&Column>) {
        for field in fields {
            let same = earlier.iter().find(|old| {
                old.name == field.name
                    && match old.kind.is_nested() || field.kind.is_nested() {
                        true => discriminant(&old.kind) == discriminant(&field.kind),
                        false => old.kind.arrow() == field.kind.arrow() || (self.can_change)(&old.kind, &field.kind),
                    }
            });
            self.highest += i32::from(same.is_none());
            field.id = same.map_or(FieldId(self.highest), |same| same.id);
            self.number(field.children_mut(), same.map(|same| same.children()).unwrap_or_default());
        }
    }
}

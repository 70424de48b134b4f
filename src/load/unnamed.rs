//! Columns that have no name in the header of a CSV file or a sheet, such as the index that pandas and R write first.

use serde_json::Value;

use super::Result;
use super::dialect::Dialect;
use super::source::column_for;

pub(super) struct Unnamed {
    pub place: usize,
    is_empty: bool,
    /// Whether it has numbered the rows from 0, and whether from 1.
    counts_from: [bool; 2],
    rows: usize,
}

impl Unnamed {
    pub(super) fn new(place: usize) -> Self {
        Self { place, is_empty: true, counts_from: [place == 0; 2], rows: 0 }
    }

    pub(super) fn note(&mut self, row: &[Value]) {
        let text = match row.get(self.place) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.trim().to_owned(),
            Some(cell) => cell.to_string(),
        };
        self.is_empty &= text.is_empty();
        for (first, counts) in self.counts_from.iter_mut().enumerate() {
            *counts = *counts && text == (first + self.rows).to_string();
        }
        self.rows += 1;
    }

    /// Whether it is loaded. `known` are the columns of the register, if it exists. One that the register lacks is left
    /// out only if it says nothing that the order of the rows does not.
    pub(super) fn is_kept(&self, dialect: &Dialect, known: &[&str]) -> Result<bool> {
        let name = dialect.names.get(self.place).and_then(Option::as_deref).unwrap_or_default();
        if self.is_empty || known.is_empty() || column_for(known, name).is_some() {
            return Ok(!self.is_empty);
        }
        if self.counts_from.contains(&true) {
            return Ok(false);
        }
        Err(format!(
            "column {} has values and no name, and the register has no {name}. Add that column, or name them all with --skip {} --columns, or save the file without it, as index=False does in pandas.",
            self.place + 1,
            dialect.lines_before_rows()
        )
        .into())
    }
}

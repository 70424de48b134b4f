//! Rows as CSV that `asofdb load` reads back unchanged.

use asofdb_catalog::model::display;
use std::io::Write;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::{NULL_ROW, Result, is_formula};
use crate::json::{Numbers, json_of, text_of};

/// A batch's values as the text that `load` reads, with nested ones as JSON.
pub(super) struct Texts<'a>(Vec<(&'a ArrayRef, Option<NullBuffer>, ArrayFormatter<'a>)>);

impl<'a> Texts<'a> {
    pub(super) fn of(batch: &'a RecordBatch) -> Result<Self> {
        let column = |values: &'a ArrayRef| {
            Ok((values, values.logical_nulls(), display::formatter(values, &FormatOptions::new())?))
        };
        batch.columns().iter().map(column).collect::<Result<_>>().map(Self)
    }

    pub(super) fn row(&self, row: usize) -> Result<Vec<Option<String>>> {
        let each = self.0.iter().map(|(values, nulls, formatter)| {
            Ok(match values.data_type() {
                _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => None,
                kind if kind.is_nested() => Some(json_of(values, row, Numbers::Plain)?.to_string()),
                _ => Some(text_of(values, formatter, row)?),
            })
        });
        each.collect()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Csv {
    pub escapes_formulas: bool,
}

impl Csv {
    /// Quotes also set empty text apart from NULL, and keep a reader from taking another separator for the file's.
    fn field(self, mut text: String, is_text: bool) -> String {
        if self.escapes_formulas && is_text && is_formula(&text) {
            text.insert(0, '\'');
        }
        let needs_quotes = text.is_empty()
            || text == NULL_ROW
            || text.trim() != text
            || text.contains([',', '"', '\n', '\r', ';', '\t', '|', '\0', '\u{1a}', '\u{feff}']);
        if needs_quotes { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
    }

    pub(crate) fn write_header(self, mut output: impl Write, schema: &Schema) -> Result<()> {
        let names: Vec<String> = schema.fields().iter().map(|field| self.field(field.name().clone(), true)).collect();
        Ok(writeln!(output, "{}", names.join(","))?)
    }

    pub(crate) fn write_rows(self, mut output: impl Write, batch: &RecordBatch) -> Result<()> {
        let texts = Texts::of(batch)?;
        for row in 0..batch.num_rows() {
            let fields = texts.row(row)?.into_iter().zip(batch.columns()).map(|(text, values)| {
                text.map(|text| self.field(text, values.data_type().is_string())).unwrap_or_default()
            });
            let mut fields: Vec<String> = fields.collect();
            // A row that equals the header is quoted, or `load` would take it for the header of a second file.
            if fields.iter().eq(batch.schema_ref().fields().iter().map(|field| field.name()))
                && let Some(first) = fields.first_mut()
            {
                *first = format!("\"{first}\"");
            }
            writeln!(
                output,
                "{}{}",
                if fields.iter().all(String::is_empty) { NULL_ROW } else { "" },
                fields.join(",")
            )?;
        }
        Ok(output.flush()?)
    }
}

//! Rows as CSV that `asofdb load` reads back unchanged.

use std::io::{BufWriter, Write, stdout};

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::Result;
use crate::json::{Numbers, json_of, text_of};
use crate::load::csv::NULL_ROW;
use crate::load::lines::is_formula;

#[derive(Clone, Copy)]
pub(super) struct Csv {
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

    pub(super) fn write_header(self, schema: &Schema) -> Result<()> {
        let names: Vec<String> = schema.fields().iter().map(|field| self.field(field.name().clone(), true)).collect();
        Ok(writeln!(stdout(), "{}", names.join(","))?)
    }

    pub(super) fn write_rows(self, batch: &RecordBatch) -> Result<()> {
        let (mut output, options) = (BufWriter::new(stdout().lock()), FormatOptions::new());
        let columns = batch
            .columns()
            .iter()
            .map(|values| Ok((values, values.logical_nulls(), ArrayFormatter::try_new(values, &options)?)));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            let fields = columns.iter().map(|(values, nulls, formatter)| {
                Ok(match values.data_type() {
                    _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => String::new(),
                    kind if kind.is_nested() => self.field(json_of(values, row, Numbers::Plain)?.to_string(), false),
                    kind => self.field(text_of(values, formatter, row)?, kind.is_string()),
                })
            });
            let mut fields = fields.collect::<Result<Vec<_>>>()?;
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

//! Rows as CSV that `asofdb load` reads back unchanged.

use std::io::{BufWriter, Write, stdout};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::Value;

use super::Result;
use crate::load::csv::NULL_ROW;
use crate::load::lines::is_formula;

#[derive(Clone, Copy)]
pub(super) struct Csv {
    pub escapes_formulas: bool,
}

fn plain(values: &dyn Array, formatter: &ArrayFormatter, row: usize) -> Result<String> {
    let text = formatter.value(row).try_to_string()?;
    Ok(if matches!(values.data_type(), DataType::Binary | DataType::FixedSizeBinary(_)) {
        format!("\\x{text}")
    } else {
        text
    })
}

fn json(values: &dyn Array, row: usize) -> Result<Value> {
    let items = |items: &dyn Array| (0..items.len()).map(|item| json(items, item)).collect::<Result<Vec<_>>>();
    Ok(match values.data_type() {
        kind if kind.is_null() || values.is_null(row) => Value::Null,
        DataType::List(_) => items(&values.as_list::<i32>().value(row))?.into(),
        DataType::FixedSizeList(..) => items(&values.as_fixed_size_list().value(row))?.into(),
        DataType::Struct(fields) => {
            let each = fields
                .iter()
                .zip(values.as_struct().columns())
                .map(|(field, values)| Ok((field.name().clone(), json(values, row)?)));
            Value::Object(each.collect::<Result<_>>()?)
        }
        DataType::Map(..) => {
            let entries = values.as_map().value(row);
            let keys = items(entries.column(0))?
                .into_iter()
                .map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned));
            Value::Object(keys.zip(items(entries.column(1))?).collect())
        }
        kind => {
            let text = plain(values, &ArrayFormatter::try_new(values, &FormatOptions::new())?, row)?;
            Some(&text)
                .filter(|_| kind.is_numeric() || *kind == DataType::Boolean)
                .and_then(|text| text.parse().ok())
                .unwrap_or(text.into())
        }
    })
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
                    kind if kind.is_nested() => self.field(json(values, row)?.to_string(), false),
                    kind => self.field(plain(values, formatter, row)?, kind.is_string()),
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

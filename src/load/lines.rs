//! The rows of a CSV or JSON file or of a sheet, as values that have no types yet.

use std::collections::HashMap;
use std::io::BufRead;

use asofdb_catalog::json::{JsonReader, JsonRow};
use serde_json::Value;

use super::csv::{Cell, Record, Records};
use super::dialect::Dialect;
use super::sheet::SheetRows;
use super::{COLUMNS_MAX, Reading, Result, shown};
use crate::spreadsheet::{NULL_ROW, is_formula};

pub(super) fn unescaped<'a>(text: &'a str, reading: &Reading) -> &'a str {
    text.strip_prefix('\'').filter(|_| reading.unescape_formulas && is_formula(text)).unwrap_or(text)
}

enum Parser {
    Csv(Records, Dialect),
    Sheet(SheetRows, Dialect),
    /// With the place of each key.
    Json(JsonReader, HashMap<String, usize>),
}

pub(super) struct Lines {
    parser: Parser,
    pub reading: Reading,
    pub names: Vec<String>,
    /// Of the rows so far.
    pub bytes: usize,
    /// The line of a CSV file's first row, and its number of fields.
    first_row: Option<(u64, usize)>,
}

impl Lines {
    /// With no `dialect`, it is JSON.
    pub(super) fn new(
        text: Box<dyn BufRead + Send>,
        (dialect, is_sheet): (Option<&Dialect>, bool),
        names: &[String],
        reading: &Reading,
    ) -> Result<Self> {
        let parser = match dialect {
            Some(dialect) if is_sheet => Parser::Sheet(SheetRows(text), dialect.clone()),
            Some(dialect) => Parser::Csv(
                Records::new(text, dialect.delimiter, dialect.quoting, dialect.lines_above)?,
                dialect.clone(),
            ),
            None => Parser::Json(JsonReader::new(text), HashMap::new()),
        };
        Ok(Self { parser, reading: reading.clone(), names: names.to_vec(), bytes: 0, first_row: None })
    }

    /// A row may be shorter than `names`, which grow as JSON brings new keys.
    pub(super) fn next(&mut self) -> Result<Option<(u64, Vec<Value>)>> {
        match &mut self.parser {
            Parser::Json(reader, places) => {
                let Some((line, JsonRow(entries))) = reader.next_row()? else { return Ok(None) };
                let mut values: Vec<Option<Value>> = vec![None; self.names.len()];
                for (key, value) in entries {
                    let place = places.get(&key).copied().unwrap_or_else(|| {
                        let place = self
                            .names
                            .iter()
                            .position(|name| name.to_lowercase() == key.to_lowercase())
                            .unwrap_or(self.names.len());
                        self.names.extend((place == self.names.len()).then(|| key.clone()));
                        *places.entry(key.clone()).or_insert(place)
                    });
                    values.resize(self.names.len(), None);
                    let is_null = value.as_str().is_some_and(|text| self.reading.nulls.iter().any(|null| null == text));
                    if values[place].replace(if is_null { Value::Null } else { value }).is_some() {
                        return Err(format!("line {line} has the key {} twice.", shown(&key)).into());
                    }
                    if places.len() > COLUMNS_MAX {
                        return Err(format!("it has more than {COLUMNS_MAX} keys.").into());
                    }
                }
                self.bytes += reader.row_bytes() + self.names.len() * size_of::<Value>();
                Ok(Some((line, values.into_iter().map(Option::unwrap_or_default).collect())))
            }
            Parser::Sheet(rows, dialect) => {
                let row = rows.next(dialect, &self.reading)?;
                let values = row.iter().flat_map(|(_, values)| values);
                self.bytes +=
                    values.map(|value| value.as_str().map_or(0, str::len) + size_of::<Value>()).sum::<usize>();
                Ok(row)
            }
            Parser::Csv(records, dialect) => loop {
                let Some(record) = records.next()? else { return Ok(None) };
                let is_blank =
                    record.filled() == 0 && (dialect.quotes_all || record.cells.iter().all(|cell| !cell.is_quoted));
                let (line, header) = (record.line, dialect.header.as_ref());
                if is_blank || header.is_some_and(|header| header.line == line) {
                    continue;
                }
                if header.is_some_and(|header| header.cells.len() > 1 && header.cells == record.cells) {
                    return Err(format!(
                        "line {line} repeats the header. Load each file by its own name, and not joined to another."
                    )
                    .into());
                }
                check_fields(&record, *self.first_row.get_or_insert((line, record.cells.len())), dialect)?;
                self.bytes += record.cells.iter().map(|cell| cell.text.len() + size_of::<Value>()).sum::<usize>();
                let cells = record.cells.into_iter().zip(&dialect.names).filter(|(_, name)| name.is_some());
                return Ok(Some((line, cells.map(|(cell, _)| value_of(cell, dialect, &self.reading)).collect())));
            },
        }
    }
}

/// Empty fields after the last column are allowed if every row has them. In one row alone, they show that a separator
/// within a value has pushed the others along.
fn check_fields(row: &Record, first_row: (u64, usize), dialect: &Dialect) -> Result<()> {
    let (own, width) = ((row.line, row.cells.len()), dialect.names.len());
    let in_header = dialect.header.as_ref().map_or(width, |header| header.cells.len());
    if row.width() > width && row.width() <= in_header {
        return Err(format!(
            "line {} has a value in column {}, which has no name in the header. Name it there, or name them all with --skip {} --columns.",
            row.line,
            row.width(),
            dialect.lines_above + 1
        )
        .into());
    }
    let names = if dialect.header.is_some() { "the header" } else { "--columns" };
    let ((line, count), other, expected) = if row.width() > width || own.1 < width {
        (own, names.to_owned(), in_header)
    } else if own.1 == first_row.1 {
        return Ok(());
    } else if own.1 == in_header {
        (first_row, names.to_owned(), in_header)
    } else {
        (own, format!("line {}", first_row.0), first_row.1)
    };
    let way_out = match count > expected {
        true => format!("Put quotes around any value that has {:?} in it", char::from(dialect.delimiter)),
        false => "Give the row every field, even an empty one, or remove it".to_owned(),
    };
    let plural = if count == 1 { "" } else { "s" };
    Err(format!(
        "line {line} has {count} field{plural}, and {other} has {expected}. {way_out}. If the file was misread, give --skip or --delimiter."
    )
    .into())
}

fn value_of(Cell { mut text, is_quoted }: Cell, dialect: &Dialect, reading: &Reading) -> Value {
    if dialect.is_padded && !is_quoted {
        text = text.trim().to_owned();
    }
    if (text.is_empty() && (!is_quoted || dialect.quotes_all))
        || (!is_quoted && (text == NULL_ROW || (dialect.is_from_r && text == "NA")))
        || reading.nulls.contains(&text)
    {
        return Value::Null;
    }
    if unescaped(&text, reading).len() < text.len() {
        return unescaped(&text, reading).into();
    }
    // How a spreadsheet is made to keep leading zeros.
    let code = text
        .strip_prefix("=\"")
        .and_then(|rest| rest.strip_suffix('"'))
        .filter(|code| !is_quoted && !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_digit()));
    code.map(Value::from).unwrap_or(Value::String(text))
}

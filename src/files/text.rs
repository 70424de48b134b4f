//! CSV and JSON files: rows of values that have no types yet.

use std::collections::HashMap;

use asofdb_catalog::{BadValue, Column, ColumnType, JsonReader, JsonRow, json_texts};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use super::csv::{Cell, NULL_ROW, Records};
use super::dialect::Dialect;
use super::respell::respell;
use super::source::{Places, Rows, column_for};
use super::survey::{Spelling, Survey, conclude};
use super::{BATCH_BYTES, BATCH_ROWS_MAX, COLUMNS_MAX, Format, Input, Reading, Result, encoding, numbers, shown};

/// Whether a spreadsheet would run it. A quote in front stops that, so text that begins with one needs another.
pub(crate) fn is_formula(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

pub(super) fn unescaped<'a>(text: &'a str, reading: &Reading) -> &'a str {
    text.strip_prefix('\'').filter(|_| reading.unescape_formulas && is_formula(text)).unwrap_or(text)
}

#[derive(Clone)]
pub(super) struct TextFile {
    input: Input,
    reading: Reading,
    encoding: &'static Encoding,
    /// `None` for JSON.
    dialect: Option<Dialect>,
    pub names: Vec<String>,
    pub spellings: Vec<Spelling>,
}

enum Parser {
    Csv(Records, Dialect),
    /// With the place of each key.
    Json(JsonReader, HashMap<String, usize>),
}

struct Lines {
    parser: Parser,
    reading: Reading,
    names: Vec<String>,
    /// Of the rows so far.
    bytes: usize,
}

impl Lines {
    /// A row may be shorter than `names`, which grow as JSON brings new keys.
    fn next(&mut self) -> Result<Option<(u64, Vec<Value>)>> {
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
                let (count, width) = (
                    record.cells.len(),
                    dialect.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
                );
                let is_named = |place: usize| dialect.names.get(place).is_some_and(|name| !name.is_empty());
                match record
                    .cells
                    .iter()
                    .enumerate()
                    .position(|(place, cell)| !is_named(place) && !cell.text.trim().is_empty())
                {
                    Some(place) if place < dialect.names.len() => {
                        return Err(format!(
                            "line {line} has a value in column {}, which has no name in the header.",
                            place + 1
                        )
                        .into());
                    }
                    extra if extra.is_some() || count < width => {
                        let plural = if count == 1 { "" } else { "s" };
                        return Err(
                            format!("line {line} has {count} field{plural}, and the header has {width}.").into()
                        );
                    }
                    _ => {}
                }
                self.bytes += record.cells.iter().map(|cell| cell.text.len() + size_of::<Value>()).sum::<usize>();
                let cells = record.cells.into_iter().enumerate().filter(|(place, _)| is_named(*place));
                return Ok(Some((line, cells.map(|(_, cell)| value_of(cell, dialect, &self.reading)).collect())));
            },
        }
    }
}

fn value_of(Cell { mut text, is_quoted }: Cell, dialect: &Dialect, reading: &Reading) -> Value {
    if dialect.is_padded && !is_quoted {
        text = text.trim().to_owned();
    }
    if (text.is_empty() && (!is_quoted || dialect.quotes_all))
        || (text == NULL_ROW && !is_quoted)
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

impl TextFile {
    /// Reads it all once. `existing` are the register's columns, or none.
    pub(super) fn open(input: &Input, reading: &Reading, existing: &[Column], format: Option<Format>) -> Result<Self> {
        let encoding = encoding::of(input, reading)?;
        let (open, known): (_, Vec<&str>) =
            (|| encoding::decoded(input, encoding), existing.iter().map(|column| column.name.as_str()).collect());
        let is_json = format.map_or_else(|| starts_like_json(open()), |format| format == Format::Json);
        let dialect = (!is_json).then(|| Dialect::find(open, reading, &known)).transpose()?;
        let names =
            dialect.iter().flat_map(|dialect| &dialect.names).filter(|name| !name.is_empty()).cloned().collect();
        let mut file =
            Self { input: input.clone(), reading: reading.clone(), encoding, dialect, names, spellings: Vec::new() };

        let (mut lines, mut surveys, mut totals) = (file.lines()?, Vec::new(), None);
        loop {
            let row = lines.next()?;
            let wanted = |name: &String| {
                column_for(&known, name)
                    .map(|place| existing[place].kind.clone())
                    .or((!known.is_empty()).then_some(ColumnType::Varchar))
            };
            surveys.extend(lines.names[surveys.len()..].iter().map(|name| Survey::new(wanted(name))));
            let Some((line, values)) = row else { break };
            let first = surveys.iter().zip(&values).find_map(|(survey, value)| Some((survey, value.as_str()?)));
            totals = first.filter(|(survey, text)| !is_json && survey.is_label_of_totals(text)).map(|_| line);
            surveys.iter_mut().zip(&values).for_each(|(survey, value)| survey.note(line, value, is_json, reading));
        }
        if let Some(line) = totals {
            return Err(format!("line {line} seems to be a row of totals, which would count twice. Remove it.").into());
        }
        let is_plain = file.dialect.as_ref().is_none_or(|dialect| dialect.delimiter == b',');
        (file.spellings, file.names) = (conclude(&lines.names, &surveys, is_plain, reading)?, lines.names);
        Ok(file)
    }

    fn lines(&self) -> Result<Lines> {
        let text = encoding::decoded(&self.input, self.encoding);
        let parser = match &self.dialect {
            Some(dialect) => Parser::Csv(Records::new(text, dialect.delimiter, dialect.lines_above)?, dialect.clone()),
            None => Parser::Json(JsonReader::new(text), HashMap::new()),
        };
        Ok(Lines { parser, reading: self.reading.clone(), names: self.names.clone(), bytes: 0 })
    }

    /// What was found that is not the usual.
    pub(super) fn peculiarities(&self) -> Vec<String> {
        let mut found = Vec::from_iter((self.encoding != UTF_8).then(|| self.encoding.name().to_owned()));
        if let Some(Dialect { delimiter, lines_above, .. }) = &self.dialect {
            found.extend(
                (*delimiter != b',' && self.names.len() > 1)
                    .then(|| format!("{:?} between fields", char::from(*delimiter))),
            );
            found.extend((*lines_above > 0).then(|| format!("nothing taken from above line {}", lines_above + 1)));
        }
        found.extend(
            self.spellings
                .iter()
                .any(|spelling| spelling.mark == numbers::Mark::Comma)
                .then(|| "decimal commas".to_owned()),
        );
        found.extend(self.names.iter().zip(&self.spellings).filter_map(|(name, spelling)| {
            spelling
                .odd_value
                .as_ref()
                .map(|(line, text)| format!("{name} as text, because of '{}' on line {line}", shown(text)))
        }));
        found
    }

    pub(super) fn format_name(&self) -> &'static str {
        if self.dialect.is_some() { "CSV" } else { "JSON" }
    }

    /// `targets` has the register's column for each of `names`, unless it is dropped.
    pub(super) fn rows(
        &self,
        targets: Vec<Option<Column>>,
    ) -> Result<impl FnMut() -> Result<Option<Rows>> + Send + use<>> {
        let (mut lines, spellings, input) = (self.lines()?, self.spellings.clone(), self.input.clone());
        Ok(move || {
            let (mut numbers, mut rows, limit) = (Vec::new(), Vec::new(), lines.bytes + BATCH_BYTES);
            while rows.len() < BATCH_ROWS_MAX
                && lines.bytes < limit
                && let Some((line, values)) = lines.next()?
            {
                numbers.push(line);
                rows.push(values);
            }
            if lines.names.len() > targets.len() {
                return Err("it changed while it was read.".into());
            }
            let (mut columns, mut spelled) = (Vec::new(), Vec::new());
            for (place, (target, spelling)) in targets.iter().zip(&spellings).enumerate() {
                let Some(column) = target else {
                    columns.push(None);
                    continue;
                };
                let refusal = |(row, problem): (usize, String)| {
                    format!("line {}: {}.", numbers[row], BadValue::new(None, column, problem))
                };
                let mut originals = Vec::new();
                for (row, value) in
                    rows.iter_mut().enumerate().filter_map(|(row, values)| Some((row, values.get_mut(place)?)))
                {
                    let plain =
                        respell(value, column, spelling, &lines.reading).map_err(|problem| refusal((row, problem)))?;
                    if let Some(plain) = plain.filter(|plain| plain != value)
                        && let Value::String(original) = std::mem::replace(value, plain)
                    {
                        originals.push((row, original));
                    }
                }
                spelled.push((column.name.clone(), originals));
                let values: Vec<&Value> = rows.iter().map(|values| values.get(place).unwrap_or(&Value::Null)).collect();
                columns.push(Some(json_texts(&values, &column.kind).map_err(refusal)?));
            }
            Ok((!rows.is_empty()).then(|| Rows {
                columns,
                count: rows.len(),
                places: Places::Lines(numbers),
                spelled,
                bytes_read: input.position(),
            }))
        })
    }
}

/// A header may well begin with a bracket, as in `[id],[name]`.
fn starts_like_json(mut text: Box<dyn std::io::BufRead + Send>) -> bool {
    let start = text.fill_buf().unwrap_or_default().iter().filter(|byte| !byte.is_ascii_whitespace()).take(2);
    matches!(start.copied().collect::<Vec<u8>>()[..], [b'{', b'"' | b'}'] | [b'[', b'{' | b']'])
}

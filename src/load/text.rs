//! CSV and JSON files and sheets, which are read once to learn their columns and again for their rows.

use asofdb_catalog::json::json_texts;
use asofdb_catalog::model::column::{Column, ColumnType};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use super::csv::Quoting;
use super::dialect::Dialect;
use super::input::Input;
use super::lines::Lines;
use super::respell::respell;
use super::sheet::{Sheet, SheetRows};
use super::source::{Places, Rows, column_for};
use super::spelling::{Spelling, conclude};
use super::survey::{Survey, is_moment};
use super::unnamed::Unnamed;
use super::{BATCH_BYTES, BATCH_ROWS_MAX, Format, Reading, Result, argument, cells, encoding, numbers};

#[derive(Clone)]
pub(super) struct TextFile {
    input: Input,
    reading: Reading,
    encoding: &'static Encoding,
    /// `None` for JSON.
    dialect: Option<Dialect>,
    sheet: Option<Sheet>,
    pub names: Vec<String>,
    pub spellings: Vec<Spelling>,
}

impl TextFile {
    /// Reads it all once. `existing` are the register's columns, or none.
    pub(super) fn open(
        input: &Input,
        reading: &Reading,
        existing: &[Column],
        (format, sheet): (Option<Format>, Option<Sheet>),
    ) -> Result<Self> {
        let encoding = if sheet.is_some() { UTF_8 } else { encoding::of(input, reading)? };
        let (open, mut known): (_, Vec<&str>) =
            (|| encoding::decoded(input, encoding), existing.iter().map(|column| column.name.as_str()).collect());
        if !known.is_empty() {
            // These show which line is the header as well as the register's own do.
            let skipped = reading.skip_columns.iter().filter(|name| column_for(&known, name).is_none());
            known.extend(skipped.map(String::as_str).collect::<Vec<_>>());
        }
        let is_json = format.map_or_else(|| starts_like_json(open()), |format| format == Format::Json);
        let dialect = match sheet {
            Some(_) => Some(Dialect::of_sheet(SheetRows(open()), reading, &known)?),
            None => (!is_json).then(|| Dialect::find(open, reading, &known)).transpose()?,
        };
        let names = dialect.as_ref().map(Dialect::kept_names).unwrap_or_default();
        let mut unnamed: Vec<_> =
            dialect.iter().flat_map(|dialect| &dialect.unnamed).copied().map(Unnamed::new).collect();
        let mut file = Self {
            input: input.clone(),
            reading: reading.clone(),
            encoding,
            dialect,
            sheet,
            names,
            spellings: Vec::new(),
        };

        let (mut lines, mut surveys, mut totals) = (file.lines()?, Vec::new(), None);
        loop {
            let row = lines.next()?;
            // A column that the register lacks is refused later, whatever it holds.
            let kind = |name: &str| {
                let column = column_for(&known, name).and_then(|place| existing.get(place));
                column.map_or(&ColumnType::Varchar, |column| &column.kind)
            };
            for (place, name) in lines.names.iter().enumerate().skip(surveys.len()) {
                let mut survey = Survey::new(name, (!known.is_empty()).then(|| kind(name)), reading);
                survey.stored =
                    file.sheet.as_ref().zip(file.dialect.as_ref()).map(|(own, dialect)| own.stored(place, dialect));
                surveys.push(survey);
            }
            let Some((line, values)) = row else { break };
            let first = surveys.iter().zip(&values).find_map(|(survey, value)| Some((survey, value.as_str()?)));
            totals = first.filter(|(survey, text)| !is_json && survey.is_label_of_totals(text)).map(|_| line);
            surveys.iter_mut().zip(&values).for_each(|(survey, value)| survey.note(line, value, is_json, reading));
            unnamed.iter_mut().for_each(|column| column.note(&values));
        }
        if let Some(line) = totals {
            return Err(format!("line {line} seems to be a row of totals, which would count twice. Remove it.").into());
        }
        if let Some(dialect) = &mut file.dialect {
            // From the right, so that the places of the others hold.
            for column in unnamed.iter().rev() {
                if !column.is_kept(dialect, &known)? {
                    dialect.names[column.place] = None;
                    lines.names.remove(column.place);
                    surveys.remove(column.place);
                }
            }
        }
        let delimiter = file.dialect.as_ref().map(|dialect| dialect.delimiter);
        (file.spellings, file.names) = (conclude(&lines.names, &surveys, delimiter, reading)?, lines.names);
        Ok(file)
    }

    fn lines(&self) -> Result<Lines> {
        let layout = (self.dialect.as_ref(), self.sheet.is_some());
        Lines::new(encoding::decoded(&self.input, self.encoding), layout, &self.names, &self.reading)
    }

    /// What was found that is not the usual.
    pub(super) fn peculiarities(&self) -> Vec<String> {
        let mut found = Vec::from_iter((self.encoding != UTF_8).then(|| self.encoding.name().to_owned()));
        found.extend(
            self.sheet.iter().filter(|own| own.has_others).map(|own| format!("only the sheet {}", argument(&own.name))),
        );
        if let Some(Dialect { delimiter, quoting, lines_above, .. }) = &self.dialect {
            found.extend(
                (*delimiter != b',' && self.names.len() > 1 && self.sheet.is_none())
                    .then(|| format!("{:?} between fields", char::from(*delimiter))),
            );
            found.extend((*quoting == Quoting::None).then(|| "quotes as text".to_owned()));
            found.extend((*lines_above > 0).then(|| format!("nothing taken from above line {}", lines_above + 1)));
        }
        found.extend(
            self.spellings
                .iter()
                .any(|spelling| spelling.mark == numbers::Mark::Comma)
                .then(|| "decimal commas".to_owned()),
        );
        found
    }

    pub(super) fn format_name(&self) -> &'static str {
        match (&self.sheet, &self.dialect) {
            (Some(_), _) => "XLSX",
            (_, Some(_)) => "CSV",
            _ => "JSON",
        }
    }

    /// `targets` has the register's column for each of `names`, unless it is dropped.
    pub(super) fn rows(
        &self,
        targets: Vec<Option<Column>>,
    ) -> Result<impl FnMut() -> Result<Option<Rows>> + Send + use<>> {
        let (mut lines, spellings, input) = (self.lines()?, self.spellings.clone(), self.input.clone());
        let (is_csv, is_sheet) = (self.dialect.is_some(), self.sheet.is_some());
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
            let (mut columns, mut spelled, places) = (Vec::new(), Vec::new(), Places::Lines(numbers));
            for (place, (target, spelling)) in targets.iter().zip(&spellings).enumerate() {
                let Some(column) = target else {
                    columns.push(None);
                    continue;
                };
                let refusal = |bad| places.refusal(column, bad);
                let mut originals = Vec::new();
                for (row, value) in
                    rows.iter_mut().enumerate().filter_map(|(row, values)| Some((row, values.get_mut(place)?)))
                {
                    if is_sheet {
                        make_exact(value, &column.kind).map_err(|problem| refusal((row, problem)))?;
                    }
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
                // A cell holds the text of a JSON value, where a JSON file holds the value.
                let kind = if is_csv && column.kind == ColumnType::Json { &ColumnType::Varchar } else { &column.kind };
                columns.push(Some(json_texts(&values, kind).map_err(refusal)?));
            }
            Ok((!rows.is_empty()).then(|| Rows {
                columns,
                count: rows.len(),
                places,
                spelled,
                bytes_read: input.position(),
            }))
        })
    }
}

/// A cell's number is a double, which only a column of floats takes as it is.
fn make_exact(value: &mut Value, kind: &ColumnType) -> Result<(), String> {
    let Some(number) = value.as_number().filter(|_| !kind.is_float()).map(ToString::to_string) else { return Ok(()) };
    let exact = cells::exact(&number).ok_or_else(|| {
        format!("is {kind}, and {number} may have lost digits, as a sheet keeps only 15. Store it as text there")
    })?;
    // As text, 20261021 is a date.
    *value = match exact.parse() {
        Ok(number) if !is_moment(kind) => Value::Number(number),
        _ => Value::String(exact),
    };
    Ok(())
}

/// A header may well begin with a bracket, as in `[id],[name]`.
fn starts_like_json(mut text: Box<dyn std::io::BufRead + Send>) -> bool {
    let start = text.fill_buf().unwrap_or_default().iter().filter(|byte| !byte.is_ascii_whitespace()).take(2);
    matches!(start.copied().collect::<Vec<u8>>()[..], [b'{', b'"' | b'}'] | [b'[', b'{' | b']'])
}

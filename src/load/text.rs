//! CSV and JSON files, which are read once to learn their columns and again for their rows.

use asofdb_catalog::json::json_texts;
use asofdb_catalog::model::column::{Column, ColumnType};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use super::csv::Quoting;
use super::dialect::Dialect;
use super::input::Input;
use super::lines::Lines;
use super::respell::respell;
use super::source::{Places, Rows, column_for};
use super::spelling::{Spelling, conclude};
use super::survey::Survey;
use super::unnamed::Unnamed;
use super::{BATCH_BYTES, BATCH_ROWS_MAX, Format, Reading, Result, encoding, numbers};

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

impl TextFile {
    /// Reads it all once. `existing` are the register's columns, or none.
    pub(super) fn open(input: &Input, reading: &Reading, existing: &[Column], format: Option<Format>) -> Result<Self> {
        let encoding = encoding::of(input, reading)?;
        let (open, known): (_, Vec<&str>) =
            (|| encoding::decoded(input, encoding), existing.iter().map(|column| column.name.as_str()).collect());
        let is_json = format.map_or_else(|| starts_like_json(open()), |format| format == Format::Json);
        let dialect = (!is_json).then(|| Dialect::find(open, reading, &known)).transpose()?;
        let names = dialect.as_ref().map(Dialect::kept_names).unwrap_or_default();
        let mut unnamed: Vec<_> =
            dialect.iter().flat_map(|dialect| &dialect.unnamed).copied().map(Unnamed::new).collect();
        let mut file =
            Self { input: input.clone(), reading: reading.clone(), encoding, dialect, names, spellings: Vec::new() };

        let (mut lines, mut surveys, mut totals) = (file.lines()?, Vec::new(), None);
        loop {
            let row = lines.next()?;
            // A column that the register lacks is refused later, whatever it holds.
            let kind =
                |name: &str| column_for(&known, name).map_or(&ColumnType::Varchar, |place| &existing[place].kind);
            let survey = |name: &String| Survey::new(name, (!known.is_empty()).then(|| kind(name)), reading);
            surveys.extend(lines.names[surveys.len()..].iter().map(survey));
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
        Lines::new(encoding::decoded(&self.input, self.encoding), self.dialect.as_ref(), &self.names, &self.reading)
    }

    /// What was found that is not the usual.
    pub(super) fn peculiarities(&self) -> Vec<String> {
        let mut found = Vec::from_iter((self.encoding != UTF_8).then(|| self.encoding.name().to_owned()));
        if let Some(Dialect { delimiter, quoting, lines_above, .. }) = &self.dialect {
            found.extend(
                (*delimiter != b',' && self.names.len() > 1)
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
        if self.dialect.is_some() { "CSV" } else { "JSON" }
    }

    /// `targets` has the register's column for each of `names`, unless it is dropped.
    pub(super) fn rows(
        &self,
        targets: Vec<Option<Column>>,
    ) -> Result<impl FnMut() -> Result<Option<Rows>> + Send + use<>> {
        let (mut lines, spellings, input) = (self.lines()?, self.spellings.clone(), self.input.clone());
        let is_csv = self.dialect.is_some();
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

/// A header may well begin with a bracket, as in `[id],[name]`.
fn starts_like_json(mut text: Box<dyn std::io::BufRead + Send>) -> bool {
    let start = text.fill_buf().unwrap_or_default().iter().filter(|byte| !byte.is_ascii_whitespace()).take(2);
    matches!(start.copied().collect::<Vec<u8>>()[..], [b'{', b'"' | b'}'] | [b'[', b'{' | b']'])
}

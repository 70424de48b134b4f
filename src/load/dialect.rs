//! How a CSV file is laid out. Its start is read with each separator, and the one that fits best is taken.

use std::io::{BufRead, Read};

use super::csv::{Quoting, Record, Records};
use super::header::{Header, is_value};
use super::lines::unescaped;
use super::sheet::SheetRows;
use super::{COLUMNS_MAX, Reading, Result, quoting, shown};

const DELIMITERS: [u8; 4] = *b",;\t|";
pub(super) const SAMPLE_RECORDS: usize = 300;
pub(super) const SAMPLE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub(super) struct Dialect {
    pub delimiter: u8,
    pub quoting: Quoting,
    pub lines_above: u64,
    /// `None` if the flags name the columns.
    pub header: Option<Record>,
    /// One for each field up to the last that has a name, and `None` for one that is left out. Further ones must be empty.
    pub names: Vec<Option<String>>,
    /// The places whose names are made up.
    pub unnamed: Vec<usize>,
    /// Whether the file quotes every field. If so, quotes do not tell empty text from NULL.
    pub quotes_all: bool,
    /// Spaces around the separators are no part of any value.
    pub is_padded: bool,
    /// R quotes all text, so that `NA` without quotes is NULL in any column.
    pub is_from_r: bool,
}

/// Excel's way of naming the separator.
fn declared(mut input: Box<dyn BufRead + Send>) -> Option<u8> {
    let mut start = Vec::new();
    input.by_ref().take(8).read_to_end(&mut start).ok()?;
    match start.strip_prefix(b"\"").unwrap_or(&start).to_ascii_lowercase().strip_prefix(b"sep=")? {
        [delimiter, rest @ ..]
            if delimiter.is_ascii() && rest.first().is_none_or(|next| b"\"\r\n,;\t".contains(next)) =>
        {
            Some(*delimiter)
        }
        _ => None,
    }
}

/// The first records, without the blank ones.
fn sample(input: Box<dyn BufRead + Send>, delimiter: u8, quoting: Quoting, lines_above: u64) -> Result<Vec<Record>> {
    let mut all = Records::new(Box::new(input.take(SAMPLE_BYTES)), delimiter, quoting, lines_above)?;
    let mut records = Vec::new();
    // A fault may only show that this is not the separator. If it is real, reading the rows reports it.
    while records.len() < SAMPLE_RECORDS
        && let Ok(Some(record)) = all.next()
    {
        records.extend((record.filled() > 0).then_some(record));
    }
    Ok(records)
}

struct Trial {
    delimiter: u8,
    records: Vec<Record>,
    header: Header,
}

impl Trial {
    fn score(&self) -> Option<impl Ord + use<>> {
        let (header, rows) = self.records.get(self.header.place..)?.split_first()?;
        let (width, is_comma) = (header.cells.len(), self.delimiter == b',');
        let fitting = rows
            .iter()
            .filter(|row| row.cells.len() == width || (row.cells.len() > width && row.filled() <= width && width > 1))
            .count();
        let share = (fitting + 1) * 100 / (rows.len() + 1);
        // Commas also come in text and in numbers, so where two fit equally it is the other.
        Some((self.header.matches, width > 1, self.header.is_sure, share, (width > 1) != is_comma, width))
    }

    /// `None` if there are no records.
    fn header(&self, reading: &Reading) -> Result<Option<&Record>> {
        let (Some(first), Some(header)) = (self.records.first(), self.records.get(self.header.place)) else {
            return Ok(None);
        };
        if !self.header.is_sure {
            return Err(format!(
                "line {} may be the header, below a title, or else a row with more fields than line {} has names. If it is the header, give --skip {}. If not, give --skip {}, and put quotes around any value that has {:?} in it.",
                header.line,
                first.line,
                header.line - 1,
                first.line - 1,
                char::from(self.delimiter)
            )
            .into());
        }
        let is_given = self.header.matches > 0 || reading.skip.is_some();
        if let Some(cell) = header.cells.iter().find(|cell| !is_given && is_value(&cell.text)) {
            return Err(format!(
                "line {} has '{}', so it seems to be no header. Name the columns with --columns, or give --skip with the number of lines above the header.",
                header.line,
                shown(&cell.text)
            )
            .into());
        }
        if header.width() > COLUMNS_MAX {
            return Err(format!("it has more than {COLUMNS_MAX} columns.").into());
        }
        Ok(Some(header))
    }
}

/// The reason why a sample has no records.
fn without_header(mut all: Records) -> Result<String> {
    while let Some(record) = all.next()? {
        if record.filled() > 0 {
            return Ok(format!("its header, on line {}, has more than {SAMPLE_BYTES} bytes.", record.line));
        }
    }
    Ok("it is empty. A CSV file needs a header.".to_owned())
}

impl Dialect {
    /// `known` are the columns of the register, if it exists.
    pub(super) fn find(open: impl Fn() -> Box<dyn BufRead + Send>, reading: &Reading, known: &[&str]) -> Result<Self> {
        let (declared, quoting) = (declared(open()), reading.quoting.unwrap_or(Quoting::Csv));
        let (lines_above, has_header) = (reading.skip.unwrap_or(declared.is_some().into()), reading.columns.is_empty());
        let finds_quoting = |delimiter| reading.quoting.is_none() && quoting::is_in_doubt(delimiter);
        let trial = |delimiter| -> Result<Trial> {
            let mut records = sample(open(), delimiter, quoting, lines_above)?;
            if records.is_empty() && finds_quoting(delimiter) {
                records = sample(open(), delimiter, Quoting::None, lines_above)?;
                records.retain(|record| record.cells.len() > 1);
            }
            let header = Header::find(&records, delimiter, known, has_header && reading.skip.is_none());
            Ok(Trial { delimiter, records, header })
        };
        let delimiters = reading.delimiter.or(declared).map_or(DELIMITERS.to_vec(), |only| vec![only]);
        let trials = delimiters.into_iter().rev().map(trial).collect::<Result<Vec<_>>>()?;
        let best = trials.into_iter().max_by_key(Trial::score).ok_or("it is empty.")?;
        let delimiter = best.delimiter;
        let mut cells = best.records.iter().skip(best.header.place).flat_map(|record| &record.cells);
        let quotes_all = cells.all(|cell| cell.is_quoted || (has_header && cell.text.is_empty()));
        let mut dialect = Self { quotes_all, ..Self::plain(delimiter, quoting, lines_above) };
        if !has_header {
            dialect.name_columns(reading.columns.iter().map(String::as_str).collect());
        } else if let Some(header) = best.header(reading)? {
            dialect.take_header(header, reading);
        } else {
            return Err(without_header(Records::new(open(), delimiter, quoting, lines_above)?)?.into());
        }
        if finds_quoting(delimiter) {
            dialect.quoting = quoting::find(open, &dialect)?;
        }
        Ok(dialect)
    }

    fn plain(delimiter: u8, quoting: Quoting, lines_above: u64) -> Self {
        let (header, names, unnamed, quotes_all, is_padded, is_from_r) = Default::default();
        Self { delimiter, quoting, lines_above, header, names, unnamed, quotes_all, is_padded, is_from_r }
    }

    /// A sheet's header is found as that of a file with tabs is, since those say nothing of the decimal mark either.
    pub(super) fn of_sheet(rows: SheetRows, reading: &Reading, known: &[&str]) -> Result<Self> {
        let mut dialect = Self::plain(b'\t', Quoting::Csv, reading.skip.unwrap_or(0));
        if !reading.columns.is_empty() {
            dialect.name_columns(reading.columns.iter().map(String::as_str).collect());
            return Ok(dialect);
        }
        let records = rows.sample(dialect.lines_above)?;
        let header = Header::find(&records, dialect.delimiter, known, reading.skip.is_none());
        if let Some((first, doubted)) = records.first().zip(records.get(header.place)).filter(|_| !header.is_sure) {
            return Err(format!(
                "its header may be row {} or, below a title, row {}. Give --skip {} or --skip {}.",
                first.line,
                doubted.line,
                first.line - 1,
                doubted.line - 1
            )
            .into());
        }
        let trial = Trial { delimiter: dialect.delimiter, records, header };
        dialect.take_header(trial.header(reading)?.ok_or("the sheet is empty, and needs a header.")?, reading);
        Ok(dialect)
    }

    /// Those above the header, and the header.
    pub(super) fn lines_before_rows(&self) -> u64 {
        self.lines_above + u64::from(self.header.is_some())
    }

    fn take_header(&mut self, header: &Record, reading: &Reading) {
        let (cells, has_several) = (&header.cells, header.filled() > 1);
        let mut later_names = cells.iter().filter(|cell| !cell.text.is_empty()).skip(1);
        self.name_columns(cells.iter().map(|cell| unescaped(cell.text.trim(), reading)).collect());
        self.lines_above = header.line - 1;
        self.quotes_all &= has_several;
        self.is_padded = has_several && later_names.all(|cell| !cell.is_quoted && cell.text.starts_with(' '));
        self.is_from_r = self.unnamed == [0] && cells.iter().all(|cell| cell.is_quoted);
        self.header = Some(header.clone());
    }

    /// Empty names at the end get none made up, since a row with too many fields would fill their columns unnoticed.
    fn name_columns(&mut self, mut names: Vec<&str>) {
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        self.unnamed = (0..names.len()).filter(|place| names[*place].is_empty()).collect();
        let name = |(number, name): (usize, &str)| match name {
            "" => format!("column_{number}"),
            name => name.to_owned(),
        };
        self.names = (1..).zip(names).map(name).map(Some).collect();
    }

    /// Those of the columns that are not left out.
    pub(super) fn kept_names(&self) -> Vec<String> {
        self.names.iter().flatten().cloned().collect()
    }
}

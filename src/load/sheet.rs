//! The rows of one sheet of a workbook, read from the copy that `workbook` has made.

use std::io::BufRead;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cells::Cell;
use super::csv::{self, Record};
use super::dialect::{Dialect, SAMPLE_BYTES, SAMPLE_RECORDS};
use super::{Reading, Result, argument, numbers};
use crate::spreadsheet::NULL_ROW;

/// Why a cell's value cannot be taken as it is. It matters only below the header, in a column that is loaded.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Fault {
    NotCalculated,
    Merged,
    Total,
}

/// Its cells that are not empty, each with its column.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Row {
    pub line: u64,
    pub cells: Vec<(u32, Cell, Option<Fault>)>,
}

/// What the cells of a column are stored as.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stored {
    /// At least one is a number, or is text that spells one with more than digits, as an amount does and a code does not.
    Numbers,
    /// All are times of day.
    Times,
    Other,
}

/// The last line at which a column has a cell of each sort, since its header is not known yet.
#[derive(Clone, Copy, Default)]
struct LastLines {
    number: u64,
    time: u64,
    other: u64,
    amount: u64,
    /// The digits after the mark in the last text that spells an amount.
    decimals: usize,
    is_uneven: bool,
    ends_in_zero: bool,
}

#[derive(Clone)]
pub(super) struct Sheet {
    pub name: String,
    pub has_others: bool,
    columns: Vec<LastLines>,
}

/// From 0, which is A.
pub(super) fn column_letters(column: u32) -> String {
    let before = if column < 26 { String::new() } else { column_letters(column / 26 - 1) };
    format!("{before}{}", char::from(b'A' + (column % 26) as u8))
}

fn is_amount(text: &str) -> bool {
    !text.bytes().all(|byte| byte.is_ascii_digit())
        && numbers::MARKS.iter().any(|mark| numbers::read(text, *mark).is_some())
}

impl Sheet {
    pub(super) fn new(name: String) -> Self {
        Self { name, has_others: false, columns: Vec::new() }
    }

    pub(super) fn width(&self) -> usize {
        self.columns.len()
    }

    pub(super) fn note(&mut self, line: u64, column: u32, cell: &Cell) {
        self.columns.resize(self.width().max(column as usize + 1), LastLines::default());
        let last = &mut self.columns[column as usize];
        match cell {
            Cell::Number(_) => last.number = line,
            Cell::Text(text) if is_amount(text.trim()) => {
                let after = text.rsplit_once(['.', ',']).map_or("", |(_, after)| after);
                let decimals = after.trim_end_matches(|last: char| !last.is_ascii_digit());
                last.is_uneven |= last.amount > 0 && last.decimals != decimals.len();
                last.ends_in_zero |= decimals.len() > 1 && decimals.ends_with('0');
                (last.amount, last.decimals) = (line, decimals.len());
            }
            Cell::Time(_) => last.time = line,
            Cell::Error(_) => {}
            _ => last.other = line,
        }
    }

    pub(super) fn stored(&self, column: usize, dialect: &Dialect) -> Stored {
        let (last, above) = (self.columns.get(column).copied().unwrap_or_default(), dialect.lines_before_rows());
        // Versions and accounts such as 1.1 and 1.10 differ, and would be one number.
        if last.number > above || (last.amount > above && !(last.is_uneven && last.ends_in_zero)) {
            Stored::Numbers
        } else if last.time > above && last.other.max(last.amount) <= above {
            Stored::Times
        } else {
            Stored::Other
        }
    }
}

pub(super) struct SheetRows(pub Box<dyn BufRead + Send>);

impl SheetRows {
    /// The next that is not blank.
    fn next_after(&mut self, line: u64) -> Result<Option<Row>> {
        for text in (&mut self.0).lines() {
            let row: Row = serde_json::from_str(&text?)?;
            if row.line > line
                && row.cells.iter().any(|(_, cell, fault)| fault.is_some() || !cell.text().trim().is_empty())
            {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// The first rows, as CSV would have them.
    pub(super) fn sample(mut self, lines_above: u64) -> Result<Vec<Record>> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        while records.len() < SAMPLE_RECORDS
            && bytes < SAMPLE_BYTES
            && let Some(row) = self.next_after(lines_above)?
        {
            let mut cells = Vec::new();
            for (column, cell, _) in row.cells {
                bytes += cell.text().len() as u64;
                cells.resize(column as usize, csv::Cell::default());
                cells.push(csv::Cell { text: cell.text().to_owned(), is_quoted: false });
            }
            records.push(Record { line: row.line, cells });
        }
        let width = records.iter().map(|record| record.cells.len()).max().unwrap_or(0);
        records.iter_mut().for_each(|record| record.cells.resize(width, csv::Cell::default()));
        Ok(records)
    }

    /// A value for each column that `dialect` keeps.
    pub(super) fn next(&mut self, dialect: &Dialect, reading: &Reading) -> Result<Option<(u64, Vec<Value>)>> {
        let Some(Row { line, cells }) = self.next_after(dialect.lines_before_rows())? else { return Ok(None) };
        let mut values = vec![Value::Null; dialect.names.len()];
        let is_null_row = matches!(&cells[..], [(0, Cell::Text(text), None)] if text == NULL_ROW);
        for (column, cell, fault) in cells.into_iter().filter(|_| !is_null_row) {
            let refusal = |problem: String| format!("cell {}{line} {problem}.", column_letters(column));
            match dialect.names.get(column as usize) {
                // A row of totals is no row, whichever column shows it.
                Some(Some(name)) if fault == Some(Fault::Total) || !reading.is_skipped(name) => {
                    values[column as usize] = value_of(cell, fault, reading).map_err(refusal)?
                }
                None if !cell.text().trim().is_empty() => {
                    let problem =
                        "has a value, and its column has no name in the header. Name the column, or remove the value";
                    return Err(refusal(problem.to_owned()).into());
                }
                _ => {}
            }
        }
        let kept = values.into_iter().zip(&dialect.names).filter(|(_, name)| name.is_some());
        Ok(Some((line, kept.map(|(value, _)| value).collect())))
    }
}

fn value_of(cell: Cell, fault: Option<Fault>, reading: &Reading) -> Result<Value, String> {
    if let Some(fault) = fault {
        return Err(match fault {
            Fault::NotCalculated => {
                "has a formula that was never calculated. Open the workbook in a spreadsheet, and save it"
            }
            Fault::Merged => {
                "is merged with the cells below it, which would load as NULL. Unmerge them, and give each row its value"
            }
            Fault::Total => "adds up its own column, so its row would count the others twice. Remove that row",
        }
        .to_owned());
    }
    Ok(match cell {
        _ if reading.nulls.iter().any(|null| null == cell.text()) => Value::Null,
        Cell::Error(error) if error == "#N/A" => Value::Null,
        Cell::Error(error) => {
            return Err(format!(
                "has the error {error}. Correct it, or give --null {} if it means no value",
                argument(&error)
            ));
        }
        Cell::NoDate(number) => {
            return Err(format!(
                "is formatted as a date, and its number {number} is none from 1900 to 9999. Write the date as text, or give --null {} if it means no value",
                argument(&number)
            ));
        }
        Cell::Number(number) => number.parse().map_or(Value::String(number), Value::Number),
        Cell::Boolean(value) => value.into(),
        Cell::Text(text) | Cell::Time(text) => text.into(),
    })
}

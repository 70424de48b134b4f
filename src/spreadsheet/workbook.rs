//! A result as a workbook of one sheet. A value that a spreadsheet cannot hold exactly is written as text.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};
use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};

use super::csv::Texts;
use super::{DAY_MILLIS, DIGITS_MAX, NULL_ROW, Result, SHEET_COLUMNS_MAX, SHEET_ROWS_MAX, origin, significant_digits};

/// Spreadsheets disagree about the days before March 1900, and have none after 9999.
const DAYS: std::ops::Range<f64> = 61.0..2_958_466.0;
const SHOWN_DECIMALS_MAX: i8 = 30;
/// Enough for a timestamp, which a narrower column shows as `####`.
const MOMENT_WIDTH: u8 = 20;

pub(crate) struct Sheet {
    workbook: Workbook,
    /// Of each column's numbers.
    formats: Vec<Format>,
    output: BufWriter<File>,
}

/// The library panics if it cannot write its temporary file.
fn carefully(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| "Its rows could not be stored. The disk may be full.")?
}

fn format_of(kind: &DataType) -> Format {
    Format::new().set_num_format(match kind {
        DataType::Date32 => "yyyy-mm-dd".to_owned(),
        DataType::Timestamp(..) | DataType::Date64 => "yyyy-mm-dd hh:mm:ss".to_owned(),
        DataType::Time32(_) | DataType::Time64(_) => "hh:mm:ss".to_owned(),
        DataType::Decimal128(_, scale @ 1..=SHOWN_DECIMALS_MAX) => format!("0.{}", "0".repeat(*scale as usize)),
        // General would show a long one with an exponent.
        kind if kind.is_integer() => "0".to_owned(),
        _ => "General".to_owned(),
    })
}

/// The number that a sheet has for a value, if it keeps all of it. A sheet has no time zones.
fn number_of(text: &str, kind: &DataType) -> Option<f64> {
    let days = |span: TimeDelta| {
        (span.subsec_nanos() % 1_000_000 == 0).then(|| span.num_milliseconds() as f64 / DAY_MILLIS as f64)
    };
    let day = |moment: NaiveDateTime| days(moment - NaiveDateTime::from(origin())).filter(|own| DAYS.contains(own));
    match kind {
        DataType::Date32 => day(text.parse::<NaiveDate>().ok()?.into()),
        DataType::Timestamp(_, None) | DataType::Date64 => day(text.parse().ok()?),
        DataType::Time32(_) | DataType::Time64(_) => days(text.parse::<NaiveTime>().ok()? - NaiveTime::MIN),
        kind if kind.is_floating() => text.parse().ok().filter(|number: &f64| number.is_finite()),
        kind if kind.is_numeric() && significant_digits(text) <= DIGITS_MAX => {
            text.parse().ok().filter(|number: &f64| number.abs() < 10_f64.powi(DIGITS_MAX as i32))
        }
        _ => None,
    }
}

fn write_cell(
    sheet: &mut Worksheet,
    (line, column): (u32, u16),
    (text, kind): (&str, &DataType),
    format: &Format,
) -> Result<(), XlsxError> {
    match number_of(text, kind) {
        Some(number) => sheet.write_number_with_format(line, column, number, format),
        None if text.is_empty() => Ok(sheet),
        None if *kind == DataType::Boolean => sheet.write_boolean(line, column, text == "true"),
        None => sheet.write_string(line, column, text),
    }
    .map(drop)
}

impl Sheet {
    /// Rows wait in a temporary file in `folder`.
    pub(crate) fn new(output: BufWriter<File>, schema: &Schema, folder: &Path) -> Result<Self> {
        if schema.fields().len() > SHEET_COLUMNS_MAX as usize {
            return Err(
                format!("A sheet holds {SHEET_COLUMNS_MAX} columns. Select fewer, or write another format.").into()
            );
        }
        let (mut workbook, bold) = (Workbook::new(), Format::new().set_bold());
        let sheet = workbook.set_tempdir(folder)?.add_worksheet_with_constant_memory()?;
        sheet.set_freeze_panes(1, 0)?;
        for (column, field) in (0..).zip(schema.fields()) {
            sheet.write_string_with_format(0, column, field.name(), &bold)?;
            if field.data_type().is_temporal() || field.data_type().is_numeric() {
                sheet.set_column_width(column, MOMENT_WIDTH)?;
            }
        }
        Ok(Self {
            workbook,
            formats: schema.fields().iter().map(|field| format_of(field.data_type())).collect(),
            output,
        })
    }

    fn write_rows(&mut self, batch: &RecordBatch, before: usize) -> Result<()> {
        let (sheet, all) = (self.workbook.worksheet_from_index(0)?, Texts::of(batch)?);
        for (line, row) in (before as u32 + 1..).zip(0..batch.num_rows()) {
            let texts: Vec<String> = all.row(row)?.into_iter().map(Option::unwrap_or_default).collect();
            if let [first, rest @ ..] = &texts[..]
                && rest.iter().all(String::is_empty)
            {
                if first == NULL_ROW {
                    return Err(format!(
                        "Row {line} has only {NULL_ROW}, which in a sheet marks a row of NULLs. Write another format."
                    )
                    .into());
                } else if first.is_empty() {
                    // A blank row is no row to whoever reads the sheet.
                    sheet.write_string(line, 0, NULL_ROW)?;
                }
            }
            for (column, (text, field)) in (0..).zip(texts.iter().zip(batch.schema_ref().fields())) {
                let format = &self.formats[usize::from(column)];
                match write_cell(sheet, (line, column), (text, field.data_type()), format) {
                    Err(XlsxError::MaxStringLengthExceeded) => {
                        return Err(format!(
                            "In row {line}, column {} has more than the 32,767 characters that a cell holds. Shorten it, or write another format.",
                            field.name()
                        )
                        .into());
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    /// `before` rows have been written.
    pub(crate) fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<()> {
        if before + batch.num_rows() >= SHEET_ROWS_MAX as usize {
            let rows = SHEET_ROWS_MAX - 1;
            return Err(
                format!("A sheet holds {rows} rows below its header. Select fewer, or write another format.").into()
            );
        }
        carefully(|| self.write_rows(batch, before))
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        carefully(|| Ok(self.workbook.save_to_writer(&mut self.output)?))?;
        Ok(self.output.flush()?)
    }
}

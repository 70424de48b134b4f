//! Prints answers.

use std::io::{BufWriter, Write, stdout};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::json::writer::{JsonArray, LineDelimited};
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_schema;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::display;
use asofdb_catalog::model::json_rows::row_writer;
use clap::ValueEnum;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use indicatif::{ProgressBar, ProgressStyle};

use super::Result;
use super::client::{Answer, Parts};
use crate::flight::statements::Receipt;
use crate::spreadsheet::csv::Csv;

/// A longer result is printed as several tables, so that it is never all in memory.
const TABLE_ROWS_MAX: usize = 10_000;

const HELD_ROWS_MAX: usize = 1_000_000;

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    /// An array of objects for each result. A subscription gives one object a line
    Json,
}

pub(super) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or_default() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

pub(super) fn bytes_progress(total: u64) -> Result<ProgressBar> {
    Ok(ProgressBar::new(total)
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?))
}

/// CSV and JSON are for programs, and get nothing but rows.
pub(super) async fn print(answer: Answer, format: Format, csv: Csv) -> Result<()> {
    match (answer, format) {
        (Answer::Rows(schema, batches), Format::Table) => print_table(schema, batches).await?,
        (Answer::Rows(schema, batches), Format::Csv) => print_csv(csv, schema, batches).await?,
        (Answer::Rows(_, batches), Format::Json) => print_json(batches).await?,
        (Answer::Subscription(schema, parts), format) => follow(schema, parts, format, csv).await?,
        (Answer::Done(Receipt { commit, rows, duplicates }), Format::Table) => {
            let dropped =
                duplicates.map(|number| format!(", {} dropped", count(number, "duplicate"))).unwrap_or_default();
            match (commit, rows) {
                (None, _) => writeln!(stdout(), "OK{dropped}")?,
                (Some(commit), 0) => writeln!(stdout(), "Commit {commit}{dropped}")?,
                (Some(commit), rows) => writeln!(stdout(), "Commit {commit}: {}{dropped}", count(rows, "row"))?,
            }
        }
        (Answer::Done(_), Format::Csv | Format::Json) => {}
    }
    Ok(stdout().flush()?)
}

/// Prints rows once their commits are complete, so that resuming repeats none of them.
async fn follow(schema: SchemaRef, mut parts: Parts, format: Format, csv: Csv) -> Result<()> {
    let (mut printed_through, mut held) = (None, Vec::new());
    if matches!(format, Format::Csv) {
        csv.write_header(stdout(), &schema)?;
    }
    let resume =
        |error, commit: Option<i64>| format!("{error} Rows were printed through commit {}.", commit.unwrap_or(0));
    while let Some((rows, through)) = parts.try_next().await.map_err(|error| resume(error, printed_through))? {
        held.extend(Some(rows).filter(|rows| rows.num_rows() > 0));
        // A very large commit is printed as it comes.
        let is_large = held.iter().map(RecordBatch::num_rows).sum::<usize>() >= HELD_ROWS_MAX;
        if !held.is_empty() && (through > printed_through || is_large) {
            match format {
                Format::Table => write_table(&schema, &held)?,
                Format::Csv => held.iter().try_for_each(|rows| csv.write_rows(BufWriter::new(stdout()), rows))?,
                Format::Json => {
                    let mut writer = row_writer().build::<_, LineDelimited>(stdout());
                    held.iter().try_for_each(|rows| writer.write(rows))?;
                }
            }
            held.clear();
            stdout().flush()?;
        }
        printed_through = through;
    }
    Ok(())
}

/// Control characters in data must not reach a terminal as commands.
pub(super) fn printable(text: &str) -> String {
    let mut printable = String::new();
    for character in text.chars() {
        match character.is_control() && character != '\n' {
            true => printable.extend(character.escape_default()),
            false => printable.push(character),
        }
    }
    printable
}

fn as_text(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let options = FormatOptions::new().with_null("NULL");
    let columns = batch.columns().iter().map(|column| {
        let values = display::formatter(column, &options)?;
        let texts = (0..column.len()).map(|row| printable(&values.value(row).to_string()));
        Ok(Arc::new(StringArray::from_iter_values(texts)) as ArrayRef)
    });
    Ok(relabel(&columns.collect::<Result<Vec<_>>>()?, schema, batch.num_rows())?)
}

pub(super) fn write_table(schema: &Schema, batches: &[RecordBatch]) -> Result<()> {
    let fields = schema.fields().iter().map(|field| Field::new(printable(field.name()), DataType::Utf8, false));
    let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
    let texts = batches.iter().map(|batch| as_text(batch, &schema)).collect::<Result<Vec<_>>>()?;
    Ok(writeln!(stdout(), "{}", pretty_format_batches_with_schema(schema, &texts)?)?)
}

async fn print_table(schema: SchemaRef, mut batches: Batches) -> Result<()> {
    let (mut page, mut rows, mut printed) = (Vec::new(), 0, 0);
    loop {
        let batch = batches.try_next().await?;
        if batch.is_none() || rows - printed >= TABLE_ROWS_MAX {
            write_table(&schema, &std::mem::take(&mut page))?;
            printed = rows;
        }
        let Some(batch) = batch else {
            return Ok(writeln!(stdout(), "{}", count(rows, "row"))?);
        };
        rows += batch.num_rows();
        page.push(batch);
    }
}

async fn print_csv(csv: Csv, schema: SchemaRef, mut batches: Batches) -> Result<()> {
    csv.write_header(stdout(), &schema)?;
    while let Some(batch) = batches.try_next().await? {
        csv.write_rows(BufWriter::new(stdout()), &batch)?;
    }
    Ok(())
}

async fn print_json(mut batches: Batches) -> Result<()> {
    let mut writer = row_writer().build::<_, JsonArray>(stdout());
    while let Some(batch) = batches.try_next().await? {
        writer.write(&batch)?;
    }
    writer.finish()?;
    Ok(writeln!(stdout())?)
}

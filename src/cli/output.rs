//! Prints answers.

use std::io::{Write, stdout};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::json::writer::JsonArray;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_schema;
use clap::ValueEnum;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::Result;
use super::client::Answer;
use crate::flight::Receipt;

/// A longer result is printed as several tables, so that it is never all in memory.
const TABLE_ROWS_MAX: usize = 10_000;

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    /// An array of objects for each result
    Json,
}

pub(super) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or_default() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// CSV and JSON are for programs, and get nothing but rows.
pub(super) async fn print(answer: Answer, format: Format) -> Result<()> {
    match (answer, format) {
        (Answer::Rows(schema, batches), Format::Table) => print_table(schema, batches).await?,
        (Answer::Rows(schema, batches), Format::Csv) => print_csv(schema, batches).await?,
        (Answer::Rows(_, batches), Format::Json) => print_json(batches).await?,
        (Answer::Done(Receipt { commit, rows }), Format::Table) => match (commit, rows) {
            (None, _) => writeln!(stdout(), "OK")?,
            (Some(commit), 0) => writeln!(stdout(), "Commit {commit}")?,
            (Some(commit), rows) => writeln!(stdout(), "Commit {commit}: {}", count(rows, "row"))?,
        },
        (Answer::Done(_), Format::Csv | Format::Json) => {}
    }
    Ok(stdout().flush()?)
}

/// Control characters in data must not reach a terminal as commands.
fn printable(text: &str) -> String {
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
        let values = ArrayFormatter::try_new(column, &options)?;
        let texts = (0..column.len()).map(|row| printable(&values.value(row).to_string()));
        Ok(Arc::new(StringArray::from_iter_values(texts)) as ArrayRef)
    });
    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &rows)?)
}

async fn print_table(schema: SchemaRef, mut batches: Batches) -> Result<()> {
    let fields = schema.fields().iter().map(|field| Field::new(printable(field.name()), DataType::Utf8, false));
    let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
    let (mut page, mut rows, mut printed) = (Vec::new(), 0, 0);
    loop {
        let batch = batches.try_next().await?;
        if batch.is_none() || rows - printed >= TABLE_ROWS_MAX {
            let table = pretty_format_batches_with_schema(schema.clone(), &std::mem::take(&mut page))?.to_string();
            writeln!(stdout(), "{table}")?;
            printed = rows;
        }
        let Some(batch) = batch else {
            return Ok(writeln!(stdout(), "{}", count(rows, "row"))?);
        };
        rows += batch.num_rows();
        page.push(as_text(&batch, &schema)?);
    }
}

async fn print_csv(schema: SchemaRef, mut batches: Batches) -> Result<()> {
    let mut writer = csv::Writer::from_writer(stdout());

    let mut record: csv::StringRecord = schema.fields().iter().map(|field| field.name()).collect();
    writer.write_record(&record)?;
    while let Some(batch) = batches.try_next().await? {
        let options = FormatOptions::new();
        let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            record.clear();
            for column in &columns {
                record.push_field(&column.value(row).try_to_string()?);
            }
            writer.write_record(&record)?;
        }
    }
    Ok(writer.flush()?)
}

async fn print_json(mut batches: Batches) -> Result<()> {
    let mut writer = arrow::json::WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(stdout());
    while let Some(batch) = batches.try_next().await? {
        writer.write(&batch)?;
    }
    writer.finish()?;
    Ok(writeln!(stdout())?)
}

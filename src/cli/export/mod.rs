//! `asofdb sql --output`: a result as a file that `asofdb load` reads back.

mod typed;

use std::collections::HashSet;
use std::fs::{File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::Result;
use super::client::Answer;
use super::output::count;
use crate::json::{Numbers, json_within};
use crate::spreadsheet::csv::Csv;
use crate::spreadsheet::workbook::Sheet;

#[derive(Clone, Copy)]
enum Format {
    Parquet,
    Csv,
    JsonLines,
    Avro,
    Workbook,
}

/// Writes rows in one format. It blocks.
trait Writer: Send {
    /// `before` rows have been written.
    fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// CSV, or else JSON Lines.
struct Text(BufWriter<File>, Option<Csv>);

impl Writer for Text {
    fn write(&mut self, batch: &RecordBatch, _: usize) -> Result<()> {
        let Self(output, csv) = self;
        if let Some(csv) = csv {
            return csv.write_rows(output, batch);
        }
        // Arrow's own writer turns NaN into null, and gives bytes in a form that reads back as other bytes.
        for row in 0..batch.num_rows() {
            let members = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, values)| {
                Ok(format!(
                    "{}:{}",
                    serde_json::to_string(field.name())?,
                    json_within(field, values, row, Numbers::Plain)?
                ))
            });
            writeln!(output, "{{{}}}", members.collect::<Result<Vec<_>>>()?.join(","))?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.0.flush()?)
    }
}

impl Writer for Sheet {
    fn write(&mut self, batch: &RecordBatch, before: usize) -> Result<()> {
        Sheet::write(self, batch, before)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Sheet::finish(*self)
    }
}

/// A file that is yet to be written. It takes its name only once it is whole.
pub(super) struct Export {
    label: String,
    path: PathBuf,
    format: Format,
    draft: NamedTempFile,
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Export {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let label = path.display().to_string();
        let format = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "parquet" => Format::Parquet,
            "csv" => Format::Csv,
            "jsonl" | "ndjson" => Format::JsonLines,
            "avro" => Format::Avro,
            "xlsx" => Format::Workbook,
            _ => {
                return Err(format!(
                    "The name {label} shows no format. End it in .parquet, .csv, .jsonl, .avro or .xlsx."
                )
                .into());
            }
        };
        // A link stays, and what it leads to is replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(format!("{label} is not a plain file, so it cannot be replaced. Choose another name.").into());
        }
        let mut builder = tempfile::Builder::new();
        let draft = builder.prefix(".asofdb-").permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(&path));
        let draft = draft.map_err(|cause| format!("Cannot write {label}: {}.", cause.kind()))?;
        old.map_or(Ok(()), |old| draft.as_file().set_permissions(old.permissions()))?;
        Ok(Self { label, path, format, draft })
    }

    fn writer(&self, schema: &SchemaRef, csv: Csv) -> Result<Box<dyn Writer>> {
        let mut seen = HashSet::new();
        if let Some(twice) = schema.fields().iter().find(|field| !seen.insert(field.name().to_lowercase())) {
            return Err(format!("The result has two columns named {}. Rename one with AS.", twice.name()).into());
        }
        let mut output = BufWriter::new(self.draft.as_file().try_clone()?);
        Ok(match self.format {
            Format::Csv => {
                csv.write_header(&mut output, schema)?;
                Box::new(Text(output, Some(csv)))
            }
            Format::JsonLines => Box::new(Text(output, None)),
            Format::Parquet => Box::new(typed::Parquet::new(output, schema)?),
            Format::Avro => Box::new(typed::Avro::new(output, schema)?),
            Format::Workbook => Box::new(Sheet::new(output, schema, folder_of(&self.path))?),
        })
    }

    pub(super) async fn write(self, answer: Answer, csv: Csv) -> Result<()> {
        let label = self.label.clone();
        let rows = self.write_all(answer, csv).await.map_err(|error| format!("{label} was not written: {error}"))?;
        println!("Wrote {} to {label}.", count(rows, "row"));
        Ok(())
    }

    pub(super) async fn write_all(self, answer: Answer, csv: Csv) -> Result<usize> {
        let (schema, mut batches) = match answer {
            Answer::Rows(schema, batches) => (schema, batches),
            Answer::Subscription(..) => {
                return Err("A subscription does not end. Print it with --format, or query changes().".into());
            }
            Answer::Done(_) => return Err("The last statement was run, and gives no rows. End with a query.".into()),
        };
        let (mut writer, mut rows) = (self.writer(&schema, csv)?, 0);
        let style = ProgressStyle::with_template("{spinner} {human_pos} rows in {elapsed}")?;
        let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        progress.tick();
        while let Some(batch) = batches.try_next().await? {
            block_in_place(|| writer.write(&batch, rows))?;
            rows += batch.num_rows();
            progress.set_position(rows as u64);
            // Ctrl-C is seen only here, if the rows come faster than they are written.
            tokio::task::yield_now().await;
        }
        block_in_place(|| {
            writer.finish()?;
            self.draft.as_file().sync_all()?;
            self.draft.persist(&self.path).map_err(|cause| cause.error)?;
            Ok(rows)
        })
    }
}

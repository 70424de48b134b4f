//! `asofdb load`.

mod csv_file;
mod guess;
mod source;

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{Field, Fields, Schema};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::sql::{
    CommandStatementIngest, ProstMessageExt, TableDefinitionOptions, TableExistsOption, TableNotExistOption,
};
use arrow_flight::{FlightData, FlightDescriptor, SchemaAsIpc};
use asofdb_catalog::{Column, DEFAULT_SCHEMA, SYSTEM_COLUMNS, TableName, UTC, conform};
use asofdb_sql::{match_columns, table_name};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

use super::Result;
use super::client::{Client, Target, finish};
use super::output::count;
use crate::flight::encode_rows;
use source::{Source, new_columns};

const MESSAGES_QUEUED: usize = 4;

#[derive(Args)]
pub(crate) struct Load {
    /// The register. If it is missing, it is created with the files' columns in lower case
    table: String,
    /// Parquet files, or UTF-8 CSV files with commas and a header
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    target: Target,
}

impl Load {
    pub(super) async fn run(self) -> Result<()> {
        let (schema, table) = table_name(&self.table)?;
        let name = TableName { schema: schema.unwrap_or_else(|| DEFAULT_SCHEMA.to_owned()), table };
        let sources = self.files.into_iter().map(Source::open).collect::<Result<Vec<_>>>()?;
        let (mut client, server) = self.target.connect().await?;
        let outcome = load(&mut client, name, sources).await;
        finish(outcome, client, server).await
    }
}

async fn load(client: &mut Client, name: TableName, sources: Vec<Source>) -> Result<()> {
    let existing = client.columns(&name).await?;
    let fields = match &existing {
        Some(schema) => schema.fields().clone(),
        None => block_in_place(|| new_columns(&sources))?,
    };
    let fields: Fields =
        fields.iter().filter(|field| !SYSTEM_COLUMNS.contains(&field.name().as_str())).cloned().collect();
    let progress = ProgressBar::new(sources.iter().map(|source| source.bytes).sum());
    progress.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    let (messages, queue) = mpsc::channel(MESSAGES_QUEUED);
    let upload =
        Upload { name: name.clone(), columns: Column::from_fields(&fields)?, messages, progress: progress.clone() };

    let (is_new, files) = (existing.is_none(), count(sources.len(), "file"));
    let reading = spawn_blocking(move || upload.send(&sources, is_new));
    let written = client.put(ReceiverStream::new(queue)).await;
    progress.finish_and_clear();
    // A bad file makes the server fail too, but only the reader knows where the fault is.
    let rows = match written {
        Ok(rows) => rows,
        Err(error) => return reading.await?.and(Err(error)),
    };
    println!(
        "Loaded {} from {files} into {}{name}.",
        count(rows, "row"),
        if is_new { "the new register " } else { "" }
    );
    Ok(())
}

struct Upload {
    name: TableName,
    columns: Vec<Column>,
    messages: mpsc::Sender<FlightData>,
    progress: ProgressBar,
}

impl Upload {
    fn send(self, sources: &[Source], is_new: bool) -> Result<()> {
        let schema = Arc::new(Schema::new(self.columns.iter().map(Column::field).collect::<Vec<Field>>()));
        let if_not_exist = if is_new { TableNotExistOption::Create } else { TableNotExistOption::Fail };
        let command = CommandStatementIngest {
            table_definition_options: Some(TableDefinitionOptions {
                if_not_exist: if_not_exist.into(),
                if_exists: TableExistsOption::Append.into(),
            }),
            table: self.name.table.clone(),
            schema: Some(self.name.schema.clone()),
            ..CommandStatementIngest::default()
        };
        let first = FlightData::from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()));
        let _ = self
            .messages
            .blocking_send(first.with_descriptor(FlightDescriptor::new_cmd(command.as_any().encode_to_vec())));

        let unfinished = Unfinished(&self.messages);
        for source in sources {
            self.send_file(source, &schema).map_err(|error| format!("{}: {error}", source.path.display()))?;
        }
        std::mem::forget(unfinished);
        Ok(())
    }

    fn send_file(&self, source: &Source, schema: &Arc<Schema>) -> Result<()> {
        let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
        let targets = match_columns(&self.name, &names, &source.names())?;
        let before = self.progress.position();
        for rows in source.rows()? {
            let (rows, mut columns) = (rows?, Vec::new());
            for (index, column) in self.columns.iter().enumerate() {
                let values = match targets.iter().position(|target| *target == Some(index)) {
                    Some(place) => rows.batch.column(place).clone(),
                    None => new_null_array(&column.kind.arrow(), rows.batch.num_rows()),
                };
                columns.push(conform(&values, column, UTC).map_err(|bad| match bad.row {
                    Some(row) => format!("{}: {bad}.", rows.place(row)),
                    None => format!("{bad}."),
                })?);
            }
            let mut messages = Vec::new();
            encode_rows(&RecordBatch::try_new(schema.clone(), columns)?, &mut messages)?;
            if messages.into_iter().any(|message| self.messages.blocking_send(message).is_err()) {
                // The server has refused the load, and says why.
                return Ok(());
            }
            self.progress.set_position(before + rows.bytes_read);
        }
        Ok(())
    }
}

/// An upload that merely ends is committed. If this is dropped, it ends in a message that the
/// server cannot read, and so is refused.
struct Unfinished<'a>(&'a mpsc::Sender<FlightData>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        let _ = self.0.blocking_send(FlightData { data_header: vec![0].into(), ..FlightData::default() });
    }
}

//! `asofdb load`.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{Field, Fields, Schema};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::sql::{
    CommandStatementIngest, ProstMessageExt, TableDefinitionOptions, TableExistsOption, TableNotExistOption,
};
use arrow_flight::{FlightData, FlightDescriptor, SchemaAsIpc};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::{Column, SYSTEM_COLUMNS};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use asofdb_catalog::model::text_types::{for_client, from_client};
use asofdb_sql::parse::table_name;
use asofdb_sql::write::followed::is_own_column;
use asofdb_sql::write::ingest::Origin;
use asofdb_sql::write::snapshot::{Snapshot, register_of};
use clap::Args;
use clap::builder::BoolishValueParser;
use indicatif::ProgressBar;
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

use super::Result;
use super::client::{Client, Target, finish};
use super::output::{bytes_progress, count, printable};
use crate::flight::statements::{Ingested, ORIGIN_OPTION};
use crate::flight::wire::encode_rows;
use crate::load::Reading;
use crate::load::input::Input;
use crate::load::new_columns::new_columns;
use crate::load::source::{Rows, Source};

const MESSAGES_QUEUED: usize = 4;

#[derive(Args)]
pub(crate) struct Load {
    /// The register. If it is missing, it is created with the files' columns in lower case
    table: String,
    /// Parquet, CSV, JSON Lines, Avro or .xlsx, perhaps in gzip. - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Check every row, show the columns and their types, and load nothing
    #[arg(long, env = "ASOFDB_DRY_RUN", value_parser = BoolishValueParser::new())]
    dry_run: bool,
    #[command(flatten)]
    manner: Manner,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    reading: Reading,
}

/// What the files are to their table.
#[derive(Args)]
struct Manner {
    /// Load a file though the register has had the same contents
    #[arg(long, env = "ASOFDB_AGAIN", value_parser = BoolishValueParser::new())]
    again: bool,
    /// The files are all the rows that the table has now. Record only how they differ, removals too
    #[arg(long, env = "ASOFDB_SNAPSHOT", value_parser = BoolishValueParser::new())]
    snapshot: bool,
    /// The columns that tell a snapshot's rows apart. Only the first snapshot needs them
    #[arg(long, env = "ASOFDB_KEY", value_name = "COLUMN,…", value_delimiter = ',', requires = "snapshot")]
    key: Vec<String>,
    /// Let a snapshot that has no rows remove them all
    #[arg(long, env = "ASOFDB_ALLOW_EMPTY", value_parser = BoolishValueParser::new(), requires = "snapshot")]
    allow_empty: bool,
}

impl Manner {
    /// `None` unless it is a snapshot. The columns of its key become ones that cannot be NULL.
    fn snapshot(&self, name: &TableName, columns: &mut [Column]) -> Result<Option<Snapshot>> {
        let mut key = Vec::new();
        for own in &self.key {
            let names = || columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
            let place = Source::find_column(columns, own)
                .ok_or_else(|| format!("--key names {own}, and {name} has no such column. It has {}.", names()))?;
            columns[place].nullable = false;
            key.push(columns[place].name.clone());
        }
        Ok(self.snapshot.then(|| Snapshot { key, allow_empty: self.allow_empty, ..Snapshot::default() }))
    }
}

impl Load {
    pub(super) async fn run(self) -> Result<()> {
        let (schema, table) = table_name(&self.table)?;
        let name = TableName { schema: schema.unwrap_or_else(|| DEFAULT_SCHEMA.to_owned()), table };
        let inputs = block_in_place(|| self.files.iter().map(|path| Input::open(path)).collect::<Result<Vec<_>>>())?;
        if self.dry_run && !self.target.has_database() {
            return block_in_place(|| Plan::new(name, None, inputs, (&self.manner, self.reading))?.show());
        }
        let (mut client, server) = self.target.connect().await?;
        let outcome = async {
            let existing =
                client.columns(&if self.manner.snapshot { register_of(&name) } else { name.clone() }).await?;
            let plan = block_in_place(|| Plan::new(name, existing, inputs, (&self.manner, self.reading)))?;
            if !self.dry_run {
                return plan.load(&mut client).await;
            }
            plan.check_with_server(&mut client).await?;
            block_in_place(|| plan.show())
        };
        finish(outcome.await, client, server).await
    }
}

struct Plan {
    name: TableName,
    is_new: bool,
    /// Those that some file has. The server fills in the others.
    columns: Vec<Column>,
    /// Those that no file has, and that cannot be NULL.
    unsent: Vec<String>,
    sources: Vec<Source>,
    origin: Origin,
    zone: String,
    progress: ProgressBar,
}

impl Plan {
    fn new(
        name: TableName,
        existing: Option<Schema>,
        inputs: Vec<Input>,
        (manner, reading): (&Manner, Reading),
    ) -> Result<Self> {
        let own = existing
            .iter()
            .flat_map(|schema| schema.fields())
            .filter(|field| !SYSTEM_COLUMNS.contains(&field.name().as_str()))
            .filter(|field| !(manner.snapshot && is_own_column(field.name())));
        let mut columns = Column::from_fields(&own.map(|field| from_client(field)).collect::<Fields>())?;
        let sources =
            inputs.into_iter().map(|input| Source::open(input, &reading, &columns)).collect::<Result<Vec<_>>>()?;
        reading.check_names(&sources, &columns)?;
        if existing.is_none() {
            let first = sources.first().map(|source| source.input.label.clone()).unwrap_or_default();
            columns = Column::from_fields(&new_columns(&sources.iter().collect::<Vec<_>>(), &reading)?)
                .map_err(|error| error.context(first))?;
        }
        let snapshot = manner.snapshot(&name, &mut columns)?;
        let given = sources.iter().map(|source| source.targets(&name, &columns)).collect::<Result<Vec<_>>>()?.concat();
        if snapshot.is_some() {
            check_whole(&name, &columns, &sources, &reading)?;
        }
        let is_sent = |place: &usize| given.contains(&Some(*place)) || given.iter().all(Option::is_none);
        let unsent = (0..columns.len()).filter(|place| !is_sent(place) && !columns[*place].nullable);
        let unsent = unsent.map(|place| columns[place].name.clone()).collect();
        let columns: Vec<_> = (0..columns.len()).filter(is_sent).map(|place| columns[place].clone()).collect();
        let mut origin = Origin { files: Vec::new(), again: manner.again, snapshot };
        for source in &sources {
            // A file with no rows cannot count twice, and a quiet day's is the same as the last.
            if source.rows(&name, &columns, |_| Ok(()))?.next().transpose()?.is_some() {
                origin.files.push(source.input.identify()?);
            }
        }
        let progress = bytes_progress(sources.iter().map(|source| source.input.bytes).sum())?;
        Ok(Self {
            name,
            is_new: existing.is_none(),
            columns,
            unsent,
            sources,
            origin,
            zone: reading.time_zone,
            progress,
        })
    }

    fn schema(&self) -> Arc<Schema> {
        Arc::new(Schema::new(self.columns.iter().map(|own| for_client(&own.declared_field())).collect::<Vec<Field>>()))
    }

    /// `each` says whether to go on. Gives the number of rows.
    fn read(&self, mut each: impl FnMut(RecordBatch) -> Result<bool>) -> Result<i64> {
        let (schema, mut total) = (self.schema(), 0);
        for source in &self.sources {
            let before = self.progress.position();
            let typed = |rows: Rows| {
                let columns = self.columns.iter().zip(&rows.columns).map(|(column, values)| {
                    let values = values.clone().unwrap_or_else(|| new_null_array(&column.kind.arrow(), rows.count));
                    conform(&values, column, &self.zone).map_err(|bad| rows.refusal(&bad))
                });
                self.progress.set_position(before + rows.bytes_read);
                Ok(relabel(&columns.collect::<Result<Vec<_>, _>>()?, &schema, rows.count)?)
            };
            for batch in source.rows(&self.name, &self.columns, typed)? {
                let batch = batch?;
                total += batch.num_rows() as i64;
                if !each(batch)? {
                    return Ok(total);
                }
            }
        }
        Ok(total)
    }

    fn summary(&self, rows: i64) -> String {
        let new = match (self.is_new, &self.origin.snapshot) {
            (false, _) => "",
            (true, None) => "the new register ",
            (true, Some(_)) => "the new table ",
        };
        format!("{} from {} into {new}{}", count(rows, "row"), count(self.sources.len(), "file"), self.name)
    }

    fn show(&self) -> Result<()> {
        for source in &self.sources {
            println!("{}: {}", source.input.label, source.description().join(", "));
        }
        let width = self.columns.iter().map(|column| column.name.chars().count()).max().unwrap_or(0);
        for column in &self.columns {
            println!("  {}", printable(&format!("{:width$}  {}", column.name, column.kind)));
        }
        let rows = self.read(|_| Ok(true));
        self.progress.finish_and_clear();
        println!("Would load {}.", self.summary(rows?));
        Ok(())
    }

    /// Asks what only the server knows: whether the register has had the files, and whether the `unsent` columns have defaults.
    /// It sends one row of an upload that is never completed, so nothing is committed.
    async fn check_with_server(&self, client: &mut Client) -> Result<()> {
        let mut messages = vec![self.first_message()?];
        block_in_place(|| {
            self.read(|batch| {
                encode_rows(&batch.slice(0, batch.num_rows().min(1)), &mut messages)?;
                Ok(batch.num_rows() == 0)
            })
        })?;
        messages.push(unreadable_message());
        let refusal = client.put(futures::stream::iter(messages)).await.err();
        let is_an_answer = |text: String| {
            text.contains("would count twice")
                || self.unsent.iter().any(|name| text.contains(&format!("column {name} ")))
        };
        refusal.filter(|refusal| is_an_answer(refusal.to_string())).map_or(Ok(()), Err)
    }

    async fn load(self, client: &mut Client) -> Result<()> {
        let (plan, (messages, queue)) = (Arc::new(self), mpsc::channel(MESSAGES_QUEUED));
        let sender = plan.clone();
        let reading = spawn_blocking(move || sender.send(&messages));
        let written = client.put(ReceiverStream::new(queue)).await;
        plan.progress.finish_and_clear();
        // A bad file makes the server fail too, but only the reader knows where the fault is.
        let (sent, written) = (reading.await??, written?);
        for remark in plan.sources.iter().filter_map(Source::remark) {
            eprintln!("{remark}");
        }
        println!("{}", plan.report(sent, &written));
        Ok(())
    }

    fn report(&self, sent: i64, &Ingested { record_count, commit, added, changed, removed }: &Ingested) -> String {
        // A load of nothing but repeated events has no commit of its own.
        let commit = commit.filter(|_| record_count > 0 || sent == 0);
        let commit = commit.map(|commit| format!(" as commit {commit}")).unwrap_or_default();
        match (&self.origin.snapshot, sent - record_count) {
            (Some(_), _) if commit.is_empty() => {
                format!("{} has the dump's {} already, so nothing was committed.", self.name, count(sent, "row"))
            }
            (Some(_), _) => {
                format!("Loaded {}{commit}: {added} added, {changed} changed, {removed} removed.", self.summary(sent))
            }
            (None, 0) => format!("Loaded {}{commit}.", self.summary(sent)),
            (None, dropped) => {
                format!(
                    "Loaded {}{commit}, and dropped {} that it had.",
                    self.summary(record_count),
                    count(dropped, "duplicate")
                )
            }
        }
    }

    fn first_message(&self) -> Result<FlightData> {
        let if_not_exist = if self.is_new { TableNotExistOption::Create } else { TableNotExistOption::Fail };
        let command = CommandStatementIngest {
            table_definition_options: Some(TableDefinitionOptions {
                if_not_exist: if_not_exist.into(),
                if_exists: TableExistsOption::Append.into(),
            }),
            table: self.name.table.clone(),
            schema: Some(self.name.schema.clone()),
            options: [(ORIGIN_OPTION.to_owned(), serde_json::to_string(&self.origin)?)].into(),
            ..CommandStatementIngest::default()
        };
        let first = FlightData::from(SchemaAsIpc::new(&self.schema(), &IpcWriteOptions::default()));
        Ok(first.with_descriptor(FlightDescriptor::new_cmd(command.as_any().encode_to_vec())))
    }

    fn send(&self, messages: &mpsc::Sender<FlightData>) -> Result<i64> {
        let _ = messages.blocking_send(self.first_message()?);
        let unfinished = Unfinished(messages);
        let rows = self.read(|batch| {
            let mut encoded = Vec::new();
            encode_rows(&batch, &mut encoded)?;
            // A send fails only if the server has refused the load, and its reply says why.
            Ok(encoded.into_iter().all(|message| messages.blocking_send(message).is_ok()))
        })?;
        std::mem::forget(unfinished);
        Ok(rows)
    }
}

/// A column that a dump lacks would be emptied in every row.
fn check_whole(name: &TableName, columns: &[Column], sources: &[Source], reading: &Reading) -> Result<()> {
    for source in sources {
        let targets = source.targets(name, columns)?;
        let is_lacking = |place: &usize| !targets.contains(&Some(*place)) && !reading.is_skipped(&columns[*place].name);
        // JSON with no rows names no columns.
        if let Some(place) = (0..columns.len()).find(is_lacking).filter(|_| !targets.is_empty()) {
            let (label, column) = (&source.input.label, &columns[place].name);
            return Err(format!(
                "{label}: it has no column {column}, so its rows in {name} would have NULL there. If that is meant, give --skip-columns {column}."
            )
            .into());
        }
    }
    Ok(())
}

/// An upload that merely ends is committed. If this is dropped, it ends in a message that the
/// server cannot read, and so is refused.
struct Unfinished<'a>(&'a mpsc::Sender<FlightData>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        let _ = self.0.blocking_send(unreadable_message());
    }
}

fn unreadable_message() -> FlightData {
    FlightData { data_header: vec![0].into(), ..FlightData::default() }
}

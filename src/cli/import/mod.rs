//! `asofdb import`.
//!
//! The definitions are stamped just before the first event, which is known only once the files are sorted, which needs
//! the registers' types. So they are first made in a scratch database, where the files are also sorted.

mod definitions;
mod window;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{Field, Fields, Schema, TimestampMicrosecondType};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::intake::Intake;
use asofdb_catalog::definitions::loads::{Load, LoadedFile};
use asofdb_catalog::disk::{IMPORT_FOLDER, is_in_use};
use asofdb_catalog::log::placement::Placement;
use asofdb_catalog::model::clock::{Clock, SystemClock, Timestamp};
use asofdb_catalog::model::column::{Column, ColumnType, UTC};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::Error;
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, Table, TableName};
use asofdb_catalog::store::open::StoreOptions;
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::import::PastEvents;
use asofdb_sql::parse::table_name;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::output::{bytes_progress, count};
use super::serve::stop_signal;
use super::{DataFolder, Result};
use crate::load::Reading;
use crate::load::input::Input;
use crate::load::source::{Rows, Source};
use crate::server::admin_token;
use definitions::Definitions;
use window::Windows;

/// Commit times count up from 1970, and the definitions need room before the first event.
const EARLIEST: Timestamp = Timestamp(1_000_000);

#[derive(Args)]
pub(crate) struct Import {
    /// A register, the column that says when each event happened, and a file as for load. Master data needs no such column
    #[arg(required = true, value_name = "TABLE[:TIME_COLUMN]=FILE", value_parser = Part::parse)]
    parts: Vec<Part>,
    /// SQL to run first, such as registers and state tables. Other registers are created as load does
    #[arg(long, env = "ASOFDB_DEFINE", value_name = "FILE.sql")]
    define: Option<PathBuf>,
    /// Make one commit for each window, such as '1 minute', and not one for each distinct time
    #[arg(long, env = "ASOFDB_EVERY", value_name = "DURATION")]
    every: Option<String>,
    #[command(flatten)]
    folder: DataFolder,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone)]
struct Part {
    table: TableName,
    /// Rows that have none are there from the start.
    time_column: Option<String>,
    path: PathBuf,
}

impl Part {
    fn parse(text: &str) -> Result<Self> {
        const FORM: &str = "write it like payments:paid_at=payments.csv, or for master data customers=customers.csv";
        let (names, path) = text.split_once('=').ok_or(FORM)?;
        let (table, time_column) = names.split_once(':').map_or((names, None), |(table, column)| (table, Some(column)));
        if time_column == Some("") {
            return Err(FORM.into());
        }
        let (schema, table) = table_name(table)?;
        Ok(Self {
            table: TableName { schema: schema.unwrap_or(DEFAULT_SCHEMA.to_owned()), table },
            time_column: time_column.map(str::to_owned),
            path: path.into(),
        })
    }
}

/// A clock that stands still, so that each commit is stamped a microsecond after the one before.
struct Stopped(Timestamp);

impl Clock for Stopped {
    fn now(&self) -> Timestamp {
        self.0
    }
}

async fn open(folder: &Path, limits: &Limits, clock: Arc<dyn Clock>) -> Result<Arc<Engine>> {
    let options = StoreOptions {
        folder: folder.to_owned(),
        placement: Placement::default(),
        limits: limits.clone(),
        clock,
        admin_token: admin_token()?,
        usage: asofdb_catalog::store::open::Usage::Import,
    };
    Ok(Engine::open(options, Handle::current()).await?)
}

/// Empties a folder. The mark of an unfinished import is removed last, so that it is still there after a crash.
fn empty(folder: &Path) -> std::io::Result<()> {
    let mut entries = std::fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(|entry| entry.file_name() == IMPORT_FOLDER);
    entries.iter().try_for_each(|entry| {
        if entry.file_type()?.is_dir() {
            std::fs::remove_dir_all(entry.path())
        } else {
            std::fs::remove_file(entry.path())
        }
    })
}

fn claim(data: &Path) -> Result<()> {
    let (scratch, failed) = (data.join(IMPORT_FOLDER), |cause| format!("Cannot use {}: {cause}", data.display()));
    std::fs::create_dir_all(data).map_err(failed)?;
    // The scratch folder's catalog shows that an import left it, and that it is not a user's folder of the same name.
    if asofdb_catalog::disk::is_database(&scratch) && !is_in_use(&scratch) && !is_in_use(data) {
        empty(data).map_err(failed)?;
    }
    if std::fs::read_dir(data).map_err(failed)?.next().is_some() {
        return Err(format!(
            "{} is not empty. Only a new database can be backdated: choose another --data, or add the rows with load.",
            data.display()
        )
        .into());
    }
    asofdb_catalog::disk::local::make_private(data);
    Ok(std::fs::create_dir(&scratch).map_err(failed)?)
}

impl Import {
    pub(super) async fn run(self) -> Result<()> {
        if self.folder.catalog.is_some() || self.folder.warehouse.is_some() {
            return Err("An import makes a plain data folder. Leave out --catalog and --warehouse, and then give them to asofdb restore.".into());
        }
        let is_timed =
            |table: &TableName| self.parts.iter().any(|own| own.table == *table && own.time_column.is_some());
        if let Some(part) = self.parts.iter().find(|part| part.time_column.is_none() && is_timed(&part.table)) {
            let (table, path) = (&part.table, part.path.display());
            return Err(
                format!("{table} has a time column for another file, and none for {path}. Name it for each.").into()
            );
        }
        let (data, stop, is_stopped) = (&self.folder.data, stop_signal()?, Arc::new(AtomicBool::new(false)));
        let (limits, windows) =
            (self.folder.limits.build()?, Windows::new(self.every.as_deref(), &self.reading.time_zone)?);
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).map_err(|cause| format!("Cannot read {}: {cause}", path.display()))
        };
        let script = self.define.as_ref().map(read).transpose()?.unwrap_or_default();
        let inputs =
            block_in_place(|| self.parts.iter().map(|part| Input::open(&part.path)).collect::<Result<Vec<_>>>())?;
        claim(data)?;

        let flag = is_stopped.clone();
        tokio::spawn(async move {
            stop.await;
            flag.store(true, Ordering::Relaxed);
        });
        let mut engines = Vec::new();
        let mut outcome = self.import(&mut engines, (&limits, &windows), (&script, inputs), &is_stopped).await;
        for engine in engines {
            let closed = if outcome.is_ok() { engine.shut_down().await } else { engine.abandon().await };
            outcome = outcome.and_then(|summary| Ok(closed.map(|()| summary)?));
        }
        match outcome {
            Ok(summary) => {
                std::fs::remove_dir_all(data.join(IMPORT_FOLDER))
                    .and_then(|()| std::fs::File::open(data)?.sync_all())?;
                println!("{summary}");
                Ok(())
            }
            Err(error) => match empty(data) {
                Ok(()) => Err(error),
                Err(cause) => Err(format!("{error} {} could not be emptied: {cause}", data.display()).into()),
            },
        }
    }

    async fn import(
        &self,
        engines: &mut Vec<Arc<Engine>>,
        (limits, windows): (&Limits, &Windows),
        (script, inputs): (&str, Vec<Input>),
        is_stopped: &Arc<AtomicBool>,
    ) -> Result<String> {
        let scratch = open(&self.folder.data.join(IMPORT_FOLDER), limits, Arc::new(SystemClock)).await?;
        engines.push(scratch.clone());
        let (definitions, guessed) = Definitions::plan(&scratch, script, &self.parts, &inputs, &self.reading).await?;
        definitions.apply(&scratch).await?;

        let (progress, rows) =
            (bytes_progress(inputs.iter().map(|input| input.bytes).sum())?, Arc::new(AtomicU64::new(0)));
        let (mut files, mut untimed, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        // The scratch database refuses a file that comes twice, as the real one would in a load.
        let mut loads = BTreeMap::new();
        for ((part, input), source) in self.parts.iter().zip(inputs).zip(guessed) {
            let (table, zone) = (register(&scratch, &part.table)?, &self.reading.time_zone);
            let sorting = Sorting {
                intake: Intake::new(&scratch.store().head().definitions, table.clone(), zone)?,
                progress: progress.clone(),
                rows: rows.clone(),
                is_stopped: is_stopped.clone(),
            };
            let source = source
                .map_or_else(|| block_in_place(|| Source::open(input, &self.reading, table.user_columns())), Ok)?;
            let file = block_in_place(|| source.input.identify())?;
            let events =
                block_in_place(|| sorting.sort(&scratch, (&source, file.clone()), part.time_column.as_deref()))?;
            if events.next_time().is_some() {
                let load =
                    loads.entry(table.id).or_insert(Load { table: table.id, files: Vec::new(), may_repeat: false });
                load.files.push(file);
                scratch.store().head().definitions.check(&DefinitionChange::Load(Arc::new(load.clone())))?;
                if part.time_column.is_some() { &mut files } else { &mut untimed }.push(events);
            }
            sources.push(source);
        }
        progress.finish_and_clear();
        self.reading.check_names(&sources, &[])?;
        for remark in sources.into_iter().filter_map(|source| source.remark()) {
            eprintln!("{remark}");
        }

        if files.is_empty() && untimed.is_empty() {
            return Err("The files have no rows.".into());
        }
        let first = files.iter().filter_map(PastEvents::next_time).min();
        // Master data has the last commit before the first event, so that every event finds it.
        let before = Timestamp(first.unwrap_or_else(|| SystemClock.now()).0 - 1);
        let start = Timestamp(before.0 - scratch.store().head().commit.0 + i64::from(untimed.is_empty()));
        let engine = open(&self.folder.data, limits, Arc::new(Stopped(start))).await?;
        engines.push(engine.clone());
        let tokens = definitions.apply(&engine).await?;
        let rows = rows.load(Ordering::Relaxed);
        let moved = |files: Vec<PastEvents>| -> Result<Vec<PastEvents>> {
            files
                .into_iter()
                .map(|file| register(&engine, &file.table().name).map(|table| file.with_table(table)))
                .collect()
        };
        let progress = ProgressBar::new(rows)
            .with_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} events, {eta} left")?);
        let advance = |count: usize| {
            progress.inc(count as u64);
            check_running(is_stopped)
        };
        let (untimed, files) = (moved(untimed)?, moved(files)?);
        let outcome = async {
            let standing = engine.import(untimed, |time| (time, before), advance).await?;
            let commit = engine.store().head().commit;
            Ok::<_, Error>((standing, commit, engine.import(files, |time| windows.around(time), advance).await?))
        };
        let outcome = outcome.await;
        progress.finish_and_clear();
        let ((standing, defined, events), head) = (outcome?, engine.store().head());
        let written = standing + events;
        let repeats = if rows > written {
            format!(", and dropped {}", count(rows - written, "duplicate"))
        } else {
            String::new()
        };
        let standing = (standing > 0).then(|| format!("{} of master data as commit {defined}", count(standing, "row")));
        let events = first.map(|first| {
            let commits = count(head.commit.0 - defined.0, "commit");
            format!("{} as {commits}, from {} to {}", count(events, "event"), windows.around(first).1, head.time)
        });
        Ok(format!(
            "{tokens}Imported {}{repeats}.",
            standing.into_iter().chain(events).collect::<Vec<_>>().join(", and ")
        ))
    }
}

fn check_running(is_stopped: &AtomicBool) -> asofdb_catalog::model::error::Result<()> {
    if is_stopped.load(Ordering::Relaxed) { Err(Error::invalid("The import was stopped.")) } else { Ok(()) }
}

fn register(engine: &Engine, name: &TableName) -> Result<Arc<Table>> {
    let definitions = engine.store().head().definitions;
    let found = definitions.current(name).filter(|table| table.is_register() && !table.id.is_trail());
    Ok(found.ok_or_else(|| format!("{name} is not a register, so events cannot go into it."))?.clone())
}

fn check_times(times: &ArrayRef, (column, rows): (&str, &Rows), now: Timestamp) -> Result<()> {
    let micros = times.as_primitive::<TimestampMicrosecondType>().values();
    let Some(row) = micros.iter().position(|time| !(EARLIEST.0..=now.0).contains(time)) else { return Ok(()) };
    Err(format!(
        "{}: column {column} is {}, and an event must be after 1970 began and not in the future.",
        rows.place(row),
        Timestamp(micros[row])
    )
    .into())
}

struct Sorting {
    intake: Intake,
    progress: ProgressBar,
    rows: Arc<AtomicU64>,
    is_stopped: Arc<AtomicBool>,
}

impl Sorting {
    /// It blocks.
    fn sort(
        self,
        engine: &Engine,
        (source, file): (&Source, LoadedFile),
        time_column: Option<&str>,
    ) -> Result<PastEvents> {
        let (table, label) = (self.intake.table.clone(), &source.input.label);
        let (columns, targets) = (table.user_columns(), source.targets(&table.name, table.user_columns())?);
        let timed = time_column.map(|name| {
            let place = Source::find_column(columns, name).filter(|place| targets.contains(&Some(*place)));
            let place = place.ok_or_else(|| format!("{label}: it has no column {name}."))?;
            Ok::<_, String>((
                place,
                Column { kind: ColumnType::TimestampTz, nullable: false, ..columns[place].clone() },
            ))
        });
        let timed = timed.transpose()?;
        let fields =
            columns.iter().map(Column::field).chain([Field::new("time", ColumnType::TimestampTz.arrow(), false)]);
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        let (own_schema, before, now) = (schema.clone(), self.progress.position(), SystemClock.now());
        let with_time = move |rows: Rows| {
            check_running(&self.is_stopped)?;
            let mut columns = self
                .intake
                .complete(|place| rows.columns[place].clone(), rows.count)
                .map_err(|bad| rows.refusal(&bad))?
                .columns;
            let times = match &timed {
                Some((place, time)) => {
                    let times = conform(&columns[*place], time, &self.intake.zone).map_err(|bad| rows.refusal(&bad))?;
                    check_times(&times, (&time.name, &rows), now).map(|()| times)?
                }
                None => Arc::new(TimestampMicrosecondArray::from_value(EARLIEST.0, rows.count).with_timezone(UTC)),
            };
            self.rows.fetch_add(rows.count as u64, Ordering::Relaxed);
            self.progress.set_position(before + rows.bytes_read);
            columns.push(times);
            Ok(RecordBatch::try_new(own_schema.clone(), columns)?)
        };
        let batches = source
            .rows(&table.name, columns, with_time)?
            .map(|batch| batch.map_err(|error| Error::invalid(error.to_string())));
        let sorted = engine.store().tables().sort(Box::new(batches), &schema, columns.len())?;
        Ok(PastEvents::new(table.clone(), file, sorted)?)
    }
}

//! Copies the tables that are not known, as one commit.
//!
//! A slot that lasts only as long as its connection gives a snapshot, and its exact place in the log. The stream is taken to that
//! place first, so all tables agree at the copy's commit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{RecordBatch, StringArray};
use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::source::{MissingRows, SourceChange};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::state::runs::sorted::Batches;
use asofdb_sql::write::followed::REMOVALS;
use bytes::Bytes;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::connection::{Connection, MESSAGE_BYTES_MAX, garbled};
use super::follower::Follower;
use super::route::{COPY, Route};
use super::shape::Shape;
use super::stream::Stream;
use super::survey::{Survey, quoted};
use super::tables::is_of_one_table;
use super::{LONG_PATIENCE, PATIENCE, slot};
use crate::copy_text::unescaped;
use crate::sources::target::{Events, Target};

const RETRY_AFTER: Duration = Duration::from_secs(30);
const LOOK_FOR_WAITERS_EVERY: Duration = Duration::from_secs(1);
const BATCH_BYTES_MAX: usize = 1 << 20;

/// One `COPY` that is running.
struct Copying<'a> {
    connection: &'a mut Connection,
    route: &'a Route,
    target: &'a Target,
    row_count: u64,
    is_over: bool,
    /// Once values have not fitted, the rest is read only to find a shape that takes all.
    wider: Option<Shape>,
    has_huge_row: bool,
}

impl Copying<'_> {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let (width, bytes_max) =
            (self.route.shape.columns.len(), BATCH_BYTES_MAX.min(self.target.store().limits().source_chunk_bytes));
        while !self.is_over {
            let (mut lines, mut bytes) = (Vec::<Bytes>::new(), 0);
            while bytes < bytes_max && !self.is_over {
                match self.connection.next_row().await? {
                    Some(line) if line.is_cut => self.has_huge_row = true,
                    Some(line) => {
                        bytes += line.body.len() + width;
                        lines.push(line.body);
                    }
                    None => self.is_over = true,
                }
            }
            let mut fields = Vec::with_capacity(lines.len() * width);
            for line in &lines {
                fields.extend(
                    line.strip_suffix(b"\n")
                        .ok_or_else(garbled)?
                        .split(|byte| *byte == b'\t')
                        .map(|field| (field != b"\\N").then(|| unescaped(field))),
                );
            }
            if fields.len() != lines.len() * width {
                return Err(garbled());
            }
            self.row_count += lines.len() as u64;
            self.target.report_of(&self.route.name, |status| status.copied_rows = Some(self.row_count));
            match (
                self.route.parse(0..width, |place| fields.iter().skip(place).step_by(width).map(Option::as_deref))?,
                &mut self.wider,
            ) {
                (Ok(columns), None) if !lines.is_empty() => {
                    return Ok(Some(RecordBatch::try_new(self.route.schema.clone(), columns)?));
                }
                (Ok(_), _) => {}
                (Err(shape), None) => self.wider = Some(shape),
                (Err(shape), Some(wider)) => {
                    wider
                        .columns
                        .iter_mut()
                        .zip(shape.columns)
                        .for_each(|(all, own)| all.rung = all.rung.max(own.rung));
                }
            }
        }
        match self.has_huge_row {
            true => Err(Error::invalid(format!("It has a row of more than {} MiB.", MESSAGE_BYTES_MAX >> 20))),
            false => Ok(None),
        }
    }

    /// Adds how the rows differ from those that are here. `derived` may hold the state table's next definition.
    async fn record(&mut self, events: &mut Events, derived: &[Change], time: Timestamp) -> Result<()> {
        let (store, route) = (self.target.store().clone(), self.route);
        let (head, register, schema) = (store.head(), route.register.clone(), route.schema.clone());
        let next = derived
            .iter()
            .find_map(|change| if let Change::DefineState(_, own) = change { Some(own.clone()) } else { None });
        let history =
            (!route.followed.is_register_only).then(|| next.map_or_else(|| route.history(&store), Ok)).transpose()?;
        if let Some(history) = &history {
            history.reach(head.commit).await?;
        }
        if history.as_ref().is_some_and(|history| history.row_count() == 0) {
            while let Some(batch) = self.next().await? {
                let operations = StringArray::from_iter_values(std::iter::repeat_n(COPY, batch.num_rows()));
                route.push((&store, events), batch.columns(), operations, time).await?;
            }
            return Ok(());
        }
        let places =
            route.followed.fields.iter().filter_map(|id| register.columns.iter().position(|own| own.id == *id));
        let places: Vec<usize> = places.collect();
        // With no key, a row is told by all its values.
        let key = if route.shape.key.is_empty() { (0..places.len()).collect() } else { route.shape.key.clone() };
        let ((sender, mut receiver), own) = (mpsc::channel(1), store.clone());
        let difference = spawn_blocking(move || {
            let copy: Batches = Box::new(std::iter::from_fn(move || receiver.blocking_recv().map(Ok)));
            match history {
                Some(history) => own.sources().difference_from_state((&history, head.commit), (copy, &schema)),
                None => own.sources().difference_from_events((&register, &places, &key), (copy, &schema)),
            }
        });
        while let Some(batch) = self.next().await? {
            // If the other side has failed, it says why below.
            let _ = sender.send(batch).await;
        }
        drop(sender);
        let difference = difference.await??;
        if self.wider.is_some() || self.choice(&head.definitions) == Some(MissingRows::Skip) {
            return Ok(());
        }
        let row_count = route.push_difference((&store, events), difference, (REMOVALS[0], time)).await?;
        self.check_are_new(&head.definitions, row_count)
    }

    fn choice(&self, definitions: &Definitions) -> Option<MissingRows> {
        definitions.unseen(self.route.register.id).last()?.missing
    }

    /// A register alone cannot tell a row that it never got from one that it has lost, or holds in other columns.
    fn check_are_new(&self, definitions: &Definitions, row_count: usize) -> Result<()> {
        let Route { register, followed, name, .. } = self.route;
        let why = if !followed.is_register_only || row_count == 0 || self.choice(definitions).is_some() {
            return Ok(());
        } else if definitions.erasures().iter().any(|(_, erasure)| erasure.table == register.id) {
            "were erased here"
        } else if definitions.horizon(register).0 > 0 {
            "were retired here"
        } else if followed.keyed_since.0 > 0 {
            "are here from before its columns changed"
        } else {
            return Ok(());
        };
        let message = format!(
            "{} lacks {row_count} of the source's rows, and they may be rows that {why}. Delete such rows at the source, and send ALTER SOURCE {} COPY AGAIN {name} ADD MISSING. With SKIP MISSING it goes on without any of them.",
            register.name, self.target.name
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }
}

impl Follower {
    pub(super) fn note_trouble(&mut self, name: &TableName, error: Error) {
        if self.troubles.get(name).is_none_or(|(last, _)| last.to_string() != error.to_string()) {
            tracing::error!("cannot follow the table {name} of the source {}: {error}", self.target.name);
        }
        self.target.report_of(name, |status| status.trouble = Some(error.to_string()));
        self.troubles.insert(name.clone(), (error, Instant::now()));
    }

    /// The tables to copy now, each with the changes that its state table needs. One that has failed waits a while, unless a
    /// statement has asked since.
    pub(super) async fn due_copies(&mut self, awaited_at: Option<Instant>) -> Result<Vec<(TableName, Vec<Change>)>> {
        let (definitions, mut due) = (self.target.definitions(), Vec::new());
        for (name, _) in self.followed().into_iter().filter(|(_, own)| definitions.awaits_copy(own.register)) {
            let failed_at = self.troubles.get(&name).map(|(_, at)| *at);
            if failed_at.is_none_or(|at| at.elapsed() > RETRY_AFTER || awaited_at > failed_at) {
                match self.target.engine.derive_followed(&self.target.name, &name).await {
                    Err(error) if is_of_one_table(&error) => self.note_trouble(&name, error),
                    derived => due.push((name, derived?)),
                }
            }
        }
        Ok(due)
    }

    /// A copy begins by waiting for every open transaction, and the other tables would wait with it.
    pub(super) async fn can_copy_at_once(&mut self) -> Result<bool> {
        let mark = match self.copy_waits_for.take() {
            Some(mark) => mark,
            None => self.control.value("SELECT pg_current_xact_id()").await?,
        };
        let sql = format!("SELECT pg_snapshot_xmin(pg_current_snapshot()) > {}", escape_literal(&mark));
        self.copy_waits_for = (self.control.value(&sql).await? != "t").then_some(mark);
        Ok(self.copy_waits_for.is_none())
    }

    /// Fails once a statement waits for a lock of `process`, since all other use of that table would queue behind it.
    async fn give_way(&self, process: &str, name: &TableName) -> Result<()> {
        sleep(LOOK_FOR_WAITERS_EVERY).await;
        let mut connection = Connection::open(self.access(), false, PATIENCE).await?;
        let sql = format!(
            "SELECT FROM pg_locks WHERE NOT granted AND {} = ANY(pg_blocking_pids(pid))",
            escape_literal(process)
        );
        while connection.rows(&sql).await?.is_empty() {
            sleep(LOOK_FOR_WAITERS_EVERY).await;
        }
        let message = format!("The copy of {name} gave way to a statement that waited for its lock. It begins again.");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// It ends the stream, as that could not be read meanwhile.
    pub(super) async fn copy(&mut self, mut stream: Stream, due: Vec<(TableName, Vec<Change>)>) -> Result<()> {
        let (mut connection, settings) =
            (Connection::open(self.access(), true, LONG_PATIENCE).await?, self.target.settings.clone());
        let (slot, began) =
            (format!("{}_{}", slot::name(&settings), uuid::Uuid::new_v4().simple()), self.target.store().now());
        // Taken first, so that by business time too the copy comes before each transaction that it lacks.
        let time = connection.value("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::int8").await?;
        connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
        let [_, place] = connection
            .row(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')"))
            .await?;
        let (time, then) =
            (Timestamp(time.parse().map_err(|_| garbled())?), Survey::of(&mut connection, &settings, None).await?);
        self.stream_to(&mut stream, place.parse()?).await?;
        drop(stream);
        self.target.drain().await?;

        let (store, mut events, mut copied) = (self.target.store().clone(), Events::default(), Vec::new());
        for (name, derived) in due {
            connection.run("SAVEPOINT one_table").await?;
            match self.copy_table(&mut connection, (&then, time), (&name, derived), &events).await {
                Ok(Some((rows, changes))) => {
                    events.join(&store, rows, changes).await?;
                    copied.push(name);
                }
                Ok(None) => {}
                Err(error) if is_of_one_table(&error) => self.note_trouble(&name, error),
                Err(error) => return Err(error),
            }
            // This frees the table's lock.
            connection.run("ROLLBACK TO one_table; RELEASE one_table").await?;
        }
        drop(connection);
        self.target.current_at = self.target.current_at.max(began);
        self.target.submit(events.finish(&store).await?, self.position()).await?;
        self.target.drain().await?;
        self.has_unchecked = true;
        for name in copied {
            self.troubles.remove(&name);
            self.target.report_of(&name, |status| status.trouble = None);
        }
        Ok(())
    }

    /// `None` if the table is not as we know it, or has changed since the snapshot. Rewriting a table hides its rows from
    /// earlier snapshots.
    async fn copy_table(
        &mut self,
        connection: &mut Connection,
        (then, time): (&Survey, Timestamp),
        (name, mut derived): (&TableName, Vec<Change>),
        events: &Events,
    ) -> Result<Option<(Events, Vec<Change>)>> {
        let mut route = Arc::new(self.route(name)?);
        let table = format!("{}{}", if route.shape.is_partitioned { "" } else { "ONLY " }, quoted(name));
        let locked = connection.run(&format!("LOCK TABLE {table} IN ACCESS SHARE MODE")).await;
        let now = Survey::of(&mut self.control, &self.target.settings, Some(name)).await?;
        if self.finding(then, name, &route.followed).await?.is_some()
            || self.finding(&now, name, &route.followed).await?.is_some()
        {
            return Ok(None);
        }
        locked?;
        let process = connection.value("SELECT pg_backend_pid()").await?;
        loop {
            let columns: Vec<String> =
                route.shape.columns.iter().map(|column| escape_identifier(&column.name)).collect();
            connection.send(&format!("COPY (SELECT {} FROM {table}) TO STDOUT", columns.join(", "))).await?;
            let (target, mut rows) = (&self.target, events.branch());
            let mut copying = Copying {
                connection,
                route: &route,
                target,
                row_count: 0,
                is_over: false,
                wider: None,
                has_huge_row: false,
            };
            tokio::select! {
                outcome = copying.record(&mut rows, &derived, time) => outcome?,
                outcome = self.give_way(&process, name) => outcome?,
            }
            let Some(wider) = copying.wider else {
                derived.push(self.target.change(SourceChange::Copied(route.register.id)));
                return Ok(Some((rows, derived)));
            };
            route = Arc::new(self.widen(&route, &wider).await?);
            derived = self.target.engine.derive_followed(&self.target.name, name).await?;
        }
    }
}

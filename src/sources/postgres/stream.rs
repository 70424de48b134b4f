//! Reads the slot, and makes one commit of each transaction.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::commit::Change;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::Result;
use asofdb_sql::write::followed::REMOVALS;
use postgres_protocol::message::frontend::CopyData;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, MESSAGE_BYTES_MAX, Reader, broken, garbled};
use super::follower::Follower;
use super::pending::{Pending, Snag};
use super::pgoutput::{Event, Lsn, Relation, RowChange, Stamp, status};
use super::place::Place;
use super::route::Route;
use super::series::{COMMIT_BYTES, Series, Small};
use super::shape::Doubt;
use super::{PATIENCE, slot};
use crate::sources::target::Events;

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// A series is sent once it has this share of what may be under way.
const SERIES_UNDER_WAY: usize = 8;

/// For the tables whose last description has been checked. `None` if their rows are not wanted.
pub(super) type Routes = HashMap<u32, Option<Arc<Route>>>;

pub(super) struct Stream {
    reader: Reader,
    /// It confirms what is durable, also while a long transaction keeps the reader busy.
    _reporter: AbortOnDropHandle<Result<()>>,
    report_now: Arc<Notify>,
    relations: HashMap<u32, Relation>,
    pub routes: Routes,
    /// Events that were read and put back.
    held: VecDeque<Event>,
    /// It is empty whenever the routes change, and between rounds.
    series: Series,
    /// The number of the last that began.
    transaction: u32,
}

/// The transaction that is arriving.
struct Arriving {
    time: Timestamp,
    events: Events,
    tables: BTreeMap<u32, Pending>,
    /// What `tables` holds.
    bytes: usize,
}

impl Stream {
    fn put_back(&mut self, rows: Vec<(u32, RowChange)>) {
        rows.into_iter().rev().for_each(|(oid, change)| self.held.push_front(Event::Row(oid, Some(change))));
    }

    async fn next(&mut self) -> Result<Event> {
        if let Some(event) = self.held.pop_front() {
            return Ok(event);
        }
        loop {
            let message = self.reader.next().await?;
            match message.tag {
                b'd' => return Event::parse(message.body, message.is_cut).ok_or_else(garbled),
                b'E' => return Err(message.error()),
                b'c' | b'C' | b'Z' => return Err(broken("the source ended the replication")),
                _ => {}
            }
        }
    }
}

impl Follower {
    /// Whether the source's log has this transaction. The slot must not have been read past it.
    pub(super) async fn finds(&self, stamp: Stamp) -> Result<bool> {
        let mut stream = self.open_stream(stamp.commit_at, false).await?;
        loop {
            match stream.next().await? {
                Event::Begin(first, _) => return Ok(first == stamp),
                Event::Reached(place) if place > stamp.commit_at => return Ok(false),
                _ => {}
            }
        }
    }

    pub(super) async fn open_stream(&self, start: Lsn, confirms: bool) -> Result<Stream> {
        let (mut connection, settings) =
            (Connection::open(self.access(), true, PATIENCE).await?, &self.target.settings);
        let publications = [false, true].map(|is_register_only| slot::publication(settings, is_register_only));
        let options = format!("proto_version '1', publication_names '{}'", publications.join(","));
        connection
            .send(&format!("START_REPLICATION SLOT {} LOGICAL {start} ({options})", slot::name(settings)))
            .await?;
        let Connection { mut reader, mut writer, .. } = connection;
        loop {
            match reader.next().await? {
                message if message.tag == b'E' => return Err(message.error()),
                message if message.tag == b'W' => break,
                _ => {}
            }
        }
        let (store, name, report_now) =
            (self.target.store().clone(), self.target.name.clone(), Arc::new(Notify::new()));
        let asked = report_now.clone();
        let reporter = tokio::spawn(async move {
            loop {
                let stored =
                    if confirms { store.sources().progress(&name).position.parse()? } else { Place::default() };
                let report = status(stored.reached, store.now());
                writer.send(|bytes| CopyData::new(&report[..]).map(|data| data.write(bytes))).await?;
                let _ = timeout(REPORT_EVERY, asked.notified()).await;
            }
        });
        let (relations, routes, held, series, transaction) = Default::default();
        Ok(Stream {
            reader,
            _reporter: AbortOnDropHandle::new(reporter),
            report_now,
            relations,
            routes,
            held,
            series,
            transaction,
        })
    }

    /// Takes the transactions that committed before `goal`, and no other.
    pub(super) async fn stream_to(&mut self, stream: &mut Stream, goal: Lsn) -> Result<()> {
        stream.report_now.notify_one();
        let mut reported = Instant::now();
        while self.reached < goal {
            match stream.next().await? {
                later @ Event::Begin(Stamp { commit_at, .. }, _) if commit_at >= goal => {
                    stream.held.push_front(later);
                    self.reached = goal;
                }
                Event::Reached(place) => self.reached = self.reached.max(place.min(goal)),
                event => self.take(stream, event).await?,
            }
            if reported.elapsed() > REPORT_EVERY {
                reported = Instant::now();
                self.report_lag(goal);
            }
        }
        self.send_series(stream).await
    }

    /// Takes transactions until `end` comes.
    pub(super) async fn stream_until(&mut self, stream: &mut Stream, end: impl Future<Output = ()>) -> Result<()> {
        let mut end = std::pin::pin!(end);
        loop {
            tokio::select! {
                biased;
                () = &mut end => return self.send_series(stream).await,
                event = stream.next() => self.take(stream, event?).await?,
            }
            if !stream.reader.has_more() {
                self.send_series(stream).await?;
            }
        }
    }

    async fn take(&mut self, stream: &mut Stream, first: Event) -> Result<()> {
        let stamp = match first {
            Event::Begin(stamp, transaction) => {
                stream.transaction = transaction;
                stamp
            }
            Event::Reached(place) => {
                self.reached = self.reached.max(place);
                return Ok(());
            }
            _ => return Err(garbled()),
        };
        let (bytes_max, mut rows, mut bytes) =
            (self.target.store().limits().source_chunk_bytes / SERIES_UNDER_WAY, Vec::new(), COMMIT_BYTES);
        let other = loop {
            match stream.next().await? {
                Event::Row(oid, Some(change))
                    if let (Some(route), Some(size)) = (stream.routes.get(&oid), change.whole_bytes())
                        && bytes + size < COMMIT_BYTES + bytes_max =>
                {
                    bytes += size;
                    rows.extend(route.as_ref().map(|_| (oid, change)));
                }
                Event::Commit { end } => {
                    rows.sort_by_key(|(oid, _)| *oid);
                    stream.series.transactions.push(Small { stamp, end, rows });
                    (stream.series.bytes, self.reached) = (stream.series.bytes + bytes, end);
                    return if stream.series.bytes < bytes_max { Ok(()) } else { self.send_series(stream).await };
                }
                other => break other,
            }
        };
        stream.held.push_front(other);
        stream.put_back(rows);
        self.send_series(stream).await?;
        self.take_alone(stream, stamp).await
    }

    async fn send_series(&mut self, stream: &mut Stream) -> Result<()> {
        let series = std::mem::take(&mut stream.series);
        let Some(Small { stamp, end, .. }) = series.transactions.last() else { return Ok(()) };
        if let Some(changes) = series.changes(&stream.routes)? {
            return self.submit((changes, series.bytes), *stamp, *end).await;
        }
        for Small { stamp, end, rows } in series.transactions {
            stream.held.push_front(Event::Commit { end });
            stream.put_back(rows);
            self.take_alone(stream, stamp).await?;
        }
        Ok(())
    }

    async fn submit(&mut self, changes: (Vec<Change>, usize), stamp: Stamp, end: Lsn) -> Result<()> {
        (self.reached, self.last, self.has_unchecked) = (self.reached.max(end), Some(stamp), true);
        self.target.current_at = self.target.current_at.max(stamp.time.min(self.target.store().now()));
        self.target.submit(changes, Place { reached: end, last: self.last }.to_string()).await
    }

    /// The rest of a transaction of any size and kind.
    async fn take_alone(&mut self, stream: &mut Stream, stamp: Stamp) -> Result<()> {
        let mut arriving = Arriving { time: stamp.time, events: Events::default(), tables: BTreeMap::new(), bytes: 0 };
        // A partition is described right before its first row, which is sent as one of the whole table.
        let mut described = None;
        let end = loop {
            match stream.next().await? {
                Event::Commit { end } => break end,
                Event::Relation(relation) => {
                    described = Some(relation.oid);
                    stream.routes.remove(&relation.oid);
                    stream.relations.insert(relation.oid, relation);
                }
                Event::Row(oid, change) => {
                    self.take_row(stream, &mut arriving, (oid, described.take()), change).await?
                }
                Event::Truncate(tables) => {
                    described = None;
                    for oid in tables {
                        self.truncate(stream, &mut arriving, oid).await?;
                    }
                }
                Event::Begin(..) => return Err(garbled()),
                Event::Reached(_) | Event::Other => {}
            }
        };
        while let Some(oid) = arriving.tables.keys().next().copied() {
            self.flush(stream, &mut arriving, oid, true).await?;
            arriving.tables.remove(&oid);
        }
        self.under_way.clear();
        let changes = arriving.events.finish(self.target.store()).await?;
        self.submit(changes, stamp, end).await
    }

    /// The rows so far of a table, unless its rows are not wanted.
    async fn pending<'a>(
        &mut self,
        stream: &mut Stream,
        arriving: &'a mut Arriving,
        oid: u32,
    ) -> Result<Option<&'a mut Pending>> {
        if !stream.routes.contains_key(&oid) {
            let relation = stream.relations.remove(&oid).ok_or_else(garbled)?;
            if arriving.tables.get(&oid).is_some_and(|own| !own.route.shape.has_columns_of(&relation)) {
                self.flush(stream, arriving, oid, false).await?;
            }
            let route = self.route_for(&relation, stream.transaction).await?.map(Arc::new);
            match (&route, arriving.tables.get_mut(&oid)) {
                (Some(route), Some(pending)) => pending.route = route.clone(),
                _ => arriving.forget(oid),
            }
            stream.routes.insert(oid, route);
            stream.relations.insert(oid, relation);
        }
        let route = stream.routes.get(&oid).and_then(Option::as_ref);
        Ok(route.map(|route| arriving.tables.entry(oid).or_insert_with(|| Pending::new(route.clone()))))
    }

    async fn take_row(
        &mut self,
        stream: &mut Stream,
        arriving: &mut Arriving,
        (oid, described): (u32, Option<u32>),
        change: Option<RowChange>,
    ) -> Result<()> {
        let Some(pending) = self.pending(stream, arriving, oid).await? else { return Ok(()) };
        let (shape, is_register_only) = (&pending.route.shape, pending.route.followed.is_register_only);
        let is_unknown = |part: u32| part != oid && shape.parts.iter().all(|(known, _)| *known != part);
        let Some(change) = change else {
            let why = format!("has a row of more than {} MiB", MESSAGE_BYTES_MAX >> 20);
            return self.give_up(stream, arriving, oid, why).await;
        };
        // It might be truncated or dropped again before we look.
        if shape.is_partitioned && !is_register_only && described.is_some_and(is_unknown) {
            return self.give_up(stream, arriving, oid, "gained a partition with rows".to_owned()).await;
        }
        arriving.bytes += pending.push(change)?;
        while arriving.bytes > self.target.store().limits().source_chunk_bytes
            && let Some(largest) = arriving.tables.iter().max_by_key(|(_, own)| own.bytes).map(|(oid, _)| *oid)
        {
            self.flush(stream, arriving, largest, false).await?;
        }
        Ok(())
    }

    async fn flush(&mut self, stream: &mut Stream, arriving: &mut Arriving, oid: u32, is_last: bool) -> Result<()> {
        while let Some(pending) = arriving.tables.get_mut(&oid).filter(|pending| pending.bytes > 0) {
            let (route, bytes) = (pending.route.clone(), pending.bytes);
            match pending.flush((&mut self.target, &mut arriving.events), arriving.time, is_last).await? {
                Ok(()) => {
                    arriving.bytes -= bytes;
                    self.under_way.insert(route.register.id);
                }
                Err(Snag::Misfit(wider)) if route.followed.is_register_only => {
                    pending.route = Arc::new(self.widen(&route, &wider).await?);
                    stream.routes.remove(&oid);
                }
                Err(Snag::Misfit(wider)) => {
                    let mut columns = wider.columns.iter().zip(&route.shape.columns);
                    let name = columns.find(|(new, old)| new != old).map(|(new, _)| &*new.name).unwrap_or_default();
                    self.give_up(stream, arriving, oid, format!("got a value in {name} that needs a wider type"))
                        .await?;
                    self.widen(&route, &wider).await?;
                }
                Err(Snag::Unknown) => {
                    self.give_up(stream, arriving, oid, "had an update that left out a large value".to_owned()).await?;
                }
            }
        }
        Ok(())
    }

    async fn truncate(&mut self, stream: &mut Stream, arriving: &mut Arriving, oid: u32) -> Result<()> {
        let Some(pending) = self.pending(stream, arriving, oid).await? else { return Ok(()) };
        let (route, bytes, is_whole) = (pending.route.clone(), pending.bytes, pending.forget());
        arriving.bytes -= bytes;
        if !is_whole {
            return self
                .give_up(stream, arriving, oid, "was truncated in the middle of a large transaction".to_owned())
                .await;
        }
        self.target.drain().await?;
        let store = self.target.store().clone();
        let (history, at, schema, own) =
            (route.history(&store)?, store.head().commit, route.schema.clone(), store.clone());
        history.reach(at).await?;
        let rows = spawn_blocking(move || {
            own.sources().difference_from_state((&history, at), (Box::new(std::iter::empty()), &schema))
        });
        route
            .push_difference((&store, &mut arriving.events), rows.await??, (REMOVALS[1], arriving.time))
            .await
            .map(drop)
    }

    /// Leaves a table to its next copy, from this transaction on.
    async fn give_up(&mut self, stream: &mut Stream, arriving: &mut Arriving, oid: u32, why: String) -> Result<()> {
        let Some(route) = arriving.tables.get(&oid).map(|pending| pending.route.clone()) else { return Ok(()) };
        if !route.followed.is_register_only {
            arriving.forget(oid);
        }
        stream.routes.remove(&oid);
        self.doubt(&route.followed, Doubt { why, is_announced: true }).await
    }
}

impl Arriving {
    fn forget(&mut self, oid: u32) {
        self.bytes -= self.tables.remove(&oid).map_or(0, |pending| pending.bytes);
    }
}

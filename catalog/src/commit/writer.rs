//! The one task that writes the catalog. Requests that arrive together share one sync.
//!
//! If the catalog's `COMMIT` fails, the outcome is unknown, and is reported so. Before the task writes anything else,
//! it reconnects and reads the serial number to learn what happened.
//!
//! A read at a time T after the last commit would change its answer if another commit were then stamped at or before T.
//! So such a read has this task *close* T. That must be durable, to hold after a restart with a clock that has stepped
//! back. To spare a sync for each read, the task stores a *reserved* time a little ahead, and a restart stamps nothing
//! at or before it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::mpsc;

use super::group::{Group, Stamped};
use super::live::Live;
use super::requests::{Log, Reply, Request};
use super::{Advance, Change, Commit, ReadSet};
use crate::definitions::DefinitionChange;
use crate::definitions::source::SourceChange;
use crate::disk::WritePermit;
use crate::disk::inventory::Inventory;
use crate::log::chain::link;
use crate::log::lease::Lease;
use crate::log::open::Database;
use crate::log::progress::Progress;
use crate::log::sql::Connection;
use crate::log::{CommitEntry, Record, database, space};
use crate::model::clock::{Clock, SystemClock, Timestamp};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::rights::{Principal, SERVER};
use crate::register::publish::{Publication, published_meanwhile};
use crate::register::rows::{GroupIds, Rows};

/// How far ahead time is reserved, so that reads of the present need few syncs.
pub(crate) const RESERVE_MICROS: i64 = 250_000;
const GROUP_REQUESTS_MAX: usize = 256;

impl Log {
    pub(crate) async fn start(
        database: Arc<Database>,
        (live, inventory): (Arc<Live>, Arc<Inventory>),
        clock: Arc<dyn Clock>,
        is_import: bool,
    ) -> Result<Self> {
        let mut connection = database.connect_writer().await?;
        // A process that was killed may have left a commit that can be read, and is not durable yet.
        let connection = match database::settle(&mut connection).await {
            Ok(_) => Some(connection),
            Err(error) => {
                tracing::error!("cannot write the catalog: {error}");
                None
            }
        };
        let ((serial, reserved), head) = (database.head().await?, live.head());
        if database.lease.as_ref().is_some_and(|lease| lease.first_serial != serial) {
            return Err(Lease::lost());
        }
        let hash = database.hash(head.commit).await?.ok_or_else(|| Error::internal("The last commit has no hash."))?;
        let closed = reserved.max(head.time);
        inventory.set_serial(serial);
        let writer = Writer {
            database,
            connection,
            live,
            inventory,
            hash,
            clock,
            is_import,
            serial,
            reserved,
            closed,
            unknown: None,
            broken: None,
            unscrubbed: None,
        };
        let (requests, queue) = mpsc::channel(GROUP_REQUESTS_MAX);
        tokio::spawn(writer.run(queue));
        Ok(Self::Own(requests))
    }
}

struct Writer {
    database: Arc<Database>,
    /// Dropped after any failure, which rolls back what it had begun.
    connection: Option<Connection>,
    live: Arc<Live>,
    inventory: Arc<Inventory>,
    /// The hash of the head, which the next commit's hash covers.
    hash: blake3::Hash,
    clock: Arc<dyn Clock>,
    is_import: bool,
    serial: i64,
    reserved: Timestamp,
    /// The next commit is stamped after this.
    closed: Timestamp,
    /// A group whose outcome is not known yet.
    unknown: Option<Group>,
    /// Set if memory no longer matches the catalog. Only a restart mends that.
    broken: Option<Error>,
    /// Set after a scrub of PostgreSQL has failed: the last erasure then, and the transaction id that was its goal.
    unscrubbed: Option<(CommitId, String)>,
}

impl Writer {
    async fn run(mut self, mut queue: mpsc::Receiver<(Request, Reply)>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, GROUP_REQUESTS_MAX).await > 0 {
            let stops: Vec<_> = batch.extract_if(.., |(request, _)| matches!(request, Request::Stop)).collect();
            let scrubs: Vec<_> = batch.extract_if(.., |(request, _)| matches!(request, Request::Scrub)).collect();
            self.serve(std::mem::take(&mut batch)).await;
            for (_, reply) in scrubs {
                let _ = reply.send(self.scrub().await.map(|()| self.live.head().commit));
            }
            if let Some((_, reply)) = stops.into_iter().next() {
                let closed = match self.connection.take() {
                    Some(connection) => connection.close().await,
                    None => Ok(()),
                };
                let _ = reply.send(closed.map(|()| self.live.head().commit));
                return;
            }
        }
    }

    async fn scrub(&mut self) -> Result<()> {
        self.recover().await?;
        let mut connection = self.connection.take().ok_or_else(Error::stopping)?;
        if connection.is_postgres() {
            // Each try for one erasure keeps the same goal, or a database that is never idle would never reach it.
            let erasure = self.live.head().definitions.last_erasure();
            let goal = match self.unscrubbed.take().filter(|(failed, _)| *failed == erasure) {
                Some((_, goal)) => goal,
                None => space::new_transaction_id(&mut connection).await?,
            };
            let outcome = space::scrub_postgres(&mut connection, &goal).await;
            outcome.inspect_err(|_| self.unscrubbed = Some((erasure, goal)))?;
        } else {
            space::scrub_sqlite(&mut connection).await?;
        }
        self.connection = Some(connection);
        Ok(())
    }

    async fn serve(&mut self, batch: Vec<(Request, Reply)>) {
        if let Err(error) = self.recover().await {
            batch.into_iter().for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
            return;
        }
        let head = self.live.head();
        let mut last = head.commit;
        let mut group = Group {
            serial: self.serial + 1,
            reserved: self.reserved,
            commits: Vec::new(),
            records: Vec::new(),
            published: Vec::new(),
            progress: BTreeMap::new(),
            definitions: head.definitions,
        };
        let (mut waiting, mut all_locks, mut ids) = (Vec::new(), Vec::new(), GroupIds::default());
        for (request, reply) in batch {
            let accepted = match request {
                Request::Commit(commit, locks) => {
                    all_locks.push(locks);
                    self.stamp(&mut group, &mut ids, commit, last).map(|newest| last = newest)
                }
                Request::Publish(publication) => {
                    self.check_publication(&publication, &group).map(|()| group.published.push(*publication))
                }
                Request::Record(record) => {
                    if let Record::Closed(time) = record {
                        self.close_time(&mut group, time);
                    }
                    group.records.push(record);
                    Ok(())
                }
                Request::CloseTime(time) => {
                    self.close_time(&mut group, time);
                    Ok(())
                }
                Request::Scrub | Request::Stop => Ok(()),
            };
            match accepted {
                Ok(()) => waiting.push((reply, last)),
                Err(error) => drop(reply.send(Err(error))),
            }
        }
        let outcome = self.write(group).await;
        drop(all_locks);
        for (reply, commit) in waiting {
            let _ = reply.send(outcome.clone().map(|()| commit));
        }
    }

    fn close_time(&mut self, group: &mut Group, time: Timestamp) {
        self.closed = self.closed.max(time);
        if time > group.reserved {
            group.reserved = Timestamp(time.0.saturating_add(RESERVE_MICROS));
        }
    }

    /// Reconnects after a failure, and settles an unknown outcome before anything else is written.
    async fn recover(&mut self) -> Result<()> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        self.database.lease.iter().try_for_each(|lease| lease.check())?;
        if self.connection.is_none() {
            let mut connection = self.database.connect_writer().await?;
            let serial = database::settle(&mut connection).await?;
            let is_own = serial == self.serial || self.unknown.as_ref().is_some_and(|group| group.serial == serial);
            if let Some(lease) = self.database.lease.as_ref().filter(|_| !is_own) {
                lease.ended.cancel();
                return Err(Lease::lost());
            }
            self.connection = Some(connection);
            match self.unknown.take() {
                Some(group) if group.serial == serial => self.apply(group)?,
                Some(group) => set_kept(&group, false),
                None => {}
            }
        }
        Ok(())
    }

    async fn write(&mut self, group: Group) -> Result<()> {
        if group.commits.is_empty()
            && group.records.is_empty()
            && group.published.is_empty()
            && group.progress.is_empty()
            && group.reserved == self.reserved
        {
            return Ok(());
        }
        let mut connection = self.connection.take().ok_or_else(Error::stopping)?;
        set_kept(&group, true);
        let files = self.inventory.take_unstored();
        match group.write(&mut connection, &files).await {
            Ok(()) => {
                self.connection = Some(connection);
                self.apply(group)
            }
            Err(error) => {
                tracing::error!("cannot write the catalog: {error}");
                let _ = connection.close().await;
                self.inventory.put_back(files);
                match error.kind() {
                    ErrorKind::OutcomeUnknown => self.unknown = Some(group),
                    _ => set_kept(&group, false),
                }
                Err(error)
            }
        }
    }

    fn last_hash(&self, group: &Group) -> blake3::Hash {
        group.commits.last().map_or(self.hash, |commit| commit.entry.hash)
    }

    fn apply(&mut self, group: Group) -> Result<()> {
        (self.serial, self.reserved, self.hash) = (group.serial, group.reserved, self.last_hash(&group));
        self.inventory.set_serial(self.serial);
        self.live.apply(group).map_err(|cause| {
            let error = cause.context("A stored commit cannot be made visible. Restart the server");
            self.broken = Some(error.clone());
            Error::new(ErrorKind::OutcomeUnknown, error.to_string())
        })
    }

    /// Checks a commit against all that is before it, and adds it to the group. Gives the newest commit then.
    fn stamp(&mut self, group: &mut Group, ids: &mut GroupIds, commit: Commit, last: CommitId) -> Result<CommitId> {
        let actor = commit.actor.as_deref();
        actor.map_or(Ok(()), |actor| group.definitions.access().check_unrestricted(actor, self.clock.now()))?;
        commit.reads.iter().try_for_each(|read| self.check_unchanged(read, actor, group, last))?;
        let (id, time) = (
            last.next(),
            commit.at.filter(|_| self.is_import).unwrap_or_else(|| self.clock.now()).max(Timestamp(self.closed.0 + 1)),
        );
        let mut after = group.definitions.clone();
        let (mut definitions, mut histories, mut appends) = (Vec::new(), Vec::new(), Vec::new());
        let (mut tables, mut own_ids, mut publications, mut chunks) =
            (BTreeSet::new(), GroupIds::default(), Vec::new(), Vec::new());
        let (mut advanced, mut series) = (None, None);
        for change in commit.changes {
            let change = match change {
                Change::Advance(advance) => {
                    advanced = Some((self.check_advance(&advance, group)?, advance));
                    continue;
                }
                Change::Series(count, rows) => {
                    series = Some((count, rows));
                    continue;
                }
                Change::Append(mut rows) => {
                    after.check_approved(rows.table.id, rows.approved_as.as_deref())?;
                    actor.map_or(Ok(()), |_| after.check_not_followed(rows.table.id))?;
                    tables.insert(rows.table.id);
                    rows.drop_late_repeats(self.live.register(rows.table.id).ok().as_deref(), ids, &mut own_ids)?;
                    let has_repeats = rows.repeats.load(Ordering::Relaxed) > 0;
                    after.check_takes_rows(&rows.table, has_repeats.then_some(rows.checked))?;
                    rows.stamp(id, time);
                    chunks.append(&mut rows.chunks);
                    appends.push(rows);
                    continue;
                }
                Change::Rewrite(mut rewrite) => {
                    self.check_publication(&rewrite.publication, group)?;
                    chunks.append(&mut rewrite.chunks);
                    publications.push(rewrite.publication);
                    continue;
                }
                Change::DefineState(change, history) => {
                    histories.push(history);
                    change
                }
                Change::Define(change) => change,
            };
            Arc::make_mut(&mut after).apply(id, &change)?;
            tables.extend(change.tables());
            definitions.push(change);
        }
        let defines_nothing = definitions.iter().all(|change| matches!(change, DefinitionChange::Load(_)));
        if series.is_none() && defines_nothing && appends.iter().all(Rows::is_all_repeats) {
            note_advance(group, advanced, last);
            return Ok(last);
        }
        after.check_followers(&definitions).and_then(|()| after.check_dependants(id, &definitions))?;
        ids.absorb(own_ids);
        let names = tables.iter().filter_map(|table| Some((*table, after.version(*table, id)?.1.name.to_string())));
        let mut entry = CommitEntry {
            commit: id,
            time,
            actor: actor.map_or(SERVER, Principal::name).to_owned(),
            kind: commit.kind.to_owned(),
            tables: names.collect(),
            row_count: appends.iter().map(|rows| rows.count()).sum(),
            imported_at: self.is_import.then(|| SystemClock.now()),
            hash: self.last_hash(group),
        };
        if let Some((count, rows)) = series {
            let mut commits = super::series::stamp(entry, count, rows, &after)?;
            let (id, time) = commits.last().map_or((last, self.closed), |own| (own.entry.commit, own.entry.time));
            self.closed = time;
            note_advance(group, advanced, id);
            group.commits.append(&mut commits);
            return Ok(id);
        }
        let definition_texts = definitions.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        chunks.sort_by_key(|chunk| chunk.first);
        entry.hash = link(entry.hash, &entry, &definition_texts, &chunks);
        self.closed = time;
        group.definitions = after;
        note_advance(group, advanced, id);
        for change in &definitions {
            if let DefinitionChange::Source { name, change: SourceChange::Drop } = change {
                group.progress.insert(name.clone(), None);
            }
        }
        group.commits.push(Stamped {
            entry,
            tables,
            definitions,
            definition_texts,
            histories,
            appends,
            publications,
            chunks,
        });
        Ok(id)
    }

    /// Gives where the source stands before it.
    fn check_advance(&self, advance: &Advance, group: &Group) -> Result<Progress> {
        let (name, stored) = (&advance.source, || self.live.progress.read().get(&advance.source).cloned());
        let before = group.progress.get(name).cloned().unwrap_or_else(stored).unwrap_or_default();
        if group.definitions.source(name)?.0 != advance.revision || before.position != advance.from {
            return Err(Error::new(ErrorKind::Conflict, format!("The source {name} has moved on meanwhile.")));
        }
        Ok(before)
    }

    fn check_unchanged(&self, read: &ReadSet, actor: Option<&Principal>, group: &Group, last: CommitId) -> Result<()> {
        let changed = read.tables.iter().find(|table| {
            let appended = self.live.register(**table).ok().map(|register| register.last_commit());
            appended.max(group.definitions.last_change(**table)) > Some(read.at)
                || group.commits.iter().any(|commit| commit.tables.contains(table))
        });
        let changed = changed
            .or_else(|| read.definitions.iter().find(|table| group.definitions.last_change(**table) > Some(read.at)));
        let what = match changed.and_then(|table| group.definitions.version(*table, last)) {
            Some((_, table)) if actor.is_none_or(|actor| group.definitions.shows(actor, table)) => {
                table.name.to_string()
            }
            Some(_) => "A source of a table".to_owned(),
            None if let Some((name, at)) = &read.kind
                && group.definitions.proposal_kind(name, *at).map(Arc::as_ptr)
                    != group.definitions.proposal_kind(name, last).map(Arc::as_ptr) =>
            {
                format!("The proposal kind {name}")
            }
            None if read.erasures && group.definitions.last_erasure() > read.at => "The past".to_owned(),
            None if read.everything && last > read.at => "The commit log".to_owned(),
            None => return Ok(()),
        };
        Err(read.conflict(&what))
    }

    /// Refuses a publication that was made without knowing of an earlier one, since it would repeat that one's rows.
    /// This happens if the earlier one's caller stopped waiting, or its outcome was unknown.
    fn check_publication(&self, publication: &Publication, group: &Group) -> Result<()> {
        if group.publications().any(|other| other.table == publication.table) {
            return Err(published_meanwhile());
        }
        self.live.register(publication.table)?.check_follows(&publication.previous)
    }
}

fn note_advance(group: &mut Group, advanced: Option<(Progress, Advance)>, last: CommitId) {
    if let Some((before, Advance { source, to, is_checked, current_at, .. })) = advanced {
        let checked = if is_checked { last } else { before.checked };
        group.progress.insert(source, Some(Progress { position: to, checked, current_at }));
    }
}

/// Marks the new files that a group names to be kept, or else to be removed once nothing holds them.
fn set_kept(group: &Group, kept: bool) {
    let staged = group.commits.iter().flat_map(|commit| &commit.appends).flat_map(Rows::new_files);
    for file in staged.chain(group.publications().flat_map(Publication::new_files)) {
        if kept { file.keep() } else { file.discard() }
    }
}

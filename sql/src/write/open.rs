//! What a transaction that stays open holds between its statements.
//!
//! Each statement works in a `Transaction` of its own, and adds to this only once it has succeeded. So one that fails or is
//! dropped midway leaves all that came before the last savepoint whole.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use asofdb_catalog::commit::{Change, ReadSet};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::scan::read_log::ReadLog;

use super::insert::Sink;
use super::{Postponed, Transaction};
use crate::bind::Binder;
use crate::context::{Context, Held};
use crate::session::point::Point;

/// How far a transaction had come.
#[derive(Clone)]
pub(crate) struct Mark {
    definitions: Arc<Definitions>,
    postponed: Postponed,
    written: BTreeSet<TableName>,
    row_count: i64,
    dropped_early: i64,
    change_count: usize,
    repeat_count: usize,
    held_bytes: usize,
    /// The proposals that it carries out.
    pub carried_out: Vec<i64>,
}

/// A transaction that is pinned to a commit.
pub(crate) struct Gathered {
    pub point: Point,
    pub mark: Mark,
    changes: Vec<Change>,
    repeats: Vec<Arc<AtomicI64>>,
    conditions: Vec<ReadSet>,
    unfinished: Option<Sink>,
    /// What it has read still counts after a return to a savepoint, as its client has seen it.
    read: BTreeSet<TableId>,
    reads_system: bool,
    read_log: Arc<ReadLog>,
    held: Option<Held>,
}

impl Gathered {
    pub(crate) fn new(context: &Context, principal: &Principal) -> Self {
        let (head, present) = (context.store().head(), Point::present(context.store(), principal));
        let mark = Mark {
            definitions: head.definitions,
            postponed: Postponed::default(),
            written: BTreeSet::new(),
            row_count: 0,
            dropped_early: 0,
            change_count: 0,
            repeat_count: 0,
            held_bytes: 0,
            carried_out: Vec::new(),
        };
        let (changes, repeats, conditions, unfinished, read, reads_system, read_log, held) = Default::default();
        let point = Point { commit: head.commit.min(present.commit), ..present };
        Self { point, mark, changes, repeats, conditions, unfinished, read, reads_system, read_log, held }
    }

    pub(crate) fn has_writes(&self) -> bool {
        !self.changes.is_empty() || self.unfinished.is_some()
    }

    pub(crate) fn return_to(&mut self, mark: Mark) {
        self.changes.truncate(mark.change_count);
        self.repeats.truncate(mark.repeat_count);
        (self.mark, self.unfinished) = (mark, None);
    }

    /// Has a query refuse what the transaction has written, and note the rows that it reads.
    pub(crate) fn watch(&self, binder: &mut Binder) {
        (binder.written, binder.read_log) = (self.mark.written.clone(), Some(self.read_log.clone()));
    }

    pub(crate) fn note_reads(&mut self, binder: &Binder) {
        self.read.extend(&binder.read);
        self.reads_system |= binder.reads_system;
    }
}

impl Transaction<'_> {
    /// Lets it see what the earlier statements have defined. That is enough to prepare one.
    pub(crate) fn look_from(&mut self, gathered: &Gathered) {
        let Mark { definitions, postponed, written, row_count, dropped_early, .. } = gathered.mark.clone();
        (self.scope.point, self.read_log) = (gathered.point, gathered.read_log.clone());
        (self.definitions, self.postponed, self.binder.written) = (definitions, postponed, written);
        (self.row_count, self.dropped_early) = (row_count, dropped_early);
    }

    pub(crate) fn resume(&mut self, gathered: &mut Gathered) {
        self.look_from(gathered);
        (self.stays_open, self.unfinished) = (true, gathered.unfinished.take());
    }

    /// The rows that it has been given so far, repeated events included.
    pub(crate) fn rows_given(&self) -> i64 {
        self.row_count + self.dropped_early + self.unfinished.as_ref().map_or(0, |sink| sink.rows as i64)
    }

    /// Gives the tables that its rows may have come from.
    pub(crate) fn suspend(mut self, gathered: &mut Gathered) -> Result<BTreeSet<TableId>> {
        let appends =
            self.changes.iter().map(|change| if let Change::Append(rows) = change { rows.held_bytes() } else { 0 });
        let held_bytes = gathered.mark.held_bytes + appends.sum::<usize>();
        gathered.held = None;
        gathered.held = Some(self.context.hold(&self.job.principal, held_bytes)?);
        gathered.note_reads(&self.binder);
        gathered.changes.append(&mut self.changes);
        gathered.repeats.append(&mut self.repeats);
        gathered.conditions.append(&mut self.conditions);
        gathered.unfinished = self.unfinished;
        gathered.mark = Mark {
            definitions: self.definitions,
            postponed: self.postponed,
            written: self.binder.written,
            row_count: self.row_count,
            dropped_early: self.dropped_early,
            change_count: gathered.changes.len(),
            repeat_count: gathered.repeats.len(),
            held_bytes,
            carried_out: std::mem::take(&mut gathered.mark.carried_out),
        };
        Ok(self.binder.footprint.tables)
    }

    /// Takes all that was gathered, for the commit.
    pub(crate) async fn take_over(&mut self, mut gathered: Gathered) -> Result<()> {
        self.resume(&mut gathered);
        (self.changes, self.repeats, self.conditions) = (gathered.changes, gathered.repeats, gathered.conditions);
        (self.binder.read, self.binder.reads_system) = (gathered.read, gathered.reads_system);
        self.finish_rows().await
    }
}

//! `system.erase`: finding what is to go, and finishing the work once its commit is made.

mod bases;
mod blank;
mod elsewhere;
mod followed;
mod needles;
mod proposals;
mod rejected;
mod replacements;
mod search;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::removals::Erasure;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::register::erase::RowErasure;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio_util::sync::CancellationToken;

use self::needles::Needles;
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::write::Transaction;

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The arguments of `system.erase`.
pub(crate) struct Request {
    pub register: Option<String>,
    pub state: Option<String>,
    pub predicate: String,
    pub reason: String,
    pub columns: Vec<String>,
    pub replace_with: Option<String>,
    pub at_commit: Option<CommitId>,
    pub is_dry_run: bool,
}

/// What one call of `system.erase` touches, as it is reported to the caller.
#[derive(Default)]
pub(crate) struct Reach {
    pub rows: usize,
    pub files: usize,
    pub state_tables: BTreeSet<String>,
    /// State tables that may keep something of the rows, as their base cannot be derived again.
    pub bases: BTreeSet<String>,
}

/// What the erasures of one commit touch of the trail.
#[derive(Default)]
pub(crate) struct TrailReach {
    /// How many receipts are checked.
    pub reads: usize,
    pub proposals: usize,
}

/// The erasures of one commit.
#[derive(Default)]
pub(crate) struct Erasing {
    records: Vec<Erasure>,
    rows: Vec<RowErasure>,
    past: Option<OwnedRwLockWriteGuard<()>>,
    needles: Needles,
    /// The tables that the calls name, and those that lose rows with them.
    named: BTreeSet<TableId>,
    affected: BTreeSet<TableId>,
    /// The rows of `system.reads` that calls have picked.
    picked_reads: Vec<Place>,
    /// The last call's reason and commit, until the trail has been searched.
    unsearched: Option<(String, CommitId)>,
    erased_proposals: Vec<proposals::Erased>,
    /// The other tables that hold an erased text, and keep it.
    pub also_in: BTreeSet<TableId>,
}

/// A `_commit` and a `_seq`.
type Place = (i64, i64);

impl Erasing {
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Takes `Store::past` before the first search, so that no compaction or retirement moves the rows that are found.
    pub(crate) async fn hold_the_past(&mut self, context: &Context) -> Result<()> {
        if self.past.is_none() {
            self.past = Some(context.store().removal().hold_the_past().await?);
        }
        Ok(())
    }

    pub(crate) fn push(&mut self, rows: RowErasure, columns: Vec<String>, (reason, through): (&str, CommitId)) {
        let (row_count, first) =
            (rows.rows.len() as u64, rows.rows.first().map_or(through.next(), |(commit, _)| CommitId(*commit)));
        self.records.push(Erasure {
            table: rows.table,
            reason: reason.to_owned(),
            columns,
            row_count,
            first,
            through,
            slots: Vec::new(),
            open_bases: Vec::new(),
            settles: Vec::new(),
            also_in: Vec::new(),
        });
        self.rows.push(rows);
    }

    /// Takes from the trail what names an erased text. This must be part of the erasure's own commit, since afterwards the
    /// texts are gone and cannot be searched for.
    pub(crate) async fn reach_the_trail(&mut self, trail: &Trail) -> Result<TrailReach> {
        let Some((reason, through)) = self.unsearched.take() else { return Ok(TrailReach::default()) };
        let matcher = self.needles.matcher()?;
        let proposals = self.erase_proposals(&trail.context, &matcher, &reason).await?;
        self.erase_naming(&trail.context, rejected::REJECTED, &matcher, &reason).await?;
        self.erase_naming(&trail.context, rejected::ACCESS_LOG, &matcher, &reason).await?;
        self.search_elsewhere(&trail.context, &matcher).await?;
        Ok(TrailReach { proposals, reads: self.blank_naming(trail, &matcher, (&reason, through)).await? })
    }

    pub(crate) async fn add_to(mut self, context: &Context, transaction: &mut Transaction<'_>) -> Result<()> {
        proposals::mark(context, transaction, &std::mem::take(&mut self.erased_proposals)).await?;
        self.into_changes(context).await?.into_iter().for_each(|change| transaction.push(change));
        Ok(())
    }

    async fn into_changes(mut self, context: &Context) -> Result<Vec<Change>> {
        self.records.first_mut().into_iter().for_each(|record| record.also_in.extend(&self.also_in));
        let past = self.past.ok_or_else(|| Error::internal("An erasure does not hold the past."))?;
        let records = self.records.into_iter().map(|record| Change::Define(DefinitionChange::Erase(Arc::new(record))));
        Ok(context.store().removal().rewrite(self.rows, past).await?.into_iter().chain(records).collect())
    }
}

/// Finishes erasures, one at a time.
pub(crate) struct Eraser {
    trail: Arc<Trail>,
    finishing: tokio::sync::Mutex<()>,
}

impl Eraser {
    pub(crate) fn new(trail: Arc<Trail>) -> Self {
        Self { trail, finishing: tokio::sync::Mutex::default() }
    }
}

/// Returns once no file holds what any erasure so far has erased. It goes on if its caller leaves.
pub(crate) async fn finish(eraser: &Arc<Eraser>) -> Result<()> {
    let eraser = eraser.clone();
    tokio::spawn(async move {
        let context = &eraser.trail.context;
        let (_one_at_a_time, store) = (eraser.finishing.lock().await, context.store());
        let definitions = store.head().definitions;
        let (done, mut through) = (store.removal().erased_through(), definitions.last_erasure());
        let open: Vec<&Erasure> =
            definitions.erasures().iter().filter(|(commit, _)| *commit > done).map(|(_, own)| own.as_ref()).collect();
        let Some(searched) = open.iter().map(|erasure| erasure.through).min() else { return Ok(()) };
        let mut tables: BTreeSet<TableId> = open.iter().map(|erasure| erasure.table).collect();
        let affected = tables.iter().flat_map(|table| definitions.with_derived(*table)).collect();

        let first = open.iter().map(|erasure| erasure.first).min().unwrap_or_default();
        context.jobs.end_readers(&affected).await;
        let blanked = blank::blank_affected(&eraser.trail, (&affected, first), searched..=through).await?;
        tables.extend(blanked.iter().flat_map(|_| [TableId::READS, TableId::KEPT_READS]));
        // The commit that blanked reads is an erasure too, and is finished here, unless an unfinished one came before it.
        let next =
            store.head().definitions.erasures().iter().map(|(commit, _)| *commit).find(|commit| *commit > through);
        through = blanked.filter(|commit| Some(*commit) == next).unwrap_or(through);
        store.removal().finish_erasures(&tables, through).await
    })
    .await?
}

/// Finishes an erasure that a crash or a failing disk has cut short.
pub(crate) async fn resume(eraser: Arc<Eraser>, stop: CancellationToken) {
    loop {
        let store = eraser.trail.context.store();
        if store.removal().erased_through() < store.head().definitions.last_erasure()
            && let Err(error) = finish(&eraser).await
        {
            tracing::error!("cannot finish an erasure: {error}");
        }
        if stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await.is_none() {
            return;
        }
    }
}

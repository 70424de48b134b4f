//! `system.erase`: finding what is to go, and finishing the work once its commit is made.

mod blank;
mod needles;
mod search;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::removals::Erasure;
use asofdb_catalog::log::Change;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::register::erase::RowErasure;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio_util::sync::CancellationToken;

use crate::engine::Engine;

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The arguments of a call.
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

/// What one call touches.
#[derive(Default)]
pub(crate) struct Reach {
    pub rows: usize,
    pub files: usize,
    pub state_tables: BTreeSet<String>,
    /// The receipts that are blanked, or checked if they are cited.
    pub reads: usize,
    /// State tables that may keep something of the rows, as their base cannot be derived again.
    pub bases: BTreeSet<String>,
}

/// The erasures of one commit.
#[derive(Default)]
pub(crate) struct Erasing {
    records: Vec<Erasure>,
    rows: Vec<RowErasure>,
    past: Option<OwnedRwLockWriteGuard<()>>,
}

impl Erasing {
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// From the first search on, so that what it has found stays where it is.
    pub(crate) async fn hold_the_past(&mut self, engine: &Engine) -> Result<()> {
        if self.past.is_none() {
            self.past = Some(engine.store().hold_the_past().await?);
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
        });
        self.rows.push(rows);
    }

    pub(crate) async fn into_changes(self, engine: &Engine) -> Result<Vec<Change>> {
        let past = self.past.ok_or_else(|| Error::internal("An erasure does not hold the past."))?;
        let records = self.records.into_iter().map(|record| Change::Define(DefinitionChange::Erase(Arc::new(record))));
        Ok(engine.store().rewrite(self.rows, past).await?.into_iter().chain(records).collect())
    }
}

/// A table, and every state table that is or was derived from it.
pub(crate) fn with_derived(engine: &Engine, table: TableId) -> BTreeSet<TableId> {
    engine.store().head().definitions.derived_from(table).map(|(_, derived)| derived.id).chain([table]).collect()
}

/// Returns once no file holds what any erasure so far has erased. It goes on if its caller leaves.
pub(crate) async fn finish(engine: &Arc<Engine>) -> Result<()> {
    let engine = engine.clone();
    tokio::spawn(async move {
        let (_one_at_a_time, store) = (engine.finishing.lock().await, engine.store());
        let definitions = store.head().definitions;
        let (done, mut through) = (store.erased_through(), definitions.last_erasure());
        let open: Vec<&Erasure> =
            definitions.erasures().iter().filter(|(commit, _)| *commit > done).map(|(_, own)| own.as_ref()).collect();
        let Some(searched) = open.iter().map(|erasure| erasure.through).min() else { return Ok(()) };
        let mut tables: BTreeSet<TableId> = open.iter().map(|erasure| erasure.table).collect();
        let affected = tables.iter().flat_map(|table| with_derived(&engine, *table)).collect();

        let first = open.iter().map(|erasure| erasure.first).min().unwrap_or_default();
        engine.jobs.end_readers(&affected).await;
        let blanked = blank::blank_affected(&engine, (&affected, first), searched..=through).await?;
        tables.extend(blanked.iter().flat_map(|_| [TableId::READS, TableId::KEPT_READS]));
        // Unless another erasure came in between, which has yet to be finished.
        let next =
            store.head().definitions.erasures().iter().map(|(commit, _)| *commit).find(|commit| *commit > through);
        through = blanked.filter(|commit| Some(*commit) == next).unwrap_or(through);
        store.finish_erasures(&tables, through).await
    })
    .await?
}

/// Finishes an erasure that a crash or a failing disk has cut short.
pub(crate) async fn resume(engine: Arc<Engine>, stop: CancellationToken) {
    loop {
        let store = engine.store();
        if store.erased_through() < store.head().definitions.last_erasure()
            && let Err(error) = finish(&engine).await
        {
            tracing::error!("cannot finish an erasure: {error}");
        }
        if stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await.is_none() {
            return;
        }
    }
}

//! Publishes a state table as an Iceberg or a Delta table too, for engines that read no Paimon.
//!
//! A publication writes the changed rows as one more sorted run, and marks the rows that they replace as deleted: by
//! position deletes in Iceberg, and by deletion vectors in Delta. Both formats share the data files. Equality deletes would
//! spare finding those rows, and Delta has none.
//!
//! New files are synced first. Then one catalog transaction stores the `Ledger`, and the Delta log follows it.

mod ledger;
mod position_deletes;
mod publish;
mod rows;
mod runs;
mod vectors;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::history::StateContext;
use super::history::table::StateTable;
use super::paimon::{Goal, TIDY_EVERY};
use crate::definitions::Head;
use crate::disk::EXPOSED;
use crate::disk::unused::Tidied;
use crate::log::open::Database;
use crate::log::{LedgerChange, Record};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result, unless_stalled};
use crate::model::formats::Formats;
use crate::model::ids::{CommitId, TableId};
use crate::model::table::Table;
use crate::register::delta::{DeltaFolder, DeltaLog};
use crate::register::iceberg::files::named_files;
use ledger::Ledger;
use publish::Publisher;
use rows::KeyIndex;

/// One round of work on exposed state.
pub(crate) struct Request {
    pub goal: Goal,
    pub head: Head,
    pub now: Timestamp,
    pub state: Arc<StateTable>,
    /// None, if the table was dropped or is no longer exposed.
    pub formats: Formats,
    /// What the Paimon table has: a commit that the history is stored through, and the tags.
    pub target: Option<(CommitId, BTreeMap<String, CommitId>)>,
}

/// What one round leaves for the next.
#[derive(Default)]
struct Work {
    /// False until the ledger is known to be the catalog's, and the folder to follow it.
    is_settled: bool,
    index: KeyIndex,
    delta: Option<DeltaLog>,
    tidied: Option<Instant>,
    has_litter: bool,
}

pub(crate) struct ExposedTable {
    id: TableId,
    location: String,
    context: Arc<StateContext>,
    database: Arc<Database>,
    ledger: Mutex<Option<Arc<Ledger>>>,
    work: Arc<tokio::sync::Mutex<Work>>,
}

impl ExposedTable {
    /// `first` is the table's first definition, which names the folder for good.
    pub(crate) async fn open(first: &Table, context: Arc<StateContext>, database: Arc<Database>) -> Result<Self> {
        let location = format!("{EXPOSED}/{}", first.folder_name());
        let table = Self { id: first.id, location, context, database, ledger: Mutex::new(None), work: Arc::default() };
        table.load().await.map(|()| table)
    }

    async fn load(&self) -> Result<()> {
        let json = self.database.ledger(&self.location).await?;
        *self.ledger.lock() = json.as_deref().map(serde_json::from_str).transpose()?;
        Ok(())
    }

    fn ledger(&self) -> Option<Arc<Ledger>> {
        self.ledger.lock().clone()
    }

    /// The commit that its files reflect, and their tags, if they are in these formats and in this place.
    pub(crate) fn publication(&self, formats: &Formats) -> Option<(CommitId, BTreeMap<String, CommitId>)> {
        let url = self.context.folder.url(&self.location);
        self.ledger().filter(|own| own.formats == *formats && own.url == url).map(|own| (own.through, own.tags.clone()))
    }

    pub(crate) fn has_files(&self) -> bool {
        self.ledger().is_some()
    }

    pub(crate) fn metadata_path(&self) -> Option<String> {
        self.ledger()?.metadata_path.clone()
    }

    fn delta(&self) -> DeltaFolder<'_> {
        DeltaFolder { folder: &self.context.folder, location: &self.location }
    }

    fn record(&self, ledger: Option<Ledger>) -> Result<()> {
        let (folder, json) = (self.location.clone(), ledger.as_ref().map(serde_json::to_string).transpose()?);
        let url = ledger.as_ref().and_then(|own| Some(self.context.folder.url(own.metadata_path.as_ref()?)));
        let change = LedgerChange { folder, ledger: json, tags: Vec::new(), replaced: None, earliest_id: 0 };
        self.context.runtime.block_on(self.context.log.record(Record::Exposed(change, self.id, url)))?;
        *self.ledger.lock() = ledger.map(Arc::new);
        Ok(())
    }

    fn needed_files(&self, ledger: &Ledger) -> Result<BTreeSet<String>> {
        let iceberg = ledger.metadata_path.as_ref().map(|path| named_files(&self.context.folder, &self.location, path));
        let vectors = ledger.row_files().filter_map(|own| Some(own.vector.as_ref()?.path(&self.location)));
        let rows = ledger.row_files().map(|own| own.file.path.clone());
        Ok(iceberg.transpose()?.into_iter().flatten().chain(rows).chain(vectors).collect())
    }

    fn forget(&self, work: &mut Work) -> Result<()> {
        if self.has_files() {
            self.record(None)?;
        }
        (work.index, work.delta) = Default::default();
        self.delta().remove().and_then(|()| self.context.folder.remove_folder(&self.location))
    }

    /// Runs `step` on a blocking thread, once no other work on the folder is under way. It is told whether the last one ended well.
    async fn alone<T: Send + 'static>(
        self: &Arc<Self>,
        step: impl FnOnce(&Self, &mut Work, bool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (table, mut work) = (self.clone(), self.work.clone().lock_owned().await);
        let was_settled = std::mem::take(&mut work.is_settled);
        if !was_settled {
            // This also settles a transaction whose outcome was unknown.
            self.context.log.settle().await?;
            self.load().await?;
        }
        spawn_blocking(move || step(&table, &mut work, was_settled)).await?
    }

    /// Gives how many files it has, and what is wrong with any.
    pub(crate) async fn verify(self: &Arc<Self>) -> Result<(u64, Vec<Error>)> {
        let check = |table: &Self, work: &mut Work, was_settled| {
            work.is_settled = was_settled;
            let Some(ledger) = table.ledger() else { return Ok((0, Vec::new())) };
            let files = match table.needed_files(&ledger) {
                Ok(needed) => Vec::from_iter(needed.into_iter().chain(table.delta().files_to_verify()?)),
                Err(problem) => return Ok((0, vec![problem])),
            };
            Ok((files.len() as u64, files.iter().filter_map(|path| table.context.folder.verify(path).err()).collect()))
        };
        self.alone(check).await
    }

    /// Removes all its files, unless `is_kept` says so of the last erasure that they reflect.
    pub(crate) async fn remove_unless(
        self: &Arc<Self>,
        is_kept: impl FnOnce(CommitId) -> bool + Send + 'static,
    ) -> Result<()> {
        self.alone(|table, work, _| match table.ledger().is_some_and(|own| !own.holds_erased && is_kept(own.erasure)) {
            true => Ok(()),
            false => table.forget(work),
        })
        .await
    }

    /// `request` is called once no other work on the folder is under way.
    pub(crate) async fn run(
        self: &Arc<Self>,
        request: impl FnOnce() -> Result<Request> + Send + 'static,
    ) -> Result<Tidied> {
        self.alone(|table, work, was_settled| {
            let (request, known) = (request()?, table.ledger());
            let mut tidied = Tidied::default();
            if request.formats.is_empty() {
                if known.is_some() || !was_settled {
                    table.forget(work)?;
                }
            } else {
                tidied = table.work_on(&request, work, was_settled)?;
            }
            work.is_settled = true;
            Ok(tidied)
        })
        .await
    }

    fn work_on(&self, request: &Request, work: &mut Work, was_settled: bool) -> Result<Tidied> {
        let (publisher, known, runtime) = (Publisher::new(self, request), self.ledger(), &self.context.runtime);
        if let Some((through, tags)) = request.target.as_ref().filter(|_| request.goal.publishes()) {
            // An erasure may have come since the Paimon table was published.
            unless_stalled(runtime.block_on(request.state.reach(request.head.commit)))?;
            let _permit = runtime.block_on(self.context.publishes.acquire());
            publisher.publish(work, known.as_deref(), *through, tags)?;
        }
        let Some(ledger) = self.ledger() else { return Ok(Tidied::default()) };
        if !was_settled || known.as_ref() != Some(&ledger) {
            publisher.update_delta(work, &ledger)?;
            work.has_litter = true;
        }
        let is_due = work.tidied.is_none_or(|time| time.elapsed() >= TIDY_EVERY.min(self.context.limits.grace_period));
        if !(ledger.holds_erased || (work.has_litter && (is_due || !request.goal.publishes()))) {
            return Ok(Tidied::default());
        }
        let tidied = publisher.tidy(work, Ledger::clone(&ledger))?;
        (work.tidied, work.has_litter) = (Some(Instant::now()), tidied.has_more);
        Ok(tidied)
    }
}

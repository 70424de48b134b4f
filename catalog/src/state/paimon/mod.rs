//! Publishes a state table as an Apache Paimon primary-key table of merged rows.
//!
//! Every file is made from the history, compacted ones too, so no Paimon file is ever read back.
//! New files are synced first. Then one catalog transaction stores the `Ledger`, and only then do
//! snapshots and tags appear in the folder, which recovery can finish.
//!
//! `publish` and `tags` decide what to write, `data_file` and `manifest` write it, and `layout` names it.
//!
//! - The files hold merged rows, as `deduplicate`. Not every Paimon reader knows every merge rule, and their results
//!   can depend on compaction.
//! - Each snapshot merges the earlier manifests into one. No two share a manifest, which keeps expiry simple.
//! - Queries never read these files, since a history needs no merge by key and answers for every commit.
//! - The `paimon` crate encodes manifests and hashes keys. Its writer leaves out the `_KEY_` columns, does not sync,
//!   and has no compaction or expiry.

mod data_file;
mod layout;
pub(crate) mod ledger;
mod manifest;
mod publish;
pub(crate) mod schema;
mod tags;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::history::StateContext;
use super::history::table::StateTable;
use crate::definitions::Head;
use crate::log::open::Database;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result, unless_stalled};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::TableName;
use crate::register::publish::Published;
use layout::TableFolder;
use ledger::{Ended, Ledger, TagFiles};
use publish::Publisher;

/// How often a table with nothing to publish has its snapshots expired.
pub(crate) const TIDY_EVERY: Duration = Duration::from_secs(60);

/// How much work a round on a state table's files is to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Goal {
    /// Only finish what a crash interrupted, and expire snapshots.
    Tidy,
    /// Like `Tidy`, but expire every snapshot that had been replaced by this time, whatever the table's options say.
    Expire(Timestamp),
    Publish,
    /// Publish, and leave one sorted run.
    Compact,
}

impl Goal {
    pub(crate) fn publishes(self) -> bool {
        matches!(self, Self::Publish | Self::Compact)
    }
}

/// One round of work on a Paimon table.
pub(crate) struct Request {
    pub goal: Goal,
    pub head: Head,
    pub now: Timestamp,
    /// The state table that has the folder's name, and the last commit that may have changed its rows. `None` if no
    /// state table has that name.
    pub bearer: Option<(Arc<StateTable>, CommitId)>,
}

/// The folder of one name. A table that is dropped takes its files along, and a later one starts anew.
pub(crate) struct PaimonTable {
    folder: TableFolder,
    context: Arc<StateContext>,
    database: Arc<Database>,
    ledger: Mutex<Option<Arc<Ledger>>>,
    /// Held while files are written. False until the folder is known to match the catalog.
    is_settled: Arc<tokio::sync::Mutex<bool>>,
}

impl PaimonTable {
    pub(crate) async fn open(name: &TableName, context: Arc<StateContext>, database: Arc<Database>) -> Result<Self> {
        let folder = TableFolder::new(context.folder.clone(), name);
        let table = Self { folder, context, database, ledger: Mutex::new(None), is_settled: Arc::default() };
        table.load().await.map(|()| table)
    }

    async fn load(&self) -> Result<()> {
        let json = self.database.ledger(&self.folder.relative).await?;
        let json = json.filter(|json| serde_json::from_str::<Ended>(json).is_err());
        let mut ledger: Option<Ledger> = json.as_deref().map(serde_json::from_str).transpose()?;
        if let Some(ledger) = &mut ledger {
            for (name, tag) in self.database.paimon_tags(&self.folder.relative).await? {
                ledger.tags.insert(name, TagFiles { has_row: true, ..serde_json::from_str(&tag)? });
            }
        }
        *self.ledger.lock() = ledger.map(Arc::new);
        Ok(())
    }

    /// The commit that the files of `table` reflect, and their tags.
    pub(crate) fn publication(&self, table: TableId) -> Option<(CommitId, BTreeMap<String, CommitId>)> {
        let ledger = self.ledger.lock().clone().filter(|ledger| ledger.table == table)?;
        Some((ledger.through, ledger.tags.iter().map(|(name, tag)| (name.clone(), tag.commit)).collect()))
    }

    pub(crate) fn snapshot_count(&self) -> u64 {
        self.ledger.lock().as_ref().map_or(0, |ledger| (ledger.snapshot_id - ledger.earliest_id + 1).unsigned_abs())
    }

    /// Gives how many files it has, and what is wrong with any.
    pub(crate) async fn verify(self: &Arc<Self>) -> Result<(u64, Vec<Error>)> {
        let (table, is_settled) = (self.clone(), self.is_settled.clone().lock_owned().await);
        self.context.log.settle().await?;
        self.load().await?;
        spawn_blocking(move || {
            let Some(ledger) = table.ledger.lock().clone() else { return Ok((0, Vec::new())) };
            if !*is_settled {
                table.folder.show_all(&ledger)?;
            }
            Ok(table.folder.verify(&ledger, table.known_files(&ledger)?))
        })
        .await?
    }

    /// Removes all its files, unless `is_kept` says so of the last erasure that they reflect.
    pub(crate) async fn remove_unless(self: &Arc<Self>, is_kept: impl FnOnce(CommitId) -> bool) -> Result<()> {
        let (table, mut is_settled) = (self.clone(), self.is_settled.clone().lock_owned().await);
        self.context.log.settle().await?;
        self.load().await?;
        let erasure = self.ledger.lock().as_ref().map(|ledger| ledger.erasure);
        if erasure.is_some_and(is_kept) {
            return Ok(());
        }
        *is_settled = false;
        spawn_blocking(move || (table.forget(true), is_settled).0).await?
    }

    pub(crate) fn location(&self) -> &str {
        &self.folder.relative
    }

    /// `request` is called once no other work on the folder is under way.
    pub(crate) async fn run(self: &Arc<Self>, request: impl FnOnce() -> Result<Request>) -> Result<Published> {
        let mut is_settled = self.is_settled.clone().lock_owned().await;
        let request = request()?;
        let (mut readable, mut outcome) = (request.head.commit, Ok(()));
        if let Some((state, through)) = request.bearer.as_ref().filter(|_| request.goal.publishes()) {
            let (at, reached) = (request.head.commit, state.reach(request.head.commit).await);
            // A table that fails is still published as far as it can be read, so that its tags stay right.
            outcome = reached.and_then(|()| state.history_at(at)?.check_complete(at, None));
            if outcome.is_err() {
                readable = unless_stalled(outcome.clone()).and_then(|()| state.last_readable(at, false))?;
            }
            // The history is stored before it is published, so that a restart never merges a published event again.
            state.history_at(readable.min(*through))?.store().await?;
        }
        if !*is_settled {
            // This also settles a transaction whose outcome was unknown.
            self.context.log.settle().await?;
            self.load().await?;
        }
        let table = self.clone();
        spawn_blocking(move || {
            let was_settled = std::mem::take(&mut *is_settled);
            let _permit =
                (request.goal.publishes()).then(|| table.context.runtime.block_on(table.context.publishes.acquire()));
            let published = Publisher::run(&table, request, readable, was_settled)?;
            *is_settled = true;
            outcome.map(|()| published)
        })
        .await?
    }
}

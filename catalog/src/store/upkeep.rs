//! Compaction, expiry and the removal of unused files, by themselves and on request. One register is worked on at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::Store;
use crate::disk::unused::{Tidied, Urgency};
use crate::log::{Record, RecordLog};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};
use crate::model::ids::TableId;
use crate::model::table::Table;
use crate::register::Register;
use crate::register::publish::{IcebergPointer, Published};
use crate::state::paimon::{Goal, TIDY_EVERY};

const TICK: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// Compaction and expiry.
#[derive(Clone, Copy)]
pub struct Upkeep<'a> {
    pub(super) store: &'a Store,
}

impl Upkeep<'_> {
    /// Publishes a table and joins its small files. A state table's Paimon files are left as one sorted run.
    pub async fn compact(self, table: &Table) -> Result<Published> {
        let mut total = self.store.publishing().work_on(table, Goal::Compact).await?;
        while table.is_register()
            && let Some(joined) = self.compact_register(&self.store.live.register(table.id)?, true).await?
        {
            total = Published { tables: 1, ..total + joined };
        }
        Ok(total)
    }

    async fn compact_register(self, register: &Arc<Register>, is_asked: bool) -> Result<Option<Published>> {
        if register.needs_refit() {
            let _past = self.store.past.read().await;
            register.refit(|| self.store.head_and_time(), &self.store.register_context).await?;
        }
        if register.files_to_join(&self.store.limits, is_asked).is_none() {
            return Ok(None);
        }
        let _past = self.store.past.read().await;
        let outcome = register
            .compact(is_asked, || self.store.head_and_time(), &self.store.register_context, &self.store.stop)
            .await;
        outcome.map_err(|error| error.context(format!("Cannot compact {}", self.name_of(register))))
    }

    fn name_of(self, register: &Register) -> String {
        register.definition(0).map(|table| table.name.to_string()).unwrap_or_default()
    }

    /// Expires the snapshots that were replaced before a time. No file goes before its grace period is over.
    pub async fn expire(self, table: &Table, older_than: Option<Timestamp>) -> Result<Tidied> {
        let grace_start = self.store.limits.grace_start(self.store.now());
        if table.is_register() {
            return self
                .tidy(&self.store.live.register(table.id)?, older_than.unwrap_or(grace_start), Urgency::Patient)
                .await;
        }
        let files = self.store.publishing().paimon_table(&table.name).await?;
        let count =
            || Ok::<_, Error>((files.snapshot_count(), self.store.folder.files_under(files.location())?.len() as u64));
        let (before, goal) = (count()?, older_than.map_or(Goal::Tidy, |time| Goal::Expire(time.min(grace_start))));
        self.store.sharing().check_is_writer()?;
        let exposed = self.store.publishing().work_on_exposed(table.id, older_than.map_or(goal, Goal::Expire)).await?;
        self.store.publishing().work_on(table, goal).await?;
        let after = count()?;
        Ok(Tidied {
            snapshots: before.0.saturating_sub(after.0) + exposed.snapshots,
            files: before.1.saturating_sub(after.1) + exposed.files,
            has_more: false,
        })
    }

    pub(super) async fn tidy(
        self,
        register: &Arc<Register>,
        expire_before: Timestamp,
        urgency: Urgency,
    ) -> Result<Tidied> {
        let outcome =
            register.tidy(|| self.store.head_and_time(), expire_before, urgency, &self.store.register_context).await;
        outcome.map_err(|error| error.context(format!("Cannot expire the snapshots of {}", self.name_of(register))))
    }

    /// Removes litter from the server's own folders, and gives the catalog's free pages back.
    pub async fn tidy_catalog(self) -> Result<()> {
        let folder = self.store.folder.clone();
        tokio::task::spawn_blocking(move || folder.sweep(false)).await??;
        self.store.stop.run_until_cancelled(self.settle_catalog()).await.unwrap_or(Ok(()))
    }

    /// Gives its free pages back, and stores what the inventory has learnt.
    pub(super) async fn settle_catalog(self) -> Result<()> {
        while self.store.database.has_free_pages().await? {
            self.store.log.record(Record::Tidy).await?;
        }
        if self.store.folder.inventory.has_unstored() { self.store.log.record(Record::Tidy).await } else { Ok(()) }
    }
}

pub(super) async fn keep_up(store: Arc<Store>) {
    let (period, mut tidied_at) = (TIDY_EVERY.min(store.limits.grace_period), Instant::now());
    // The metadata of each register when it last had nothing left to remove.
    let mut tidy: HashMap<TableId, Option<IcebergPointer>> = HashMap::new();
    let mut failed_at: HashMap<TableId, Instant> = HashMap::new();
    while store.pause(TICK).await {
        let (registers, is_due): (Vec<_>, _) =
            (store.live.registers.read().values().cloned().collect(), tidied_at.elapsed() >= period);
        for register in registers {
            let compact = async {
                while failed_at.get(&register.id).is_none_or(|time| time.elapsed() >= RETRY_AFTER)
                    && store.upkeep().compact_register(&register, false).await?.is_some()
                {}
                Ok::<_, Error>(())
            };
            if let Some(Err(error)) = store.stop.run_until_cancelled(compact).await {
                tracing::error!("{error}");
                failed_at.insert(register.id, Instant::now());
            }
            let pointer = register.publication();
            if is_due && tidy.get(&register.id) != Some(&pointer) && !store.stop.is_cancelled() {
                match store.upkeep().tidy(&register, store.limits.grace_start(store.now()), Urgency::Patient).await {
                    Ok(tidied) => tidy.extend((!tidied.has_more).then_some((register.id, pointer))),
                    Err(error) => tracing::error!("{error}"),
                }
            }
        }
        if is_due {
            tidied_at = Instant::now();
            if let Err(error) = store.upkeep().tidy_catalog().await {
                store.back_off(error).await;
            }
        }
        let rest = period.saturating_sub(tidied_at.elapsed()).min(RETRY_AFTER);
        store.stop.run_until_cancelled(timeout(rest, store.published.notified())).await;
    }
}

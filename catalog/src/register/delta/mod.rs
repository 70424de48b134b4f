//! A Delta log over a register's published files.
//!
//! The catalog knows nothing of it. Each version is the difference between what the log says and what is published, so the
//! same step serves after a publication, a compaction, an erasure and a crash. It all blocks.
//!
//! Its statistics have only row counts and `_commit`, which leaves an erasure nothing to remove from it.

mod actions;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::Register;
use super::data_file::DataFile;
use super::iceberg::files::file_name;
use super::publish::{RegisterContext, location};
use crate::definitions::Head;
use crate::disk::Folder;
use crate::log::Record;
use crate::model::clock::Timestamp;
use crate::model::delta_features::Exposure;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::table::{COMMIT_PROPERTY, Table};

const CHECKPOINT_EVERY: u64 = 20;
const COMMIT_SUFFIX: &str = ".json";
const CHECKPOINT_SUFFIX: &str = ".checkpoint.parquet";
const HINT_FILE: &str = "_last_checkpoint";

/// What the log says at its newest version.
#[derive(Debug, Default)]
pub(super) struct DeltaLog {
    next_version: u64,
    checkpoint: Option<u64>,
    /// The checkpoint that the file `_last_checkpoint` is known to name.
    hinted: Option<u64>,
    protocol: Value,
    metadata: Value,
    files: BTreeMap<String, Value>,
}

struct LogFolder<'a> {
    folder: &'a Folder,
    table: String,
}

impl LogFolder<'_> {
    fn relative(&self) -> String {
        format!("{}/_delta_log", self.table)
    }

    fn path(&self, version: u64, suffix: &str) -> String {
        format!("{}/{version:020}{suffix}", self.relative())
    }

    /// In order.
    fn versions(&self, suffix: &str) -> Result<Vec<u64>> {
        let files = self.folder.list(&self.relative())?;
        let mut versions: Vec<u64> =
            files.iter().filter_map(|path| file_name(path).strip_suffix(suffix)?.parse().ok()).collect();
        versions.sort_unstable();
        Ok(versions)
    }

    /// The temporary file is written among the Iceberg metadata, where no reader lists files and a sweep finds it.
    fn put(&self, relative: &str, bytes: &[u8], is_new: bool) -> Result<()> {
        self.folder.put(relative, bytes, &format!("{}/metadata", self.table), is_new)
    }

    fn put_version(&self, version: u64, suffix: &str, bytes: &[u8]) -> Result<()> {
        let relative = self.path(version, suffix);
        self.folder.inventory.set_checksum(&relative, blake3::hash(bytes));
        self.put(&relative, bytes, true)
    }

    fn read(&self, version: u64, suffix: &str) -> Result<Vec<Value>> {
        let relative = self.path(version, suffix);
        let bytes = self.folder.read(&relative)?;
        // The checksum is set again, since a crash may have come before the catalog stored it.
        self.folder.inventory.set_checksum(&relative, blake3::hash(&bytes));
        let actions = if suffix == COMMIT_SUFFIX { actions::of_lines(bytes) } else { actions::of_checkpoint(bytes) };
        actions.map_err(|cause| self.folder.error(&relative, cause))
    }

    fn load(&self) -> Result<DeltaLog> {
        let mut log = DeltaLog { checkpoint: self.versions(CHECKPOINT_SUFFIX)?.pop(), ..DeltaLog::default() };
        if let Some(version) = log.checkpoint {
            log.replay(version, self.read(version, CHECKPOINT_SUFFIX)?);
        }
        let end = self.versions(COMMIT_SUFFIX)?.last().map_or(0, |newest| newest + 1);
        for version in log.checkpoint.unwrap_or(0)..end {
            log.replay(version, self.read(version, COMMIT_SUFFIX)?);
        }
        Ok(log)
    }

    fn checkpoint_if_due(&self, log: &mut DeltaLog) -> Result<()> {
        let (newest, count) = (log.next_version - 1, log.files.len() + 2);
        if newest >= log.checkpoint.unwrap_or(0) + CHECKPOINT_EVERY {
            let mut all = vec![json!({"protocol": log.protocol}), json!({"metaData": log.metadata})];
            all.extend(log.files.values().map(|add| json!({"add": add})));
            let bytes = actions::to_checkpoint(&all)
                .map_err(|cause| Error::internal(format!("A Delta checkpoint: {cause}")))?;
            self.put_version(newest, CHECKPOINT_SUFFIX, &bytes)?;
            log.checkpoint = Some(newest);
        }
        if let Some(version) = log.checkpoint.filter(|_| log.hinted != log.checkpoint) {
            let size = if version == newest { count } else { self.read(version, CHECKPOINT_SUFFIX)?.len() };
            self.put(
                &format!("{}/{HINT_FILE}", self.relative()),
                json!({"version": version, "size": size}).to_string().as_bytes(),
                false,
            )?;
            log.hinted = log.checkpoint;
        }
        Ok(())
    }

    /// Removes what lies before a checkpoint that readers have had since `cutoff`. Says whether more will go in time.
    fn expire(&self, now: Timestamp, cutoff: Timestamp) -> Result<bool> {
        let (mut earliest, mut has_more) = (0, false);
        for checkpoint in self.versions(CHECKPOINT_SUFFIX)? {
            // The version before it is the last that needs earlier files.
            let before = self.path(checkpoint.saturating_sub(1), COMMIT_SUFFIX);
            if self.folder.has(&before)? {
                match self.folder.inventory.note_unused(&before, now) <= cutoff {
                    true => earliest = checkpoint,
                    false => has_more = true,
                }
            }
        }
        for suffix in [CHECKPOINT_SUFFIX, COMMIT_SUFFIX] {
            let mut expired = self.versions(suffix)?.into_iter().take_while(|version| *version < earliest);
            expired.try_for_each(|version| self.folder.remove(&self.path(version, suffix)))?;
        }
        Ok(has_more)
    }
}

impl DeltaLog {
    fn replay(&mut self, version: u64, actions: Vec<Value>) {
        let path = |file: &Value| file["path"].as_str().unwrap_or_default().to_owned();
        for (kind, action) in actions.iter().filter_map(Value::as_object).flatten() {
            match kind.as_str() {
                "protocol" => self.protocol = action.clone(),
                "metaData" => self.metadata = action.clone(),
                "add" => drop(self.files.insert(path(action), action.clone())),
                "remove" => drop(self.files.remove(&path(action))),
                _ => {}
            }
        }
        self.next_version = version + 1;
    }

    fn difference(
        &self,
        published: &PublishedState,
        exposure: &Exposure,
        millis: i64,
        changes_rows: bool,
    ) -> Vec<Value> {
        let identity = match self.next_version {
            0 => (uuid::Uuid::new_v4().to_string().into(), millis.into()),
            _ => (self.metadata["id"].clone(), self.metadata["createdTime"].clone()),
        };
        let (protocol, metadata) =
            (actions::protocol(exposure), actions::metadata(&published.definitions, exposure, identity));
        let wanted: HashSet<String> = published.files.iter().map(|data| actions::path_of(data)).collect();
        let removed = self.files.keys().filter(|path| !wanted.contains(*path));
        let added = published.files.iter().filter(|data| !self.files.contains_key(&actions::path_of(data)));
        let mut all = Vec::new();
        all.extend((protocol != self.protocol).then(|| json!({"protocol": protocol})));
        all.extend((metadata != self.metadata).then(|| json!({"metaData": metadata})));
        all.extend(
            removed
                .map(|path| json!({"remove": {"path": path, "deletionTimestamp": millis, "dataChange": changes_rows}})),
        );
        all.extend(added.map(|data| json!({"add": actions::add(data, millis, changes_rows)})));
        all
    }
}

struct PublishedState {
    through: CommitId,
    /// Up to the one that holds at `through`.
    definitions: Vec<Arc<Table>>,
    files: Vec<Arc<DataFile>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeltaChange {
    Rows,
    /// The same rows in other files, which a streaming reader passes over.
    Compaction,
}

impl Register {
    /// Brings the log up to what is published, or removes one that is no longer wanted. The caller holds `publishing`.
    pub(super) async fn update_delta(
        &self,
        change: DeltaChange,
        (head, now): (&Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        let (pointer, files) = {
            let contents = self.contents.lock();
            let counts = contents.counts_at(CommitId::LATEST);
            (contents.publication.clone(), contents.files.iter().filter(|data| counts(data)).cloned().collect())
        };
        let Some(through) = pointer.map(|pointer| pointer.through) else { return Ok(()) };
        let versions = head.definitions.versions(self.id).filter(|(since, _)| *since <= through);
        let published =
            PublishedState { through, definitions: versions.map(|(_, table)| table.clone()).collect(), files };
        if published.definitions.iter().all(|table| table.exposure().is_none()) {
            return Ok(());
        }
        let (mut known, folder) = (self.delta.clone().lock_owned().await, context.folder.clone());
        let find = move || find(&folder, &published, known.take()).map(|log| (log, known, folder, published));
        let (Some(log), mut known, folder, published) = spawn_blocking(find).await?? else { return Ok(()) };
        if log.next_version == 0 && folder.inventory.has_unstored() {
            // The catalog may have the checksums of an earlier log, under the names that this one will use.
            context.log.record(Record::Tidy).await?;
        }
        spawn_blocking(move || update(&folder, &published, log, now, change).map(|log| *known = Some(log))).await?
    }

    /// Removes the Delta log's expired files, and says whether more will expire later. It blocks.
    pub(super) fn expire_delta(&self, now: Timestamp, context: &RegisterContext) -> Result<bool> {
        LogFolder { folder: &context.folder, table: location(&*self.definition(0)?) }
            .expire(now, context.limits.grace_start(now))
    }

    /// The Delta files to verify: those with a checksum, and the first that the newest version needs and lacks. It blocks.
    pub(crate) fn delta_files(&self, folder: &Folder) -> Result<Vec<String>> {
        let place = LogFolder { folder, table: location(&*self.definition(0)?) };
        let (first, commits) = (place.versions(CHECKPOINT_SUFFIX)?.pop().unwrap_or(0), place.versions(COMMIT_SUFFIX)?);
        let missing =
            (first..commits.last().copied().unwrap_or(0)).filter(|version| commits.binary_search(version).is_err());
        let mut files = folder.list(&place.relative())?;
        files.retain(|path| folder.inventory.get(path).checksum.is_some());
        files.extend(missing.take(1).map(|version| place.path(version, COMMIT_SUFFIX)));
        Ok(files)
    }
}

/// The log to go on from, which is an empty one if it must start anew. `None` if no log is wanted.
fn find(folder: &Folder, published: &PublishedState, known: Option<DeltaLog>) -> Result<Option<DeltaLog>> {
    let Some(table) = published.definitions.last() else { return Ok(None) };
    let place = LogFolder { folder, table: location(table) };
    let Some(exposure) = table.exposure() else { return folder.remove_folder(&place.relative()).map(|()| None) };
    // The log is read from the folder again after any failure, and also if its newest file has been removed.
    let newest = known.as_ref().map(|log| folder.has(&place.path(log.next_version - 1, COMMIT_SUFFIX))).transpose()?;
    let mut found = known.filter(|_| newest == Some(true)).map_or_else(|| place.load(), Ok);
    if found.is_err() && folder.is_remote() {
        // A network that fails is no reason to start anew.
        folder.list(&place.relative())?.iter().try_for_each(|file| folder.read_if_any(file).map(drop))?;
        found = place.load();
    }
    let found = found.inspect_err(|error| tracing::error!("starting the Delta log of {} anew: {error}", table.name));
    // The old log may have features that are no longer wanted, if the log was switched off and on between two
    // publications. It then starts anew.
    let log =
        found.ok().filter(|log| actions::can_become(&log.protocol, &actions::protocol(exposure))).unwrap_or_default();
    if log.next_version == 0 {
        folder.remove_folder(&place.relative())?;
    }
    Ok(Some(log))
}

fn update(
    folder: &Folder,
    published: &PublishedState,
    mut log: DeltaLog,
    now: Timestamp,
    change: DeltaChange,
) -> Result<DeltaLog> {
    let exposed = published.definitions.last().and_then(|table| Some((table, table.exposure()?)));
    let (table, exposure) = exposed.ok_or_else(|| Error::internal("The register has no Delta log."))?;
    let place = LogFolder { folder, table: location(table) };
    let mut all = log.difference(published, exposure, now.0 / 1000, change == DeltaChange::Rows);
    if !all.is_empty() {
        let operation = if change == DeltaChange::Rows { "WRITE" } else { "OPTIMIZE" };
        let about = json!({"timestamp": now.0 / 1000, "operation": operation, "operationParameters": {}, "engineInfo": "asofdb", COMMIT_PROPERTY: published.through});
        all.insert(0, json!({"commitInfo": about}));
        place.put_version(log.next_version, COMMIT_SUFFIX, actions::to_lines(&all).as_bytes())?;
        log.replay(log.next_version, all);
    }
    place.checkpoint_if_due(&mut log).map(|()| log)
}

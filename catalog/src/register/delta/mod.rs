//! A Delta log over a table's published files. Each version is the difference between what the log says and what is
//! wanted. It all blocks.

mod actions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::disk::Folder;
use crate::log::{Record, RecordLog};
use crate::model::clock::Timestamp;
use crate::model::delta_features::DeltaFeature;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::published::Description;
use crate::model::table::{COMMIT_PROPERTY, Table};

const CHECKPOINT_EVERY: u64 = 20;
const COMMIT_SUFFIX: &str = ".json";
const CHECKPOINT_SUFFIX: &str = ".checkpoint.parquet";
const HINT_FILE: &str = "_last_checkpoint";

/// What the log says at its newest version.
#[derive(Debug, Default)]
pub(crate) struct DeltaLog {
    next_version: u64,
    checkpoint: Option<u64>,
    /// The checkpoint that the file `_last_checkpoint` is known to name.
    hinted: Option<u64>,
    protocol: Value,
    metadata: Value,
    files: BTreeMap<[String; 2], Value>,
    tombstones: BTreeMap<[String; 2], Value>,
}

/// What a log is to say.
pub(crate) struct DeltaTable<'a> {
    pub commit: CommitId,
    pub description: &'a Description,
    pub features: BTreeSet<DeltaFeature>,
    /// Of a register, every definition so far.
    pub earlier: &'a [Arc<Table>],
    pub files: Vec<DeltaFile>,
}

pub(crate) struct DeltaFile {
    pub relative: String,
    pub bytes: u64,
    pub statistics: Value,
    pub vector: Option<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeltaChange {
    Rows,
    /// The same rows in other files, which a streaming reader passes over.
    Compaction,
}

/// The log of the table at `location`.
pub(crate) struct DeltaFolder<'a> {
    pub folder: &'a Folder,
    pub location: &'a str,
}

impl DeltaFolder<'_> {
    fn relative(&self) -> String {
        format!("{}/_delta_log", self.location)
    }

    fn path(&self, version: u64, suffix: &str) -> String {
        format!("{}/{version:020}{suffix}", self.relative())
    }

    /// In order.
    fn versions(&self, suffix: &str) -> Result<Vec<u64>> {
        let files = self.folder.list(&self.relative())?;
        let mut versions: Vec<u64> =
            files.iter().filter_map(|path| path.rsplit('/').next()?.strip_suffix(suffix)?.parse().ok()).collect();
        versions.sort_unstable();
        Ok(versions)
    }

    /// The temporary file is written among the Iceberg metadata, where no reader lists files and a sweep finds it.
    fn put(&self, relative: &str, bytes: &[u8], is_new: bool) -> Result<()> {
        self.folder.put(relative, bytes, &format!("{}/metadata", self.location), is_new)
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
        let newest = log.next_version - 1;
        if newest >= log.checkpoint.unwrap_or(0) + CHECKPOINT_EVERY {
            let is_stored =
                |path: &str| self.folder.inventory.get(&format!("{}/{path}", self.location)).checksum.is_some();
            // A data file outlives its deletion vectors, so only the last that it has lost keeps a tombstone.
            let mut last = BTreeMap::new();
            for (identity, remove) in
                std::mem::take(&mut log.tombstones).into_iter().filter(|([path, _], _)| is_stored(path))
            {
                let time = remove["deletionTimestamp"].as_i64();
                if last.get(&identity[0]).is_none_or(|(known, _)| *known < time) {
                    last.insert(identity[0].clone(), (time, (identity, remove)));
                }
            }
            log.tombstones = last.into_values().map(|(_, tombstone)| tombstone).collect();
            let mut all = vec![json!({"protocol": log.protocol}), json!({"metaData": log.metadata})];
            all.extend(log.files.values().map(|add| json!({"add": add})));
            all.extend(log.tombstones.values().map(|remove| json!({"remove": remove})));
            let bytes = actions::to_checkpoint(&all)
                .map_err(|cause| Error::internal(format!("A Delta checkpoint: {cause}")))?;
            self.put_version(newest, CHECKPOINT_SUFFIX, &bytes)?;
            log.checkpoint = Some(newest);
        }
        if let Some(version) = log.checkpoint.filter(|_| log.hinted != log.checkpoint) {
            let size = self.read(version, CHECKPOINT_SUFFIX)?.len();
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
    pub(crate) fn expire(&self, now: Timestamp, cutoff: Timestamp) -> Result<bool> {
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

    pub(crate) fn remove(&self) -> Result<()> {
        self.folder.remove_folder(&self.relative())
    }

    /// Those with a checksum, and the first that the newest version needs and lacks.
    pub(crate) fn files_to_verify(&self) -> Result<Vec<String>> {
        let (first, commits) = (self.versions(CHECKPOINT_SUFFIX)?.pop().unwrap_or(0), self.versions(COMMIT_SUFFIX)?);
        let missing =
            (first..commits.last().copied().unwrap_or(0)).filter(|version| commits.binary_search(version).is_err());
        let mut files = self.folder.list(&self.relative())?;
        files.retain(|path| self.folder.inventory.get(path).checksum.is_some());
        files.extend(missing.take(1).map(|version| self.path(version, COMMIT_SUFFIX)));
        Ok(files)
    }

    /// The log to go on from, which is an empty one if it must start anew.
    fn find(&self, known: Option<DeltaLog>, protocol: &Value) -> Result<DeltaLog> {
        // The log is read from the folder again after any failure, and also if its newest file has been removed.
        let has_newest = |log: &DeltaLog| self.folder.has(&self.path(log.next_version - 1, COMMIT_SUFFIX));
        let is_whole = known.as_ref().map(has_newest).transpose()?;
        let mut found = known.filter(|_| is_whole == Some(true)).map_or_else(|| self.load(), Ok);
        if found.is_err() && self.folder.is_remote() {
            // A network that fails is no reason to start anew.
            self.folder.list(&self.relative())?.iter().try_for_each(|file| self.folder.read_if_any(file).map(drop))?;
            found = self.load();
        }
        let found =
            found.inspect_err(|error| tracing::error!("starting the Delta log of {} anew: {error}", self.location));
        // The old log may have features that are no longer wanted, if the log was switched off and on between two
        // publications. It then starts anew.
        Ok(found.ok().filter(|log| actions::can_become(&log.protocol, protocol)).unwrap_or_default())
    }

    /// `known` is what the last call left there.
    pub(crate) fn update(
        &self,
        known: &mut Option<DeltaLog>,
        wanted: &DeltaTable,
        (change, now): (DeltaChange, Timestamp),
        catalog: &dyn RecordLog,
    ) -> Result<()> {
        let (protocol, millis) = (actions::protocol(&wanted.features), now.0 / 1000);
        let mut log = self.find(known.take(), &protocol)?;
        if log.next_version == 0 {
            self.remove()?;
            if self.folder.inventory.has_unstored() {
                // The catalog may have the checksums of an earlier log, under the names that this one will use.
                Handle::current().block_on(catalog.record(Record::Tidy))?;
            }
        }
        let (metadata, changes_rows) = (actions::metadata(wanted, &log.metadata, millis), change == DeltaChange::Rows);
        let adds = wanted.files.iter().map(|file| actions::add(file, self.location, millis, changes_rows));
        let adds: Vec<_> = adds.map(|add| (actions::identity(&add), add)).collect();
        let staying: BTreeSet<_> = adds.iter().map(|(identity, _)| identity).collect();
        let removed = log.files.iter().filter(|(identity, _)| !staying.contains(identity));
        let added = adds.iter().filter(|(identity, _)| !log.files.contains_key(identity));
        let mut all = Vec::new();
        all.extend((protocol != log.protocol).then(|| json!({"protocol": protocol})));
        all.extend((metadata != log.metadata).then(|| json!({"metaData": metadata})));
        all.extend(removed.map(|(_, add)| json!({"remove": actions::remove(add, millis, changes_rows)})));
        all.extend(added.map(|(_, add)| json!({"add": add})));
        if !all.is_empty() {
            let operation = if changes_rows { "WRITE" } else { "OPTIMIZE" };
            let about = json!({"timestamp": millis, "operation": operation, "operationParameters": {}, "engineInfo": "asofdb", COMMIT_PROPERTY: wanted.commit});
            all.insert(0, json!({"commitInfo": about}));
            self.put_version(log.next_version, COMMIT_SUFFIX, actions::to_lines(&all).as_bytes())?;
            log.replay(log.next_version, all);
        }
        self.checkpoint_if_due(&mut log).map(|()| *known = Some(log))
    }
}

impl DeltaLog {
    fn replay(&mut self, version: u64, actions: Vec<Value>) {
        for (kind, action) in actions.iter().filter_map(Value::as_object).flatten() {
            let identity = actions::identity(action);
            match kind.as_str() {
                "protocol" => self.protocol = action.clone(),
                "metaData" => self.metadata = action.clone(),
                "add" => drop(self.files.insert(identity, action.clone())),
                "remove" => {
                    self.files.remove(&identity);
                    self.tombstones.insert(identity, action.clone());
                }
                _ => {}
            }
        }
        self.next_version = version + 1;
    }
}

//! The checksum of each file that the server has written, and who holds it open.
//!
//! The log stores what has changed here with its next transaction. So a file's checksum is durable no later than the
//! record that names the file.
//!
//! The Parquet writer has no checksums for pages, and many a changed byte decodes as another value. So a scan hashes a
//! file once in each process before it trusts it. A lookup would then read all of a history for one key, so those files
//! also have checksums for their `sectors`.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::file::StoredFile;
use super::warehouse::Warehouse;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::CommitId;

/// What the catalog knows of one file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Listed {
    pub checksum: Option<blake3::Hash>,
    /// When it was first found that no metadata names it. Its grace period counts from then.
    pub unused_since: Option<Timestamp>,
}

/// What replicas may read: the files that the catalog has named from the transaction `serial` on, and `paths`.
#[derive(Debug, Default)]
pub(crate) struct Pins {
    pub serial: i64,
    pub paths: HashSet<String>,
    /// They have dropped what the erasures up to this commit erased.
    pub erased_through: CommitId,
}

/// Every file in the warehouse, with its checksum and whoever holds it.
#[derive(Debug, Default)]
pub(crate) struct Inventory(Mutex<Entries>);

/// By path under the warehouse.
#[derive(Debug, Default)]
struct Entries {
    listed: HashMap<String, Listed>,
    unstored: HashSet<String>,
    holders: HashMap<String, Weak<StoredFile>>,
    keepers: Vec<Weak<TempDir>>,
    /// `None` if there can be no replicas.
    pins: Option<Pins>,
    /// Of the last transaction, and of one by which each unused file had left the catalog.
    serial: i64,
    unused_at: HashMap<String, i64>,
}

impl Inventory {
    pub(crate) fn restore(&self, listed: HashMap<String, Listed>) {
        self.0.lock().listed = listed;
    }

    pub(crate) fn get(&self, relative: &str) -> Listed {
        self.0.lock().listed.get(relative).copied().unwrap_or_default()
    }

    pub(super) fn paths(&self) -> Vec<String> {
        self.0.lock().listed.keys().cloned().collect()
    }

    pub(crate) fn update(&self, relative: &str, change: impl FnOnce(&mut Listed)) {
        let mut entries = self.0.lock();
        let before = entries.listed.get(relative).copied().unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after != before {
            entries.listed.insert(relative.to_owned(), after);
            entries.unstored.insert(relative.to_owned());
        }
    }

    pub(crate) fn set_checksum(&self, relative: &str, checksum: blake3::Hash) {
        self.update(relative, |listed| listed.checksum = Some(checksum));
    }

    pub(super) fn check(&self, relative: &str, warehouse: &Warehouse, found: blake3::Hash) -> Result<()> {
        match self.get(relative).checksum {
            Some(written) if written != found => {
                Err(warehouse.damage(relative, "it is damaged, as its checksum is not the one that was written"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn remove(&self, relative: &str, warehouse: &Warehouse) -> Result<()> {
        self.set_aside(relative, warehouse);
        warehouse.remove(relative)?;
        let mut entries = self.0.lock();
        entries.unused_at.remove(relative);
        if entries.listed.remove(relative).is_some() {
            entries.unstored.insert(relative.to_owned());
        }
        Ok(())
    }

    pub(super) fn remove_folder(&self, folder: &str, warehouse: &Warehouse) -> Result<()> {
        let prefix = format!("{folder}/");
        let inside: Vec<String> =
            self.0.lock().listed.keys().filter(|relative| relative.starts_with(&prefix)).cloned().collect();
        inside.iter().for_each(|relative| self.set_aside(relative, warehouse));
        warehouse.remove_folder(folder)?;
        let Entries { listed, unstored, .. } = &mut *self.0.lock();
        unstored.extend(listed.extract_if(|relative, _| relative.starts_with(&prefix)).map(|(relative, _)| relative));
        Ok(())
    }

    /// While `folder` is held, each file that is removed stays there, under the name of its checksum.
    pub(crate) fn keep_removed_in(&self, folder: &Arc<TempDir>) {
        let mut entries = self.0.lock();
        entries.keepers.retain(|keeper| keeper.strong_count() > 0);
        entries.keepers.push(Arc::downgrade(folder));
    }

    /// If this fails, so does the backup that needs the file.
    fn set_aside(&self, relative: &str, warehouse: &Warehouse) {
        let Some(checksum) = self.get(relative).checksum else { return };
        let keepers: Vec<_> = self.0.lock().keepers.iter().filter_map(Weak::upgrade).collect();
        for keeper in keepers {
            let _ = warehouse.copy_out(relative, &keeper.path().join(checksum.to_string()));
        }
    }

    /// Gives when the file was first found unused.
    pub(crate) fn note_unused(&self, relative: &str, now: Timestamp) -> Timestamp {
        self.update(relative, |listed| listed.unused_since = listed.unused_since.or(Some(now)));
        self.get(relative).unused_since.unwrap_or(now)
    }

    pub(crate) fn set_serial(&self, serial: i64) {
        self.0.lock().serial = serial;
    }

    pub(crate) fn set_pins(&self, pins: Pins) {
        self.0.lock().pins = Some(pins);
    }

    /// Whether no replica can still read a file that the catalog no longer names. Of one that is asked about for the first
    /// time, that is known only once they have all come past the present transaction.
    pub(crate) fn is_unpinned(&self, relative: &str) -> bool {
        let Entries { pins: Some(pins), serial, unused_at, .. } = &mut *self.0.lock() else { return true };
        *unused_at.entry(relative.to_owned()).or_insert(*serial) <= pins.serial && !pins.paths.contains(relative)
    }

    /// Those of the catalog's files that something holds.
    pub(crate) fn held(&self) -> HashSet<String> {
        let holders: Vec<_> = self.0.lock().holders.values().cloned().collect();
        holders
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|file| file.is_kept())
            .map(|file| file.relative.clone())
            .collect()
    }

    /// For one who only reads, and so knows of no other files than those that it holds.
    pub(super) fn forget_unless_held(&self, relative: &str, warehouse: &Warehouse) -> Result<()> {
        let mut entries = self.0.lock();
        if entries.holders.get(relative).is_some_and(|holder| holder.strong_count() > 0) {
            return Ok(());
        }
        entries.listed.remove(relative);
        entries.unstored.remove(relative);
        warehouse.evict(relative)
    }

    pub(crate) fn has_unstored(&self) -> bool {
        !self.0.lock().unstored.is_empty()
    }

    /// `None` is a file that was removed.
    pub(crate) fn take_unstored(&self) -> Vec<(String, Option<Listed>)> {
        let Entries { listed, unstored, .. } = &mut *self.0.lock();
        unstored
            .drain()
            .map(|relative| (listed.get(&relative).copied(), relative))
            .map(|(listed, relative)| (relative, listed))
            .collect()
    }

    pub(crate) fn put_back(&self, changes: Vec<(String, Option<Listed>)>) {
        self.0.lock().unstored.extend(changes.into_iter().map(|(relative, _)| relative));
    }

    pub(crate) fn holder(&self, relative: &str) -> Option<Arc<StoredFile>> {
        self.0.lock().holders.get(relative)?.upgrade()
    }

    pub(super) fn hold(&self, file: &Arc<StoredFile>) {
        self.0.lock().holders.insert(file.relative.clone(), Arc::downgrade(file));
    }

    pub(super) fn release(&self, relative: &str) {
        let holders = &mut self.0.lock().holders;
        if holders.get(relative).is_some_and(|holder| holder.strong_count() == 0) {
            holders.remove(relative);
        }
    }
}
